"""The charts on a comparison's page."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, product
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.report.comparison.groups import RunGroup
from qmetric_lightning.report.comparison.run_endings import ending_of
from qmetric_lightning.report.comparison.who_is_ahead import deciding_key
from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_CAPTION = (
    "Each line is the median over a column's runs; its band spans them all. Where a run has no "
    "value it counts as the worst, and the band reaches the edge."
)
_RUNS_CAPTION = (
    "One dot for each run, and a bar at their median. A cross at the edge is a run with no result."
)
_TSI_CAPTION = f"{_RUNS_CAPTION} Where two rows overlap, one run's RQLSI is chance."
_LINES = ("-", "--", ":", "-.")
_MOST_LABEL_CHARACTERS = 24


def draw_comparison(groups: Sequence[RunGroup]) -> Iterator[Picture]:
    """Each run's final score, the validation curves and each run's TSI."""
    if decider := deciding_key(groups):
        draw = partial(_draw_runs, groups, decider[0], f"final {decider[0]}")
        yield draw_picture(f"Final {decider[0]} by run", _RUNS_CAPTION, draw)
    scores = {run.score_key: "Score" for group in groups for run in group.runs if run.score_key}
    for key, title in (scores | {"val_loss": "Validation loss"}).items():
        if any(finite_curve(report, key) for group in groups for report in group.reports):
            yield draw_picture(title, _CURVE_CAPTION, partial(_draw_curves, groups, key))
    if any(len(group.values("tsi")) > 1 for group in groups):
        yield draw_picture("TSI by run", _TSI_CAPTION, partial(_draw_runs, groups, "tsi", "TSI"))


def _draw_curves(groups: Sequence[RunGroup], key: str, axes: "Axes") -> None:
    lines, labels, bands = [], [], []
    for group, (dashes, color) in zip(groups, cycle(product(_LINES, COLORS))):
        curves = [finite_curve(report, key) for report in group.reports]
        # A run that stopped early ends the line. One that broke off must not hide the rest of it.
        whole = [r.epochs.get(key) for r in group.reports if ending_of(r) == "finished"]
        spans = [set(own) for own in whole if own] or [set().union(*curves)]
        if any(curves) and (epochs := sorted(set.intersection(*spans))):
            worst = -group.better(key) * np.inf
            values = np.array([[curve.get(epoch, worst) for epoch in epochs] for curve in curves])
            marker = "." if len(epochs) < 16 else ""
            lines += axes.plot(epochs, np.median(values, 0), color=color, marker=marker, ls=dashes)
            labels.append(group.label)
            axes.update_datalim(
                [point for c in curves for point in c.items() if point[0] in epochs]
            )
            bands.append((epochs, values, color))
    axes.autoscale_view()
    edges = axes.set_ylim(axes.get_ylim())
    for epochs, values, color in bands:
        low, high = np.clip([values.min(0), values.max(0)], *edges)
        axes.fill_between(epochs, low, high, color=color, alpha=0.15, lw=0)
    if lines:
        draw_legend(axes, lines, labels)
    axes.set(xlabel="epoch", ylabel=key)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")


def _draw_runs(groups: Sequence[RunGroup], key: str, label: str, axes: "Axes") -> None:
    for place, (group, color) in enumerate(zip(groups, cycle(COLORS))):
        if (values := np.array(group.values(key))).size:
            heights = place + np.linspace(-0.25, 0.25, len(values) + 2)[1:-1]
            axes.scatter(values, heights, s=18, color=color, linewidths=0)
            axes.plot([np.median(values)] * 2, [place - 0.35, place + 0.35], color=color, lw=1)
            if (is_lost := np.isinf(values)).any():
                edges, across = 1.0 * (values[is_lost] > 0), axes.get_yaxis_transform()
                axes.plot(edges, heights[is_lost], "x", c=color, transform=across, clip_on=False)
    names = [textwrap.fill(group.label, _MOST_LABEL_CHARACTERS) for group in groups]
    lines = len(names) * (1 + max(name.count("\n") for name in names))
    left, bottom, width, height = axes.get_position().bounds
    axes.set_position((left, bottom, width, height * max(1, lines / 11)))
    axes.set_yticks(range(len(groups)), names)
    axes.set(xlabel=label, ylim=(len(groups) - 0.4, -0.6))
    axes.locator_params("x", nbins=5)
    axes.grid(axis="x")
