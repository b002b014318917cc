"""The scores that `troubleshoot` states are those that a user measures on the returned model."""

import lightning as L
import pennylane as qml
import pytest
import torch
from qiskit.primitives import StatevectorEstimator
from qiskit_aer.noise import NoiseModel, depolarizing_error
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F

from qmetric_lightning import accelerate, troubleshoot
from qmetric_lightning.experiments.remedies import Anatomy, propose
from qmetric_lightning.experiments.trial_log import TrialLog
from qmetric_lightning.experiments.workbench import Workbench
from tests.experiments.user_modules import Plain, connector, loaders

pytestmark = pytest.mark.slow


class FlipsLabels(Plain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), 1 - batch[1])


class ScalesInTrainingOnly(Plain):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] / 100), batch[1])


class ForgetsATarget(Plain):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[1][:, 0])

    validation_step = training_step


class ScalesInAHook(Plain):
    def on_after_batch_transfer(self, batch, index):
        return batch[0] / 100, batch[1]


class ScalingData(L.LightningDataModule):
    on_after_batch_transfer = ScalesInAHook.on_after_batch_transfer

    def train_dataloader(self):
        return loaders(100)[0]

    def val_dataloader(self):
        return loaders(100)[1]


def measured(model, loader):
    x, y = (torch.cat(parts) for parts in zip(*loader, strict=True))
    outputs = model.eval()(x).detach()
    return r2_score(y, outputs) if y.ndim > 1 else balanced_accuracy_score(y, outputs.argmax(1))


@pytest.mark.parametrize(
    ("kind", "data", "code"),
    [
        (FlipsLabels, loaders(), "faulty_loss"),
        (ForgetsATarget, loaders(label=lambda x: x.clone()), "faulty_loss"),
        (Plain, (loaders()[0], loaders(scale=255)[1]), "validation_scale"),
    ],
)
def test_a_module_that_fits_its_training_loss_may_still_need_mending(kind, data, code):
    result = troubleshoot(kind(), *data, max_epochs=12, max_trials=3)
    assert [change.code for change in result.changes] == [code]
    assert (score := measured(result.model, data[1])) > 0.8
    assert f"The returned model's is {score:.3g}." in result.summary


def test_validation_rows_are_scored_as_the_validation_step_prepares_them():
    train, val = loaders(100)
    bench = Workbench(ScalesInTrainingOnly(), train, val, max_epochs=8)
    trained = bench.fit(bench.model)
    assert bench.score(trained) == pytest.approx(measured(trained, val))
    assert measured(trained, loaders()[1]) > bench.score(trained) + 0.2


@pytest.mark.parametrize(
    ("kind", "data"), [(ScalesInAHook, loaders(100)), (Plain, [ScalingData()])]
)
def test_batches_go_through_the_hooks_that_prepare_them(kind, data):
    bench = Workbench(kind(), *data, max_epochs=12)
    trained = bench.fit(bench.model)
    assert bench.score(trained) == pytest.approx(measured(trained, loaders()[1]))
    assert bench.score(trained) > 0.85


