"""Runs that diverged, crashed, did not finish or lack a value never flatter their model."""

import csv
from itertools import product
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, Trainer, seed_everything
from matplotlib.figure import Figure
from qmetric_lightning.models import HybridClassifier
from scipy.stats import mannwhitneyu
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import QMetric, compare
from qmetric_lightning.report.comparison.comparison_charts import _draw_curves, _draw_runs
from qmetric_lightning.report.comparison.groups import load_groups
from qmetric_lightning.report.comparison.run_endings import ending_of
from qmetric_lightning.report.comparison.seed_statistics import direction, rank_test
from tests.report.comparison_runs import report_of, seeds_of


def spoil(report, how):
    if how == "diverged":  # and still has an accuracy
        report.history["val_loss"][-1] = nan
    elif how == "nan score":
        report.history["val_acc"][-1] = nan
    elif how == "no score":
        del report.history["val_acc"]
    else:
        report.run.status = how


def sides(how, lost, runs=12):
    """The hybrid wins wherever it has a result."""
    hybrid = seeds_of("Hybrid", accuracy=np.linspace(0.97, 0.99, runs))
    for report in hybrid[runs - lost :]:
        spoil(report, how)
    return hybrid, seeds_of("Classical", accuracy=np.linspace(0.90, 0.92, runs))


@pytest.mark.parametrize(
    ("how", "first", "reason", "row"),
    [
        ("diverged", "Classical", "diverged or crashed", "Diverged or crashed"),
        ("failed", "Classical", "diverged or crashed", "Diverged or crashed"),
        ("nan score", "Classical", "gave no final val_acc", "Lack a value"),
        ("no score", "Neither is called ahead", "gave no final val_acc", "Lack a value"),
        ("interrupted", "Neither is called ahead", "did not finish", "Did not finish"),
        ("running", "Neither is called ahead", "did not finish", "Did not finish"),
    ],
)
def test_the_survivors_do_not_speak_for_a_model(how, first, reason, row):
    comparison = compare(*sides(how, lost=3, runs=5))
    text = " ".join(comparison.standing)
    assert text.startswith(first) or f"{first} leads Hybrid" in text
    assert f"Hybrid: 3 of 5 runs {reason}, which counts as the worst" in text
    assert "better beyond noise in val_acc" not in " ".join(comparison.notes)
    rows = {own[0]: own for own in csv.reader(comparison.render("csv").splitlines())}
    assert (rows["Final val_acc"][1], rows[row][1]) == ("-inf", "3")


def test_a_model_whose_every_run_diverged_is_behind():
    comparison = compare(*sides("diverged", lost=6, runs=6))
    assert comparison.standing[0].startswith("Classical is ahead of Hybrid in val_acc (medians")
    assert "wins 6 and loses 0" in comparison.standing[1]
    assert comparison.metrics == {"rqlsi": inf, "rqtei": inf}
    both = seeds_of("Hybrid", accuracy=[nan]), seeds_of("Classical", accuracy=[nan])
    assert compare(*both).standing[0].startswith("Neither is called ahead")


def test_a_lead_that_no_ending_could_overturn_stands():
    assert "beyond noise" in compare(*sides("running", lost=1)).standing[0]


def test_an_unfinished_run_alone_shows_its_values_and_is_not_ranked():
    comparison = compare(report_of(accuracy=0.99, status="running"), report_of("Classical"))
    assert ["Final val_acc", 0.99, 0.95] in comparison.table().rows
    assert comparison.standing[0].startswith("Neither is called ahead")


def test_failed_runs_count_even_without_a_partner():
    hybrid, classical = sides("diverged", lost=7)
    comparison = compare(hybrid, classical[:5])
    own, other = (group.sample("val_acc") for group in comparison.groups)
    expected = mannwhitneyu([0] * 7 + [*np.linspace(0.97, 0.99, 12)[:5]], other.values).pvalue
    assert rank_test(own, other) == (0, pytest.approx(expected))


