"""The shapes in which findings are proved: bars, and a spiral for an angle."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.report.views.formatting import format_number
from qmetric_lightning.report.views.picture import COLORS, draw_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Chart(NamedTuple):
    title: str
    caption: str
    draw: Callable[["Axes"], None]


Bar = tuple[str, float | None, str]
"""A label, a value and a colour."""

BLUE, ORANGE, GREY = COLORS[0], COLORS[1], "#aab2bd"
MOST_TURNS = 30


def score_chart(
    title: str, caption: str, scores: Scores, bars: Sequence[Bar], floor: float = -math.inf
) -> Chart:
    """Bars of scores. Of one below `floor`, only that is shown, unless it is the model's own."""

    def is_below(score: float) -> bool:
        return score < floor and score != scores.model

    def text(score: float) -> str:
        if is_below(score):
            return f"≤ {score_text(scores, floor).removeprefix('R² ')}"
        return score_text(scores, score).removeprefix("a loss of ").removeprefix("R² ")

    def length(score: float) -> float:
        score = floor if is_below(score) else score
        share = scores.share(score) if scores.metric == "loss" else score
        return min(max(share, 0.0), 1.0) if math.isfinite(share) else 0.0

    def draw(axes: "Axes") -> None:
        _draw_bars(bars, length, text, axes)
        line = axes.axvline(length(scores.constant), color=COLORS[-1], linestyle=":", linewidth=1)
        is_loss = scores.metric == "loss"
        name = "untrained" if is_loss else "a constant guess"
        draw_legend(axes, [line], [f"{name}: {score_text(scores, scores.constant)}"])
        axes.set_xlabel("loss; longer is lower" if is_loss else scores.metric)

    return Chart(title, caption, draw)


def value_chart(title: str, caption: str, bars: Sequence[Bar]) -> Chart | None:
    """Bars against the longest. A grey one is only for scale."""
    bars = [bar for bar in bars if bar[1] is not None and math.isfinite(bar[1])]
    if not any(color != GREY for _, _, color in bars):
        return None
    top = max(value or 0.0 for _, value, _ in bars) or 1.0
    draw = partial(
        _draw_bars, bars, lambda value: max(value / top, 0), partial(format_number, digits=3)
    )
    return Chart(title, caption, draw)


def _draw_bars(
    bars: Sequence[Bar],
    length: Callable[[float], float],
    text: Callable[[float], str],
    axes: "Axes",
) -> None:
    known = [(label, value, color) for label, value, color in bars if value is not None]
    left = 0.03 + 0.0175 * max(len(label) for label, _, _ in known)
    axes.set_position((left, 0.09, 0.99 - left, 0.8))
    height = 0.62 * min(1, len(known) / 4)
    for row, (label, value, color) in enumerate(known):
        axes.barh(row, length(value), height, color=color)
        axes.text(-0.03, row, label, ha="right", va="center", fontsize=10)
        axes.text(1.04, row, text(value), va="center", fontsize=10, fontweight="bold")
    axes.barh(range(len(known)), 1, height, color="#eef1f4", zorder=0)
    axes.set(xlim=(0, 1.36), ylim=(len(known) - 0.5, -0.5), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def draw_angles(turns: float, axes: "Axes") -> None:
    """A spiral with a winding for each turn, beside the arc that a good encoding covers."""
    axes.set_position((0.01, 0.01, 0.98, 0.98))
    circle = np.exp(1j * np.linspace(0, math.tau, 90))
    ours = f"yours: {format_number(turns, 3)} turns"
    for centre, span, color, label in (
        (0, min(turns, MOST_TURNS), ORANGE, ours),
        (2.3, 0.5, BLUE, "usual: about half a turn"),
    ):
        along = np.linspace(0, span, 2 + int(60 * span))
        inward = min(0.8, 0.15 * span) / span if span > 1 else 0.0
        path = centre + 1j * (1 - inward * along) * np.exp(-1j * math.tau * along)
        axes.plot(centre + circle.real, circle.imag, color="#dfe3e9", linewidth=1)
        axes.plot(path.real, path.imag, color=color, linewidth=4 if span <= 1 else 2 / span**0.3)
        if span > 1:
            radii = 1 - inward * np.arange(int(span) + 1)
            axes.plot(0 * radii, radii, "o", color="#1d2530", markersize=min(5, 34 / span))
        axes.text(centre, -1.35, label, ha="center", fontsize=10)
    axes.set(xlim=(-1.15, 3.55), ylim=(-1.7, 1.4), aspect="equal")
    axes.set_axis_off()
