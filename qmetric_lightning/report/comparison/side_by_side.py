"""Runs side by side: medians over seeds, and a hybrid model's ratios to a classical one."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from statistics import median_low
from typing import cast

from qmetric_lightning import functional
from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.comparison.comparison_charts import draw_comparison
from qmetric_lightning.report.comparison.groups import (
    RunGroup,
    differing_settings,
    labelled,
    setup_table,
    told_apart,
)
from qmetric_lightning.report.comparison.notes import (
    fairness_notes,
    interval_notes,
    noise_notes,
    outcome_notes,
)
from qmetric_lightning.report.comparison.seed_statistics import RunValues
from qmetric_lightning.report.comparison.who_is_ahead import who_is_ahead
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Cell, IntervalCell, Table, with_error
from qmetric_lightning.report.views.formatting import is_blind, target_of
from qmetric_lightning.report.views.picture import Picture

_RATIOS = {"rqlsi": ("tsi", functional.rqlsi), "rqtei": ("tei", functional.rqtei)}
_LOSSES = {"val_loss": "validation loss", "train_loss": "training loss"}


def compare(
    hybrid: Report | Sequence[Report],
    classical: Report | Sequence[Report],
    *,
    labels: Sequence[str] | None = None,
) -> "Comparison":
    """Compare a hybrid model with a baseline, from one report each or one for each seed.

    The result's `metrics` has `rqlsi` and `rqtei`, each a ratio of medians over the seeds.
    `labels` names the two columns. By default they are "Hybrid" and "Classical", or if both models
    are of one kind, their classes and whatever tells them apart.
    """
    groups = [_group("hybrid", hybrid), _group("classical", classical)]
    if groups[1].is_hybrid and not groups[0].is_hybrid:
        raise ValueError(
            "Only the second argument has quantum layers. Call compare(hybrid, classical)."
        )
    if labels is not None:
        groups = labelled(groups, labels)
    elif groups[0].is_hybrid == groups[1].is_hybrid:
        groups = told_apart([replace(group, label=group.runs[0].model) for group in groups])
        if groups[0].label == groups[1].label:
            groups[1] = replace(groups[1], label=f"{groups[1].label} (baseline)")
    return Comparison(groups, ratios={0: 1})


class Comparison(Result):
    """Columns of runs, each judged against a baseline.

    Args:
        groups: The columns.
        ratios: The columns that get RQLSI and r-QTEI, each with its baseline. By default every
            hybrid column, with the classical one whose settings are closest. The remaining
            columns are judged against the first of them.

    Attributes:
        metrics: `rqlsi` and `rqtei` of the first column that has them.
        intervals: Their 95% intervals; with fewer than five runs on a side, their ranges.
        skipped: Why either is undefined, if it is.
        standing: Who is ahead, by how much and how surely, in sentences.
        notes: What to know before trusting the numbers.
    """

    title = "Comparison"

    def __init__(self, groups: Sequence[RunGroup], ratios: Mapping[int, int] | None = None) -> None:
        self.groups = groups
        rated = _closest_classical(groups) if ratios is None else ratios
        unrated = [index for index in range(len(groups)) if index not in rated]
        self._baselines = dict(rated) | dict.fromkeys(unrated[1:], unrated[0])
        self._scores = {
            run.score_key: run.score_key for group in groups for run in group.runs if run.score_key
        }
        self._names = self._scores | _LOSSES | _metric_names(groups)
        self._samples = [
            {key: group.sample(key) for key in self._names if group.values(key)} for group in groups
        ]
        self._ratios = {index: {key: self._ratio(index, key) for key in _RATIOS} for index in rated}

        self.metrics: dict[str, float] = {}
        self.intervals: dict[str, tuple[float, float]] = {}
        self.skipped: dict[str, str] = {}
        for key, ratio in next(iter(self._ratios.values()), {}).items():
            if isinstance(ratio, IntervalCell):
                self.metrics[key], self.intervals[key] = ratio.value, (ratio.low, ratio.high)
            elif isinstance(ratio, str):
                self.skipped[key] = ratio
            else:
                self.metrics[key] = ratio
        self.standing = list(who_is_ahead(groups))
        self._unfair = list(fairness_notes(groups))
        self.notes = self._unfair + self._notes()

    def table(self) -> Table:
        """Every quantity in one table."""
        return self._table(self.title, self._outcome_rows() + self._metric_rows(), self.notes)

    def paper_tables(self) -> list[Table]:
        """The same in the layout of the paper's Tables 3 to 5; the last carries the notes."""
        training = self._outcome_rows() + self._metric_rows("Training", "Comparison")
        return [*self._quantum_tables(), self._table("Training dynamics", training, self.notes)]

    def lead(self) -> list[str]:
        return list(dict.fromkeys(self.standing + self._unfair))

    def tables(self, view: View) -> list[Table]:
        notes = self.notes[len(self._unfair) :]  # the others are in the lead
        if view != "html":
            return [self._table(self.title, self._outcome_rows() + self._metric_rows(), notes)]
        targets = dict.fromkeys(target_of(r) for g in self.groups for r in g.runs if r.score_key)
        threshold = [f"The threshold is {' or '.join(targets)}."] if targets else []
        return [
            self._table("Scores", self._outcome_rows(), notes + threshold),
            self._table("Training dynamics", self._metric_rows("Training", "Comparison")),
            *self._quantum_tables(),
            setup_table(self.groups),
        ]

    def pictures(self) -> dict[str, list[Picture]]:
        return {"Figures": list(draw_comparison(self.groups))}

    def __repr__(self) -> str:
        return f"Comparison(metrics={self.metrics}, skipped={self.skipped}, notes={self.notes})"

    def _ratio(self, index: int, key: str) -> float | IntervalCell | str:
        """A column's ratio to the baseline, or the reason why there is none."""
        source, formula = _RATIOS[key]
        name = CATALOG[source].acronym
        baseline = self._baselines[index]
        for side in (index, baseline):
            if source not in self._samples[side]:
                group = self.groups[side]
                reason = group.reports[0].skipped.get(source, "It was not measured.")
                return f"{group.label} has no {name}. {reason}"
            sample = self._samples[side][source]
            if math.isinf(sample.median) and math.isfinite(sample.at_best.median):
                return f"The {name} of too many runs of {self.groups[side].label} is unknown."
        above, below = self._samples[index][source], self._samples[baseline][source]
        ratio = above.ratio_to(below, formula)
        if isinstance(ratio, float) and math.isnan(ratio):
            return f"Both models' {name} is {'infinite' if math.isinf(above.median) else 0}."
        return ratio

    def _notes(self) -> list[str]:
        notes: list[str] = []
        tested = *self._scores, "val_loss", "tsi", "tei"
        for index, baseline in self._baselines.items():
            group, other = self.groups[index], self.groups[baseline]
            samples, reference = self._samples[index], self._samples[baseline]
            shared = [key for key in tested if key in samples and key in reference]
            judged = {self._names[k]: (samples[k], reference[k], group.better(k)) for k in shared}
            notes += noise_notes(group.label, other.label, judged)
            if index in self._ratios and len(self.groups) > 2:
                notes.append(f"RQLSI and r-QTEI of {group.label} are relative to {other.label}.")
            for key, ratio in self._ratios.get(index, {}).items():
                if isinstance(ratio, str):
                    notes.append(f"{CATALOG[key].acronym} of {group.label} is undefined. {ratio}")
        notes += outcome_notes(self.groups, self._names)
        return notes

    def _table(
        self, title: str, rows: list[list[Cell]], notes: Sequence[str] = (), quantum: bool = False
    ) -> Table:
        """`rows` has a cell for every column, of which a `quantum` table keeps the hybrid ones."""
        kept = [group.is_hybrid or not quantum for group in self.groups]
        groups = list(compress(self.groups, kept))
        rows = [[name, *compress(cells, kept)] for name, *cells in rows]
        headings = ["Quantity", *(group.label for group in groups)]
        return Table(title, headings, rows, [*notes, *interval_notes(groups, rows)])

    def _quantum_tables(self) -> list[Table]:
        return [
            self._table(f"{section} metrics", self._metric_rows(section), quantum=True)
            for section in ("Circuit", "Feature space")
        ]

    def _cell(self, index: int, key: str) -> Cell:
        if key in _RATIOS:
            ratio = self._ratios.get(index, {}).get(key)
            return None if isinstance(ratio, str) else ratio
        if (sample := self._samples[index].get(key)) is None:
            return None
        if bound := self.groups[index].bound(key):
            return IntervalCell(math.nan, *bound, "bound")
        report, *others = self.groups[index].reports
        if others or is_blind(report, key) or math.isinf(sample.median):
            return sample.summary()
        return with_error(sample.median, report.intervals.get(key), report.standard_errors.get(key))

    def _rows(self, names: dict[str, str]) -> list[list[Cell]]:
        columns = range(len(self.groups))
        cells = {key: [self._cell(index, key) for index in columns] for key in names}
        return [[names[key], *row] for key, row in cells.items() if row != [None] * len(row)]

    def _metric_rows(self, *sections: str) -> list[list[Cell]]:
        names = {
            key: name
            for key, name in _metric_names(self.groups).items()
            if not sections or CATALOG[key.partition("/")[0]].group in sections
        }
        return self._rows(names)

    def _outcome_rows(self) -> list[list[Cell]]:
        finals = {key: f"Final {name}" for key, name in (self._scores | _LOSSES).items()}
        efficiencies = [group.recorded("tei") for group in self.groups]
        misses = [values.count(math.inf) if values else None for values in efficiencies]
        sizes = [median_low(run.trainable_parameters for run in g.runs) for g in self.groups]
        # As rows, since a CSV file has no notes.
        setbacks: dict[str, list[Cell]] = {
            "Diverged or crashed": [group.count("failed") for group in self.groups],
            "Did not finish": [group.count("unfinished") for group in self.groups],
            "Lack a value": [len(set().union(*map(g.lacking, self._names))) for g in self.groups],
        }
        return [
            ["Runs", *(len(group.reports) for group in self.groups)],
            *self._rows(finals),
            ["Epochs to the threshold", *map(_epochs_to_threshold, self.groups)],
            ["Missed the threshold", *misses],
            *([name, *counts] for name, counts in setbacks.items() if any(counts)),
            ["Trainable parameters", *sizes],
        ]