def test_a_baselines_unknown_results_do_not_flatter_the_ratio():
    def rated(tsi):
        return compare(seeds_of("Hybrid", tsi=[2] * 3), seeds_of("Classical", tsi=tsi))

    assert rated([1, 4, None]).intervals["rqlsi"] == (0, inf)
    assert "too many runs of Classical" in rated([1, None, None]).skipped["rqlsi"]


@pytest.mark.slow
@given(st.lists(st.sampled_from([0.8, 0.95, 0.97, 0.99]), min_size=10, max_size=10), st.booleans())
def test_a_verdict_holds_however_the_unfinished_runs_end(scores, is_paired):
    def found(first, second, status):
        hybrid = seeds_of("Hybrid", accuracy=[first, *scores])
        classical = seeds_of("Classical", accuracy=[*np.linspace(0.6, 0.9, 10), second])
        hybrid[0].run.status = classical[-1].run.status = status
        for report in classical:
            report.run.seed += 0 if is_paired else 100
        return direction(*(g.sample("val_acc") for g in compare(hybrid, classical).groups))

    if claimed := found(1.0, 0.0, "running"):
        assert {found(*ends, "finished") for ends in product((0.0, 1.0), repeat=2)} == {claimed}


@pytest.mark.parametrize(
    ("train", "val", "ending"),
    [
        ([1, nan], [1, nan], "failed"),
        ([1, 1], [1, nan], "failed"),
        ([1, inf], [1, inf], "failed"),
        ([1, nan], [1], "failed"),
        ([1, nan], [], "failed"),
        ([nan, 1], [nan, 1], "finished"),
        ([1, nan], [1, 1], "finished"),
        ([1, 1], [nan, nan], "finished"),
        ([1, 1], [1, inf], "finished"),
    ],
)
def test_what_counts_as_diverged(train, val, ending):
    report = report_of()
    for key, curve in (("train_loss", train), ("val_loss", val)):
        report.history[key], report.epochs[key] = curve, [1, 2][: len(curve)]
    assert ending_of(report) == ending


def test_the_charts_show_the_lost_runs():
    groups = compare(*sides("nan score", lost=1, runs=3)).groups
    curves, dots = Figure().subplots(2)
    _draw_curves(groups, "val_acc", curves)
    assert curves.lines[0].get_xydata().tolist() == [[1, 0.5], [2, 0.97]]
    assert [2, curves.get_ylim()[0]] in curves.collections[0].get_paths()[0].vertices.tolist()
    _draw_runs(groups, "val_acc", "", dots)
    bar, cross, _ = dots.lines
    assert (bar.get_xdata()[0], cross.get_marker(), [*cross.get_xdata()]) == (0.97, "x", [0])


class Mishap(Callback):
    def __init__(self, kind):
        self.kind = kind

    def on_train_epoch_start(self, trainer, module):
        if self.kind == "crash":
            raise FloatingPointError
        if self.kind == "diverge" and trainer.current_epoch == 1:
            for weight in module.parameters():
                weight.data.fill_(nan)


@pytest.mark.slow
def test_real_runs_that_crash_or_diverge_stay_in_their_column():
    rows = DataLoader(TensorDataset(torch.linspace(0, 1, 24).view(8, 3), torch.arange(8) % 2), 8)
    for seed, kind in enumerate(["crash", "diverge", None]):
        seed_everything(seed)
        callbacks = [QMetric(verbose=False, html=False, trials=False), Mishap(kind)]
        trainer = Trainer(max_epochs=2, callbacks=callbacks, enable_progress_bar=False)
        try:
            trainer.fit(HybridClassifier(), rows, rows)
        except FloatingPointError:
            assert kind == "crash"
    (group,) = load_groups([Path("lightning_logs")])
    assert [*map(ending_of, group.reports)] == ["failed", "failed", "finished"]
    comparison = compare(group.reports, report_of("Classical", accuracy=0.1))
    assert comparison.standing[0].startswith("Classical is ahead")
    for form in ("html", "latex"):
        assert "2 of 3 runs diverged or crashed" in comparison.render(form)
