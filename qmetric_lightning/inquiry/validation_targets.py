"""Targets that only validation has, as where a known solution checks a physics-informed loss."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from qmetric_lightning.inquiry.rows import Rows, field_key
from qmetric_lightning.task import Task
from qmetric_lightning.task.scoring import as_table

_SAME = 0.02


def with_own_targets(
    validation: Rows | None, training: Rows, logged: Mapping[str, Any]
) -> Rows | None:
    """The validation rows with their targets, if a logged error proves what is compared."""
    if validation is None or training.targets.numel():
        return None
    keys = [key for key in validation.columns if key.startswith(field_key(""))]
    extra = [key for key in keys if key not in training.columns]
    if len(extra) != 1 or (predictions := validation.predictions) is None:
        return None
    targets = validation.columns[extra[0]]
    inputs = validation.joined([key for key in keys if key not in extra])
    if inputs is None or targets.numel() != predictions.numel():
        return None
    truth = as_table(targets)
    errors = as_table(predictions) - truth
    squared = errors.square().mean()
    usual = [squared, squared.sqrt(), errors.abs().mean(), errors.norm() / truth.norm()]
    usual.append(1 - squared / truth.var(correction=0))
    values = [float(v) for v in logged.values() if isinstance(v, Tensor) and v.numel() == 1]
    is_proved = any(abs(value - each) < _SAME * abs(each) for value in values for each in usual)
    if not is_proved or Task.of(targets, predictions).kind != "regression":
        return None
    return replace(validation, inputs=inputs, targets=targets)
