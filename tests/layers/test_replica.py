import pickle
import random
import threading
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from qiskit.circuit import Parameter
from qiskit.primitives import BaseEstimatorV2
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch import nn

from qmetric_lightning import accelerate, effective_dimension
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.discovery import find_quantum_layers, replace_module
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.replica import Replica
from tests.callbacks import runs
from tests.layers.test_accelerated import NETWORKS, network
from tests.layers.test_discovery import Cosine

qml = pytest.importorskip("pennylane")


class Hardware(BaseEstimatorV2):
    def run(self, *args, **kwargs):
        pytest.fail("A job was sent.")

    def __deepcopy__(self, copies):
        pytest.fail("The connection was copied.")


def torch_layer(measure, device="default.qubit", encode=lambda x: x, **options):
    @qml.qnode(qml.device(device, wires=2), **options)
    def circuit(inputs, w, tilt):
        qml.AngleEmbedding(encode(inputs), range(2))
        qml.RY(tilt, 0)
        qml.BasicEntanglerLayers(w, range(2))
        return measure()

    return qml.qnn.TorchLayer(circuit, {"w": (1, 2), "tilt": 1})


def z(wire):
    return qml.expval(qml.Z(wire))


def streams():
    return pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))


def outputs_and_gradients(model, inputs):
    inputs = inputs.clone().requires_grad_()
    outputs = model(inputs)
    loss = (outputs.flatten() * torch.arange(1, outputs.numel() + 1)).sum()
    return outputs, torch.autograd.grad(loss, (inputs, *model.parameters()), allow_unused=True)


LAYERS = {
    "estimator": lambda: TorchConnector(network()),
    "stock in double": lambda: TorchConnector(NETWORKS["several observables"]()).double(),
    "accelerated in double": lambda: accelerate(TorchConnector(NETWORKS["sampler"]())).double(),
    "outcomes in a grid": lambda: accelerate(TorchConnector(NETWORKS["tuples"]())),
    "number": lambda: torch_layer(lambda: z(0)),
    "list of one": lambda: torch_layer(lambda: [z(0)]),
    "list": lambda: torch_layer(lambda: [z(0), qml.probs(1)]),
    "tuple": lambda: torch_layer(lambda: (z(0), z(1))),
    "tuple of lists": lambda: torch_layer(lambda: ([z(0), z(1)], [qml.probs(0)])),
    "probabilities": lambda: torch_layer(qml.probs),
    "lightning.qubit": lambda: torch_layer(lambda: [z(0), z(1)], "lightning.qubit"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2,), torch.float32), ((3, 2), torch.float64), ((2, 1, 2), torch.float32)]
)
def test_a_simulated_layer_gives_what_the_original_gives(name, shape, dtype):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(LAYERS[name]()), torch.rand(shape, dtype=dtype)
    replica, before = Replica(model), streams()
    assert replica.simulate(lambda copy: copy(inputs)) == {}
    assert streams() == before
    assert type(replica.model[0]) is CircuitModule
    torch.testing.assert_close(replica.model.state_dict(), model.state_dict())
    torch.testing.assert_close(replica.model(inputs), model(inputs), atol=1e-5, rtol=0)
    if len(shape) == 2:
        ours, theirs = (outputs_and_gradients(each, inputs) for each in (replica.model, model))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    (original,), layer = find_quantum_layers(model), replica.layers["0"]
    rows = original.rows([inputs], {})
    assert layer.passes_input_gradients == original.passes_input_gradients
    torch.testing.assert_close(
        layer.output_rows(replica.model(inputs), len(rows)),
        original.output_rows(model(inputs), len(rows)),
        atol=1e-5,
        rtol=0,
    )


def test_a_module_with_its_own_circuit_is_simulated_only_if_it_agrees():
    class Squeezed(Cosine):
        def forward(self, inputs):
            return super().forward(inputs)[:, 0].double()

    class Doubled(Cosine):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    model, inputs = nn.ModuleList([Squeezed(), Doubled()]), torch.rand(3, 1)
    replica = Replica(model)
    assert list(replica.simulate(lambda copy: [layer(inputs) for layer in copy])) == ["1"]
    assert [type(layer) for layer in replica.model] == [CircuitModule, Doubled]
    for ours, theirs in zip(replica.model, model, strict=True):
        torch.testing.assert_close(ours(inputs), theirs(inputs), atol=1e-6, rtol=0)


@pytest.mark.parametrize("prepare", [lambda layer: layer, lambda m: accelerate(m, ignore_noise=1)])
def test_hardware_is_not_copied_and_gets_no_job(prepare):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.estimator, self.lock = Hardware(), threading.Lock()
            self.qnn = self.again = qnn = prepare(TorchConnector(network(estimator=self.estimator)))
            self.unregistered = lambda inputs: qnn(inputs)
            qnn.register_forward_hook(lambda module, args, output: 2 * output)

        def forward(self, inputs):
            return self.again(inputs) + self.unregistered(inputs)

    model, inputs = Model(), torch.rand(2, 2)
    replica = Replica(model)
    replica.simulate()
    outputs = replica.model(inputs)
    exact = TorchConnector(network(), model.qnn.weight.tolist())(inputs)
    torch.testing.assert_close(outputs, 4 * exact)
    outputs.sum().backward()
    assert model.qnn.weight.grad is None
    assert replica.model.again is replica.model.qnn


