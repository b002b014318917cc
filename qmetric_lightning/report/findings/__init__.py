"""The rules that turn a record into a verdict and findings."""

from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.findings.verdict import judge

__all__ = ["diagnose", "judge"]
