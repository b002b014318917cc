"""The test for a barren plateau: how the variance of a cost's gradient falls with the width."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from qiskit import QuantumCircuit
from qiskit.quantum_info import Pauli, SparsePauliOp
from qiskit_machine_learning.neural_networks import NeuralNetwork
from torch import Tensor

from qmetric_lightning.analysis.decay import Decay, fit_decay
from qmetric_lightning.functional.arguments import Values, as_real, require_count
from qmetric_lightning.layers.any_circuit import example_arguments, layer_circuit
from qmetric_lightning.layers.description import Outcomes
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.report.views.picture import COLORS
from qmetric_lightning.simulator import compile_expectations, logical_qubits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Initializer = Callable[[np.random.Generator, tuple[int, int]], Values]

_BATCH = 200
# Under a global cost a few draws carry the whole variance, so by default the sampling goes on until
# it is this precise, or until either limit.
_TARGET_RELATIVE_ERROR = 0.025
_MOST_DRAWS = 50_000
_MOST_AMPLITUDES = 2**23
# Each precision, and the variance (for an observable of size 1) that its rounding leaves intact.
_RESOLVED = {torch.float32: 1e-10, torch.float64: 1e-27}


@dataclass(frozen=True)
class PlateauScan(Decay):
    """The result of `plateau_scan`. Each list has one entry for each width."""

    qubits: list[int]
    variances: list[float]
    """The mean over the parameters of each one's gradient variance."""
    standard_errors: list[float]
    draws: list[int]

    def __str__(self) -> str:
        if math.isnan(self.decay_per_qubit):
            return f"{self.verdict}. {self.reason}"
        low, high = self.decay_interval
        return (
            f"{self.verdict}: the variance changes by a factor of {self.decay_per_qubit:.3f} "
            f"[{low:.3f}, {high:.3f}] per qubit. {self.reason}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw the variances with 95% bars on a log scale, where an exponential is straight."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots(layout="constrained")[1]
        bars = 1.96 * np.array(self.standard_errors)
        ax.errorbar(self.qubits, self.variances, bars, fmt="o", color=COLORS[0], label="measured")
        if not math.isnan(self.decay_per_qubit):
            line = self.scale * self.decay_per_qubit ** np.array(self.qubits)
            label = f"× {self.decay_per_qubit:.3f} per qubit"
            ax.plot(self.qubits, line, "--", color=COLORS[1], label=label)
            ax.set_yscale("log")
        title = f"Decay: {self.verdict.replace('_', ' ')}"
        ax.set(xlabel="qubits", ylabel="gradient variance", title=title)
        ax.locator_params("x", integer=True)
        ax.legend()
        figure = ax.get_figure(root=True)
        assert figure is not None
        return figure


def plateau_scan(
    build: Callable[[int], Any],
    qubits: Iterable[int],
    observable: Callable[[int], SparsePauliOp] | None = None,
    *,
    example: Callable[[int], Any] | None = None,
    draws: int | None = None,
    initial: Initializer | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    progress: bool = True,
) -> PlateauScan:
    """Measure the variance of an expectation value's gradient at each width, and fit its decay.

    Args:
        build: Maps a width to a Qiskit or PennyLane circuit. Each parameter counts as a weight.
        qubits: The widths. A verdict needs three; four or more, far apart, are better.
        observable: Maps a width to the cost. By default the sum of the expectation values that
            the circuit returns, or else Z on every qubit, as in `EstimatorQNN`.
        example: For PennyLane, maps a width to the arguments of a call.
        draws: Random initialisations at each width. By default from 200 on, until the variance is
            known to 2.5% or a limit that falls with the width is reached.
        initial: Maps a NumPy generator and a shape (draws, parameters) to initial values, such as
            ``lambda rng, shape: rng.normal(0, 0.1, shape)``. By default uniform in [0, 2π).
        seed: Seeds a private generator for each width.
        memory_budget: In bytes.
        progress: Whether a terminal shows a progress bar.
    """
    if not callable(build) or isinstance(observable, SparsePauliOp | Pauli | str):
        raise TypeError(
            "build and observable must be functions of the width, such as "
            "plateau_scan(efficient_su2, [2, 4, 6, 8], lambda n: SparsePauliOp('Z' * n))."
        )
    widths = list(qubits) if isinstance(qubits, Iterable) else [qubits]
    for width in widths:
        require_count(width, "Each of qubits", 1)
    if len(widths) < 2 or len(set(widths)) < len(widths):
        raise ValueError(f"qubits must list two or more different widths; got {widths}.")
    if draws is not None:
        require_count(draws, "draws", 3)
    widths = [int(width) for width in widths]
    # All are compiled first, so that a width that is too large fails before the long work.
    costs = [_Cost(n, build(n), example, observable, memory_budget) for n in widths]
    results = []
    with progress_bar("Scanning widths", sum(cost.work for cost in costs), progress) as advance:
        for cost in costs:
            results.append(cost.gradient_variance(draws, initial or _uniform, seed, advance))
    variances, errors, counts = map(list, zip(*results, strict=True))
    fit = vars(fit_decay(widths, variances, errors))
    return PlateauScan(
        **fit, qubits=widths, variances=variances, standard_errors=errors, draws=counts
    )


def _uniform(generator: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return generator.uniform(0, math.tau, shape)


class _Cost:
    """The expectation value at one width."""

    def __init__(
        self,
        width: int,
        circuit: Any,
        example: Callable[[int], Any] | None,
        observable: Callable[[int], SparsePauliOp] | None,
        memory_budget: int,
    ) -> None:
        if callable(circuit) or isinstance(circuit, NeuralNetwork):
            layer = layer_circuit(circuit, *example_arguments(example(width) if example else ()))
            circuit, measured = layer.circuit, layer.readout
            if observable is None and not isinstance(measured, Outcomes):
                observable = {width: SparsePauliOp.sum(list(measured))}.__getitem__
        if not isinstance(circuit, QuantumCircuit) or not circuit.num_parameters:
            raise ValueError(f"build({width}) must return a QuantumCircuit with free parameters.")
        logical = logical_qubits(circuit)
        operator = SparsePauliOp(observable(width) if observable else "Z" * len(logical))
        if operator.num_qubits == len(logical) and (circuit.layout or not observable):
            operator = operator.apply_layout(logical, circuit.num_qubits)
        self._width, self._parameters = width, circuit.num_parameters
        self._size = float(np.abs(operator.coeffs).sum())
        self._program = compile_expectations(
            circuit, list(circuit.parameters), observables=[operator], memory_budget=memory_budget
        )
        self.work = 2 ** min(width, 20)

    def gradient_variance(
        self, draws: int | None, initial: Initializer, seed: int, advance: Callable[[float], None]
    ) -> tuple[float, float, int]:
        """The variance, its standard error and the number of draws."""
        most = draws or max(_BATCH, min(_MOST_DRAWS, _MOST_AMPLITUDES >> self._width))
        shown = 0.0
        for dtype, resolved in _RESOLVED.items():
            generator, spread = np.random.default_rng([seed, self._width]), _Spread()
            while spread.count < most:
                shape = (min(_BATCH, most - spread.count), self._parameters)
                spread.add(self._gradients(initial(generator, shape), shape, dtype))
                step = max(0.0, self.work * spread.count / most - shown)
                advance(step)
                shown += step
                variance, error = spread.variance_and_error()
                is_resolved = variance > resolved * self._size**2
                if not draws and error <= _TARGET_RELATIVE_ERROR * variance:
                    break
            if is_resolved:
                break
        advance(self.work - shown)
        return (variance, error, spread.count) if is_resolved else (0.0, 0.0, spread.count)

    def _gradients(self, values: Values, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            angles = as_real(values, "initial's result").to(dtype, copy=True).requires_grad_()
            if angles.shape != shape:
                raise ValueError(f"initial must return shape {shape}; got {tuple(angles.shape)}.")
            costs = self._program(angles, None)
            if not costs.requires_grad:  # no parameter is in the observable's light cone
                return torch.zeros(shape, dtype=torch.float64)
            (gradients,) = torch.autograd.grad(costs.sum(), angles, materialize_grads=True)
        if not gradients.isfinite().all():
            raise ValueError(
                f"At {self._width} qubits a gradient is not finite. Choose initial values at "
                "which all the circuit's angles are defined."
            )
        return gradients.double()


class _Spread:
    """The mean over columns of their variances, accumulated in memory that does not grow."""

    def __init__(self) -> None:
        self.count, self._sum, self._sum_of_squares = 0, 0.0, 0.0

    def add(self, rows: Tensor) -> None:
        if not self.count:
            # Sums taken about the first batch's mean lose no digits to a large mean.
            self._centre, self._drift = rows.mean(0), torch.zeros_like(rows[0])
        deviations = rows - self._centre
        squares = deviations.square().mean(1)
        self.count += len(rows)
        self._drift += deviations.sum(0)
        self._sum += float(squares.sum())
        self._sum_of_squares += float(squares.square().sum())

    def variance_and_error(self) -> tuple[float, float]:
        n = self.count
        variance = (self._sum - float(self._drift.square().mean()) / n) / (n - 1)
        scatter = max(0.0, self._sum_of_squares - self._sum**2 / n) / (n - 1)
        return variance, math.sqrt(scatter / n)
