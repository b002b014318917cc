"""TSI and TEI on scripted curves, under every validation schedule."""

import math
from statistics import stdev

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics.classification import BinaryAccuracy

from qmetric_lightning import TrainingDynamicsMonitor
from tests.callbacks import runs

TRAIN = [0.9, 0.7, 0.6, 0.45, 0.42, 0.3]
VAL = [1.0, 0.85, 0.8, 0.5, 0.55, 0.2]
ACCURACY = [0.5, 0.8, 0.9, 0.85, 0.95, 0.97]
# Ten rows in batches of four: the short last batch tells a mean over rows from one over batches.
MEAN_INPUT = runs.data(10)[0].mean().item()


class Scripted(LightningModule):
    """Five parameters. An epoch's mean training loss is TRAIN[epoch] + MEAN_INPUT."""

    def __init__(self, loss_key="val_loss", score_key="val_acc", unit=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(5))
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.loss_key, self.score_key, self.unit = loss_key, score_key, unit

    def training_step(self, batch, batch_idx):
        return 0 * self.weight.sum() + TRAIN[self.current_epoch] + batch[0].mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        off = 50.0 * (self.trainer.sanity_checking + dataloader_idx)
        self.log(self.loss_key, VAL[self.current_epoch] + off)
        self.log(self.score_key, self.unit * ACCURACY[self.current_epoch] + off)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(model, *callbacks, monitor=None, validation=True, **options):
    monitor = monitor or TrainingDynamicsMonitor()
    validation = runs.loader(4) if validation is True else validation
    trainer = runs.trainer(monitor, *callbacks, **{"max_epochs": 6, **options})
    trainer.fit(model, runs.loader(10), validation)
    return monitor.report


def assert_curves(report, epochs=range(6), trained=6):
    assert report.history["train_loss"] == pytest.approx([t + MEAN_INPUT for t in TRAIN[:trained]])
    assert report.history["val_loss"] == pytest.approx([VAL[epoch] for epoch in epochs])
    assert report.epochs["val_loss"] == [epoch + 1 for epoch in epochs]
    tsi = stdev(VAL[e] for e in epochs[-2:]) / stdev(TRAIN[e] for e in epochs[-2:])
    first = next(epoch + 1 for epoch in epochs if ACCURACY[epoch] >= 0.9)
    assert report.metrics == pytest.approx({"tsi": tsi, "tei": first / 5}, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({}, range(6)),
        ({"check_val_every_n_epoch": 2}, [1, 3, 5]),
        ({"val_check_interval": 1}, range(6)),
        ({"val_check_interval": 0.7}, range(6)),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, [1, 3, 4]),
        ({"accumulate_grad_batches": 2}, range(6)),
    ],
    ids=str,
)
def test_validation_schedules(options, epochs, device):
    assert_curves(fit(Scripted(), accelerator=device, devices=1, **options), epochs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [("val/loss", "val/accuracy"), ("valid_loss", "val_accuracy"), ("Loss/val", "acc_val")]
)
def test_usual_keys_are_found(keys):
    report = fit(Scripted(*keys))
    assert_curves(report)
    assert report.history[report.run.score_key] == pytest.approx(ACCURACY)


def test_keys_can_be_set():
    monitor = TrainingDynamicsMonitor(val_loss="nll", monitor="f1")
    assert_curves(fit(Scripted("nll", "f1"), monitor=monitor))


def test_several_loaders_mean_the_first_unless_one_is_named():
    validation = [runs.loader(4), runs.loader(4)]
    assert_curves(fit(Scripted(), validation=validation))
    monitor = TrainingDynamicsMonitor(monitor="val_acc/dataloader_idx_1")
    assert fit(Scripted(), monitor=monitor, validation=validation).metrics["tei"] == 1 / 5


def test_an_accuracy_in_percent_does_not_pass_at_once():
    report = fit(Scripted(unit=100))
    assert_curves(report)
    assert report.run.score_threshold == 90


def test_a_falling_score_and_a_longer_tail():
    monitor = TrainingDynamicsMonitor(monitor="val_loss", threshold=0.5, mode="min", tail=0.5)
    expected = {"tsi": stdev(VAL[3:]) / stdev(TRAIN[3:]), "tei": 4 / 5}
    assert fit(Scripted(), monitor=monitor).metrics == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end"])
