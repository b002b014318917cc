"""Files that earlier releases wrote must go on opening. Add files here; never change one."""

import json
import math
from pathlib import Path

import pytest

from qmetric_lightning import load_report
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.html import render_html
from qmetric_lightning.report.record import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_the_papers_protocol_opens(version):
    file = STORED / f"version-{version}.json"
    report = load_report(file)
    assert report.history["qgn"] == json.loads(file.read_bytes())["history"]["qgn"]
    assert report.metrics["qlr"] == pytest.approx(21 / 33)
    assert report.metrics["tei"] == math.inf
    assert [finding.code for finding in diagnose(report) if not finding.cause] == ["encoding_wraps"]
    assert render_html(report).count("<figure>") >= 9