def test_a_layer_that_cannot_be_read_stays_only_if_it_is_exact_and_local():
    class Scaled(TorchConnector):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    inputs = torch.rand(2, 2)
    exact = torch_layer(qml.probs, encode=torch.floor)
    replica = Replica(nn.Sequential(exact))
    assert "floor" in replica.simulate(lambda copy: copy(inputs))["0"]
    torch.testing.assert_close(replica.model(inputs), exact(inputs))
    sampled = torch_layer(qml.probs, encode=torch.floor, shots=10)
    for layer in (Scaled(network(estimator=Hardware())), sampled):
        replica = Replica(layer)
        with pytest.raises(NotMeasurableError, match="would send jobs"):
            replica.simulate(lambda copy: copy(inputs))
        with pytest.raises(NotMeasurableError, match="would send jobs"):
            replica.model(inputs)


def test_a_model_that_reaches_its_layer_from_outside_is_stopped_before_any_job():
    outer, inputs = TorchConnector(network(estimator=Hardware())), torch.rand(2, 2)

    class Model(nn.Sequential):
        def forward(self, inputs):
            return outer(inputs)

    with pytest.raises(NotMeasurableError, match=r"'0\.weight' through a global"):
        Replica(Model(outer)).simulate(lambda copy: copy(inputs))
    with pytest.raises(NotMeasurableError, match="through self"):
        effective_dimension(Model(outer), inputs, 100)


@pytest.mark.slow
def test_a_compiled_model_is_read_without_compiling():
    model, inputs = nn.Sequential(torch_layer(qml.probs)), torch.rand(2, 2)
    replica = Replica(torch.compile(model, backend="eager"))
    assert replica.simulate(lambda copy: copy(inputs)) == {}
    torch.testing.assert_close(replica.model(inputs), model(inputs))


def test_an_edited_circuit_with_other_weights_and_outputs():
    replica, inputs = Replica(torch_layer(lambda: z(0))), torch.rand(3, 2)
    replica.simulate(lambda copy: copy(inputs))
    layer, extra = replica.model, Parameter("extra")
    before, old = layer(inputs), layer.quantum_circuit()
    old.circuit.ry(extra, 1)
    observables = [SparsePauliOp("ZI"), SparsePauliOp("XX")]
    new = replace(old, weight_params=[*old.weight_params, extra], readout=observables)
    with pytest.raises(ValueError, match=r"4 weight_params.*3 weights"):
        layer.set_circuit(new)
    assert torch.equal(Replica(layer).model(inputs), before)

    weights = torch.tensor([0.1, 0.2, 0.3, 0.4])
    layer.set_circuit(new, weights)
    order = [*new.input_params, *new.weight_params]
    bound = (dict(zip(order, row + weights.tolist(), strict=True)) for row in inputs.tolist())
    states = [Statevector(new.circuit.assign_parameters(values)) for values in bound]
    expected = [[state.expectation_value(each).real for each in observables] for state in states]
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(each(inputs), torch.tensor(expected).float())
    assert list(layer.state_dict()) == ["weight"]


def test_a_layer_is_replaced_under_all_its_names():
    shared = TorchConnector(network())
    model = nn.Sequential(shared, nn.Linear(1, 2), nn.Sequential(shared))
    replica = Replica(model)
    wrapped = nn.Sequential(nn.Tanh(), replica.model[0])
    replace_module(replica.model, replica.model[0], wrapped)
    assert replica.model[0] is replica.model[2][0] is wrapped
    assert list(replica.layers) == ["0.1"]
    assert model[0] is shared


@pytest.mark.slow
def test_a_copy_trains_in_the_middle_of_a_watched_run_and_leaves_it_bit_identical():
    changes = []

    class Model(runs.Classifier):
        def forward(self, inputs):
            self.last = super().forward(inputs + 0.01 * (np.random.rand() + random.random()))
            return self.last

    class Experiment(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.global_step == 2:
                replica = Replica(module, trainer.train_dataloader)
                replica.simulate(lambda copy: copy(batch[0]))
                with isolated_rng(seed=1):
                    runs.trainer(max_epochs=1).fit(replica.model, replica.train)
                changes.append(replica.model.quantum.weight - module.quantum.weight)

    def run(*callbacks):
        with isolated_rng(seed=0):
            model = Model(before=nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.1)))
            train = runs.loader(shuffle=True, generator=torch.Generator().manual_seed(0))
            monitor = runs.quiet()
            runs.trainer(monitor, *callbacks).fit(model, train)
            return model.state_dict(), monitor.report.metrics["qos"], streams()

    plain, disturbed = run(), run(Experiment())
    torch.testing.assert_close(plain[:2], disturbed[:2], atol=0, rtol=0)
    assert plain[2] == disturbed[2]
    assert changes[0].abs().max() > 0.05


@pytest.mark.slow
def test_a_loader_with_running_workers_is_copied_without_them():
    loader = runs.loader(num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    replica = Replica(nn.Identity(), loader)
    assert replica.train.dataset is loader.dataset
    assert len(list(replica.train)) == 4
    assert len(list(batches)) == 3


def test_the_streams_are_seeded_and_restored_after_an_error():
    before, draws = streams(), []
    for seed in (1, 1, 2):
        with suppress(KeyError), isolated_rng(seed):
            draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
            raise KeyError
    assert draws[0] == draws[1]
    assert set(draws[0]).isdisjoint(draws[2])
    assert streams() == before


def test_an_accelerated_sampler_whose_interpret_is_a_closure_can_be_copied():
    def binned(bins):
        return runs.connector(kind=SamplerQNN, interpret=lambda b: b % bins, output_shape=bins)

    model, inputs = nn.Sequential(binned(3)), torch.rand(4, 2)
    assert torch.equal(Replica(model).model(inputs), model(inputs))
