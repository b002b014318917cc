"""The intervals' coverage and the tests' false alarms, by simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from qmetric_lightning import functional
from qmetric_lightning.report.comparison import seed_statistics
from qmetric_lightning.report.comparison.score_interval import mean_interval, standing
from qmetric_lightning.report.comparison.seed_statistics import RunValues, direction

# Each turns a standard normal value into a run's, and keeps the order.
KINDS = {
    "skewed": np.exp,
    "accuracy at its ceiling": lambda z: np.minimum(0.99 + 0.02 * z, 1).round(2),
    "epochs, some infinite": lambda z: np.where(z > 0.6, np.inf, np.ceil(4 * np.exp(z / 2))),
}


def sides(random, kind, runs, shared, gain=0.0):
    """Two columns with `shared` seeds in common. A seed explains 80% of the variance."""
    seeds = np.array([range(runs), range(runs - shared, 2 * runs - shared)])
    z = 0.8**0.5 * random.normal(size=2 * runs)[seeds] + 0.2**0.5 * random.normal(size=(2, runs))
    z[0] += gain
    return [RunValues(KINDS[kind](each), own.tolist()) for each, own in zip(z, seeds, strict=True)]


def at_most(share, events):
    """Whether the events are no evidence that their chance exceeds `share`."""
    return stats.binom.sf(sum(events) - 1, len(events), share) > 0.005


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("runs", "shared"), [(5, 5), (8, 8), (16, 16), (10, 6), (10, 3), (6, 0)])
def test_equal_models_rarely_differ(kind, runs, shared):
    random = np.random.default_rng(0)
    alarms = [direction(*sides(random, kind, runs, shared)) != 0 for _ in range(400)]
    assert at_most(1 / 16 if shared == 5 else 0.05, alarms)


@pytest.mark.slow
def test_pairing_finds_a_gain_that_the_seeds_hide():
    random = np.random.default_rng(0)
    paired, unpaired = (
        np.mean([direction(*sides(random, "skewed", 10, shared, 0.7)) == 1 for _ in range(200)])
        for shared in (10, 0)
    )
    assert paired > 0.75 > 0.4 > unpaired


def test_the_paired_test_is_scipys_on_ranks():
    random = np.random.default_rng(1)
    for _ in range(10):
        own, other = sides(random, "epochs, some infinite", 8, 8, 0.7)
        ranks = stats.rankdata(own.pairs_with(other)).reshape(2, -1)
        test = stats.permutation_test([ranks[0] - ranks[1]], np.sum, permutation_type="samples")
        assert direction(own, other) == np.sign(test.statistic) * (test.pvalue <= 0.05)


def test_repeated_and_missing_seeds_form_no_pair():
    values = list(range(8))
    own, other = RunValues(values, [0, 0, None, 3, 4, 5, 6, 7]), RunValues(values, values)
    assert own.pairs_with(other).tolist() == [[3, 4, 5, 6, 7]] * 2


@pytest.mark.parametrize("runs", [5, 6, 7, 9, 10, 17, 40])
def test_a_medians_interval_is_the_narrowest_that_covers(runs):
    cell = RunValues(range(runs)).summary()
    assert cell.low + cell.high == runs - 1
    missed, missed_if_narrower = 2 * stats.binom.cdf([cell.low, cell.low + 1], runs, 0.5)
    assert missed <= (1 / 16 if runs == 5 else 0.05) + 1e-12 < missed_if_narrower


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("runs", "shared"), [(5, 5), (7, 7), (10, 10), (10, 6), (7, 0)])
def test_intervals_hold_the_true_median_and_ratio(kind, runs, shared, monkeypatch):
    monkeypatch.setattr(seed_statistics, "RESAMPLES", 500)
    random, medians, ratios = np.random.default_rng(0), [], []
    above, below = KINDS[kind](np.array([0.3, 0.0]))
    for _ in range(250):
        own, other = sides(random, kind, runs, shared, gain=0.3)
        medians.append(not (cell := own.summary()).low <= above <= cell.high)
        if not isinstance(cell := own.ratio_to(other, functional.rqtei), float):
            ratios.append(not cell.low <= above / below <= cell.high)
    assert at_most(1 / 16 if runs == 5 else 0.05, medians)
    assert at_most(0.05, ratios)


def right_rows(random, seeds, rows, skill, wobble):
    """(2, seeds, rows) for two models. Rows are hard for both, for one of them, or for one run."""
    ease = 0.8 * random.normal(size=rows) + 0.6 * random.normal(size=(2, 1, rows))
    luck = wobble * (random.normal(size=(2, seeds, 1)) + random.normal(size=(2, seeds, rows)))
    truth = stats.norm.cdf(np.array(skill) / math.hypot(1, wobble, wobble))
    return 1.0 * (np.reshape(skill, (2, 1, 1)) + ease + luck > 0), truth[0] - truth[1]


@pytest.mark.slow
@pytest.mark.parametrize("skill", [(1, 1), (1, 1.3), (2, 3)])
@pytest.mark.parametrize(("seeds", "wobble"), [(10, 0), (10, 0.3), (3, 0.3)])
@pytest.mark.parametrize("drawn_from", [None, 500])
def test_a_change_in_accuracy_is_covered(skill, seeds, wobble, drawn_from):
    random, misses, false_sames = np.random.default_rng(0), [], []
    for _ in range(300):
        right, truth = right_rows(random, seeds, drawn_from or 100, skill, wobble)
        changes = right[0] - right[1]
        if drawn_from:
            changes = random.permuted(changes, axis=1)[:, :100]
        cell = mean_interval(changes, are_counts=True, drawn_from=drawn_from)
        misses.append(not cell.low <= truth <= cell.high)
        false_sames.append(standing(cell, 0.02) == "same" and abs(truth) > 0.02)
    assert at_most(0.05, misses)
    assert at_most(0.025, false_sames)


def test_one_row_is_no_difference_and_few_rows_show_no_sameness():
    changes = np.zeros((10, 60))
    assert standing(mean_interval(changes, are_counts=True), 0.02) == "unclear"
    assert standing(mean_interval(np.zeros((10, 200)), are_counts=True), 0.02) == "same"
    changes[:, 0] = 1
    assert standing(mean_interval(changes, are_counts=True), 0.01) == "unclear"


def test_without_variation_between_rows_it_is_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 10))
    cell = mean_interval(np.tile(first - second, (50, 1)).T, are_counts=False)
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert (cell.low, cell.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("runs", [7, 10, 13])
def test_an_unpaired_ratio_to_a_steady_baseline_is_covered(runs):
    places = np.arange(1.0, runs + 1)
    cell = RunValues(places).ratio_to(RunValues([1.0] * runs), functional.rqtei)
    draws = np.sort(np.random.default_rng(0).normal(size=(4000, runs)))
    low, high = (np.quantile(draws, (end - 1) / (runs - 1), 1) for end in (cell.low, cell.high))
    assert at_most(0.05, (low > 0) | (high < 0))