def test_values_logged_in_the_modules_own_epoch_end_hook(hook):
    class Late(Scripted):
        def validation_step(self, batch, batch_idx):
            pass

    def log_late(self):
        self.log_dict(
            {"val_loss": VAL[self.current_epoch], "val_acc": ACCURACY[self.current_epoch]}
        )

    setattr(Late, hook, log_late)
    assert_curves(fit(Late()))


def test_a_torchmetrics_score():
    class WithMetric(Scripted):
        def __init__(self):
            super().__init__()
            self.accuracy = BinaryAccuracy()

        def validation_step(self, batch, batch_idx):
            self.accuracy.update(torch.arange(4) < self.current_epoch, torch.ones(4))
            self.log("val_acc", self.accuracy)

    report = fit(WithMetric())
    assert report.history["val_acc"] == [0, 0.25, 0.5, 0.75, 1, 1]
    assert report.metrics == {"tei": 1}


@pytest.mark.slow
@pytest.mark.parametrize("levels", [(True, False), (False, True), (True, True)], ids=str)
@pytest.mark.parametrize("key", ["train_loss", "mine"])
def test_a_logged_training_loss_is_the_epochs_mean_not_the_last_batchs(key, levels):
    class Penalised(Scripted):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log(key, loss, on_step=levels[0], on_epoch=levels[1])
            return loss + self.current_epoch**2

    monitor = TrainingDynamicsMonitor(train_loss="mine" if key == "mine" else None)
    assert_curves(fit(Penalised(), monitor=monitor))


def test_manual_optimization_that_returns_nothing():
    class Manual(Scripted):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    model = Manual()
    model.automatic_optimization = False
    assert_curves(fit(model))


def test_lbfgs_gives_the_loss_before_the_step():
    class Bowl(Scripted):
        def training_step(self, batch, batch_idx):
            self.log("train_loss", loss := (self.weight - 1).square().sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.LBFGS([self.weight])

    assert fit(Bowl(), max_steps=1).history["train_loss"] == [5]


def test_a_score_from_training_needs_no_validation():
    class Energy(Scripted):
        def training_step(self, batch, batch_idx):
            self.log("energy", loss := super().training_step(batch, batch_idx))
            return loss

    monitor = TrainingDynamicsMonitor(monitor="energy", threshold=MEAN_INPUT + 0.5, mode="min")
    report = fit(Energy(), monitor=monitor, validation=None, limit_val_batches=0)
    assert report.metrics == {"tei": 4 / 5}
    assert report.skipped == {"tsi": "No validation ran."}


def test_iterable_data():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*runs.data(10), strict=True)

    monitor = TrainingDynamicsMonitor()
    stream = DataLoader(Stream(), 4)
    runs.trainer(monitor, max_epochs=6).fit(Scripted(), stream, stream)
    assert_curves(monitor.report)


def test_early_stopping_and_max_steps():
    report = fit(Scripted(), EarlyStopping("val_loss", patience=1))
    assert_curves(report, range(5), trained=5)
    report = fit(Scripted(), max_steps=4)
    assert (report.epochs["train_loss"], report.epochs["val_loss"]) == ([1, 2], [1])
    assert report.metrics == {"tei": math.inf}
    assert "two validated epochs" in report.skipped["tsi"]


def test_a_missing_key_is_said_once_and_early_with_the_keys_that_exist(caplog):
    class Check(Callback):
        def on_train_end(self, trainer, module):
            assert caplog.text.count("'val_ac' was never logged") == 1

    monitor = TrainingDynamicsMonitor(monitor="val_ac")
    runs.trainer(Check(), monitor, max_epochs=4).fit(Scripted(), runs.loader(), runs.loader())
    assert "val_loss, val_acc" in monitor.report.skipped["tei"]
    assert caplog.text.count("val_ac'") == 1


def test_a_nan_loss_stays_in_the_history_and_leaves_tsi_undefined():
    class Diverges(Scripted):
        def training_step(self, batch, batch_idx):
            factor = math.nan if self.current_epoch == 5 else 1
            return factor * super().training_step(batch, batch_idx)

    report = fit(Diverges())
    assert math.isnan(report.history["train_loss"][-1])
    assert report.run.non_finite_loss_steps == 3
    assert "tsi" in report.skipped
