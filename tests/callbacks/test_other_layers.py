"""Layers that are no Qiskit connector: described, declared by name, or PennyLane's."""

import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn

from qmetric_lightning import FeatureSpaceMonitor, LayerCircuit, accelerate
from tests.callbacks import runs
from tests.callbacks.layer_checks import VAL_INPUTS, fit


def rotations(qubits):
    inputs, weights = ParameterVector("x", qubits), ParameterVector("w", qubits)
    circuit = QuantumCircuit(qubits)
    for qubit in range(qubits):
        circuit.ry(inputs[qubit] + weights[qubit], qubit)
    return circuit, list(inputs), list(weights)


class OneQubit(nn.Module):
    """A layer written by hand, with the documented protocol."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.3]))

    def forward(self, inputs):
        return torch.cos(inputs + self.weight)

    def quantum_circuit(self):
        return LayerCircuit(*rotations(1), [SparsePauliOp("Z")])


@pytest.mark.slow
def test_one_qubit_through_the_protocol():
    model = runs.Classifier(OneQubit())
    report = fit(model, loaders=runs.loaders(1))
    angles = runs.data(12, 1, seed=1)[0] + model.quantum.weight.item()
    assert report.metrics["qos"] == pytest.approx(angles.sin().square().mean().item(), rel=0.02)
    assert report.metrics["qlad"] == pytest.approx(angles.cos().square().mean().item() / 4)
    assert set(report.skipped) == {"eee", "qmi", "vee"}


def test_a_module_declared_by_name_gets_the_output_metrics_and_is_left_alone():
    layer = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())
    report = fit(runs.Classifier(layer, outputs=3), runs.quiet(layers=["quantum"]))
    assert layer[1].num_batches_tracked == 8
    with torch.no_grad():
        expected = runs.reference_features(layer.eval()(VAL_INPUTS).double().numpy(), 2)
        matrix = layer(torch.eye(2)) - layer(torch.zeros(2, 2))
    expected["qos"] = matrix.square().sum().item() / 2
    assert runs.only(report.metrics, expected) == pytest.approx(expected, rel=1e-3)
    assert "quantum_circuit()" in report.skipped["eee"]


class Mixing(nn.Linear):
    """Linear in all of a sample's values, whatever its shape."""

    def forward(self, inputs, factor=1):
        return super().forward(factor * inputs.flatten(min(inputs.ndim - 1, 1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, inputs: layer(inputs.view(-1, 2, 2)),
        lambda layer, inputs: torch.stack([layer(row) for row in inputs]),
        lambda layer, inputs: layer(inputs, factor=5),
    ],
    ids=["images", "rows", "argument"],
)
def test_a_declared_module_is_measured_as_it_is_called(call):
    class Model(runs.Classifier):
        def forward(self, inputs):
            return self.head(call(self.quantum, inputs)).squeeze(-1)

    layer = Mixing(4, 3)
    monitor = FeatureSpaceMonitor(layers=["quantum"])
    report = fit(Model(layer, outputs=3), monitor, runs.loaders(4), max_epochs=1)
    with torch.no_grad():
        features = call(layer, runs.data(12, 4, seed=1)[0])
        matrix = call(layer, torch.eye(4)) - call(layer, torch.zeros(4, 4))
    expected = runs.reference_features(features.double().numpy(), 4)
    if "more arguments" not in report.skipped.get("qos", ""):
        expected["qos"] = matrix.square().sum().item() / 4
    assert report.metrics == pytest.approx(expected, rel=1e-3)


def test_a_tiny_epsilon_is_not_lost_in_a_wide_layers_rounding():
    model, values = runs.Classifier(runs.connector(8)), []
    for epsilon in (1e-5, 1e-8):
        monitor = FeatureSpaceMonitor(epsilon=epsilon)
        runs.trainer(monitor).test(model, runs.loader(4, 8))
        values.append(monitor.report.metrics["qos"])
    assert values[1] == pytest.approx(values[0], rel=1e-2)


def test_a_declared_module_is_never_run_as_far_as_its_primitive():
    jobs = []

    class Remote(StatevectorEstimator):
        def run(self, *args, **kwargs):
            jobs.append(args)
            return super().run(*args, **kwargs)

    block = nn.Sequential(TorchConnector(runs.network(estimator=Remote())))
    monitor = FeatureSpaceMonitor(layers=["quantum"])
    runs.trainer(monitor).test(runs.Classifier(block), runs.loader(8))
    report = monitor.report
    assert len(jobs) == 2
    assert "leave torch" in report.skipped["qos"]
    assert report.metrics["edqfs"] == 1


@pytest.mark.slow
def test_pennylane_gives_the_same_values_as_qiskit():
    qml = pytest.importorskip("pennylane")

    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(inputs, weights):
        for wire in range(2):
            qml.RX(inputs[..., wire], wire)
            qml.RY(weights[wire], wire)
        qml.CNOT([0, 1])
        return [qml.expval(qml.Z(1))]

    twin, inputs, weights = QuantumCircuit(2), ParameterVector("x", 2), ParameterVector("y", 2)
    for qubit in range(2):
        twin.rx(inputs[qubit], qubit)
        twin.ry(weights[qubit], qubit)
    twin.cx(0, 1)
    qnn = EstimatorQNN(
        circuit=twin, observables=SparsePauliOp("ZI"), input_params=inputs, weight_params=weights
    )
    reports = []
    for layer in (qml.qnn.TorchLayer(circuit, {"weights": 2}), accelerate(TorchConnector(qnn))):
        torch.manual_seed(0)
        next(layer.parameters()).data = torch.tensor([0.4, 1.1])
        reports.append(fit(runs.Classifier(layer)))
    assert reports[0].skipped == {}
    # The frameworks name their parameters differently, and so draw them in another order.
    drawn = ("qce", "entangling_capability", "expressibility_kl", "expressibility_kl_haar_bins")
    for key, value in reports[1].metrics.items():
        tolerance = {"abs": 0.03} if key in drawn else {"rel": 1e-3}
        assert reports[0].metrics[key] == pytest.approx(value, **tolerance), key


@pytest.mark.slow
def test_a_compiled_model():
    model = runs.Classifier(OneQubit())
    monitor = FeatureSpaceMonitor()
    runs.trainer(monitor, max_epochs=1).fit(torch.compile(model, backend="eager"), *runs.loaders(1))
    angles = runs.data(12, 1, seed=1)[0] + model.quantum.weight.item()
    assert monitor.report.metrics["qlad"] == pytest.approx(angles.cos().square().mean().item() / 4)
