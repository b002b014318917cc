"""A capped, even sample of the rows that pass through a layer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Multiples of this spread evenly over [0, 1), at any length and against any period in the data.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# By default so many rows are kept; of a layer with many outputs fewer, to hold about 64 MiB.
_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 8192, 128, 2**24


class Sample(NamedTuple):
    """Rows in the order of `choose`."""

    positions: Tensor
    """(rows,): each row's place among all that were seen."""
    inputs: Tensor
    """(rows, n_in)"""
    outputs: Tensor
    """(rows, n_out), as the real layer returned them."""
    targets: Tensor
    """(rows,), NaN where the batch shows none."""
    seen: float
    """How many rows these were chosen from."""


class LayerCall(NamedTuple):
    """One forward call's rows, and the weights that it ran with."""

    inputs: Tensor
    outputs: Tensor
    weights: Tensor


def choose(positions: Tensor, count: int, seed: int) -> Tensor:
    """The indices of `count` positions. The first ones, however many, are evenly spread.

    Whether a row is chosen depends on its position alone. So sorted data is covered from end to
    end, every epoch gets the same rows, and choosing from parts and then from their union gives
    what choosing from the whole gives.

    >>> choose(torch.arange(100), 5, seed=0).tolist()
    [0, 89, 34, 68, 13]
    """
    shift = seed * math.sqrt(2) % 1
    return (positions.double() * _GOLDEN_RATIO + shift).frac().argsort()[:count]


def most_rows(max_samples: int | None, columns: int) -> int:
    """How many rows to keep, each with so many inputs and outputs."""
    return max_samples or min(_MOST_ROWS, max(_MOST_VALUES // max(columns, 1), _FEWEST_ROWS))


def merge(samples: Sequence[Sample], max_samples: int | None, seed: int) -> Sample:
    """One sample, from samples of different rows."""
    *parts, seen = zip(*samples, strict=True)
    positions, inputs, outputs, targets = map(torch.cat, parts)
    count = most_rows(max_samples, inputs.shape[1] + outputs.shape[1])
    chosen = choose(positions, count, seed)
    return Sample(positions[chosen], inputs[chosen], outputs[chosen], targets[chosen], sum(seen))
