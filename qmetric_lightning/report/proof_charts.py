"""The charts that prove a finding. They are drawn only for the findings that a report has."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import latest_evidence
from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import format_number
from qmetric_lightning.report.views.picture import COLORS, draw_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Chart(NamedTuple):
    title: str
    caption: str
    draw: Callable[["Axes"], None]


_Bar = tuple[str, float | None, str]
"""A label, a value and a colour."""

_BLUE, _ORANGE, _GREY = COLORS[0], COLORS[1], "#aab2bd"
_MOST_TURNS = 30
# Each place where the signal is read, and the stages that lie just before it.
_PLACES = {
    "inputs": ("model's inputs", ("data",)),
    "circuit_inputs": ("circuit's inputs", ("front",)),
    "states": ("encoded states", ("encoding",)),
    "outputs": ("circuit's outputs", ("circuit", "readout", "device")),
    "predictions": ("model's outputs", ("head",)),
}
_TRIAL_LABELS = {
    "usual_optimizer": "a usual optimizer",
    "no_penalty": "no penalty",
    "no_dropout": "no dropout",
    "thawed": "no frozen weights",
    "new_weights": "new starting weights",
    "more_readouts": "more readouts, new head",
    "more_depth": "a deeper circuit",
    "angle_encoding": "RY encoding",
    "reuploading": "circuit repeated",
    "input_range": "inputs in [{:g}, {:g}]",
    "own_head": "a new head and loss",
    "loss_alone": "your loss, all else ideal",
    "head_alone": "your head, ideal circuit",
    "front_alone": "your front, all else ideal",
}


def _signal(report: Record, _: str) -> Chart | None:
    if not (failure := Failure.of(report)) or len(signal := failure.run.signal) < 2:
        return None
    places = [place for place in _PLACES if place in signal]
    stage = report.findings[0].stage if report.findings else None
    # A drop stands out only where the likeliest cause lies.
    lost = [
        after
        for before, after in pairwise(places)
        if stage in _PLACES[after][1] and failure.loses(before, signal[after])
    ]
    # Below the constant's, a cross-validated score is noise: on equal rows it can be 0.
    bars: list[_Bar] = [
        (_PLACES[p][0], max(signal[p], failure.scores.constant), _ORANGE if p in lost else _BLUE)
        for p in places
    ]
    bars.append(("your own score", failure.scores.model, _GREY))
    caption = "The best that a classical model can predict from each stage. "
    if lost:
        caption += f"The signal is lost on the way to the {_PLACES[lost[0]][0]}."
    else:
        caption += "It also finds a signal that is too faint for your model to use."
    title = "Where the signal is lost" if lost else "The signal at each stage"
    return _score_chart(title, caption, failure.scores, bars)


def _trials(report: Record, _: str) -> Chart | None:
    if not (failure := Failure.of(report)):
        return None
    bars: list[_Bar] = [("your run", failure.scores.model, _ORANGE)]
    for name, trial in failure.run.trials.items():
        # A part that works among ideal ones would look like a remedy.
        if not name.endswith("_alone") or failure.fails(name):
            label = _TRIAL_LABELS.get(name, name).format(*trial.input_range or (0, 0))
            if name == "usual_optimizer" and any(e.stage == "device" for e in report.findings):
                label = "exact, usual optimizer"
            bars.append((label, trial.score, _BLUE if failure.mends(name) else _GREY))
    caption = "Copies, simulated exactly and trained with one change. Only the blue ones learn."
    return _score_chart("Trials", caption, failure.scores, bars) if len(bars) > 1 else None


def _references(report: Record, _: str) -> Chart | None:
    if not (report.run and (scores := report.run.scores)):
        return None
    bars: list[_Bar] = [
        (f"yours, {scores.source} rows", scores.model, _ORANGE),
        ("yours, training rows", scores.training, _ORANGE),
        ("yours, as the loss reads it", scores.misread, _ORANGE),
        ("yours, without the circuit", report.run.get("bypass", {}).get("without"), _ORANGE),
        (f"classical, {scores.source} rows", scores.reference, _BLUE),
        ("classical, within training", scores.within_training, _BLUE),
        ("classical, within validation", scores.within_validation, _BLUE),
    ]
    caption = "“Within” is trained and tested on parts of that one set of rows."
    return _score_chart("Your model and a classical one", caption, scores, bars)


def _movement(report: Record, _: str) -> Chart | None:
    head = "after the circuit" if report.layers else "all weights"
    names = {"front": "before the circuit", "circuit": "in the circuit", "head": head}
    updates = report.run.updates if report.run else {}
    bars = [(label, updates[key].moved, _BLUE) for key, label in names.items() if key in updates]
    caption = "The distance of the trainable weights from their start (root mean square)."
    return _value_chart("How far the weights moved", caption, bars)


def _response(report: Record, layer: str) -> Chart | None:
    evidence = latest_evidence(report, layer)
    bars = [
        ("from input to input", evidence.output_spread, _BLUE),
        ("per radian of a weight", evidence.sensitivity, _BLUE),
        ("the same, random weights", evidence.typical_sensitivity, _BLUE),
        ("the outputs' whole size", 1.0, _GREY),
    ]
    caption = "In a circuit that trains, each of these is usually a tenth of that size or more."
    return _value_chart("How much the outputs change", caption, bars)


def _sampling(report: Record, layer: str) -> Chart | None:
    evidence = latest_evidence(report, layer)
    evidence = evidence.model_copy(update=evidence.get("shots_left_out"))
    bars = [
        ("derivative by a weight", evidence.derivative, _BLUE),
        ("its sampling noise", evidence.derivative_noise, _ORANGE),
        ("spread of the outputs", evidence.output_spread, _BLUE),
        ("their sampling noise", evidence.output_noise, _ORANGE),
    ]
    return _value_chart("Signal and sampling noise", "Each should exceed its noise.", bars)


def _mismatch(report: Record, layer: str) -> Chart | None:
    if not (seen := [each for each in report.layers[layer].evidence if each.outputs_differ]):
        return None
    bars = [
        ("difference found", seen[-1].output_error, _ORANGE),
        ("sampling and rounding", seen[-1].explained_error, _BLUE),
    ]
    caption = "The layer's outputs against its circuit's exact ones (root mean square)."
    return _value_chart("Real and exact outputs", caption, bars)


def _angles(report: Record, layer: str) -> Chart | None:
    turns = latest_evidence(report, layer).central_angle_span
    if turns is None or not math.isfinite(turns):
        return None
    caption = "The path of the widest encoding angle over the central 90% of the inputs."
    if turns > 1:
        caption += " To the gate, all the dots are the same angle."
    if turns > _MOST_TURNS:
        caption += f" Only {_MOST_TURNS} turns are drawn."
    return Chart("The encoding angle", caption, partial(_draw_angles, turns))


PROOFS: dict[str, Callable[[Record, str], Chart | None]] = {
    "signal": _signal,
    "trials": _trials,
    "references": _references,
    "movement": _movement,
    "response": _response,
    "sampling": _sampling,
    "mismatch": _mismatch,
    "angles": _angles,
}
"""By the figure's name. Each takes the finding's layer, and gives None if the record lacks data."""


def _score_chart(title: str, caption: str, scores: Scores, bars: Sequence[_Bar]) -> Chart:
    def text(score: float) -> str:
        return score_text(scores, score).removeprefix("a loss of ")

    def length(score: float) -> float:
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


def _value_chart(title: str, caption: str, bars: Sequence[_Bar]) -> Chart | None:
    bars = [bar for bar in bars if bar[1] is not None and math.isfinite(bar[1])]
    if not any(color != _GREY for _, _, color in bars):
        return None
    top = max(value or 0.0 for _, value, _ in bars) or 1.0
    draw = partial(_draw_bars, bars, lambda value: value / top, partial(format_number, digits=2))
    return Chart(title, caption, draw)


def _draw_bars(
    bars: Sequence[_Bar],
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


def _draw_angles(turns: float, axes: "Axes") -> None:
    """A spiral with a winding for each turn, beside the arc that a good encoding covers."""
    axes.set_position((0.01, 0.01, 0.98, 0.98))
    circle = np.exp(1j * np.linspace(0, math.tau, 90))
    ours = f"yours: {format_number(turns, 3)} turns"
    for centre, span, color, label in (
        (0, min(turns, _MOST_TURNS), _ORANGE, ours),
        (2.3, 0.5, _BLUE, "usual: about half a turn"),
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
