"""A circuit's axes in the arrays that the kernel reads, divided into sweeps over blocks."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from operator import xor
from typing import NamedTuple

import numpy as np

from qmetric_lightning.simulator.circuit.job import PauliTerm
from qmetric_lightning.simulator.compiled.columns import Columns, Summand, summand_tables
from qmetric_lightning.simulator.compiled.machine_code import Target
from qmetric_lightning.simulator.kernel import ordering
from qmetric_lightning.simulator.kernel.real_circuit import RealAxis, RealCircuit
from qmetric_lightning.simulator.kernel.sweep_steps import FEWEST_VECTOR_BITS, STATE_SHIFT, AxisLine

BLOCK_BYTES = 2**14
"""Two blocks, a state's and its adjoint's, fit the first cache."""
# A state that is larger than the second cache is read in pieces of at least this many bytes.
_CACHED_BYTES, _PIECE_BYTES = 2**19, 2**8


class Sweep(NamedTuple):
    """The fields of a `StepLine` that say which axes it applies, and to which blocks."""

    first: int
    stop: int
    height: int
    block_bytes: int
    block_mask: int
    table: int
    """What to xor to the offset of a block's vector j - 1 to find that of vector j, by the trailing
    zeros of j."""


class Tables:
    """For groups of `group_rows` rows. The axes are the rotations, and then the terms."""

    def __init__(
        self, circuit: RealCircuit, columns: Columns, target: Target, group_rows: int
    ) -> None:
        self.group_rows, self._columns = group_rows, columns
        self._vector_bytes = target.processor.vector_bytes
        self._entry_bytes = group_rows * target.real_bytes
        self._lane_bits = (target.lanes // group_rows).bit_length() - 1
        self._lines: list[AxisLine] = []
        self._summands: list[list[Summand]] = []
        self._walks: list[np.ndarray] = []
        self.first_use: dict[int, int] = {}
        """The first axis that needs each column."""

        self.rotation_sweeps = []
        for bits, axes in groupby(circuit.rotations, lambda axis: self._padded(axis.bits)):
            self.rotation_sweeps += self._add_sweeps(list(axes), bits, commute=False)
        self.rotations = range(len(self._lines))
        self.term_sweeps = []
        if circuit.measurand.kind == "expectations":  # whose order does not matter
            self.term_sweeps = self._add_sweeps(circuit.terms, self._padded(circuit.bits), True)
        self.terms = range(len(self.rotations), len(self._lines))
        self.arrays = summand_tables(self._summands) | {"axes": np.array(self._lines, np.int64)}
        if circuit.measurand.kind != "expectations":
            self.arrays["places"] = circuit.places()
        del self._lines, self._summands

    def _padded(self, bits: int) -> int:
        return max(bits, self._lane_bits + FEWEST_VECTOR_BITS)

    def state_bytes(self, bits: int) -> int:
        return self._entry_bytes << self._padded(bits)

    def _add_sweeps(self, axes: Sequence[RealAxis], bits: int, commute: bool) -> list[Sweep]:
        lane_bits, size, height = self._lane_bits, self._vector_bytes, self.state_bytes(bits)
        piece = _PIECE_BYTES if height > _CACHED_BYTES else size
        block_bits, low_bits = (
            (n // self._entry_bytes).bit_length() - 1 for n in (BLOCK_BYTES, piece)
        )
        masks, sweeps = [(axis.x, axis.z) for axis in axes], []
        for taken, span in ordering.sweeps(masks, bits, block_bits, low_bits, commute):
            # The span's first directions are the lanes; the others lead from vector to vector.
            moves = [(direction >> lane_bits) * size for direction in span.directions[lane_bits:]]
            assert all(direction % 2**lane_bits == 0 for direction in span.directions[lane_bits:])
            first = len(self._lines)
            for at in taken:
                self._add_line(axes[at], *span.masks(*masks[at]))
            highest = sum(1 << move.bit_length() - 1 for move in moves)
            self._walks.append(np.array([*accumulate(moves, xor), 0], np.int64))
            walk = self._walks[-1].ctypes.data
            sweeps.append(
                Sweep(first, len(self._lines), height, size << len(moves), highest | size - 1, walk)
            )
        return sweeps

    def _add_line(self, axis: RealAxis, x: int, z: int) -> None:
        lane_bits, size = self._lane_bits, self._vector_bytes
        (x, lane_x), (z, lane_z) = (divmod(mask, 2**lane_bits) for mask in (x, z))
        # A loop meets each pair once by skipping x's highest bit. Of the lowest three other bits it
        # skips two, and reaches them by moves that the third keeps from changing the sign.
        highest = 2 ** x.bit_length() // 2
        spare = [bit for bit in (1, 2, 4, 8) if bit != highest][:3]
        *bits, third = sorted(spare, key=lambda bit: bool(bit & z))
        moves = [(bit ^ third if bit & z else bit) * size for bit in bits]
        skipped = (highest + sum(bits)) * size | size - 1
        z = (z | axis.z >> lane_bits << STATE_SHIFT) * size
        self._lines.append(AxisLine(x * size, z, skipped, moves[0], moves[1], lane_x, lane_z))
        if isinstance(axis.source, PauliTerm):  # whose one summand is the output that it adds to
            output, _, coefficient = axis.source
            summands = [(self._columns.outputs[output], 0, axis.factor * coefficient)]
        else:
            _, angle, per_row = axis.source
            summands = self._columns.summands(angle, per_row, axis.factor)
        self._summands.append(summands)
        for summand in summands:
            for column in summand[:2]:
                self.first_use.setdefault(column, len(self._lines) - 1)
