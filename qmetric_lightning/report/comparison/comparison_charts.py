"""The charts on a comparison's page."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.report.comparison.groups import Group
from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_CAPTION = "Each line is the median over a column's runs; its band spans them all."
_TSI_CAPTION = "One dot for each run. Where the dots overlap, one run's RQLSI is chance."


def draw_comparison(groups: Sequence[Group]) -> Iterator[Picture]:
    """The validation curves and each run's TSI, in one of `COLORS` for each group."""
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
