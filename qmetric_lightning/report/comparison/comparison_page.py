"""A comparison as one HTML file that needs no network."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.comparison.groups import Group, settings_of
from qmetric_lightning.report.comparison.side_by_side import Comparison
from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.html import render_page
from qmetric_lightning.report.outputs import write_output
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.formatting import count_of
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_CAPTION = "Each line is the median over a column's runs; its band spans them all."
_TSI_CAPTION = "One dot for each run. Where the dots overlap, one run's RQLSI is chance."


def write_comparison_html(comparison: Comparison, path: str | os.PathLike[str]) -> Path:
    """Write the notes, tables, curves and settings to the file `path`, and return that."""
    return write_output("Comparison", "html", path, render_comparison(comparison))


def render_comparison(comparison: Comparison) -> str:
    """The comparison's page."""
    groups = comparison.groups
    tables = [
        replace(table, notes=[note for note in table.notes if note not in comparison.notes])
        for table in comparison.paper_tables()
        if table.rows
    ]
    shown = {row[0] for table in tables for row in table.rows}
    return render_page(
        "comparison.html",
        summary=count_of(sum(len(group.reports) for group in groups), "run"),
        notes=comparison.notes,
        # The table that holds both models leads.
        tables=[tables[-1], *tables[:-1]],
        legend=[(group.label, color) for group, color in zip(groups, cycle(COLORS))],
        pictures=list(_pictures(groups)),
        glossary=[info for info in CATALOG.values() if info.acronym in shown],
        setup=_setup(groups),
    )


def _setup(groups: Sequence[Group]) -> Table:
    columns: list[dict[str, dict[str, None]]] = []
    for group in groups:
        column: dict[str, dict[str, None]] = defaultdict(dict)
        for report, run in zip(group.reports, group.runs, strict=True):
            own = {"model": run.model, "seeds": run.seed, "epochs": run.epochs}
            for name, value in (own | settings_of(report) | report.versions).items():
                column[name][str(value)] = None
        columns.append(column)
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(", ".join(column[name]) or None for column in columns)] for name in names]
    return Table("Set-up", ["Setting", *(group.label for group in groups)], rows)


def _pictures(groups: Sequence[Group]) -> Iterator[Picture]:
    scores = {run.score_key: "Score" for group in groups for run in group.runs if run.score_key}
    for key, title in {"val_loss": "Validation loss", **scores}.items():
        if any(finite_curve(report, key) for group in groups for report in group.reports):
            yield draw_picture(title, _CURVE_CAPTION, partial(_draw_curves, groups, key))
    if any(len(group.values("tsi")) > 1 for group in groups):
        yield draw_picture("TSI by run", _TSI_CAPTION, partial(_draw_stabilities, groups))


def _draw_curves(groups: Sequence[Group], key: str, axes: "Axes") -> None:
    for group, color in zip(groups, cycle(COLORS)):
        curves = [curve for report in group.reports if (curve := finite_curve(report, key))]
        # Only epochs that every run has: a median over the survivors would flatter the column.
        if curves and (epochs := sorted(set.intersection(*map(set, curves)))):
            values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
            marker = "." if len(epochs) < 16 else ""
            axes.plot(epochs, np.median(values, axis=0), color=color, marker=marker)
            axes.fill_between(epochs, values.min(0), values.max(0), color=color, alpha=0.15, lw=0)
    axes.set(xlabel="epoch", ylabel=key)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")


def _draw_stabilities(groups: Sequence[Group], axes: "Axes") -> None:
    for place, (group, color) in enumerate(zip(groups, cycle(COLORS))):
        values = group.values("tsi")
        offsets = np.linspace(-0.15, 0.15, len(values) + 2)[1:-1]
        axes.scatter(place + offsets, values, s=18, color=color, linewidths=0)
    axes.set(ylabel="TSI", xticks=[], xlim=(-0.6, len(groups) - 0.4), ylim=(0, None))
    axes.grid(axis="y")
