"""The scores that `troubleshoot` states are those that a user measures on the returned model."""

import lightning as L
import pytest
import torch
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
