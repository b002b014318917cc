"""Where a run begins and ends, and what other callbacks see of it."""

import os
import signal
from collections import UserDict

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from qiskit.circuit.library import real_amplitudes
from torch import nn

from qmetric_lightning import (
    CircuitMonitor,
    FeatureSpaceMonitor,
    GradientMonitor,
    QMetric,
    load_report,
)
from tests.callbacks import runs


@pytest.mark.parametrize(
    "argument",
    [
        {"features": "states"},
        {"mode": "up"},
        {"mode": "max", "monitor": "val_loss"},
        {"mode": "max", "monitor": "val/RMSE"},
        {"threshold": float("nan")},
        {"threshold": "0.9"},
        {"tail": 10},
        {"variance_threshold": 95},
        {"epsilon": 0},
        {"max_samples": 1},
        {"seed": -1},
        {"memory_budget": "2GB"},
        {"layers": [nn.Identity()]},
        {"subsystem": 0},
        {"monitor": 3},
        {"noise": 0.01},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_by_name(argument):
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} must"):
        QMetric(**argument)


@pytest.mark.parametrize(
    ("monitor", "message"),
    [(GradientMonitor(layers=["qnn"]), "'quantum'"), (CircuitMonitor(subsystem=[2]), "0 to 1")],
)
def test_an_argument_that_does_not_fit_the_model_fails_before_training(monitor, message):
    trainer = runs.trainer(monitor)
    with pytest.raises(ValueError, match=message):
        trainer.fit(runs.Classifier(), *runs.loaders())
    assert trainer.global_step == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "raised", "status"),
    [(KeyboardInterrupt, SystemExit, "interrupted"), (RuntimeError, RuntimeError, "failed")],
)
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_start"])
def test_the_report_so_far_is_saved_when_the_run_breaks_off(error, raised, status, hook, capsys):
    def fail(self, trainer, module, batch, batch_idx, *loader):
        if trainer.current_epoch == 2 and batch_idx == 1:
            raise error

    model, handler = runs.Classifier(), signal.getsignal(signal.SIGINT)
    trainer = runs.trainer(QMetric(html=False), type("Fails", (Callback,), {hook: fail})())
    trainer.fit_loop.max_epochs = 5
    with pytest.raises(raised):
        trainer.fit(model, *runs.loaders())
    signal.signal(signal.SIGINT, handler)  # Lightning ignores Ctrl-C after the first.
    report = load_report(".")
    assert (report.run.status, report.run.epochs) == (status, 2)
    assert (report.epochs["qgn"], report.epochs["edqfs"]) == ([1, 2, 3], [1, 2])
    assert set(runs.SINGLE_RUN_KEYS) < set(report.metrics)
    assert "EDQFS" in capsys.readouterr().out
    assert "forward" not in vars(model.quantum)


def test_a_second_fit_goes_on_with_the_same_trainer_and_starts_anew_with_another():
    monitor, model = GradientMonitor(), runs.Classifier()
    trainer = runs.trainer(monitor)
    trainer.fit(model, *runs.loaders())
    first = monitor.report
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, *runs.loaders())
    assert (monitor.report.epochs["qgn"], first.epochs["qgn"]) == ([1, 2, 3], [1, 2])
    assert monitor.report.history["qgn"][:2] == first.history["qgn"]
    runs.trainer(monitor, max_epochs=1).fit(model, *runs.loaders())
    assert (monitor.report.epochs["qgn"], monitor.report.run.steps) == ([1], 4)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_alone(stage):
    monitor, model = runs.quiet(), runs.Classifier()
    getattr(runs.trainer(monitor), stage)(model, runs.loader(12), verbose=False)
    expected = runs.reference_metrics(model.quantum, runs.data(12)[0])
    assert runs.only(monitor.report.metrics, expected) == pytest.approx(expected)
    assert set(monitor.report.skipped) == {"qgn", "bpi", "tsi", "tei"}
    # This takes a backward pass, which inference mode would forbid.
    assert monitor.report.layers["quantum"].evidence[0].sensitivity > 0
    assert load_report(".") == monitor.report


@pytest.mark.slow
def test_evaluation_never_replaces_the_report_of_a_fit():
    monitor, model = runs.quiet(), runs.Classifier()
    trainer = runs.trainer(monitor)
    trainer.validate(model, runs.loader(), verbose=False)
    trainer.fit(model, *runs.loaders())
    trained = monitor.report.model_copy(deep=True)
    assert trained.epochs["edqfs"] == [1, 2]
    trainer.test(model, runs.loader(), verbose=False)
    trainer.predict(model, [runs.data()[0]])
    runs.trainer(runs.quiet()).test(model, runs.loader(), verbose=False)
    assert load_report(".") == monitor.report == trained
    assert load_report("qmetric-test.json").run.epochs == 0


def test_fast_dev_run_measures_and_writes_nothing(tmp_path):
    monitor = QMetric()
    runs.trainer(monitor, fast_dev_run=True, logger=True).fit(runs.Classifier(), *runs.loaders())
    assert set(monitor.report.skipped) == {"tsi"}
    assert list(tmp_path.iterdir()) == []


