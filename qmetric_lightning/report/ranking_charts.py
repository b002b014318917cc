"""The charts of one circuit on a ranking's page."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.functional.haar_divergence import FidelityBins
from qmetric_lightning.report.ranked_circuit import RankedCircuit
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw_ranked_circuit(circuit: RankedCircuit) -> list[Picture]:
    """Its fidelities against those of Haar states, and its Fisher spectrum."""
    charts = [
        ("Pair fidelities", "An expressive circuit's bars follow the Haar line.", _draw_fidelities),
        (
            "On bins of equal Haar probability",
            "Haar states fill each bin alike. A tall last bar means too many similar states.",
            _draw_haar_bins,
        ),
    ]
    if any(circuit.fisher_eigenvalues):
        caption = (
            "Each parameter in the shaded part adds no direction in which the state can move."
            if circuit.redundant_parameters
            else "Every parameter adds a direction in which the state can move."
        )
        charts.append(("Quantum Fisher spectrum", caption, _draw_fisher))
    return [draw_picture(title, caption, partial(draw, circuit)) for title, caption, draw in charts]


def _draw_fidelities(circuit: RankedCircuit, axes: "Axes") -> None:
    bins = FidelityBins.of_equal_width(circuit.qubits, len(circuit.fidelity_counts))
    _draw_against_haar(axes, circuit.fidelity_counts, bins.log_haar.exp().numpy(), "fidelity")


def _draw_haar_bins(circuit: RankedCircuit, axes: "Axes") -> None:
    haar = np.full(len(circuit.haar_bin_counts), 1 / len(circuit.haar_bin_counts))
    _draw_against_haar(axes, circuit.haar_bin_counts, haar, "Haar quantile of the fidelity")


def _draw_against_haar(axes: "Axes", counts: list[int], haar: np.ndarray, label: str) -> None:
    edges = np.linspace(0, 1, len(counts) + 1)
    axes.stairs(np.divide(counts, sum(counts)), edges, fill=True, color=COLORS[5], label="circuit")
    axes.stairs(haar, edges, baseline=None, color=COLORS[1], label="Haar")
    axes.set(xlabel=label, ylabel="share of pairs")
    draw_legend(axes)


def _draw_fisher(circuit: RankedCircuit, axes: "Axes") -> None:
    values = [value for value in circuit.fisher_eigenvalues if value]
    axes.semilogy(range(1, len(values) + 1), values, "o", markersize=3)
    if circuit.redundant_parameters:
        ends = len(values) + 0.5, circuit.parameters + 0.5
        axes.axvspan(*ends, color="#e6e9ee", linewidth=0, label="redundant")
        draw_legend(axes)
    axes.set(xlabel="direction", ylabel="eigenvalue", xlim=(0.5, circuit.parameters + 0.5))
    # At least two decades, so that the ticks are plain powers of ten.
    axes.set_ylim(min(values[-1] / 2, values[0] / 100), 2 * values[0])
    axes.locator_params("x", integer=True)
