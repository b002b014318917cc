"""The dimension of a circuit's dynamical Lie algebra, and what it implies."""

from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Self

from qiskit import QuantumCircuit
from torch import nn

from qmetric_lightning.analysis.given_circuit import read_circuit
from qmetric_lightning.analysis.lie_closure import close
from qmetric_lightning.analysis.lie_generators import trainable_generators
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.formatting import list_names
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHARTED_EXCESS = 1000


class LieDimension(Result, int):
    """A whole number that also prints, displays and saves as a result.

    Attributes:
        is_exact: False if the number is only a bound: a lower one if the count stopped early.
        is_upper_bound: Whether the count ended, but may have missed a relation between the gates.
        qubits: Those that a gate acts on.
        growth: The dimension after each generator, in the circuit's order.
    """

    title = "Lie algebra dimension"
    is_exact: bool
    is_upper_bound: bool
    qubits: int
    growth: list[int]
    notes: list[str]

    def __new__(cls, dimension: int, **attributes: Any) -> Self:
        vars(self := super().__new__(cls, dimension)).update(attributes)
        return self

    @property
    def largest(self) -> int:
        """4ⁿ − 1: the dimension of a circuit that, deep enough, makes any unitary."""
        return 4**self.qubits - 1

    def _by_kind(self, exact: str, lower: str, upper: str) -> str:
        return exact if self.is_exact else upper if self.is_upper_bound else lower

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, specification: str) -> str:
        return self._by_kind("", "at least ", "at most ") + format(int(self), specification)

    def lead(self) -> list[str]:
        largest = f"{self.largest:,}" if self.largest < 10**9 else f"{Decimal(self.largest):.1e}"
        bounded = self._by_kind("", "at most ", "at least ")
        stopped = self._by_kind("", " The count stopped early; raise limit to go on.", "")
        sentences = [
            f"The trainable gates generate {self:,} of the {largest} possible dimensions.{stopped}",
            "Repeated until its depth no longer matters, the circuit gives an observable in the "
            f"algebra a variance in proportion to {bounded}1/{int(self):,}, unless the algebra "
            "splits into independent parts. So an exponential dimension means a barren plateau at "
            "depth. A shallow circuit can have far larger gradients: plateau_scan measures them.",
        ]
        if (self.is_exact or self.is_upper_bound) and self < 2**self.qubits:
            sentences.append(
                f"A classical computer can train such an observable on {self:,} numbers for each "
                f"input, fewer than the state's 2^{self.qubits} amplitudes."
            )
        elif self >= 2**self.qubits and not self.is_upper_bound:
            sentences.append("Simulating the algebra is no cheaper than simulating the state.")
        return sentences + self.notes

    def tables(self, view: View) -> list[Table]:
        row: list = [int(self), self._by_kind("exact", "lower bound", "upper bound"), self.qubits]
        return [Table(self.title, ["Dimension", "Kind", "Qubits"], [row])]

    def pictures(self) -> dict[str, list[Picture]]:
        caption = "A flat stretch is gates that add no new kind of motion."
        return {"Growth": [draw_picture("Dimension, gate by gate", caption, self._draw)]}

    def _draw(self, axes: "Axes") -> None:
        axes.semilogy(range(1, len(self.growth) + 1), self.growth, ".-", drawstyle="steps-post")
        if self.largest < _CHARTED_EXCESS * self:
            axes.axhline(self.largest, color=COLORS[1], linestyle="--", label="any unitary")
            draw_legend(axes)
        axes.set(xlabel="generators", ylabel="dimension")
        axes.locator_params("x", integer=True)


def lie_dimension(circuit: Any, example: Any = (), *, limit: int = 100_000) -> LieDimension:
    """The dimension of the Lie algebra of the trainable gates' generators.

    Args:
        circuit: A circuit, network or layer of Qiskit or PennyLane. In a bare Qiskit circuit the
            parameters named like x or input carry data, unless all are named so.
        example: For PennyLane, an argument to call it with, or a tuple of them.
        limit: Past this dimension, or the work that goes with it, the result is a lower bound.

    Raises:
        NotMeasurableError: The circuit has no trainable gate, or cannot be read.

    >>> from qiskit.circuit.library import real_amplitudes
    >>> lie_dimension(real_amplitudes(3, reps=3))
    28
    """
    require_count(limit, "limit", 1)
    layer, _, notes = read_circuit(circuit, example)
    is_function = callable(circuit) and not isinstance(circuit, nn.Module)
    if (is_function or isinstance(circuit, QuantumCircuit)) and layer.input_params:
        if layer.weight_params:
            names = list_names([parameter.name for parameter in layer.input_params])
            notes.append(f"These were taken for inputs, and do not count: {names}.")
        else:
            layer = replace(layer, input_params=[], weight_params=layer.input_params)
    generators = trainable_generators(layer)
    if not generators.sums:
        raise NotMeasurableError(
            "No weight of the circuit moves its state. Pass it unbound, with its parameters free."
        )
    if generators.reuploads:
        notes.append(
            "Inputs also enter between the trainable gates. Those gates are left out, so the "
            "circuit as a whole may have smaller gradients and be harder to simulate."
        )
    growth, is_complete = close(generators.sums, generators.qubits, limit)
    is_complete &= generators.is_complete or growth[-1] == 4**generators.qubits - 1
    if is_doubtful := growth[-1] > max(growth[: generators.faithful], default=1):
        notes.append(
            "Fixed angles and factors with many digits count as unrelated, as random ones are, and "
            "one weight's gates may count in several parts. The true dimension can be smaller."
        )
    return LieDimension(
        growth[-1],
        is_exact=is_complete and not is_doubtful,
        is_upper_bound=is_complete and is_doubtful,
        qubits=generators.qubits,
        growth=growth,
        notes=notes,
    )