def _group(argument: str, given: Report | Sequence[Report]) -> RunGroup:
    reports = list(given) if isinstance(given, list | tuple) else [given]
    if not reports or not all(isinstance(report, Report) for report in reports):
        raise ValueError(
            f"{argument} must be a Report or a list of them, not {reprlib.repr(given)}. Pass "
            "QMetric's .report, or load_report(path)."
        )
    return RunGroup(argument.capitalize(), cast(list[Report], reports))


def _epochs_to_threshold(group: RunGroup) -> Cell:
    """TEI before its division by the model's size, which can be all that tells two TEIs apart."""
    epochs = [
        round(tei * run.trainable_parameters, 0)
        for tei, run in zip(group.values("tei"), group.runs, strict=False)
        if run.trainable_parameters
    ]
    return RunValues(epochs).summary() if epochs else None


def _closest_classical(groups: Sequence[RunGroup]) -> dict[int, int]:
    """For each hybrid column, the first classical one with the fewest differing settings."""
    classical = [index for index, group in enumerate(groups) if not group.is_hybrid]
    baselines = {}
    for index, group in enumerate(groups):
        if group.is_hybrid and classical:
            gaps = [differing_settings([group.reports[0], groups[c].reports[0]]) for c in classical]
            baselines[index] = classical[gaps.index(min(gaps, key=len))]
    return baselines


def _metric_names(groups: Sequence[RunGroup]) -> dict[str, str]:
    """The row name of each catalog key, followed by those of its per-layer keys in the runs."""
    measured = dict.fromkeys(key for g in groups for report in g.reports for key in report.metrics)
    names = {}
    for key, info in CATALOG.items():
        names[key] = info.acronym
        for layer_key in measured:
            if layer_key.startswith(f"{key}/"):
                names[layer_key] = f"{info.acronym} ({layer_key.partition('/')[2]})"
    return names
