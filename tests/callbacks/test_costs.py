"""What is costly is measured later or not at all, and what only looks costly in full."""

from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from qmetric_lightning.models import HybridClassifier
from torch import nn

from qmetric_lightning import FeatureSpaceMonitor, accelerate, examine
from qmetric_lightning.inquiry.trials import Trials
from qmetric_lightning.quantities.output_sensitivity import output_sensitivity
from qmetric_lightning.recording import layer_watcher, timetable
from tests.callbacks import runs
from tests.callbacks.layer_checks import fit
from tests.callbacks.test_sampling import Frozen, loaders

pytestmark = pytest.mark.slow


def test_a_costly_curve_has_no_point_in_the_first_epoch(monkeypatch):
    monkeypatch.setattr(timetable, "_FIRST_COST", 0)
    monkeypatch.setattr(timetable, "_SPACING_COST", 2**21)
    report = fit(Frozen(runs.connector(9)), FeatureSpaceMonitor(), loaders(9, 300), max_epochs=8)
    first, *_, last = report.epochs["qos"]
    assert (1 < first < 8, last) == (True, 8)


def test_the_gaps_of_a_curve_grow_up_to_a_limit_that_a_slower_training_lowers():
    def gaps(training):
        table = timetable.Timetable(costs={output_sensitivity.name: 1e6}, training=training)
        epochs = []
        for epoch in range(1, 300):
            snapshot = SimpleNamespace(layer=SimpleNamespace(name="layer"), epoch=epoch)
            if table.is_due(output_sensitivity, snapshot, last=False):
                table.note(output_sensitivity, snapshot)
                epochs.append(epoch)
        return np.diff(epochs).tolist()

    assert gaps(2e7) == sorted(gaps(2e7))
    assert (gaps(2e7)[:8], gaps(2e7)[-1]) == ([1] * 8, 10)
    assert set(gaps(2e8)) == {1}


def test_the_case_study_has_a_point_in_each_of_its_epochs():
    data = runs.loader(32, 3, batch_size=32), runs.loader(100, 3, batch_size=100)
    report = fit(HybridClassifier(), loaders=data, max_epochs=30)
    assert all(report.epochs[key] == list(range(1, 31)) for key in ("qos", "edqfs", "eee"))


class Stopping(runs.Classifier):
    """Ends the run itself, which no callback can foresee."""

    def on_train_epoch_end(self):
        self.trainer.should_stop = self.current_epoch == 6


def test_skipping_the_rows_of_earlier_epochs_changes_no_score():
    def scores(*callbacks):
        torch.manual_seed(0)
        data = runs.loader(64, batch_size=16), runs.loader(64, seed=1, batch_size=32)
        monitor = runs.quiet(trials=False)
        runs.trainer(monitor, *callbacks, max_epochs=7).fit(runs.Classifier(), *data)
        return monitor.report.run.scores

    # Any callback of the user's may stop the run, so that each epoch's rows are kept.
    assert scores() == scores(Callback())
    assert scores().training is not None


def test_a_run_that_ends_by_surprise_gets_no_training_score_from_earlier_weights():
    data = runs.loader(64, batch_size=16), runs.loader(64, seed=1, batch_size=32)
    torch.manual_seed(0)
    foreseen = fit(runs.Classifier(), runs.quiet(trials=False), data, max_epochs=7).run.scores
    torch.manual_seed(0)
    sudden = fit(Stopping(), runs.quiet(trials=False), data, max_epochs=50).run.scores
    assert sudden == foreseen.model_copy(update={"training": None})


class Sudden(runs.Classifier):
    """Has learned by epoch 10. Then `change` befalls it, and `end` in epoch 11."""

    def __init__(self, change, end):
        torch.manual_seed(0)
        circuit, inputs = QuantumCircuit(2), ParameterVector("x", 2)
        circuit.ry(inputs[0], 0)
        circuit.ry(inputs[1] + (weight := ParameterVector("w", 1))[0], 1)
        network = EstimatorQNN(
            circuit=circuit, input_params=inputs, weight_params=weight, input_gradients=True
        )
        super().__init__(accelerate(TorchConnector(network)), nn.Linear(2, 2))
        self.change, self.end = change, end

    def on_train_batch_start(self, batch, batch_idx):
        if self.current_epoch == 10:
            self.change(self.before.weight.data)
            self.trainer.should_stop = batch_idx == 7
            if batch_idx == 6 and self.end:
                raise self.end


def sudden_report(change, end=None, validation=None, **options):
    monitor, training = runs.quiet(trials=False), runs.loader(128, batch_size=16)
    trainer = runs.trainer(monitor, max_epochs=50, **options)
    with suppress(SystemExit, KeyboardInterrupt):
        trainer.fit(Sudden(change, end), training, validation or runs.loader(128, 2, 1, 128))
    return monitor.report


@pytest.mark.parametrize("end", [None, KeyboardInterrupt])
def test_a_sudden_end_does_not_hide_a_setback_since_the_last_validation(end):
    healthy = sudden_report(torch.clone, end, check_val_every_n_epoch=10)
    assert healthy.verdict.outcome == "learned"
    ruined = sudden_report(torch.Tensor.zero_, end, check_val_every_n_epoch=10)
    assert (ruined.verdict.outcome, ruined.findings[0].code) == ("partly", "ruined_at_the_end")


def test_a_sudden_end_is_inquired_into_if_the_training_rows_are_validated():
    report = sudden_report(torch.Tensor.zero_, validation=runs.loader(128, batch_size=128))
    assert (report.verdict.outcome, report.run.unscored) == ("not_learned", None)


def test_a_sudden_end_shows_where_values_stopped_being_finite():
    assert sudden_report(lambda weight: weight.fill_(np.nan)).run.non_finite == "front"


def test_an_earlier_validation_of_the_last_epoch_does_not_pass_for_the_final_one(monkeypatch):
    monkeypatch.setattr(layer_watcher, "_HURRIED_COST", 0)
    monkeypatch.setattr(timetable, "_SPACING_COST", 1)
    monkeypatch.setattr(timetable, "_TRAINING_SHARE", 1e-9)

    class Interrupted(runs.Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                raise RuntimeError

    monitor = FeatureSpaceMonitor()
    with pytest.raises(RuntimeError):
        runs.trainer(monitor, val_check_interval=1).fit(Interrupted(), *runs.loaders())
    assert "broke off" in monitor.report.skipped["qos"]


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
