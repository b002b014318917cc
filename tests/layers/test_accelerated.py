import copy
import io
import logging
import pickle

import pytest
import torch
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.primitives import BackendEstimatorV2, StatevectorEstimator, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Operator, Pauli, SparsePauliOp
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.primitives import EstimatorV2, SamplerV2
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from torch import nn

from qmetric_lightning import accelerate
from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.qiskit.accelerated_connector import AcceleratedConnector


def network(kind=EstimatorQNN, encoding=None, change=lambda circuit: circuit, **options):
    encoding = z_feature_map(2, reps=1) if encoding is None else encoding
    ansatz = real_amplitudes(2, reps=1)
    return kind(
        circuit=change(encoding.compose(ansatz)),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        **options,
    )


def measuring(*qubits):
    def change(circuit):
        circuit.add_register(ClassicalRegister(len(qubits), "meas"))
        circuit.measure(qubits, range(len(qubits)))
        return circuit

    return change


def routed(circuit):
    line = CouplingMap.from_line(4)
    return transpile(circuit, coupling_map=line, initial_layout=[3, 1], seed_transpiler=0)


def names_that_sort_out_of_order():
    circuit = QuantumCircuit(1)
    x10, x2, a = Parameter("x10"), Parameter("x2"), Parameter("a")
    circuit.ry(x2, 0), circuit.rx(2 * x10, 0), circuit.ry(a, 0)
    return EstimatorQNN(circuit=circuit, input_params=[x2, x10], weight_params=[a])


def outputs_and_gradients(layer, inputs):
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    loss = (outputs * torch.arange(1, outputs.numel() + 1).view_as(outputs).to(outputs)).sum()
    return outputs, torch.autograd.grad(loss, (inputs, layer.weight), allow_unused=True)


