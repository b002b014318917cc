"""Two real processes on the loopback interface."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from qmetric_lightning import Report, load_report
from tests.callbacks import distributed_runs, runs


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    # Lightning sets it when spawning. This has it restored afterwards.
    monkeypatch.setenv("MASTER_PORT", "")
    monkeypatch.delenv("MASTER_PORT")


def assert_equals_one_process(report):
    assert [file.parts[0] for file in Path().glob("even-*/**/qmetric.json")] == ["even-2"]
    assert load_report("even-2/lightning_logs/version_0") == report
    alone = distributed_runs.even(1)
    # The verdict's evidence comes from the first process's rows alone.
    own = {"scores", "updates", "traced", "signal", "trials", "unscored"}
    assert report.run.model_dump(exclude=own) == alone.run.model_dump(exclude=own)
    assert (report.epochs, report.skipped) == (alone.epochs, {})
    assert report.run.epochs == 3
    for key, values in alone.history.items():
        assert report.history[key] == pytest.approx(values, rel=1e-4), key


@pytest.mark.slow
def test_ddp_spawn_fills_the_parents_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert_equals_one_process(distributed_runs.even(2, "ddp_spawn"))
    assert list(tmp_path.glob("qmetric-*")) == []


@pytest.mark.slow
def test_ddp_with_even_uneven_and_failing_processes(pytestconfig):
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    command = [sys.executable, "-m", distributed_runs.__name__]
    subprocess.run(command, env=environment, check=True, timeout=240)
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    reports = {name: Report.model_validate_json(text) for name, text in first.items()}

    assert_equals_one_process(reports["even"])
    assert "returns a tuple" in reports["failing"].skipped["edqfs"]
    assert {"qgn", "tsi"} < set(reports["failing"].metrics)
    for name in ("uneven", "empty"):
        model, (inputs, targets) = runs.Classifier(), runs.data(12, seed=1)
        model.load_state_dict(torch.load(f"{name}-0.pt"))
        expected = runs.reference_metrics(model.quantum, inputs)
        assert runs.only(reports[name].metrics, expected) == pytest.approx(expected)
        loss = torch.binary_cross_entropy_with_logits(model(inputs), targets).mean().item()
        assert reports[name].history["val_loss"][-1] == pytest.approx(loss, rel=1e-5)
