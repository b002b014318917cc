"""Each example runs as it is, learns its task, and gets no warning."""

import math
import os
import runpy

import pytest


@pytest.fixture
def run(pytestconfig, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `seed_everything` writes to it
    folder = pytestconfig.rootpath / "examples"
    return lambda name: runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")


def assert_healthy(report):
    assert report.metrics["tei"] < math.inf
    assert [finding for finding in report.findings if finding.severity == "warning"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn_front", "dressed_circuit", "pennylane_regressor"])
def test_own_models(run, name):
    report = run(name)["qmetric"].report
    assert_healthy(report)
    assert report.skipped == {}


@pytest.mark.slow
def test_multi_class(run, capsys):
    names = run("multi_class")
    assert_healthy(names["hybrid"])
    assert_healthy(names["classical"])
    assert "rqtei" in capsys.readouterr().out


@pytest.mark.slow
def test_born_machine(run):
    report = run("born_machine")["qmetric"].report
    assert_healthy(report)
    assert set(report.skipped) == {"fmcr", "edqfs", "qlad_across", "qos", "tsi"}


@pytest.mark.slow
def test_plain_torch(run):
    report = run("plain_torch")["run"].report
    assert (report.verdict.outcome, len(report.history["qgn"])) == ("learned", 8)


def test_torchmetrics_only(run):
    values = run("torchmetrics_only")["values"]
    assert values["loss"] < 0.5
    assert all(0 < value < math.inf for value in values.values())


@pytest.mark.slow
def test_qiskit_vqc(run):
    names = run("qiskit_vqc")
    assert names["accuracy"] > 0.85
    assert 0 < names["report"].metrics["eee"] <= 2
