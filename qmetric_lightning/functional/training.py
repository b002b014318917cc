"""What a run's curves say about its stability and speed, and how two runs compare."""

import math
from typing import Literal

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import (
    Values,
    as_real,
    require_count,
    require_share,
    scalar,
    undefined,
)

# Logged values have passed through float32, whatever type they arrive in: 90/100 is 0.89999998.
_LOGGED_ROUNDING = 2 * torch.finfo(torch.float32).eps


def tsi(train_losses: Values, val_losses: Values, tail: float = 0.1) -> Tensor:
    """Training stability index: std of the validation loss over std of the training loss.

    Args:
        train_losses: Shape (epochs,), one for each validated epoch.
        val_losses: Shape (epochs,), for the same epochs.
        tail: The share of the epochs to use, from the end. Rounded up, and at least two.

    Returns:
        A scalar. NaN with fewer than two epochs, or if in the tail a loss is not finite or the
        training loss is constant up to float32 rounding.

    >>> tsi([0.9, 0.4, 0.3], [0.9, 0.6, 0.4])
    tensor(2.0000, dtype=torch.float64)
    """
    require_share(tail, "tail")
    train, val = _as_curve(train_losses, "train_losses"), _as_curve(val_losses, "val_losses")
    if len(train) != len(val):
        raise ValueError(
            f"train_losses and val_losses must cover the same epochs; got {len(train)} and "
            f"{len(val)} values. Keep the training losses of the validated epochs only."
        )
    if len(train) < 2:
        return undefined(train)
    # 0.07 * 100 is a hair above 7, which would round up to 8.
    epochs = max(2, math.ceil(round(tail * len(train), 9)))
    spread, level = torch.std_mean(train[-epochs:])
    if not spread > _LOGGED_ROUNDING * level.abs():
        return undefined(train)
    return val[-epochs:].std() / spread


def tei(
    scores: Values,
    n_parameters: int,
    threshold: float = 0.9,
    mode: Literal["max", "min"] = "max",
    *,
    epochs: Values | None = None,
) -> Tensor:
    """Training efficiency index: the first epoch that reaches the target, per parameter.

    Args:
        scores: Shape (epochs,), usually the validation accuracy. A NaN does not reach the target.
        n_parameters: The number of trainable parameters in the whole model.
        threshold: The target, in the units of `scores`: 90 for accuracies in percent.
        mode: "max" if a score must rise to the target, "min" if it must fall to it.
        epochs: The epoch of each score, counted from 1. By default 1, 2, 3 and so on.

    Returns:
        A scalar. Infinity if the target is never reached; NaN with no score or no parameters.

    >>> tei([0.6, 0.8, 0.9, 0.95], n_parameters=12)
    tensor(0.2500, dtype=torch.float64)
    """
    require_count(n_parameters, "n_parameters")
    if mode not in ("max", "min"):
        raise ValueError(f"mode must be 'max' or 'min'; got {mode!r}")
    if not math.isfinite(threshold):
        raise ValueError(f"threshold must be finite; got {threshold!r}")
    curve = _as_curve(scores, "scores")
    numbers = torch.arange(1, len(curve) + 1) if epochs is None else _as_curve(epochs, "epochs")
    if len(numbers) != len(curve) or not (numbers >= 1).all():
        raise ValueError(
            f"epochs must give the epoch, counted from 1, of each of the {len(curve)} scores; "
            f"got {len(numbers)} values, starting with {numbers[:3].tolist()}"
        )
    if not n_parameters or curve.isnan().all():
        return undefined(curve)
    margins = curve - threshold if mode == "max" else threshold - curve
    reached = numbers.to(curve)[margins >= -_LOGGED_ROUNDING * abs(threshold)]
    return reached.min() / n_parameters if len(reached) else scalar(math.inf, curve)


def rqlsi(hybrid_tsi: Values, classical_tsi: Values) -> Tensor:
    """Relative quantum layer stability index: the hybrid model's TSI over the classical one's.

    Both are scalars, or have one shape, such as (seeds,). 0 over 0 is NaN, and NaN carries through.

    >>> rqlsi(0.5, 2.0)
    tensor(0.2500, dtype=torch.float64)
    """
    return _ratio(hybrid_tsi, classical_tsi, "tsi")


def rqtei(hybrid_tei: Values, classical_tei: Values) -> Tensor:
    """Relative quantum training efficiency index: the hybrid's TEI over the classical one's.

    Both are scalars, or have one shape, such as (seeds,). If neither model reached the target,
    the result is NaN; if only one did, it is 0 or infinity.

    >>> rqtei(float("inf"), 0.02)
    tensor(inf, dtype=torch.float64)
    """
    return _ratio(hybrid_tei, classical_tei, "tei")


def _ratio(hybrid: Values, classical: Values, key: str) -> Tensor:
    above = as_real(hybrid, f"hybrid_{key}").double()
    below = as_real(classical, f"classical_{key}").to(above)
    if above.ndim and below.ndim and above.shape != below.shape:
        raise ValueError(
            f"hybrid_{key} and classical_{key} must have the same shape; "
            f"got {tuple(above.shape)} and {tuple(below.shape)}"
        )
    if (above < 0).any() or (below < 0).any():
        raise ValueError(f"A {key.upper()} cannot be negative; got {hybrid} and {classical}")
    return above / below


def _as_curve(values: Values, name: str) -> Tensor:
    curve = as_real(values, name)
    if curve.ndim != 1:
        raise ValueError(f"{name} must have shape (epochs,); got {tuple(curve.shape)}")
    return curve.double()