NETWORKS = {
    "default": network,
    "input gradients": lambda: network(input_gradients=True),
    "several observables": lambda: network(
        observables=[SparsePauliOp(["XY", "IZ", "II"], [0.5, -2, 1]), Pauli("-ZX")],
        input_gradients=True,
    ),
    "unsorted names": names_that_sort_out_of_order,
    "transpiled": lambda: network(change=routed, observables=SparsePauliOp("ZIXI")),
    "sampler": lambda: network(SamplerQNN, input_gradients=True),
    "parity": lambda: network(SamplerQNN, interpret=lambda k: k.bit_count() % 2, output_shape=2),
    "tuples": lambda: network(SamplerQNN, interpret=lambda k: (k % 2, k // 2), output_shape=(2, 3)),
    "partial measurement": lambda: network(SamplerQNN, change=measuring(1)),
    "swapped measurement": lambda: network(SamplerQNN, change=measuring(1, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_same_outputs_and_gradients_as_the_stock_connector(name, device):
    torch.manual_seed(0)
    stock = TorchConnector(NETWORKS[name]()).to(device)
    inputs = torch.rand(2, 2, device=device)
    torch.testing.assert_close(
        outputs_and_gradients(accelerate(stock), inputs),
        outputs_and_gradients(stock, inputs),
        atol=2e-5,
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (network, (2,)),
        (network, (2, 3, 2)),
        (lambda: network(SamplerQNN), (2,)),
        (lambda: network(SamplerQNN, change=routed), (3, 2)),
        (lambda: network(encoding=raw_feature_vector(4)), (3, 4)),
        (lambda: network(encoding=QuantumCircuit(2)), None),
        (lambda: network(SamplerQNN, encoding=QuantumCircuit(2)), None),
    ],
)
def test_same_outputs_for_other_kinds_of_input(build, shape):
    stock = TorchConnector(build())
    inputs = shape and torch.rand(shape)
    torch.testing.assert_close(accelerate(stock)(inputs), stock(inputs))


def test_a_matrix_as_the_observable():
    pauli_sum, weights = SparsePauliOp(["XZ", "YY"], [0.3, 1]), [0.1, 0.2, 0.3, 0.4]
    ours = accelerate(TorchConnector(network(observables=Operator(pauli_sum)), weights))
    inputs = torch.rand(2, 2)
    expected = TorchConnector(network(observables=pauli_sum), weights)(inputs)
    torch.testing.assert_close(ours(inputs), expected)


def test_precision_follows_the_weights():
    layer = accelerate(TorchConnector(network()))
    assert layer(torch.rand(2, 2).double()).dtype == torch.float32
    assert layer(torch.ones(2, 2, dtype=torch.int64)).dtype == torch.float32
    inputs = torch.rand(2, 2).double()
    exact = layer.neural_network.forward(inputs.numpy(), layer.weight.detach().numpy())
    torch.testing.assert_close(layer.double()(inputs), torch.tensor(exact), atol=1e-13, rtol=0)
    halved = layer.bfloat16()(inputs.bfloat16())
    torch.testing.assert_close(halved, torch.tensor(exact).bfloat16(), atol=0.03, rtol=0)


def test_a_new_interpret_function_takes_effect():
    stock, inputs = TorchConnector(network(SamplerQNN)), torch.rand(2, 2)
    ours = accelerate(stock)
    stock.neural_network.set_interpret(lambda outcome: outcome % 2, 2)
    torch.testing.assert_close(ours(inputs), stock(inputs))


@pytest.mark.slow
def test_inside_a_compiled_model():
    model = accelerate(nn.Sequential(TorchConnector(network()), nn.Linear(1, 1)))
    inputs = torch.rand(3, 2)
    results = [
        torch.autograd.grad(each(inputs).sum(), model[0].weight)
        for each in (model, torch.compile(model, backend="eager"))
    ]
    torch.testing.assert_close(*results)


def test_a_model_keeps_its_parameters_hooks_and_random_stream():
    shared = TorchConnector(network(SamplerQNN))
    model = nn.Sequential(shared, nn.Linear(4, 2), nn.Sequential(shared))
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    parameters, keys, stream = (
        list(model.parameters()),
        list(model.state_dict()),
        torch.get_rng_state(),
    )

    assert accelerate(accelerate(model)) is model
    model(torch.ones(1, 2))

    assert isinstance(model[0], AcceleratedConnector)
    assert model[2][0] is model[0]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert len(calls) == 2
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("name", ["default", "sampler", "parity"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(name, clone):
    layer, inputs = accelerate(TorchConnector(NETWORKS[name]())), torch.rand(3, 2)
    expected = layer(inputs)
    twin = clone(layer)
    nn.init.zeros_(layer.weight)
    assert torch.equal(twin(inputs), expected)
    assert len(list(twin.parameters())) == 1


def test_checkpoints_load_both_ways():
    ours, stock, inputs = (
        accelerate(TorchConnector(network())),
        TorchConnector(network()),
        torch.rand(2, 2),
    )
    for source, target in ((ours, stock), (stock, ours)):
        nn.init.normal_(source.weight)
        file = io.BytesIO()
        torch.save(source.state_dict(), file)
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(target(inputs), source(inputs))


@pytest.mark.parametrize(
    ("build", "messages"),
    [
        (network, 0),
        (lambda: network(SamplerQNN), 0),
        (lambda: network(estimator=StatevectorEstimator(), default_precision=0.0), 0),
        (lambda: network(estimator=StatevectorEstimator()), 1),
        (lambda: network(estimator=EstimatorV2()), 1),
        (lambda: network(SamplerQNN, sampler=StatevectorSampler()), 1),
        (lambda: network(SamplerQNN, sampler=SamplerV2()), 1),
    ],
)
def test_dropping_sampling_noise_is_said_once(build, messages, caplog):
    with caplog.at_level(logging.WARNING):
        accelerate(nn.ModuleList([TorchConnector(build()), TorchConnector(build())]))
    assert caplog.text.count("infinite-shot limit") == messages


def placed(layout, change=lambda circuit: circuit):
    line = CouplingMap.from_line(3)
    return lambda circuit: transpile(change(circuit), coupling_map=line, initial_layout=layout)


def own_register(circuit):
    circuit = QuantumCircuit(2, 2).compose(circuit)
    circuit.measure([0, 1], [0, 1])
    return circuit


@pytest.mark.parametrize(
    "change",
    [
        own_register,
        measuring(1, 0),
        placed([2, 1]),
        placed([0, 1], measuring(0, 1)),
        placed([2, 1], measuring(0, 1)),
    ],
)
def test_a_warning_comes_exactly_where_the_stock_sampler_misreads_its_circuit(change, caplog):
    stock = TorchConnector(network(SamplerQNN, change=change), initial_weights=[1, 2, 3, 4.0])
    inputs = torch.tensor([[0.1, 0.5], [1.2, 0.3]])
    with caplog.at_level(logging.WARNING):
        agree = torch.allclose(accelerate(stock)(inputs), stock(inputs), atol=1e-5)
    assert agree == ("SamplerQNN gives" not in caplog.text)


def noisy(where):
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(0.1, 2), "cx")
    return {"options": {where: {"noise_model": model}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: network(estimator=EstimatorV2(**noisy("backend_options"))),
        lambda: network(SamplerQNN, sampler=SamplerV2(**noisy("run_options"))),
        lambda: network(estimator=BackendEstimatorV2(backend=GenericBackendV2(2, seed=0))),
    ],
)
def test_simulated_noise_is_kept_unless_ignored(build):
    stock, inputs = TorchConnector(build(), [1, 2, 3, 4.0]), torch.tensor([[0.1, 0.5]])
    kept, ideal = accelerate(stock)(inputs), accelerate(stock, ignore_noise=True)(inputs)
    assert 1e-4 < (kept - ideal).abs().max() < 0.2


def test_code_that_would_be_lost_is_refused():
    class ScaledConnector(TorchConnector):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    class ScaledNetwork(EstimatorQNN):
        def _forward(self, inputs, weights):
            return 2 * super()._forward(inputs, weights)

    for layer in (ScaledConnector(network()), TorchConnector(network(ScaledNetwork))):
        with pytest.raises(UnsupportedCircuitError, match="Scaled"):
            accelerate(layer)


def test_mistakes_name_their_remedy():
    with pytest.raises(TypeError, match="takes a torch module, a Qiskit network"):
        accelerate(network().circuit)
    with pytest.raises(ValueError, match=r"takes 2 inputs.*\(4, 3\)"):
        accelerate(TorchConnector(network()))(torch.zeros(4, 3))
    with pytest.raises(UnsupportedCircuitError, match="outside its output_shape"):
        accelerate(TorchConnector(network(SamplerQNN, interpret=abs, output_shape=2)))


@pytest.mark.parametrize("kind", [EstimatorQNN, SamplerQNN])
@pytest.mark.parametrize(
    "edit",
    [
        lambda circuit: circuit.h(0),
        lambda circuit: circuit.rx(Parameter("later"), 1),
        lambda circuit: circuit.measure_all(),
        lambda circuit: circuit.assign_parameters([0.0] * 6, inplace=True),
        lambda circuit: circuit.clear(),
    ],
)
def test_a_circuit_edited_later_is_run_as_it_was_built(kind, edit):
    circuits, inputs = [], torch.rand(2, 2)
    stock = TorchConnector(network(kind, change=lambda c: circuits.append(c) or c))
    expected, early = stock(inputs), accelerate(stock)
    edit(circuits[0])
    for layer in (stock, early, copy.deepcopy(early), accelerate(stock)):
        torch.testing.assert_close(layer(inputs), expected)


def test_edited_observables_are_followed_as_the_stock_connector_does():
    observables, inputs = [SparsePauliOp("ZI"), SparsePauliOp("XX")], torch.rand(2, 2)
    stock = TorchConnector(network(observables=observables))
    ours = accelerate(stock)
    for edit in (
        lambda: observables[0].coeffs.fill(3),
        lambda: observables[0].paulis.x.fill(True),
        observables.reverse,
    ):
        before = stock(inputs)
        edit()
        assert not torch.allclose(stock(inputs), before)
        for layer in (ours, copy.deepcopy(ours)):
            torch.testing.assert_close(layer(inputs), stock(inputs))


def test_parameters_with_the_names_that_the_network_gives_its_own():
    inputs, weights = ParameterVector("inputs", 1), ParameterVector("weights", 2)
    circuit = QuantumCircuit(1)
    circuit.ry(inputs[0] + weights[0], 0), circuit.rx(2 * weights[1], 0)
    qnn = EstimatorQNN(circuit=circuit, input_params=inputs, weight_params=weights[::-1])
    stock, rows = TorchConnector(qnn), torch.rand(2, 1)
    torch.testing.assert_close(accelerate(stock)(rows), stock(rows))


def test_a_method_is_used_or_refused_and_survives_a_copy():
    stock, inputs = TorchConnector(network()), torch.rand(2, 2)
    for method in ("kernel", "stages"):
        layer = copy.deepcopy(accelerate(accelerate(stock), method=method))
        assert accelerate(layer).engine.method == method
        torch.testing.assert_close(layer(inputs), stock(inputs))
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.1, 2), "cx")
    with pytest.raises(UnsupportedCircuitError, match="'kernel' does not support noise"):
        accelerate(stock, noise=noise, method="kernel")
    with pytest.raises(ValueError, match="stages"):
        accelerate(stock, method="fast")


def test_a_connector_inside_another_quantum_layer():
    class Described(nn.Sequential):
        def quantum_circuit(self):
            raise NotImplementedError

    assert type(accelerate(Described(TorchConnector(network())))[0]) is AcceleratedConnector


def test_a_layer_pickled_by_the_first_release_opens():
    layer, inputs = accelerate(TorchConnector(network())), torch.rand(2, 2)
    layer.memory_budget = vars(layer).pop("engine").memory_budget
    stored = pickle.dumps(layer, protocol=2)
    old = stored.replace(b"layers.qiskit.accelerated_connector\n", b"layers.accelerated\n")
    assert old != stored
    torch.testing.assert_close(pickle.loads(old)(inputs), layer(inputs))


def test_the_private_names_of_qiskit_that_we_rely_on():
    estimator, sampler = network(), network(SamplerQNN)
    assert vars(TorchConnector(estimator))["_neural_network"] is estimator
    for qnn in (estimator, sampler):
        # The primitive binds a row of inputs, then the weights, to these by position.
        names = [parameter.name for parameter in qnn._circuit.parameters]
        assert names == ["inputs[0]", "inputs[1]", *(f"weights[{i}]" for i in range(4))]
    # A subclass that overrides one of these is refused.
    assert {"_forward", "_preprocess_forward", "_forward_postprocess"} <= set(dir(EstimatorQNN))
    assert {"_forward", "_postprocess"} <= set(dir(SamplerQNN))
