import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_hidden_failure(request, caplog):
    """The monitors contain their own faults, which must not let a test pass."""
    caplog.set_level(logging.DEBUG, "qmetric_lightning")
    yield
    if "failing" not in request.fixturenames:
        faults = [
            record
            for record in caplog.get_records("call")
            if record.name == "qmetric_lightning"
            and (record.exc_info or "could not" in record.getMessage())
        ]
        assert not faults, logging.Formatter().format(faults[0])


@pytest.fixture
def failing():
    """For a test that makes a measurement fail on purpose."""


@pytest.fixture(autouse=True)
def no_trials(request, monkeypatch):
    """Most runs here are too short to learn, and each would spend a second on finding out why."""
    if request.path.name != "test_diagnosis.py":
        monkeypatch.setattr("qmetric_lightning.inquiry.trials.Trials.run", lambda *_, **__: None)
