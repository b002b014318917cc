"""A report's figures, drawn from the saved record alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.proof_charts import proofs_of
from qmetric_lightning.report.proof_shapes import Chart
from qmetric_lightning.report.record import LayerRecord, Record
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable

_Curves = dict[str, dict[int, float]]

_MOST_LABELS = 12
_MOST_COMPONENTS = 16
_GRADIENT_DECADES = 6

# A caption says what is drawn. What it means for this run is for the findings to say.
_CAPTIONS = {
    "loss": "The mean loss of each epoch. Lower is better.",
    "score": "The score that the model logs. The dashed line, if any, is the target of TEI.",
    "gradient": "The length of the quantum weights' gradient. Its size follows the loss's scale.",
    "entanglement": "Mean EEE over the sampled inputs. At 0, the two parts of the register are "
    "independent.",
    "gradient_by_parameter": "Each weight's gradient (root mean square). Darker is smaller, and "
    "one unit of the scale is a factor of ten.",
    "spectrum": "How the features' variance divides among their main directions.",
    "projection": "The sampled inputs along the features' two main directions. The axes stretch "
    "to fit, and other directions are not shown.",
    "pairwise_qmi": "The correlation that each pair of qubits shares, from 0 (none) to 2 bits (a "
    "Bell pair).",
}
_ONE_FEATURE = {
    "spectrum": "One output is the only feature, so there is one bar by construction.",
    "projection": "The only feature, less its mean, for each sampled input.",
}


def draw_figures(report: Record, most_layers: int | None = None) -> dict[str, Picture]:
    """Every figure that the report has data for, by a name fit for a TensorBoard tag.

    Drawing is the costly part: pass the result on to `write_html`. Of more than `most_layers`
    layers, only so many get figures of their own, those with findings first.
    """
    faulty = (finding.layer for finding in report.findings if finding.layer in report.layers)
    drawn = ["", *list(dict.fromkeys([*faulty, *report.layers]))[:most_layers]]
    charts = (*proofs_of(report), *_charts(report))
    return {name: draw_picture(*chart) for name, chart in charts if name.partition("/")[2] in drawn}


def _charts(report: Record) -> Iterator[tuple[str, Chart]]:
    if report.run is None or report.run.epochs or report.run.steps:
        for kind, title, draw in _training_charts(report):
            yield kind, Chart(title, _CAPTIONS[kind], draw)
    for name, layer in report.layers.items():
        suffix = f": {name}" if len(report.layers) > 1 else ""
        captions = _CAPTIONS | (_ONE_FEATURE if len(layer.spectrum) == 1 else {})
        has_gradients = any(0 < value < math.inf for row in layer.gradient_rms for value in row)
        for kind, title, has_data, draw_layer in (
            ("gradient_by_parameter", "Gradient by parameter", has_gradients, _draw_gradients),
            ("spectrum", "Feature spectrum", bool(layer.spectrum), _draw_spectrum),
            ("projection", "Feature projection", bool(layer.projection), _draw_projection),
            ("pairwise_qmi", "Pairwise QMI", len(layer.pairwise_qmi) > 1, _draw_qmi),
        ):
            if has_data:
                chart = Chart(title + suffix, captions[kind], partial(draw_layer, layer))
                yield report.layer_key(kind, name), chart


def _training_charts(report: Record) -> Iterator[tuple[str, str, Callable[["Axes"], None]]]:
    run, learned = report.run, report.verdict.outcome == "learned"
    if losses := _curves(report, {"training": "train_loss", "validation": "val_loss"}):
        yield "loss", "Loss", partial(_draw_progress, losses, "loss", learned)
    if run and run.score_key and (score := _curves(report, {"": run.score_key})):
        draw = partial(_draw_score, score, run.score_key, learned, run.score_threshold)
        yield "score", "Score", draw
    if norms := _curves_by_layer(report, "qgn"):
        yield "gradient", "Quantum gradient norm", partial(_draw_norms, norms)
    if entropies := _curves_by_layer(report, "eee"):
        yield "entanglement", "Entanglement over training", partial(_draw_entanglement, entropies)


def _curves(report: Record, keys: dict[str, str]) -> _Curves:
    return {label: curve for label, key in keys.items() if (curve := finite_curve(report, key))}


def _curves_by_layer(report: Record, key: str) -> _Curves:
    by_layer = _curves(report, {name: f"{key}/{name}" for name in report.layers})
    # More curves than colours could not be told apart.
    return by_layer if 0 < len(by_layer) <= len(COLORS) else _curves(report, {"": key})


def _draw_curves(curves: _Curves, label: str, axes: "Axes") -> None:
    lines = [
        axes.plot(list(curve), list(curve.values()), marker="." if len(curve) < 16 else "")[0]
        for curve in curves.values()
    ]
    if any(curves):
        draw_legend(axes, lines, list(curves))
    axes.set(xlabel="epoch", ylabel=label)
    axes.locator_params("x", integer=True, min_n_ticks=1, nbins=7, steps=[1, 2, 5, 10])
    axes.locator_params("y", nbins=5)
    axes.grid(axis="y")


def _draw_progress(curves: _Curves, label: str, learned: bool, axes: "Axes") -> None:
    """The axis reaches 0, so that a fall from 0.842 to 0.840 looks as flat as it is."""
    _draw_curves(curves, label, axes)
    values = [value for curve in curves.values() for value in curve.values()]
    # An energy has an arbitrary offset, which would hide a fall that the verdict has confirmed.
    if min(values) >= 0 or not learned:
        _include(axes, 0.0, 1.05 * min(values), 1.05 * max(values))


def _draw_score(
    curves: _Curves, label: str, learned: bool, threshold: float | None, axes: "Axes"
) -> None:
    _draw_progress(curves, label, learned, axes)
    if "acc" in label.lower():
        _include(axes, 1.03)
    if threshold is not None and math.isfinite(threshold):
        axes.axhline(threshold, color=COLORS[-1], linestyle="--", linewidth=1, label="target")
        _include(axes, 1.05 * threshold)
        draw_legend(axes)


def _include(axes: "Axes", *values: float) -> None:
    ends = [*axes.get_ylim(), *values]
    axes.set_ylim(min(ends), max(ends))


def _draw_norms(curves: _Curves, axes: "Axes") -> None:
    values = [value for curve in curves.values() for value in curve.values()]
    if not 0 < 100 * min(values) < max(values):
        _draw_curves(curves, "QGN", axes)
        _include(axes, 1.05 * max(values))
        axes.set_ylim(bottom=0)
        return
    # Logarithms on a linear axis: a log axis would load matplotlib's slow formula typesetter.
    logarithms = {
        label: {epoch: math.log10(value) for epoch, value in curve.items()}
        for label, curve in curves.items()
    }
    _draw_curves(logarithms, "log₁₀ QGN", axes)


def _draw_entanglement(curves: _Curves, axes: "Axes") -> None:
    _draw_curves(curves, "EEE (bits)", axes)
    axes.set_ylim(-0.02, 1.05 * max(1.0, *(max(curve.values()) for curve in curves.values())))


def _draw_gradients(layer: LayerRecord, axes: "Axes") -> None:
    gradients = np.ma.masked_invalid(layer.gradient_rms).T
    floor = gradients.max() / 10**_GRADIENT_DECADES
    logarithms = np.ma.log10(gradients.clip(min=floor))
    # At least three decades, so that a dark row is a small gradient and not merely the smallest.
    darkest = min(logarithms.min(), logarithms.max() - 3)
    _draw_map(logarithms, "log₁₀ RMS gradient", axes, vmin=darkest)
    axes.set_xticks(*_spaced_labels(layer.gradient_epochs, 6))
    # The end of a long name holds the index.
    names = [name if len(name) <= 10 else f"…{name[-9:]}" for name in layer.weight_names]
    axes.set_yticks(*_spaced_labels(names, _MOST_LABELS), fontsize=7.5)
    axes.set_xlabel("epoch")


def _draw_qmi(layer: LayerRecord, axes: "Axes") -> None:
    qubits = len(layer.pairwise_qmi)
    matrix = np.ma.masked_invalid(np.where(np.eye(qubits), np.nan, layer.pairwise_qmi))
    top = max(1.0, matrix.filled(0).max())
    _draw_map(matrix, "QMI (bits)", axes, vmin=0, vmax=top, cmap="Blues")
    axes.set_xticks(*_spaced_labels(range(qubits), _MOST_LABELS))
    axes.set_yticks(*_spaced_labels(range(qubits), _MOST_LABELS))
    axes.set(xlabel="qubit", ylabel="qubit")
    if qubits <= 6:
        for row, column in np.argwhere(~np.ma.getmaskarray(matrix)):
            value = matrix[row, column]
            color = "white" if value > 0.6 * top else "black"
            axes.text(column, row, f"{abs(value):.2f}", ha="center", va="center", color=color)


def _draw_map(
    values: np.ndarray,
    label: str,
    axes: "Axes",
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: str = "viridis",
) -> None:
    image = axes.imshow(values, cmap, aspect="auto", interpolation="nearest", vmin=vmin, vmax=vmax)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    _color_bar(axes, image, label)


def _draw_spectrum(layer: LayerRecord, axes: "Axes") -> None:
    shares = np.array(layer.spectrum[:_MOST_COMPONENTS])
    components = np.arange(1, len(shares) + 1)
    bars = axes.bar(components, shares)
    (line,) = axes.plot(components, shares.cumsum(), color=COLORS[1], marker=".")
    draw_legend(axes, [bars, line], ["share", "cumulative"])
    axes.set(xlabel="principal component", ylabel="share of variance", ylim=(0, 1.05))
    axes.set_xlim(0.4, max(len(shares), 4) + 0.6)
    axes.locator_params("x", integer=True)
    axes.grid(axis="y")


def _draw_projection(layer: LayerRecord, axes: "Axes") -> None:
    (x, y), labels = np.array(layer.projection).T, np.array(layer.projection_labels)
    scatter = partial(axes.scatter, s=14, alpha=0.75, linewidths=0)
    second = "component 2"
    if not y.any():  # one feature: on a line, the points would hide each other
        y, second = np.arange(len(x)), "sample"
    classes = np.unique(labels)
    if not len(classes):
        scatter(x, y)
    elif len(classes) <= len(COLORS):
        dots = [scatter(x[labels == c], y[labels == c]) for c in classes]
        draw_legend(axes, dots, [f"target {c:g}" for c in classes])
    else:
        _color_bar(axes, scatter(x, y, c=labels), "target")
    axes.set(xlabel="component 1", ylabel=second)
    axes.locator_params(nbins=5)


def _color_bar(axes: "Axes", colored: "ScalarMappable", label: str) -> None:
    left, bottom, width, height = axes.get_position().bounds
    axes.set_position((left, bottom, width - 0.19, height))
    bar = axes.figure.colorbar(colored, cax=axes.inset_axes((1.04, 0, 0.04, 1)), label=label)
    bar.ax.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
    bar.ax.spines[:].set_visible(False)


def _spaced_labels(labels: Sequence[object], most: int) -> tuple[range, list[str]]:
    places = range(0, len(labels), math.ceil(len(labels) / most))
    return places, [str(labels[place]) for place in places]
