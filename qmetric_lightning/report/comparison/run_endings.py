"""How a run ended, and the final values that it recorded."""

import math
from typing import Literal

from qmetric_lightning.report.record import Record

Ending = Literal["finished", "failed", "unfinished"]
"""A failed run crashed or diverged. An unfinished one was interrupted, killed, or still runs."""


def ending_of(report: Record) -> Ending:
    status = report.run and report.run.status
    if status == "failed" or _has_diverged(report):
        return "failed"
    return "finished" if status == "finished" else "unfinished"


def final_value(report: Record, key: str) -> float | None:
    """That of a metric, a loss or the score, which may be NaN. None if the run has none."""
    if key in report.metrics:
        return report.metrics[key]
    # An earlier epoch's value must not stand in for a metric that was skipped in the end.
    history = [] if key in report.skipped else report.history.get(key)
    return history[-1] if history else None


def _has_diverged(report: Record) -> bool:
    """The score cannot tell: outputs that are NaN still pick a class, and so have an accuracy."""
    train, val = (report.history.get(key, []) for key in ("train_loss", "val_loss"))
    is_train_lost = bool(train) and not math.isfinite(train[-1])
    if not val or (train and report.epochs["val_loss"][-1] < report.epochs["train_loss"][-1]):
        return is_train_lost
    # One skipped step spoils an epoch's training loss, and one bad row every validation loss.
    is_new = len(val) == 1 or not train or any(map(math.isfinite, val))
    return not math.isfinite(val[-1]) if is_train_lost else math.isnan(val[-1]) and is_new
