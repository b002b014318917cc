"""No run's results are lost or hidden, and nothing private is given away with them."""

import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import backend_context
from torch import nn

from qmetric_lightning import GradientMonitor, QMetric, load_report
from qmetric_lightning.quantities import state_entanglement
from tests.callbacks import runs

pytestmark = pytest.mark.slow


def classical():
    return runs.Classifier(nn.Linear(2, 1))


def test_ctrl_c_in_the_last_measurement(monkeypatch):
    on_disk, measure = [], state_entanglement.pairwise_qmi

    def interrupted_once(snapshot):
        on_disk.append(load_report(".").run.epochs)  # what a kill would leave
        if len(on_disk) == 1:
            raise KeyboardInterrupt
        return measure.compute(snapshot)

    monkeypatch.setattr(
        state_entanglement, "pairwise_qmi", replace(measure, compute=interrupted_once)
    )
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        runs.trainer(runs.quiet(), max_epochs=4).fit(runs.Classifier(), *runs.loaders())
    signal.signal(signal.SIGINT, handler)
    report = load_report(".")
    assert (on_disk[0], report.run.epochs, report.run.status) == (4, 4, "interrupted")
    assert report.epochs["qgn"] == report.epochs["edqfs"] == [1, 2, 3, 4]
    assert "tsi" in report.metrics


@pytest.mark.parametrize("version", [None, "fixed"])
def test_a_second_run_in_one_folder_keeps_the_first_ones_files(version):
    monitors = QMetric(verbose=False), runs.quiet(), runs.quiet()
    for epochs, monitor in enumerate(monitors, 1):
        logger = TensorBoardLogger(".", "", version) if version else False
        runs.trainer(monitor, max_epochs=epochs, logger=logger).fit(classical(), *runs.loaders())
    folder = Path(version or ".")
    assert load_report(folder) == monitors[-1].report
    files = {load_report(file).run.epochs: file for file in folder.glob("*.json")}
    assert [load_report(files[epochs]) for epochs in (1, 2, 3)] == [m.report for m in monitors]
    assert list(folder.glob("*.html")) == [files[1].with_suffix(".html")]


def test_a_resumed_run_replaces_its_own_report_unless_that_got_further():
    def fit(epochs, ckpt_path=None):
        trainer = runs.trainer(runs.quiet(), max_epochs=epochs)
        trainer.fit(classical(), *runs.loaders(), ckpt_path=ckpt_path)
        return trainer

    fit(1).save_checkpoint("first.ckpt")
    fit(4, "first.ckpt")
    assert [load_report(file).run.epochs for file in Path().glob("*.json")] == [4]
    fit(2, "first.ckpt")
    assert sorted(load_report(file).run.epochs for file in Path().glob("*.json")) == [2, 4]


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluating_a_checkpoint_between_two_fits(stage):
    monitor, model = GradientMonitor(), runs.Classifier()
    trainer = runs.trainer(monitor, max_epochs=1)
    for epochs in (1, 2, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model, *runs.loaders())
        trainer.save_checkpoint(f"{epochs}.ckpt")
        getattr(trainer, stage)(model, runs.loader(), ckpt_path="1.ckpt", verbose=False)
    assert monitor.report.epochs["qgn"] == [1, 2, 3]


def test_tensorboard_shows_every_models_hyperparameters_and_its_own_metrics():
    class Registering(runs.Classifier):
        def __init__(self, width):
            super().__init__(nn.Linear(2, 1))
            self.save_hyperparameters()

        def on_train_start(self):
            self.logger.log_hyperparams({"late": {"rate": 2}}, {"hp/best": 0})

    other = classical()
    other.hparams["depth"] = 3
    for model in (Registering(4), other):
        trainer = runs.trainer(runs.quiet(), logger=TensorBoardLogger("logs"))
        trainer.fit(model, *runs.loaders())
        trainer.validate(model, runs.loader(), verbose=False)
        assert "log_hyperparams" not in vars(trainer.logger)
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("logs").Reload()
    provider = data_provider.MultiplexerDataProvider(events, "logs")
    tab, request = (
        backend_context.Context(base_plugin.TBContext(data_provider=provider)),
        RequestContext(),
    )
    shown = tab.experiment_from_metadata(request, "", True, tab.hparams_metadata(request, ""), None)
    names = [info.name for info in shown.hparam_infos]
    assert names[0] == "Model"
    assert set(names) - {"seed"} == {"Model", "qubits", "width", "late/rate", "depth"}
    assert "qmetric-final/val_acc" in [info.name.tag for info in shown.metric_infos[:5]]
    columns = {info.name.tag for info in shown.metric_infos}
    assert {"hp/best", "val_acc", "qmetric/tsi"} < columns
    assert "hp_metric" not in columns
    assert "width: 4" in Path("logs/lightning_logs/version_0/hparams.yaml").read_text()


def test_no_credential_and_no_home_folder_reaches_what_we_write():
    model = classical()
    model.hparams.update(ibm_token="not-a-real-one", data=Path.home() / "digits")
    trainer = runs.trainer(QMetric(verbose=False), logger=True)
    trainer.fit(model, *runs.loaders())
    folder = Path(trainer.log_dir)
    for file in [*folder.glob("qmetric.*"), *folder.glob("events.*")]:
        assert b"not-a-real-one" not in file.read_bytes()
    assert load_report(folder).run.hyperparameters == {"data": str(Path("~", "digits"))}


def test_a_first_release_checkpoint_resumes_with_what_was_then_the_default():
    trainer = runs.trainer(max_steps=6)
    trainer.fit(runs.Classifier(), *runs.loaders())
    trainer.save_checkpoint("saved.ckpt")
    stored = json.loads(Path(__file__).with_name("state_version_1.json").read_text())
    torch.save(torch.load("saved.ckpt") | {"callbacks": stored}, "saved.ckpt")
    monitor = runs.quiet(max_samples=128)
    runs.trainer(monitor, max_epochs=3).fit(
        runs.Classifier(), *runs.loaders(), ckpt_path="saved.ckpt"
    )
    assert (monitor.report.epochs["qgn"], monitor.report.epochs["qce"]) == ([1, 2, 3], [1])
