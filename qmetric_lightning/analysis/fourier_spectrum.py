"""A layer's outputs as a Fourier series in its inputs."""

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from qmetric_lightning.analysis.given_circuit import (
    flat_weights,
    is_more_than_its_circuit,
    read_circuit,
)
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import Values
from qmetric_lightning.layers.description import Outcomes
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.quantities.frequencies import AllowedFrequencies
from qmetric_lightning.quantities.snapshot import simulation_work
from qmetric_lightning.report.result import MOST_VALUES_IN_A_PAGE, Result, View
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.picture import Picture, draw_picture
from qmetric_lightning.simulator.circuit.gates import lower
from qmetric_lightning.simulator.circuit.observables import expectation_jobs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_TERMS = 2**20
_MOST_UNEVEN_FREQUENCIES = 365
# Amplitudes × gates × rows: about a minute, and too little for a progress bar.
_MOST_WORK, _LITTLE_WORK = 2**36, 2**30
_ROWS_AT_ONCE = 4096
_ZERO, _ROUNDING = 1e-10, 1e-14
_MOST_SHOWN = 12


@dataclass(frozen=True, eq=False)
class FourierSpectrum(Result):
    """Each output is Σ c_ω exp(i ω·z), where z are the `variables`."""

    title = "Fourier spectrum"

    variables: list[str]
    """The inputs, then each angle that is not linear in them, such as a product of two."""
    frequencies: list[list[float]]
    """For each variable, the non-negative frequencies that the encoding allows."""
    _coefficients: np.ndarray | str
    _notes: list[str]

    @property
    def coefficients(self) -> np.ndarray:
        """Complex, with an axis for each variable, and a last one if there are several outputs.

        On a variable's axis, index k is its k-th frequency and −k is the negative of that.

        Raises:
            NotMeasurableError: There are too many, or the circuit came without weights.
        """
        if isinstance(self._coefficients, str):
            raise NotMeasurableError(self._coefficients)
        return self._coefficients

    def power(self, variable: int = 0) -> np.ndarray:
        """For each of a variable's frequencies, Σ|c|² over ±ω, the other variables and outputs."""
        squares = np.moveaxis(np.abs(self.coefficients) ** 2, variable, 0)
        totals = squares.reshape(len(squares), -1).sum(1)[: len(self.frequencies[variable])]
        totals[1:] *= 2
        return totals

    def lead(self) -> list[str]:
        highest = max(allowed[-1] for allowed in self.frequencies)
        answer = (
            f"Each output is a sum of waves in the variables, of frequency up to {highest:.4g}."
        )
        if isinstance(self._coefficients, str):
            return [answer, f"No coefficients. {self._coefficients}", *self._notes]
        is_used = np.abs(self._terms()) > self._zero
        used = f"Of {len(is_used):,} combinations of frequencies, {is_used.any(1).sum():,} are used"
        return [answer, f"{used} at these weights, counting ω and −ω.", *self._notes]

    def tables(self, view: View) -> list[Table]:
        rows: list = [
            [name, len(allowed), allowed[-1], ", ".join(f"{f:.4g}" for f in allowed[:_MOST_SHOWN])]
            for name, allowed in zip(self.variables, self.frequencies, strict=True)
        ]
        allowed = Table("Allowed frequencies", ["Variable", "Number", "Highest", "From 0 up"], rows)
        if isinstance(self._coefficients, str):
            return [allowed]
        if view == "csv":
            return [self._coefficient_table("Coefficients", None)]
        return [allowed, self._coefficient_table("Largest coefficients", _MOST_SHOWN)]

    @property
    def _zero(self) -> float:
        """A coefficient below this is rounding, which grows as two frequencies come close."""
        crowding = (own[-1] / np.diff(own).min() for own in self.frequencies if own[1:])
        return max(_ZERO, _ROUNDING * max(crowding, default=0))

    def _terms(self) -> np.ndarray:
        """(combinations of frequencies, outputs)."""
        return self.coefficients.reshape(math.prod(2 * len(f) - 1 for f in self.frequencies), -1)

    def _coefficient_table(self, title: str, most: int | None) -> Table:
        signed, terms = [_signed(allowed) for allowed in self.frequencies], self._terms()
        zero = self._zero
        rows: list = []
        for place in np.argsort(-np.abs(terms), axis=None, kind="stable"):
            *index, output = np.unravel_index(place, (*map(len, signed), terms.shape[1]))
            value = complex(terms.flat[place])
            if len(rows) == most or abs(value) <= zero:
                break
            vector = [float(own[at]) for own, at in zip(signed, index, strict=True)]
            if next(filter(None, vector), 0) >= 0:
                parts = [part if abs(part) > zero else 0.0 for part in (value.real, value.imag)]
                rows.append([*vector, int(output), *parts, abs(value)])
        columns = [*(f"ω of {name}" for name in self.variables), "Output", "Real", "Imaginary"]
        return Table(title, [*columns, "Size"], rows, ["That of −ω is the complex conjugate."])

    def has_large_csv(self) -> bool:
        return np.size(self._coefficients) > MOST_VALUES_IN_A_PAGE

    def pictures(self) -> dict[str, list[Picture]]:
        caption = "A dot on the axis is a frequency that the encoding allows and no weight uses."
        if isinstance(self._coefficients, str):
            caption = "Each dot is a frequency that the encoding allows."
        shown = enumerate(self.variables[:_MOST_SHOWN])
        return {"By variable": [draw_picture(n, caption, partial(self._draw, i)) for i, n in shown]}

    def _draw(self, variable: int, axes: "Axes") -> None:
        allowed, is_known = self.frequencies[variable], not isinstance(self._coefficients, str)
        sizes = np.sqrt(self.power(variable)) if is_known else np.zeros(len(allowed))
        axes.vlines(allowed, 0, sizes)
        axes.plot(allowed, sizes, "o", markersize=4, clip_on=False)
        axes.set(
            xlabel=f"frequency of {self.variables[variable]}",
            ylabel="root mean square",
            ylim=(0, 1.1 * sizes.max() or 1),
        )


