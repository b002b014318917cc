"""What is costly is measured later or not at all, and what only looks costly in full."""

import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn

from qmetric_lightning import FeatureSpaceMonitor, accelerate, examine
from qmetric_lightning.inquiry.trials import Trials
from qmetric_lightning.recording import timetable
from tests.callbacks import runs
from tests.callbacks.layer_checks import fit
from tests.callbacks.test_sampling import Frozen, loaders

pytestmark = pytest.mark.slow


def test_a_costly_curve_starts_only_after_its_first_period(monkeypatch):
    monkeypatch.setattr(timetable, "_FIRST_COST", 0)
    report = fit(Frozen(runs.connector(9)), FeatureSpaceMonitor(), loaders(9, 300), max_epochs=20)
    first, second, *_ = epochs = report.epochs["qos"]
    assert (first > 1, second, epochs[-1]) == (True, 2 * first, 20)


def test_a_wide_circuit_with_a_narrow_light_cone_gets_its_sensitivity_from_all_rows():
    inputs, circuit = ParameterVector("x", 2), QuantumCircuit(30)
    for qubit in range(30):
        circuit.ry(inputs[qubit % 2], qubit)
    readout = SparsePauliOp.from_sparse_list([("Z", [0], 1)], 30)
    network = EstimatorQNN(circuit=circuit, observables=readout, input_params=inputs)
    rows, _ = runs.data(200)
    report = examine(nn.Sequential(accelerate(TorchConnector(network))), rows)
    assert report.rows["qos"] == 200
    assert report.metrics["qos"] == pytest.approx(
        rows[:, 0].sin().square().mean().item() / 2, rel=0.02
    )


@pytest.mark.parametrize(("rows", "has_trials"), [(60, False), (64, True)])
def test_two_epochs_get_trials_from_32_steps_on(rows, has_trials, monkeypatch):
    asked = []
    monkeypatch.setattr(Trials, "run", lambda trials, *_, **__: asked.append(trials))
    data = runs.loader(rows)
    torch.manual_seed(0)
    report = fit(Frozen(), runs.quiet(trials=True), (data, data), max_epochs=2)
    assert report.verdict.outcome != "learned"
    assert bool(asked) == has_trials
