"""Whether a number is fine, worth a look, or only descriptive.

A mark has no threshold of its own. It follows from the verdict and the findings, and so cannot
contradict them: only a model that has learned has numbers that are fine.
"""

import math
from typing import Literal

from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.finding_guide import guide_to

Mark = Literal["fine", "worth a look", "descriptive"]
Tone = Literal["clear", "warning", "failed"]

# Those that a rule checks. No value of the others is good or bad by itself.
_CHECKED = ("qcf", "vee", "qlad_across", "qgn", "bpi", "tei")


def tone_of(report: Record) -> Tone:
    """The verdict's colour: clear only for a run that ended well and has no warning."""
    if report.verdict.outcome == "not_learned":
        return "failed"
    has_warning = any(finding.severity == "warning" for finding in report.findings)
    has_ended = report.run is not None and report.run.status == "finished"
    is_clear = report.verdict.outcome == "learned" and has_ended and not has_warning
    return "clear" if is_clear else "warning"


def findings_about(report: Record, key: str) -> list[Finding]:
    """The findings that bear on a metric, of one layer or of the whole model."""
    base, _, layer = key.partition("/")
    return [
        finding
        for finding in report.findings
        if base in guide_to(finding.code).metrics and (not layer or finding.layer in (layer, None))
    ]


def mark_of(report: Record, key: str) -> Mark:
    base, value = key.partition("/")[0], report.metrics[key]
    is_missed = value == math.inf and report.verdict.has_failed
    if findings_about(report, key) or math.isnan(value) or is_missed:
        return "worth a look"
    # The forecast, where there is one, says what the noise costs.
    is_forecast = base == "qcf" and report.run is not None and report.run.get("forecast")
    is_checked = base in _CHECKED and math.isfinite(value) and not is_forecast
    # A layer with no evidence was seen by no rule.
    is_seen = base == "tei" or all(layer.evidence for layer in report.layers.values())
    return "fine" if is_checked and is_seen and tone_of(report) == "clear" else "descriptive"
