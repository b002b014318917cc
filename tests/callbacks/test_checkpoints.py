"""A resumed run ends with the history of an unbroken one, wherever its checkpoint was taken."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from qmetric_lightning import GradientMonitor, TrainingDynamicsMonitor, load_report
from tests.callbacks import killed_run, runs

VERSION_1 = Path(__file__).with_name("state_version_1.json")


class Resumable(DataLoader):
    """Goes on from the batch after the checkpoint's, as a plain DataLoader does not."""

    def __init__(self):
        super().__init__(runs.loader().dataset, 4)
        self.given = self.skip = 0

    def __iter__(self):
        skip, self.skip = self.skip, 0
        for self.given, batch in list(enumerate(super().__iter__(), 1))[skip:]:
            yield batch

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"] % len(self)


class LogsLate(runs.Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("late", float(self.current_epoch))


def assert_same_history(resumed, unbroken):
    assert resumed.epochs == unbroken.epochs
    for key, values in unbroken.history.items():
        assert resumed.history[key] == pytest.approx(values, rel=1e-9), key
    # Checkpoints hold no rows and no starting weights, so this evidence covers the later steps.
    later = {"scores", "updates", "traced", "signal", "trials", "unscored"}
    assert resumed.run.model_dump(exclude=later) == unbroken.run.model_dump(exclude=later)
    assert resumed.verdict.outcome == unbroken.verdict.outcome
    for name, layer in unbroken.layers.items():
        assert resumed.layers[name].gradient_epochs == layer.gradient_epochs
        torch.testing.assert_close(resumed.layers[name].gradient_rms, layer.gradient_rms)


@pytest.mark.slow
def test_a_run_killed_with_sigkill(pytestconfig):
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    killed = subprocess.run([sys.executable, "-m", killed_run.__name__], env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert load_report(".").run.status == "running"
    assert_same_history(killed_run.fit(ckpt_path="saved.ckpt"), killed_run.fit())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saving", "options", "step"),
    [
        ({}, {}, 8),
        ({}, {"max_epochs": -1, "max_steps": 16}, 8),
        ({}, {"limit_val_batches": 0}, 8),
        ({"save_on_train_epoch_end": False}, {}, 8),
        ({}, {"check_val_every_n_epoch": 2}, 8),
        ({}, {"val_check_interval": 0.5}, 6),
        ({"every_n_train_steps": 3}, {}, 6),
        ({"every_n_train_steps": 4}, {"limit_val_batches": 0}, 8),
    ],
    ids=str,
)
def test_resuming(saving, options, step):
    def fit(ckpt_path=None):
        torch.manual_seed(0)
        monitor = runs.quiet(layers=["quantum"])
        checkpoint = ModelCheckpoint(".", "{step}", save_top_k=-1, **saving)
        trainer = runs.trainer(
            monitor, checkpoint, **{"max_epochs": 4, "enable_checkpointing": True, **options}
        )
        model = LogsLate(nn.Linear(2, 3), outputs=3)
        trainer.fit(model, Resumable(), runs.loader(), ckpt_path=ckpt_path, weights_only=True)
        return monitor.report

    unbroken = fit()
    assert unbroken.epochs["train_loss"] == [1, 2, 3, 4]
    assert_same_history(fit(f"step={step}.ckpt"), unbroken)


@pytest.mark.slow
def test_a_checkpoint_holds_what_the_module_logs_at_the_very_end_of_the_epoch():
    def fit(epochs, ckpt_path=None):
        monitor = TrainingDynamicsMonitor(monitor="late", threshold=1)
        checkpoint = ModelCheckpoint(".", "saved")
        trainer = runs.trainer(monitor, checkpoint, max_epochs=epochs, enable_checkpointing=True)
        trainer.fit(LogsLate(), *runs.loaders(), ckpt_path=ckpt_path)
        return monitor.report

    first = fit(2)
    # With nothing left to train, no training hook runs.
    assert fit(2, "saved.ckpt").metrics == first.metrics
    longer = fit(4, "saved.ckpt")
    assert (longer.history["late"], longer.epochs["tsi"]) == ([0, 1, 2, 3], [4])


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, {"version": 99}, {"version": 1, "report": "{"}])
def test_without_a_usable_state_tei_is_not_guessed(state, caplog):
    trainer = runs.trainer()
    trainer.fit(runs.Classifier(), *runs.loaders())
    trainer.save_checkpoint("saved.ckpt")
    monitor = TrainingDynamicsMonitor()
    if state:
        torch.save(
            torch.load("saved.ckpt") | {"callbacks": {monitor.state_key: state}}, "saved.ckpt"
        )
    trainer = runs.trainer(monitor, max_epochs=4)
    trainer.fit(runs.Classifier(), *runs.loaders(), ckpt_path="saved.ckpt")
    assert monitor.report.epochs["train_loss"] == [3, 4]
    assert "before epoch 3" in monitor.report.skipped["tei"]
    assert ("starts anew" in caplog.text) == bool(state)


@pytest.mark.slow
def test_the_stored_state_of_version_1_still_resumes():
    """The file was written in the middle of the second epoch. It must never be regenerated."""
    trainer = runs.trainer(max_steps=6)
    trainer.fit(runs.Classifier(), *runs.loaders())
    trainer.save_checkpoint("saved.ckpt")
    stored = json.loads(VERSION_1.read_text())
    torch.save(torch.load("saved.ckpt") | {"callbacks": stored}, "saved.ckpt")
    monitor = runs.quiet()
    trainer = runs.trainer(monitor, max_epochs=3)
    trainer.fit(runs.Classifier(), *runs.loaders(), ckpt_path="saved.ckpt")
    earlier = json.loads(stored["QMetric"]["report"])["history"]
    assert monitor.report.skipped == {}
    assert monitor.report.epochs["qgn"] == [1, 2, 3]
    for key in ("qgn", "edqfs", "val_loss", "qce"):
        assert monitor.report.history[key][0] == earlier[key][0]


@pytest.mark.slow
def test_state_and_memory_grow_with_the_epochs_and_not_with_the_steps():
    sizes, tensors = [], []
    monitor = runs.quiet(layers=["quantum"], max_samples=8)

    class Weighs(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx in (255, 639):
                tensors.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
                trainer.save_checkpoint("saved.ckpt")
                sizes.append(len(pickle.dumps(torch.load("saved.ckpt")["callbacks"])))

    trainer = runs.trainer(monitor, Weighs(), max_epochs=1, limit_val_batches=0)
    trainer.fit(runs.Classifier(nn.Linear(2, 1)), runs.loader(640, batch_size=1))
    assert sizes[1] < 1.1 * sizes[0]
    assert tensors[1] < tensors[0] + 100


@pytest.mark.slow
def test_no_input_is_kept_in_a_checkpoint():
    monitor = runs.quiet()
    runs.trainer(monitor, max_steps=6, limit_val_batches=0).fit(runs.Classifier(), runs.loader())
    state = monitor.state_dict()
    assert json.loads(json.dumps(state)) == state
    assert 'projection":[]' in state["report"]
    assert GradientMonitor().state_dict() == {}
