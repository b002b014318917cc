"""What reaches the loggers, the terminal and the log folder."""

import csv
import json
import re
from pathlib import Path

import fsspec
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import metadata
from torch import nn

from qmetric_lightning import QMetric, load_report
from tests.callbacks import runs


class Tuned(runs.Classifier):
    def __init__(self, rate=0.5):
        super().__init__(before=nn.Linear(2, 2))
        self.save_hyperparameters()


@pytest.mark.slow
def test_a_default_run_fills_tensorboard_the_terminal_and_the_folder(capsys):
    printed = []

    class Reads(Callback):
        def on_train_epoch_end(self, trainer, module):
            printed.append(capsys.readouterr().out)

    monitor = QMetric()
    runs.trainer(monitor, Reads(), logger=True, max_epochs=3).fit(Tuned(), *runs.loaders())
    report, events, folder = monitor.report, runs.events(), Path("lightning_logs/version_0")

    assert [text.count("gradient_blocked") for text in printed] == [1, 0, 0]
    summary = capsys.readouterr().out
    assert all(word in summary for word in ("EDQFS", "gradient_blocked", "qmetric.html"))

    assert load_report(folder) == report
    json.loads((folder / "qmetric.json").read_text(), parse_constant=pytest.fail)
    assert report.settings["seed"] == 0
    assert {"torch", "qiskit"} < set(report.versions)
    assert "gradient_blocked" in (folder / "qmetric.html").read_text()

    for key in runs.SINGLE_RUN_KEYS:
        points = [(event.step, event.value) for event in events.Scalars(f"qmetric/{key}")]
        assert [step for step, _ in points] == [4 * epoch - 1 for epoch in report.epochs[key]]
        assert [value for _, value in points] == pytest.approx(report.history[key])
    assert len(events.Scalars("qmetric/bpi_step")) == 12
    assert {"qmetric/loss", "qmetric/pairwise_qmi"} < set(events.Tags()["images"])

    def text(tag):
        return events.Tensors(tag)[-1].tensor_proto.string_val[0]

    drawing = text("qmetric/circuit/text_summary").decode().splitlines()
    assert drawing == [f"    {line}" for line in report.layers["quantum"].drawing.splitlines()]
    assert b"input_gradients=True" in text("qmetric/findings/text_summary")
    layout = Layout.FromString(text("custom_scalars__config__"))
    assert [group.closed for group in layout.category] == [False, True, True, True]
    tags = events.Tags()["scalars"]
    opening = [chart.multiline.tag[0] for chart in layout.category[0].chart]
    shown = [{tag for tag in tags if re.match(pattern, tag)} for pattern in opening]
    assert shown == [{"val_loss"}, {"val_acc"}, {"qmetric/qgn"}]

    hparams = events.PluginTagToContent("hparams")
    assert metadata.EXPERIMENT_TAG not in hparams
    start = metadata.parse_session_start_info_plugin_data(hparams[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["rate"].number_value == 0.5
    assert start.hparams["Model"].string_value == "Tuned"


@pytest.mark.slow
def test_quiet_and_without_a_logger(capsys, tmp_path):
    runs.trainer(runs.quiet()).fit(Tuned(), *runs.loaders())
    assert capsys.readouterr().out == ""
    assert [file.name for file in tmp_path.iterdir()] == ["qmetric.json"]


@pytest.mark.slow
def test_several_loggers_all_get_the_values_and_one_the_report(tmp_path):
    monitor, loggers = runs.quiet(), [CSVLogger("table"), TensorBoardLogger("board")]
    runs.trainer(monitor, logger=loggers).fit(runs.Classifier(), *runs.loaders())
    with open("table/lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for key in ("qgn", "tsi"):
        column = [float(row[f"qmetric/{key}"]) for row in rows if row[f"qmetric/{key}"]]
        assert column == monitor.report.history[key]
        assert len(runs.points(runs.events(), f"qmetric/{key}")) == len(column)
    ours = [row for row in rows if any(v for key, v in row.items() if key.startswith("qmetric"))]
    assert all(int(row["epoch"]) == int(row["step"]) // 4 for row in ours)
    assert [file.parts[0] for file in Path().rglob("qmetric.json")] == ["table"]


@pytest.mark.slow
def test_mlflow_gets_the_values_and_each_run_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    pytest.importorskip("mlflow")
    monitor, logger = runs.quiet(), MLFlowLogger(tracking_uri=f"file:{tmp_path}/store")
    runs.trainer(monitor, logger=logger).fit(runs.Classifier(), *runs.loaders())
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    assert {key: logged[f"qmetric/{key}"] for key in monitor.report.metrics} == pytest.approx(
        monitor.report.metrics
    )
    assert load_report(tmp_path / "store" / logger.experiment_id / logger.run_id) == monitor.report


@pytest.mark.slow
def test_a_log_folder_on_a_remote_store(tmp_path):
    root = f"memory://{tmp_path.name}"
    runs.trainer(runs.quiet(), default_root_dir=root).fit(runs.Classifier(), *runs.loaders())
    with fsspec.open(f"{root}/qmetric.json") as file:
        assert json.load(file)["run"]["status"] == "finished"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_run_that_goes_by_steps_has_a_point_for_each_validation():
    options = {"max_steps": 12, "val_check_interval": 3, "check_val_every_n_epoch": None}
    trainer = runs.trainer(runs.quiet(), logger=True, **options)
    trainer.fit(runs.Classifier(), runs.loader(100), runs.loader())
    events = runs.events()
    assert list(runs.points(events, "qmetric/edqfs")) == list(runs.points(events, "val_loss"))
