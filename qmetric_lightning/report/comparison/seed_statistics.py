"""Medians over seeds, with bootstrap intervals that stay valid when values are infinite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qmetric_lightning.report.tables import IntervalCell

RESAMPLES = 10_000
TAIL = 0.025
MIN_RUNS = 5
"""With fewer runs, even the whole range misses the true median at least one time in eight."""


class RunValues:
    """One quantity's values over runs.

    `resampled` holds bootstrap medians. `as_baseline` holds a second set, which is independent
    of every sample's first.
    """

    def __init__(self, values: Sequence[float]) -> None:
        # Sorted, so that the order in which runs are named does not move an interval.
        self.values = np.sort(np.asarray(values, dtype=float))
        self.median = float(np.median(self.values))
        size = (RESAMPLES, len(self.values))
        self.resampled, self.as_baseline = (
            np.median(np.random.default_rng(seed).choice(self.values, size), axis=1)
            for seed in (0, 1)
        )

    def summary(self) -> float | IntervalCell:
        """The median with its 95% interval, or with the range of a few runs; one has neither."""
        if len(self.values) == 1:
            return self.median
        if len(self.values) < MIN_RUNS:
            return IntervalCell(self.median, *_ends(self.values, 0), "range")
        return IntervalCell(self.median, *_ends(self.resampled, TAIL))

    def ratio_to(self, baseline: "RunValues", formula: Callable[..., Any]) -> float | IntervalCell:
        """`formula` of the two medians. With few runs, its range is over all pairs of runs."""
        value = formula(self.median, baseline.median).item()
        runs = min(len(self.values), len(baseline.values))
        if runs == 1 or math.isnan(value):
            return value
        if runs < MIN_RUNS:
            pairs = formula(*np.meshgrid(self.values, baseline.values)).numpy()
            return IntervalCell(value, *_ends(pairs, 0), "range")
        resampled = formula(self.resampled, baseline.as_baseline).numpy()
        return IntervalCell(value, *_ends(resampled, TAIL))


def _ends(values: np.ndarray, tail: float) -> tuple[float, float]:
    """The least and the greatest of the values, after a share `tail` is cut from each end.

    The ends are order statistics, since interpolating next to an infinity gives NaN. A NaN is a
    ratio such as ∞/∞, which could be anything from 0 up, so it widens both ends.
    """
    undefined = np.isnan(values)
    low = np.quantile(np.where(undefined, 0.0, values), tail, method="lower")
    high = np.quantile(np.where(undefined, np.inf, values), 1 - tail, method="higher")
    return float(low), float(high)


def differ(sample: RunValues, baseline: RunValues) -> bool:
    """Whether the 95% interval of the medians' difference leaves out zero."""
    above = np.mean(sample.resampled > baseline.as_baseline)
    below = np.mean(sample.resampled < baseline.as_baseline)
    return bool(max(above, below) > 1 - TAIL)
