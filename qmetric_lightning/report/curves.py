"""What a run's curves say about its progress. No test here depends on the loss's scale."""

import math
from statistics import fmean

from qmetric_lightning.report.record import Record


def finite_curve(report: Record, key: str) -> dict[int, float]:
    """The finite values of one curve, by epoch."""
    points = zip(report.epochs.get(key, []), report.history.get(key, []), strict=False)
    return {epoch: value for epoch, value in points if math.isfinite(value)}


def is_running(report: Record) -> bool:
    """Whether more epochs may follow."""
    return report.run is not None and report.run.status == "running"


def recent_fall(losses: list[float], least_epochs: int) -> float:
    """How far the loss fell within the later half of the run, or its last `least_epochs`.

    The early epochs are left out, because a classical head lowers the loss there on its own.
    """
    window = losses[-max(least_epochs, len(losses) // 2) :]
    half = len(window) // 2
    return fmean(window[:half]) - fmean(window[-half:])