def test_the_learning_rate_finders_trial_steps_are_not_recorded():
    model, monitor = runs.Classifier(), GradientMonitor()
    model.lr = 0.1
    trainer = runs.trainer(monitor)
    Tuner(trainer).lr_find(model, *runs.loaders(), num_training=25)
    trainer.fit(model, *runs.loaders())
    assert (monitor.report.epochs["qgn"], monitor.report.run.steps) == ([1, 2], 8)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["qgn", "edqfs"])
@pytest.mark.parametrize("options", [{}, {"check_val_every_n_epoch": 2}], ids=str)
def test_early_stopping_and_checkpoints_can_monitor_our_values(key, options):
    monitor = GradientMonitor() if key == "qgn" else FeatureSpaceMonitor()
    stopping = EarlyStopping(f"qmetric/{key}", min_delta=100, patience=2)
    checkpoint = ModelCheckpoint(monitor=f"qmetric/{key}", mode="max")
    options = {"max_epochs": 20, "enable_checkpointing": True, **options}
    runs.trainer(stopping, checkpoint, monitor, **options).fit(runs.Classifier(), *runs.loaders())
    every = options.get("check_val_every_n_epoch", 1)
    assert monitor.report.run.epochs == 3 * every
    history = dict(zip(monitor.report.epochs[key], monitor.report.history[key], strict=True))
    assert checkpoint.best_model_score == max(history[every * check] for check in (1, 2, 3))


def test_two_monitors_of_a_kind_keep_their_own_state_and_tags():
    monitors = GradientMonitor(layers=["quantum"]), GradientMonitor(layers=["head"])
    trainer = runs.trainer(*monitors)
    trainer.fit(runs.Classifier(), *runs.loaders())
    assert trainer.callback_metrics["qmetric/qgn"] == monitors[0].report.metrics["qgn"]
    assert trainer.callback_metrics["qmetric2/qgn"] == monitors[1].report.metrics["qgn"]
    assert monitors[0].state_key != monitors[1].state_key
    assert QMetric().state_key == QMetric(verbose=False, memory_budget=1).state_key == "QMetric"


@pytest.mark.slow
def test_the_pytorch_lightning_namespace():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.quantum = runs.connector()

        def forward(self, inputs):
            return self.quantum(inputs).squeeze(-1)

        training_step = runs.Classifier.training_step
        validation_step = runs.Classifier.validation_step
        configure_optimizers = runs.Classifier.configure_optimizers

    monitor = runs.quiet()
    options = runs.QUIET | {"logger": True, "enable_checkpointing": True, "max_epochs": 2}
    pytorch_lightning.Trainer(callbacks=[monitor], **options).fit(Old(), *runs.loaders())
    assert monitor.report.skipped == {}
    assert load_report("lightning_logs/version_0") == monitor.report
    assert "qmetric/circuit/text_summary" in runs.events().Tags()["tensors"]


def test_hyperparameters_that_are_not_plain_are_left_out():
    class WithCircuit(runs.Classifier):
        def __init__(self, circuit, sizes, rate):
            super().__init__()
            self.save_hyperparameters(logger=False)

    monitor = GradientMonitor()
    runs.trainer(monitor).fit(WithCircuit(real_amplitudes(2), (1, 2), 0.5), *runs.loaders())
    assert monitor.report.run.hyperparameters == {"sizes": [1, 2], "rate": 0.5}


class Config(UserDict):
    def __getitem__(self, key):
        return os.environ[self.data[key]]


def test_a_config_value_that_cannot_be_resolved_does_not_end_the_run():
    model, monitor = runs.Classifier(), GradientMonitor()
    model.hparams["config"] = Config(folder="NO_SUCH_VARIABLE")
    runs.trainer(monitor, max_epochs=1).fit(model, runs.loader())
    assert monitor.report.run.hyperparameters == {"config": {}}


@pytest.mark.slow
def test_layers_that_are_built_late():
    class Late(runs.Classifier):
        def configure_model(self):
            self.quantum, self.head = runs.connector(), nn.LazyLinear(1)

    monitor = runs.quiet()
    runs.trainer(monitor, num_sanity_val_steps=0).fit(Late(nn.Identity()), *runs.loaders())
    assert (monitor.report.skipped, monitor.report.run.trainable_parameters) == ({}, 6)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "epochs"), [(1e-9, 5), (1, 8)])
def test_stop_on_plateau(factor, epochs):
    class Flat(runs.Classifier):
        def training_step(self, batch, batch_idx):
            return 1 + factor * self.quantum(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    monitor = runs.quiet(stop_on_plateau=True)
    runs.trainer(monitor, max_epochs=8, limit_val_batches=0).fit(Flat(), runs.loader())
    assert monitor.report.run.epochs == epochs
    codes = [finding.code for finding in monitor.report.findings]
    assert ("barren_plateau" in codes) == (epochs == 5)
