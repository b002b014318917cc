"""A run of diagonal gates as one multiplication.

Flips between the gates only change which bits sign each gate's `parity_terms`, so the whole run has
one such sum, and a matrix product with a table of signs evaluates it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.parities import signs
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.stages.stage import Coefficients, Source

_LARGEST_WHOLE_TABLE = 2**16


class _SignTable:
    """Multiplies by `signs(num_bits, masks)`, which for many bits is kept as two small factors."""

    def __init__(self, num_bits: int, masks: np.ndarray, precision: Precision) -> None:
        self._height = 2**num_bits
        self._slots = None
        if self._height * len(masks) > _LARGEST_WHOLE_TABLE:
            low_bits = num_bits // 2
            low_masks, low = np.unique(masks % 2**low_bits, return_inverse=True)
            masks, high = np.unique(masks >> low_bits, return_inverse=True)
            num_bits -= low_bits
            self._low = precision.tensor(signs(low_bits, low_masks)).expand(len(masks), -1, -1)
            self._slots = torch.from_numpy(high * len(low_masks) + low).to(precision.device)
        self._high = precision.tensor(signs(num_bits, masks))

    def times(self, coefficients: Tensor) -> Buffer:
        """`(2**num_bits, rows)` from `(masks, rows)`."""
        rows = coefficients.shape[1]
        if self._slots is not None:
            high, _, low = self._low.shape
            grid = coefficients.new_zeros(high * low, rows).index_copy_(
                0, self._slots, coefficients
            )
            coefficients = torch.bmm(self._low, grid.view(high, low, rows)).view(high, -1)
        result = Buffer(self._height, rows, coefficients)
        torch.mm(self._high, coefficients, out=result.view(self._high.shape[0], -1))
        return result

    def transposed_times(self, values: Tensor) -> Tensor:
        """`(masks, rows)` from `(2**num_bits, rows)`."""
        if self._slots is None:
            return torch.mm(self._high.T, values)
        rows = values.shape[1]
        partial = torch.mm(self._high.T, values.view(self._high.shape[0], -1))
        grid = torch.bmm(self._low.mT, partial.view(len(partial), -1, rows))
        return grid.view(-1, rows).index_select(0, self._slots)


class Phases:
    """Multiplies by exp(i Σ ±coefficient), with `source` the coefficients or where to read them."""

    def __init__(
        self,
        num_qubits: int,
        masks: Sequence[int],
        source: np.ndarray | tuple[Source, slice],
        precision: Precision,
    ) -> None:
        self._table = _SignTable(num_qubits, np.array(masks), precision)
        self._complex = precision.tensor(np.zeros(0, complex))
        self.reads: Source | None = None
        if isinstance(source, np.ndarray):
            self._constant = self._factors(precision.tensor(source[:, None] % (2 * np.pi)))
        else:
            self.reads, self._rows = source

    def _factors(self, coefficients: Tensor) -> Buffer:
        phases = self._table.times(coefficients)
        cosines = phases.blank()
        factors = Buffer(phases.height, phases.width, self._complex)
        # torch.polar and a complex exp are not vectorised, and take three times as long.
        torch.cos(phases.tensor, out=cosines.tensor)
        torch.complex(cosines.tensor, phases.tensor.sin_(), out=factors.tensor)
        return factors

    def prepare(self, coefficients: Coefficients) -> Buffer:
        if self.reads is None:
            return self._constant
        return self._factors(getattr(coefficients, self.reads)[self._rows])

    def apply(self, operator: Buffer, state: Buffer) -> Buffer:
        result = Buffer(state.height, max(state.width, operator.width), state.tensor)
        torch.mul(state.tensor, operator.tensor, out=result.tensor)
        return result

    def undo(self, operator: Buffer, state: Buffer) -> Buffer:
        return self.apply(_conjugate(operator), state)

    def collect(self, state: Buffer, adjoint: Buffer, gradients: Coefficients) -> None:
        assert self.reads is not None
        products = _conjugate(state)
        products.tensor.mul_(adjoint.tensor)
        if self.reads == "shared":
            by_phase = torch.view_as_real(products.tensor.sum(1, keepdim=True))[..., 0, :]
        else:
            by_phase = products.view(state.height, -1, real=True)
        # The gradient is the imaginary part; taking it after the product saves a strided pass.
        by_coefficient = self._table.transposed_times(by_phase)[:, 1::2]
        getattr(gradients, self.reads)[self._rows].add_(by_coefficient)


def _conjugate(values: Buffer) -> Buffer:
    result = values.blank()
    torch.conj_physical(values.tensor, out=result.tensor)
    return result