@pytest.mark.parametrize(("rows", "is_confirmed"), [(14, True), (2, False)])
def test_training_rows_back_up_a_gain_on_few_validation_rows(rows, is_confirmed):
    train, val = loaders()
    x, y = next(iter(val))
    few = torch.cat([(y == each).nonzero()[: rows // 2, 0] for each in (0, 1)] * 2)[:rows]
    few = few.repeat(2) if rows == 2 else few
    bench = Workbench(Plain(lr=1e-6), train, [(x[few], y[few])], max_epochs=12)
    log = TrialLog(bench, lambda: None)
    log.changes = propose(Anatomy(bench, log.run().model))
    (faster,) = (change for change in log.changes if change.setting == ("learning_rate", 0.1))
    assert log.beats_control(log.on_all_seeds([faster])) == is_confirmed


def test_layers_that_look_alike_get_a_remedy_together():
    class Patches(Plain):
        def __init__(self):
            super().__init__()
            self.quantum, self.head = nn.ModuleList([connector(), connector()]), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(torch.cat([layer(x) for layer in self.quantum], 1))

    result = troubleshoot(Patches(), *loaders(100), max_epochs=12, max_trials=6)
    assert "each quantum layer" in result.changes[0].action
    assert all(f"self.quantum[{index}]" in result.code for index in (0, 1))


def test_what_the_trials_cannot_repeat_is_said():
    class Meddler(L.Callback):
        pass

    class Watched(Plain):
        def configure_callbacks(self):
            return [Meddler()]

    module, data = accelerate(Watched()), loaders(label=lambda x: (x[:, 0] > 0.5).long())
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module, *data)
    notes = " ".join(troubleshoot(module, *data, max_epochs=10, max_trials=1).notes)
    assert "Meddler" in notes
    assert "has been trained" in notes


def test_layers_in_a_plain_list_send_no_job_and_are_mended():
    class Refusing(StatevectorEstimator):
        def run(self, *args, **kwargs):
            raise AssertionError("a job was sent")

    class Listed(Plain):
        def __init__(self):
            super().__init__()
            self.layers = [connector(estimator=Refusing(), default_precision=0), self.head]
            self.scale = nn.Parameter(torch.ones(()))
            del self.quantum, self.head

        def forward(self, x):
            return self.scale * self.layers[1](self.layers[0](x))

    module, (train, val) = Listed(), loaders()
    before = module.layers[1].weight.clone()
    result = troubleshoot(module, train, val, max_epochs=12, max_trials=3)
    assert "self.layers = torch.nn.ModuleList(self.layers)" in result.code
    assert measured(result.model, val) > 0.85
    assert torch.equal(module.layers[1].weight, before)


@pytest.mark.parametrize("is_masked", [True, False])
def test_rows_without_a_target_are_not_scored(is_masked):
    class Gaps(Plain):
        def training_step(self, batch, batch_idx):
            known = ~batch[1].isnan() if is_masked else ...
            return F.mse_loss(self(batch[0])[known], batch[1][known])

        validation_step = training_step

    def label(x):
        return x[:, :1].index_fill(0, torch.arange(0, len(x), 4), torch.nan)

    result = troubleshoot(Gaps(outputs=1), *loaders(label=label), max_epochs=20, max_trials=3)
    assert [change.code for change in result.changes] == ["faulty_loss"] * (not is_masked)
    assert measured(result.model, loaders(label=lambda x: x[:, :1])[1]) > 0.9


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_accelerated_qnode_keeps_its_noise_or_that_is_said(is_whole):
    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(angles):
        qml.RY(angles[0], 0)
        qml.CNOT([0, 1])
        return qml.expval(qml.Z(0))

    class Energy(L.LightningModule):
        def __init__(self):
            super().__init__()
            noise = NoiseModel()
            noise.add_all_qubit_quantum_error(depolarizing_error(0.6, 2), ["cx"])
            self.circuit = accelerate(circuit, noise=noise)
            self.angles = nn.Parameter(torch.ones(1 if is_whole else 2))

        def training_step(self, batch, batch_idx):
            return self.circuit(self.angles if is_whole else 2 * self.angles[:1])

        configure_optimizers, lr = Plain.configure_optimizers, 0.1

    result = troubleshoot(Energy(), [torch.zeros(1)] * 10, max_epochs=10, max_trials=1)
    assert result.trials[0].check == pytest.approx(0.4 if is_whole else 1, abs=0.01)
    assert any("leave out the device's noise" in note for note in result.notes) != is_whole
    assert not result.summary.startswith("Nothing to mend.")


def test_a_model_is_not_called_mended_while_its_data_hold_it_back():
    def label(x):
        return (x[:, 0] + 0.6 * x[:, 1] > 0.8).long()

    mirrored = loaders(label=label, row=lambda x, y: (torch.stack([x[0], 1 - x[1]]), y))[1]
    result = troubleshoot(
        Plain(lr=1e-6), loaders(label=label)[0], mirrored, max_epochs=12, max_trials=6
    )
    assert result.findings[0].stage == "data"
    assert result.summary.startswith("Improved")
