"""What the executor asks of each stage. A state is a buffer of `(2**qubits, rows)` amplitudes."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer

Source = Literal["per_row", "shared"]


@dataclass
class Coefficients:
    """The numbers that the stages read in one pass, or the gradients that they leave for them."""

    per_row: Tensor
    """`(n, rows)`: the phases that depend on inputs."""
    shared: Tensor
    """`(n, 1)`: the phases that depend on weights alone."""
    blocks: dict[Any, Tensor]
    """Each varying block's matrix; as gradients, each block's overlap."""


class Stage(Protocol):
    """A unitary that is applied to the whole state at once."""

    @property
    def reads(self) -> Source | None:
        """The kind of coefficient that the stage depends on, if any."""

    def prepare(self, coefficients: Coefficients) -> Any:
        """The operator that `apply` and `undo` take."""

    def apply(self, operator: Any, state: Buffer) -> Buffer:
        """The state after the stage."""

    def undo(self, operator: Any, state: Buffer) -> Buffer:
        """The state before the stage. The loss's gradient by the state goes back the same way."""

    def collect(self, state: Buffer, adjoint: Buffer, gradients: Coefficients) -> None:
        """Add this stage's gradients, given the state after it and the loss's gradient by that."""
