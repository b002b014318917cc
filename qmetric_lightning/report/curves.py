"""What a run's curves say about its progress. No test here depends on the loss's scale."""

import math
from statistics import fmean

from qmetric_lightning.report.record import Record

# Random features under a trained head commonly halve a loss; a fifth takes real learning.
LEARNED_LOSS_RATIO = 0.2


def finite_curve(report: Record, key: str) -> dict[int, float]:
    """The finite values of one curve, by epoch."""
    points = zip(report.epochs.get(key, []), report.history.get(key, []), strict=False)
    return {epoch: value for epoch, value in points if math.isfinite(value)}


def is_running(report: Record) -> bool:
    """Whether more epochs may follow."""
    return report.run is not None and report.run.status == "running"


def has_learned(report: Record) -> bool:
    """Whether the model ends at its target score, or with a small part of its first loss."""
    run = report.run
    if run and run.score_key and run.score_threshold is not None:
        scores = list(finite_curve(report, run.score_key).values())
        sign = 1 if run.score_mode == "max" else -1
        if scores:
            return sign * scores[-1] >= sign * run.score_threshold
    curve = finite_curve(report, "val_loss") or finite_curve(report, "train_loss")
    losses = list(curve.values())
    return bool(losses) and 0 <= losses[-1] < LEARNED_LOSS_RATIO * losses[0]


def recent_fall(losses: list[float], least_epochs: int) -> float:
    """How far the loss fell within the later half of the run, or its last `least_epochs`.

    The early epochs are left out, because a classical head lowers the loss there on its own.
    """
    window = losses[-max(least_epochs, len(losses) // 2) :]
    half = len(window) // 2
    return fmean(window[:half]) - fmean(window[-half:])