def fourier_spectrum(
    layer: Any,
    example: Any = (),
    *,
    weights: Values | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> FourierSpectrum:
    """The frequencies that the layer's encoding allows, and its exact coefficients.

    Args:
        layer: A layer, network or circuit of Qiskit or PennyLane. No device is called.
        example: For PennyLane, an argument to call it with, or a tuple of them.
        weights: Flat values for the weights. By default the layer's own.
        memory_budget: In bytes.

    Raises:
        NotMeasurableError: The layer has no inputs, encodes them as amplitudes, or allows more
            than 100,000 frequencies for one.
    """
    circuit, present, notes = read_circuit(layer, example)
    if is_more_than_its_circuit(layer):
        notes.append(
            f"This is the circuit alone, without what {type(layer).__name__} does before and after "
            "it. The variables, and example=, are the circuit's inputs and not the model's."
        )
    weights = present if weights is None else weights
    is_unknown = weights is None and len(circuit.weight_params) > 0
    values = flat_weights(circuit, np.ones(len(circuit.weight_params)) if is_unknown else weights)
    allowed = AllowedFrequencies(circuit, values)
    if allowed.trainable and is_unknown:
        raise NotMeasurableError(
            "Weights scale the inputs, and so set the frequencies. Pass weights=."
        )
    if allowed.trainable:
        notes.append("Weights scale the inputs, so training moves these frequencies.")
    if len(allowed.variables) > len(circuit.input_params):
        notes.append(
            "Some angles are not linear in the inputs, and count as variables of their own. An "
            "input's frequencies are those of its linear angles: through the others it gains more."
        )
    frequencies = allowed.by_variable
    coefficients: np.ndarray | str = (
        "The circuit came without values for its weights: pass weights=."
    )
    try:
        if not is_unknown:
            coefficients = _coefficients(allowed, values, memory_budget)
    except NotMeasurableError as error:
        coefficients = str(error)
    return FourierSpectrum(allowed.variables, frequencies, coefficients, notes)


def _signed(frequencies: list[float]) -> np.ndarray:
    """In the order of a discrete Fourier transform."""
    return np.r_[frequencies, np.negative(frequencies[:0:-1])]


def _coefficients(allowed: AllowedFrequencies, weights: Tensor, memory_budget: int) -> np.ndarray:
    """From the outputs on a grid with as many points as there are terms."""
    shape = [2 * len(frequencies) - 1 for frequencies in allowed.by_variable]
    count, row_work = math.prod(shape), simulation_work(allowed.layer.circuit)
    layer = allowed.layer
    if count * row_work > _MOST_WORK and not isinstance(layer.readout, Outcomes):
        inputs, gates = layer.input_params, lower(layer.circuit, set(layer.input_params))
        cones = expectation_jobs(gates, inputs, layer.weight_params, layer.readout)
        row_work = sum(2**job.num_qubits * len(job.gates) for job in cones) or 1
    if count > (most := min(_MOST_TERMS, _MOST_WORK // row_work)):
        raise NotMeasurableError(
            f"The series has {Decimal(count):.3g} terms, and for a circuit of this size the limit "
            f"is {most:,}. Bind some of the inputs to numbers, or read fewer qubits."
        )
    axes = [_sampling(frequencies) for frequencies in allowed.by_variable]
    is_little = count * row_work < _LITTLE_WORK
    outputs = layer.compile_outputs(memory_budget)
    parts = []
    with torch.no_grad(), progress_bar("Fourier series", count, not is_little) as advance:
        for start in range(0, count, _ROWS_AT_ONCE):
            index = np.unravel_index(np.arange(start, min(start + _ROWS_AT_ONCE, count)), shape)
            rows = np.stack([points[at] for (points, _), at in zip(axes, index, strict=True)], 1)
            parts.append(outputs(torch.from_numpy(rows), weights).flatten(1).numpy())
            work = f"{count:,} coefficients for each of {parts[0].shape[1]} outputs"
            require_memory(48 * count * parts[0].shape[1], memory_budget, work)
            advance(len(rows))
    values = np.concatenate(parts).reshape(*shape, -1).astype(complex)
    for axis, (_, inverse) in enumerate(axes):
        if inverse is None:
            values = np.fft.fft(values, axis=axis, norm="forward")
        else:
            values = np.moveaxis(np.tensordot(inverse, values, (1, axis)), 0, axis)
    return values if values.shape[-1] > 1 else values[..., 0]


def _sampling(frequencies: list[float]) -> tuple[np.ndarray, np.ndarray | None]:
    """Points that tell the waves apart, and the matrix that does it; None if an FFT does."""
    signed, gaps = _signed(frequencies), np.diff(frequencies) if frequencies[1:] else np.ones(1)
    if np.ptp(gaps) <= 1e-11:
        return np.arange(len(signed)) * math.tau / (len(signed) * gaps.mean()), None
    if len(frequencies) > _MOST_UNEVEN_FREQUENCIES:
        raise NotMeasurableError(
            f"A variable has {len(frequencies):,} unevenly spaced frequencies, and the limit is "
            f"{_MOST_UNEVEN_FREQUENCIES}."
        )
    # Over this span the two closest waves drift a full turn apart. Pivoting picks the best points.
    points = np.random.default_rng(0).uniform(-1, 1, 4 * len(signed) + 32) * math.pi / gaps.min()
    waves = np.exp(1j * np.outer(signed, points))
    best = scipy.linalg.qr(waves, mode="r", pivoting=True)[1][: len(signed)]
    return points[best], np.linalg.inv(waves[:, best].T)
