"""Medians over seeds, and tests between two columns, that stay valid with ties and infinities."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np
from scipy import stats

from qmetric_lightning.report.tables import IntervalCell

RESAMPLES = 10_000
TAIL = 0.025
MIN_RUNS = 5
"""With fewer runs, even the whole range misses the true median at least one time in eight."""
# With fewer, resampled pairs that hold ties miss the true ratio up to 8% of the time.
_MIN_RESAMPLED_PAIRS = 7


class RunValues:
    """One quantity's values over runs. Runs of two columns that have one seed form a pair.

    Args:
        extremes: If some runs' results are unknown: the values with those at their worst, and at
            their best. A claim must hold for both.
    """

    def __init__(
        self,
        values: Sequence[float],
        seeds: Sequence[int | None] = (),
        extremes: Sequence["RunValues"] = (),
    ) -> None:
        self.is_open = bool(extremes)
        self.at_worst, self.at_best = extremes or (self, self)
        # Sorted, so that the order in which runs are named does not move an interval.
        self.values = np.sort(np.asarray(values, dtype=float))
        self.median = float(np.median(self.values))
        counts = Counter(seeds)
        self._by_seed = {
            seed: value
            for seed, value in zip(seeds, values, strict=False)
            if seed is not None and counts[seed] == 1
        }

    def summary(self) -> float | IntervalCell:
        """The median with its 95% interval, or with the range of a few runs; one has neither.

        The ends are the runs that enclose the median of any distribution that often. The
        bootstrap's would miss it one time in eight with seven runs.
        """
        if (runs := len(self.values)) == 1:
            return self.median
        outside = max(int(stats.binom.ppf(TAIL, runs, 0.5)) - 1, 0)
        low, high = self.values[[outside, -1 - outside]].tolist()
        return IntervalCell(self.median, low, high, "range" if runs < MIN_RUNS else "95%")

    def pairs_with(self, baseline: "RunValues") -> np.ndarray | None:
        """Both sides' values, `(2, seeds)`. None unless the other runs may be left out.

        They may not if too few seeds match, or if one of them failed and so is infinite.
        """
        seeds = sorted(self._by_seed.keys() & baseline._by_seed.keys())
        if len(seeds) < max(MIN_RUNS, min(len(self.values), len(baseline.values)) / 2):
            return None
        pairs = np.array([[side._by_seed[seed] for seed in seeds] for side in (self, baseline)])
        failures = np.isinf([*self.values, *baseline.values]).sum()
        return pairs if np.isinf(pairs).sum() == failures else None

    def extremes_against(self, baseline: "RunValues") -> list[tuple["RunValues", "RunValues"]]:
        """Both sides, in the cases that are least and most in this one's favour."""
        if not (self.is_open or baseline.is_open):
            return [(self, baseline)]
        return [(self.at_worst, baseline.at_best), (self.at_best, baseline.at_worst)]

    def ratio_to(self, baseline: "RunValues", formula: Callable[..., Any]) -> float | IntervalCell:
        """`formula` of the two medians. With few runs, its range is over all pairs of runs."""
        value = formula(self.median, baseline.median).item()
        runs = min(len(self.values), len(baseline.values))
        if runs == 1 or math.isnan(value):
            return value
        cases = self.extremes_against(baseline)
        ends = [end for above, below in cases for end in above._ratio_ends(below, formula, runs)]
        return IntervalCell(value, min(ends), max(ends), "range" if runs < MIN_RUNS else "95%")

    def _ratio_ends(
        self, baseline: "RunValues", formula: Callable[..., Any], runs: int
    ) -> tuple[float, float]:
        if runs < MIN_RUNS:
            return _ends(formula(*np.meshgrid(self.values, baseline.values)).numpy(), 0)
        pairs = self.pairs_with(baseline)
        total = len(self.values) + len(baseline.values)
        if pairs is not None and pairs.size == total and runs >= _MIN_RESAMPLED_PAIRS:
            medians = _resampled_medians(pairs[0], 0), _resampled_medians(pairs[1], 0)
        else:
            medians = _resampled_medians(self.values, 0), _resampled_medians(baseline.values, 1)
        # Few runs vary less than their population; this is Hesterberg's allowance for it.
        tail = stats.norm.cdf(stats.t.ppf(TAIL, runs - 1) * math.sqrt(runs / (runs - 1)))
        return _ends(formula(*medians).numpy(), tail)


def direction(sample: RunValues, baseline: RunValues) -> int:
    """1 if the sample's values are higher beyond noise, -1 if they are lower, and else 0."""
    return rank_test(sample, baseline)[0]


def rank_test(sample: RunValues, baseline: RunValues) -> tuple[int, float]:
    """The `direction`, and the chance that equal models differ as much.

    The test is on ranks, so that one run that failed cannot hide what all the others show. If the
    models are alike, each pair's difference could as well have had the other sign.
    """
    found, chances = zip(*starmap(_test_ranks, sample.extremes_against(baseline)), strict=True)
    return found[0] if len(set(found)) == 1 else 0, 1.0 if {-1, 1} <= {*found} else max(chances)


def _test_ranks(sample: RunValues, baseline: RunValues) -> tuple[int, float]:
    if (pairs := sample.pairs_with(baseline)) is None:
        test = stats.mannwhitneyu(sample.values, baseline.values)
        lead = test.statistic - len(sample.values) * len(baseline.values) / 2
        return int(np.sign(lead)) if test.pvalue <= 2 * TAIL else 0, float(test.pvalue)
    differences = np.subtract(*stats.rankdata(pairs).reshape(2, -1))
    chance = np.mean(np.abs(_signs(len(differences)) @ differences) >= abs(differences.sum()))
    # Five pairs can show no more than five wins, which chance gives one time in 16.
    level = max(2 * TAIL, 2 * 0.5 ** len(differences))
    return int(np.sign(differences.sum())) if chance <= level else 0, float(chance)


@cache
def _signs(pairs: int) -> np.ndarray:
    """Every way to give the pairs a sign, or a seeded sample of the ways."""
    if 2**pairs > RESAMPLES:
        return np.random.default_rng(0).choice([-1.0, 1.0], (RESAMPLES, pairs))
    return 1.0 - 2 * (np.arange(2**pairs)[:, None] >> np.arange(pairs) & 1)


def _resampled_medians(values: np.ndarray, seed: int) -> np.ndarray:
    return np.median(np.random.default_rng(seed).choice(values, (RESAMPLES, len(values))), axis=1)


def _ends(values: np.ndarray, tail: float) -> tuple[float, float]:
    """The least and the greatest of the values, after a share `tail` is cut from each end.

    The ends are order statistics, since interpolating next to an infinity gives NaN. A NaN is a
    ratio such as ∞/∞, which could be anything from 0 up, so it widens both ends.
    """
    undefined = np.isnan(values)
    low = np.quantile(np.where(undefined, 0.0, values), tail, method="lower")
    high = np.quantile(np.where(undefined, np.inf, values), 1 - tail, method="higher")
    return float(low), float(high)
