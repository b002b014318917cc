"""What is read from the final state, and the loss's gradient by that state."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.job import PauliTerm, SimulationJob
from qmetric_lightning.simulator.circuit.parities import signs
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.stages.permutations import gather


class Readout:
    """Reads the amplitudes of the lowest qubits, with any others in |0⟩."""

    def __init__(self, job: SimulationJob, precision: Precision) -> None:
        self.width = job.measurand.width

    def read(self, state: Buffer) -> Tensor:
        """`(width, rows)`, valid while `state` is held."""
        return state.tensor[: self.width]

    def adjoint(self, state: Buffer, gradient: Tensor) -> Buffer:
        """The loss's gradient by the state, from its gradient `(width, rows)` by the values."""
        result = state.blank()
        result.tensor[: self.width] = gradient
        result.tensor[self.width :] = 0
        return result


class ProbabilityReadout(Readout):
    """The distribution of the lowest qubits."""

    def read(self, state: Buffer) -> Tensor:
        squares = _products(state, state)
        parts = squares.view(-1, self.width, state.width, 2, real=True)
        marginal = parts[0] if self.width == state.height else parts.sum(0)
        return marginal[..., 0] + marginal[..., 1]

    def adjoint(self, state: Buffer, gradient: Tensor) -> Buffer:
        result, shape = state.blank(), (-1, *gradient.shape)
        scale = (2 * gradient).to(state.tensor.dtype).contiguous()
        torch.mul(state.view(*shape), scale, out=result.view(*shape))
        return result


def _group(term: PauliTerm) -> tuple[int, bool]:
    """Terms that flip the same qubits, with Y on an odd or an even number, share one pass."""
    return term.mask("XY"), term.mask("Y").bit_count() % 2 == 1


def table_bytes(job: SimulationJob) -> int:
    """What building the job's readout takes for each amplitude."""
    tables = {(_group(term), term.observable) for term in job.terms}
    return 16 * len(tables) + 8 * len({group for group, _ in tables})


class ExpectationReadout(Readout):
    """The expectation values of Pauli sums.

    A group of terms maps ψ[z] to table[z] · partner[z]. The partner is ψ with the group's qubits
    flipped, times -i if the terms have an odd number of Y, which leaves the table real.
    """

    def __init__(self, job: SimulationJob, precision: Precision) -> None:
        width = self.width = job.measurand.width
        index = np.arange(2**job.num_qubits)
        tables: dict[tuple[int, bool], dict[int, np.ndarray]] = defaultdict(dict)
        for term in job.terms:
            y_pairs = term.mask("Y").bit_count() // 2
            values = term.coefficient * (-1) ** y_pairs * signs(job.num_qubits, term.mask("YZ"))
            rows = tables[_group(term)]
            rows[term.observable] = rows.get(term.observable, 0) + values[:, 0]
        self._groups = [
            (
                torch.from_numpy(index ^ x_mask).to(precision.device) if x_mask else None,
                has_odd_y,
                None if len(rows) == width else torch.tensor(sorted(rows), device=precision.device),
                precision.tensor(np.stack([rows[observable] for observable in sorted(rows)])),
            )
            for (x_mask, has_odd_y), rows in tables.items()
        ]

    def read(self, state: Buffer) -> Tensor:
        total = None
        for flipped, has_odd_y, observables, table in self._groups:
            products = _products(state, _partner(state, flipped, has_odd_y))
            values = torch.mm(table, products.view(state.height, -1, real=True))
            if observables is not None:
                values = values.new_zeros(self.width, values.shape[1]).index_copy_(
                    0, observables, values
                )
            total = values if total is None else total.add_(values)
        assert total is not None
        return total.view(self.width, -1, 2).sum(2)

    def adjoint(self, state: Buffer, gradient: Tensor) -> Buffer:
        # One column for each real and each imaginary part.
        doubled = torch.stack([gradient, gradient], 2).view(self.width, -1).mul_(2)
        total = None
        for flipped, has_odd_y, observables, table in self._groups:
            part, partner = state.blank(), _partner(state, flipped, has_odd_y)
            scale = part.view(state.height, -1, real=True)
            torch.mm(table.T, doubled if observables is None else doubled[observables], out=scale)
            scale.mul_(partner.view(state.height, -1, real=True))
            if total is None:
                total = part
            else:
                total.tensor.add_(part.tensor)
        assert total is not None
        return total


def _partner(state: Buffer, flipped: Tensor | None, has_odd_y: bool) -> Buffer:
    if flipped is None:
        return state
    partner = gather(state, flipped)
    if has_odd_y:
        partner.tensor.mul_(-1j)
    return partner


def _products(left: Buffer, right: Buffer) -> Buffer:
    """The real parts' products beside the imaginary parts': each pair sums to Re(left* · right)."""
    result = left.blank()
    torch.mul(left.view(-1, real=True), right.view(-1, real=True), out=result.view(-1, real=True))
    return result
