"""Medians over seeds, with bootstrap intervals that stay valid when values are infinite."""

from collections.abc import Sequence

import numpy as np

from qmetric_lightning.report.tables import Estimate

RESAMPLES = 10_000
TAIL = 0.025
MIN_RUNS = 5
"""With fewer runs, even the whole range misses the true median at least one time in eight."""


class Sample:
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

    def summary(self) -> float | Estimate:
        """The median with its 95% interval; a single run has no interval."""
        if len(self.values) == 1:
            return self.median
        return Estimate(self.median, *interval(self.resampled))


def interval(resampled: np.ndarray) -> tuple[float, float]:
    """The central 95% of the resampled values.

    The ends are order statistics, since interpolating next to an infinity gives NaN. A NaN is a
    ratio such as ∞/∞, which could be anything from 0 up, so it widens both ends.
    """
    undefined = np.isnan(resampled)
    low = np.quantile(np.where(undefined, 0.0, resampled), TAIL, method="lower")
    high = np.quantile(np.where(undefined, np.inf, resampled), 1 - TAIL, method="higher")
    return float(low), float(high)


def differ(sample: Sample, baseline: Sample) -> bool:
    """Whether the 95% interval of the medians' difference leaves out zero."""
    above = np.mean(sample.resampled > baseline.as_baseline)
    below = np.mean(sample.resampled < baseline.as_baseline)
    return bool(max(above, below) > 1 - TAIL)
