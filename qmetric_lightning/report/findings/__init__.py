"""The rules that turn a record into findings."""

from qmetric_lightning.report.findings.diagnosis import diagnose

__all__ = ["diagnose"]
