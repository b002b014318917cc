"""A capped, even sample of the rows that pass through a layer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Multiples of this spread evenly over [0, 1), at any length and against any period in the data.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Sample(NamedTuple):
    """Rows in the order in which a single process would meet them."""

    positions: Tensor
    """(rows,): each row's place among all that were seen."""
    inputs: Tensor
    """(rows, n_in)"""
    outputs: Tensor
    """(rows, n_out), as the real layer returned them."""
    targets: Tensor
    """(rows,), NaN where the batch shows none."""


class Call(NamedTuple):
    """One forward call's rows, and the weights that it ran with."""

    inputs: Tensor
    outputs: Tensor
    weights: Tensor


def choose(positions: Tensor, count: int, seed: int) -> Tensor:
    """The indices of `count` positions, in order of position.

    Whether a row is chosen depends on its position alone. So sorted data is covered from end to
    end, every epoch gets the same rows, and choosing from parts and then from their union gives
    what choosing from the whole gives.

    >>> choose(torch.arange(100), 5, seed=0).tolist()
    [0, 13, 34, 68, 89]
    """
    if len(positions) <= count:
        return positions.argsort()
    shift = seed * math.sqrt(2) % 1
    chosen = (positions.double() * _GOLDEN_RATIO + shift).frac().topk(count, largest=False).indices
    return chosen[positions[chosen].argsort()]


def merge(samples: Sequence[Sample], count: int, seed: int) -> Sample:
    """One sample of at most `count` rows, from samples of different rows."""
    if len(samples) == 1 and len(samples[0].positions) <= count:
        return samples[0]
    columns = [torch.cat(parts) for parts in zip(*samples, strict=True)]
    chosen = choose(columns[0], count, seed)
    return Sample(*(column[chosen] for column in columns))
