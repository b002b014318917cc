import json
import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmetric_lightning import Report, load_report
from qmetric_lightning.report.storage import save_report
from tests.report.records import record


@pytest.fixture
def saved(tmp_path):
    return save_report(record(name="θ 量子"), tmp_path)


@pytest.mark.slow
@given(value=st.floats(), name=st.text())
def test_any_number_and_name_survive_as_strict_json(tmp_path_factory, value, name):
    report = Report(metrics={name: value}, intervals={name: (value, math.inf)})
    file = save_report(report, tmp_path_factory.getbasetemp() / "any.json")
    json.loads(file.read_bytes(), parse_constant=pytest.fail)
    assert repr(load_report(file)) == repr(report)


def test_a_run_folder_stands_for_its_file(saved):
    assert load_report(saved.parent) == load_report(str(saved)) == record(name="θ 量子")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_are_harmless(saved, encoding):
    clean = load_report(saved)
    saved.write_text(saved.read_text("utf-8"), encoding, newline="\r\n")
    assert load_report(saved) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged or is not JSON"),
        (b'{"format_version": 1, "metr', "damaged or is not JSON"),
        (b"\x80\x04pickle", "damaged or is not JSON"),
        (b"[1, 2]", "not a QMetric report"),
        (b'{"metrics": {}}', "not a QMetric report"),
        (b'{"format_version": 9, "new": 1}', "newer format version 9.*Upgrade"),
        (b'{"format_version": 1, "metrics": {"qgn": "0.5"}}', "at metrics.qgn: .*number"),
        (b'{"format_version": 1, "metrics": {"qgn": true}}', "at metrics.qgn: .*number"),
        (b'{"format_version": 1, "metrics": []}', "at metrics: "),
        (b'{"format_version": 1, "history": {"qgn": [1]}}', "one entry for each value"),
        (b'{"format_version": 1, "layers": {"q": {"pairwise_qmi": [[0, 1]]}}}', "layers.q.*square"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_it_and_the_cause(saved, content, message):
    saved.write_bytes(content)
    with pytest.raises(ValueError, match=rf"qmetric\.json.*{message}"):
        load_report(saved)


def test_a_folder_of_runs_points_to_one(tmp_path):
    with pytest.raises(FileNotFoundError, match="trained with QMetric"):
        load_report(tmp_path)
    save_report(Report(), tmp_path / "version_3" / "qmetric.json")
    with pytest.raises(FileNotFoundError, match="version_3"):
        load_report(tmp_path)


def test_a_failed_write_leaves_the_old_report_and_nothing_else(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_report(Report(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
