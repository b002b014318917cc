"""The matrix of fidelities between the states that a feature map makes of some rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from qiskit import QuantumCircuit
from torch import Tensor

from qmetric_lightning.analysis.given_circuit import flat_weights, is_more_than_its_circuit
from qmetric_lightning.errors import NO_INPUTS, NotMeasurableError
from qmetric_lightning.functional import kernels
from qmetric_lightning.functional.arguments import Values, as_real
from qmetric_lightning.layers.any_circuit import circuit_and_weights
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.report.result import MOST_VALUES_IN_A_PAGE, Result, View
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.picture import Picture, draw_picture
from qmetric_lightning.simulator import compile_states, logical_qubits

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLOCK_BYTES = 2**24
_LONG_WORK = 2**32


class KernelMatrix(Result, np.ndarray):
    """A NumPy array that also prints, displays and saves as a result. Its CSV is the matrix."""

    title = "Quantum kernel"

    def alignment(self, labels: Values, balanced: bool = False) -> float:
        """How well the kernel suits the labels, up to 1: `functional.target_alignment`."""
        return float(kernels.target_alignment(self, labels, balanced))

    @property
    def concentration(self) -> tuple[float, float]:
        """The mean and the variance off the diagonal. Near 0, no row resembles another."""
        mean, variance = kernels.kernel_concentration(self)
        return float(mean), float(variance)

    def geometric_difference(self, classical: Values, regularization: float = 0) -> float:
        """From a classical kernel of the same rows: `functional.geometric_difference`."""
        return float(kernels.geometric_difference(self, classical, regularization))

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # What is computed from a kernel is a plain array, or a number.
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __str__(self) -> str:
        return super().__str__() if self.ndim == 2 else str(np.asarray(self))

    def _between_rows(self) -> np.ndarray:
        """All values but those of a row with itself."""
        matrix = np.asarray(self)
        is_own = len(matrix) > 1 and np.array_equal(matrix, matrix.T)
        return matrix[~np.eye(len(matrix), dtype=bool)] if is_own else matrix.ravel()

    def lead(self) -> list[str]:
        return [
            f"The mean fidelity between two rows is {self._between_rows().mean():.3g}.",
            "At 1, two rows have the same state; at 0, their states have nothing in common. A "
            "model learns from the differences between these values.",
        ]

    def tables(self, view: View) -> list[Table]:
        if view == "csv":
            return [Table(self.title, [*map(str, range(self.shape[1]))], self.tolist())]
        values = self._between_rows()
        row = [*self.shape, *map(float, (values.mean(), values.var(), values.min(), values.max()))]
        columns = ["Rows", "Columns", "Mean", "Variance", "Smallest", "Largest"]
        return [Table("Fidelities between different rows", columns, [row])]

    def has_large_csv(self) -> bool:
        return self.size > MOST_VALUES_IN_A_PAGE

    def pictures(self) -> dict[str, list[Picture]]:
        charts = [
            ("The matrix", "With rows sorted by class, a good kernel shows blocks.", self._draw),
            ("Its values", "A concentrated kernel would fill one narrow bar.", self._draw_values),
        ]
        return {"Fidelities": [draw_picture(*chart) for chart in charts]}

    def _draw(self, axes: "Axes") -> None:
        image = axes.imshow(np.asarray(self), vmin=0, vmax=1, cmap="Blues", aspect="auto")
        axes.figure.colorbar(image, label="fidelity", fraction=0.2, aspect=12)
        axes.set(xlabel="column", ylabel="row")

    def _draw_values(self, axes: "Axes") -> None:
        axes.hist(self._between_rows(), 50, range=(0, 1))
        axes.set(xlabel="fidelity", ylabel="pairs")


def quantum_kernel(
    feature_map: Any,
    x: Values,
    y: Values | None = None,
    *,
    weights: Values | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> KernelMatrix:
    """|⟨φ(xᵢ)|φ(yⱼ)⟩|², exactly, as a `(len(x), len(y))` array. No device is called.

    Args:
        feature_map: A Qiskit circuit or kernel, a PennyLane function or QNode of one row, or a
            layer. All of a circuit's parameters are inputs, unless `weights` is given.
        x: Rows `(rows, inputs)`, or one row.
        y: Other rows, for the columns. By default `x`.
        weights: Values for the feature map's weights. By default a layer's own. A PennyLane
            function gets them as its second argument.
        memory_budget: In bytes, for the states and the matrix.

    >>> from qiskit.circuit.library import z_feature_map
    >>> quantum_kernel(z_feature_map(1, reps=1), [[0.0], [np.pi / 4]]).round(3).tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """
    left = _as_rows(x, "x")
    right = left if y is None or y is x else _as_rows(y, "y")
    layer, values = _read(feature_map, left[0] if torch.is_tensor(x) else left[0].numpy(), weights)
    if not (width := len(layer.input_params)):
        raise NotMeasurableError(NO_INPUTS)
    if width == 1 and np.ndim(x) == 1:  # numbers, one for each row
        left, right = (left.T,) * 2 if right is left else (left.T, right.reshape(-1, 1))
    if {left.shape[1], right.shape[1]} != {width}:
        raise ValueError(
            f"The feature map takes rows of {width} values, and got {tuple(left.shape)} and "
            f"{tuple(right.shape)}. If some of its parameters are weights, pass weights=."
        )
    qubits, pairs = len(logical_qubits(layer.circuit)), len(left) * len(right)
    rows = len(left) if right is left else len(left) + len(right)
    work = f"A kernel of {len(left)} × {len(right)} rows on {qubits} qubits"
    require_memory(16 * rows * 2**qubits + 8 * pairs, memory_budget, work)
    parts = layer.circuit, layer.input_params, layer.weight_params
    program = compile_states(*parts, memory_budget=memory_budget)
    with torch.no_grad():
        states = program(left, values)
        matrix = _fidelities(states, states if right is left else program(right, values))
    if not matrix.sum().isfinite():
        raise ValueError("The feature map is not defined for some rows, as arcsin is not beyond 1.")
    return matrix.numpy().view(KernelMatrix)


def _read(feature_map: Any, row: Values, weights: Values | None) -> tuple[LayerCircuit, Tensor]:
    present: Values | None
    if is_more_than_its_circuit(feature_map):
        raise NotMeasurableError(
            f"{type(feature_map).__name__} may change the rows before its circuit gets them. Pass "
            "the quantum layer itself, or its circuit, with the rows as they arrive there."
        )
    if isinstance(circuit := getattr(feature_map, "feature_map", None), QuantumCircuit):
        # A Qiskit kernel. A trainable one holds its weights, with None until they are set.
        trained = list(getattr(feature_map, "training_parameters", None) or ())
        inputs = [parameter for parameter in circuit.parameters if parameter not in trained]
        own = [*feature_map.parameter_values] if trained else []
        layer, present = LayerCircuit(circuit, inputs, trained, []), None if None in own else own
    elif isinstance(feature_map, QuantumCircuit) and weights is None:
        layer, present = LayerCircuit(feature_map, [*feature_map.parameters], [], []), None
    else:
        takes_weights = callable(feature_map) and not isinstance(feature_map, torch.nn.Module)
        example = [as_real(weights, "weights")] if takes_weights and weights is not None else []
        layer, present = circuit_and_weights(feature_map, row, *example)
    return layer, flat_weights(layer, present if weights is None else weights)


def _as_rows(rows: Values, name: str) -> Tensor:
    matrix = torch.atleast_2d(as_real(rows, name)).double().cpu()
    if matrix.ndim != 2 or not matrix.numel() or not matrix.isfinite().all():
        raise ValueError(
            f"{name} must be finite numbers of shape (rows, inputs), with at least one row; got "
            f"shape {tuple(matrix.shape)} with {int((~matrix.isfinite()).sum())} not finite."
        )
    return matrix


def _fidelities(left: Tensor, right: Tensor) -> Tensor:
    matrix = torch.empty(len(left), len(right), dtype=torch.float64)
    step = max(min(_BLOCK_BYTES // (16 * len(right)), 128), 1)
    is_long = matrix.numel() * left.shape[1] > _LONG_WORK
    with progress_bar("Kernel", len(left), is_long) as advance:
        for start in range(0, len(left), step):
            rows, first = slice(start, start + step), start if right is left else 0
            overlaps = left[rows].conj().resolve_conj() @ right[first:].T
            block = overlaps.real.square().addcmul_(overlaps.imag, overlaps.imag).clamp_(max=1)
            if right is left:  # the other half is the mirror image
                own = block[:, :step]
                own.copy_((own + own.T) / 2)
                matrix[first:, rows] = block.T
            matrix[rows, first:] = block
            advance(step)
    return matrix
