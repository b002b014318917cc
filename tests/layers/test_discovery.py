import pickle
from collections import OrderedDict

import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn

from qmetric_lightning import accelerate
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.output_noise import OutputNoise


class Cosine(nn.Module):
    """One qubit, written by hand."""

    def __init__(self):
        super().__init__()
        self.angles = nn.Parameter(torch.tensor([[0.1, 0.2]]))

    def forward(self, inputs):
        return torch.cos(inputs + self.angles.sum())

    def quantum_circuit(self):
        x, w = Parameter("x"), ParameterVector("w", 2)
        circuit = QuantumCircuit(1)
        for angle in (x, *w):
            circuit.ry(angle, 0)
        return LayerCircuit(circuit, [x], list(w), [SparsePauliOp("Z")])


@pytest.fixture
def network(case_study):
    circuit, inputs, weights = case_study
    return lambda **options: EstimatorQNN(
        circuit=circuit, input_params=inputs, weight_params=weights[::-1], **options
    )


def model_of(**modules):
    return nn.Sequential(OrderedDict(modules))


def only_layer(module, names=None):
    (layer,) = find_quantum_layers(module, names)
    return layer


def test_each_kind_is_found_once_under_its_first_name(network):
    connector = TorchConnector(network())
    model = model_of(
        head=nn.Linear(3, 3), block=model_of(qnn=connector), again=connector, own=Cosine()
    )
    assert [layer.name for layer in find_quantum_layers(model)] == ["block.qnn", "own"]
    assert only_layer(model, ["again", "block.qnn"]).name == "again"
    assert only_layer(connector).name == "TorchConnector"
    assert find_quantum_layers(model.head) == []


def test_a_wrong_name_lists_the_modules():
    with pytest.raises(ValueError, match=r"'qnm'.*'head', 'qnn'"):
        find_quantum_layers(model_of(head=nn.ReLU(), qnn=Cosine()), ["qnm"])


def test_a_connectors_weights_follow_its_network(network):
    class WithHead(TorchConnector):
        def __init__(self, qnn):
            super().__init__(qnn)
            self.head = nn.Linear(1, 1)

    connector = WithHead(network()).requires_grad_(False)
    layer, inputs = only_layer(connector), torch.rand(2, 3)
    assert layer.parameters() == [connector.weight]
    assert layer.weight_names()[:2] == ["θ[11]", "θ[10]"]
    assert not layer.passes_input_gradients
    exact = layer.describe(inputs).compile_outputs()(inputs, layer.weights())
    torch.testing.assert_close(exact, connector(inputs), atol=1e-5, rtol=0)


def test_noise_is_the_primitives(network):
    assert only_layer(TorchConnector(network())).noise() == OutputNoise()
    sampled = network(estimator=StatevectorEstimator(), default_precision=0.1)
    assert only_layer(TorchConnector(sampled)).noise().precision == 0.1
    assert only_layer(accelerate(TorchConnector(sampled))).noise() == OutputNoise()


def test_a_module_with_the_method_is_described_and_pickles():
    layer, inputs = only_layer(model_of(own=Cosine())), torch.rand(4, 1)
    random_state = torch.get_rng_state()
    assert layer.describe(inputs) is layer.describe(None)
    layer = pickle.loads(pickle.dumps(layer))
    assert layer.weight_names() == ["angles[0,0]", "angles[0,1]"]
    exact = layer.describe(inputs).compile_outputs()(inputs, layer.weights())
    torch.testing.assert_close(exact, layer.module(inputs))
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_description_that_does_not_fit_is_refused():
    module = Cosine()
    with pytest.raises(NotMeasurableError, match="5 values a row"):
        only_layer(module).describe(torch.zeros(2, 5))
    module.head = nn.Linear(1, 1)
    with pytest.raises(NotMeasurableError, match=r"2 weight_params.*4 values"):
        only_layer(module).describe(None)


def test_a_declared_module_has_weights_and_no_circuit():
    layer = only_layer(model_of(head=nn.Linear(2, 1), own=Cosine()), "head")
    assert layer.weight_names() == ["weight[0,0]", "weight[0,1]", "bias[0]"]
    with pytest.raises(NotMeasurableError, match=r"Give Linear a method quantum_circuit\(\)"):
        layer.describe(None)


@pytest.mark.parametrize(
    ("args", "kwargs", "shape"),
    [
        ([torch.zeros(3)], {}, (1, 3)),
        ([torch.zeros(4, 5, 3)], {}, (20, 3)),
        ([], {"input_data": torch.zeros(2, 3)}, (2, 3)),
        ([torch.zeros(0, 3)], {}, (0, 3)),
        ([torch.zeros(0)], {}, (1, 0)),
        ([None], {}, (1, 0)),
    ],
)
def test_rows(args, kwargs, shape):
    assert only_layer(Cosine()).rows(args, kwargs).shape == shape
