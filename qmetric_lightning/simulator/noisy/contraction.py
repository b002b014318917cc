"""Plans a noisy job as a list of small products, on arrays that lie in one stretch of memory.

A density matrix is 4ⁿ real numbers, one for each Pauli string: an array with an axis of length 4,
a *leg*, for each qubit. A leg appears when its qubit is first used, and a block moves its own two
legs to the front, so that the sixteen numbers which it gives lie side by side.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, product

import numpy as np

from qmetric_lightning.simulator.circuit.expressions import Form
from qmetric_lightning.simulator.noisy.factors import Block, Factor
from qmetric_lightning.simulator.noisy.step_code import DOT, ENCODE, LANES, MIX, DensityStep

_GROUND = np.array([1.0, 0, 0, 1])  # |0⟩⟨0| = (I + Z) / 2
_NO_GRADIENT = -1

Legs = tuple[int | None, ...]
"""Of an axis that is named None, only the first entry counts."""


@dataclass(frozen=True)
class Operand:
    """Where some numbers lie, and their gradient if one is needed."""

    start: int
    size: int
    gradient: int = _NO_GRADIENT
    per_row: bool = False
    is_kept: bool = False
    """Whether it may be read again, so that its memory is never handed on."""
    legs: Legs = ()
    """The name of each axis, fastest first. Several observables' arrays follow one another."""

    def moved(self, by: int) -> "Operand":
        gradient = self.gradient + by * (self.gradient != _NO_GRADIENT)
        return replace(self, start=self.start + by, gradient=gradient, is_kept=True)

    def at(self, leg: int, index: int) -> "Operand":
        """The entries that have this index on the leg."""
        legs = tuple(None if own == leg else own for own in self.legs)
        return replace(self.moved(index * 4 ** self.legs.index(leg)), legs=legs)

    def other_legs(self, legs: Legs) -> Legs:
        return tuple(leg for leg in self.legs if leg is not None and leg not in legs)


class Contraction:
    """The steps that give a job's outputs, and its gradients by the `wanted` kinds of term.

    Attributes:
        steps: Those that all rows share, under False, and each row's own.
        angles: That of each `MIX` among them.
        size: How many numbers the memory holds.
    """

    def __init__(self, wanted: frozenset[str]) -> None:
        self.steps: dict[bool, list[DensityStep]] = {False: [], True: []}
        self.constants: list[tuple[int, np.ndarray]] = []
        self.indices: list[np.ndarray] = []
        self.angles: dict[bool, list[Form]] = {False: [], True: []}
        self.size, self._num_indices, self._wanted = 0, 0, wanted
        self._free: dict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        self._tables: dict[tuple[int, ...], int] = {}
        self._identity = self.constant(np.eye(LANES))

    def constant(self, values: np.ndarray, legs: Legs = ()) -> Operand:
        self.constants.append((self.size, values.ravel()))
        start, self.size = self.size, self.size + -(-values.size // LANES) * LANES
        return Operand(start, values.size, is_kept=True, legs=legs)

    def start(self, encoded: Sequence[int]) -> Operand:
        """The first state. Its legs are the qubits whose amplitudes each row gives."""
        if not encoded:
            return self.constant(np.ones(1))
        legs = *encoded, *[None] * (len(encoded) == 1)
        state = self._new(4 ** len(legs), True, "amplitudes" in self._wanted)
        places = self._index([int(f"{at:b}", 4) for at in range(2 ** len(encoded))])
        operands = 0, 0, 0, 0, state.start, state.gradient
        self.steps[True].append(DensityStep(ENCODE, 2 ** len(encoded), places, 0, *operands))
        return replace(state, legs=legs)

    def block_matrix(self, block: Block, used: Container[int | None]) -> Operand:
        """The block's product, as `_apply` reads it. A qubit that is not yet `used` is in |0⟩."""
        first, *others = block
        starts = [np.eye(4) if q in used else _GROUND[:, None] for q in first.qubits]
        first = first._replace(parts=first.parts @ reduce(np.kron, starts[::-1]))
        runs = groupby(map(self._matrix, [first, *others]), lambda matrix: matrix.per_row)
        return reduce(self._then, (reduce(self._then, run) for _, run in runs))

    def evolve(self, state: Operand, blocks: Sequence[Block]) -> Operand:
        """The state, or observables, after the blocks. The legs are named by their qubits."""
        for block in blocks:
            qubits, matrix = block[0].qubits, self.block_matrix(block, state.legs)
            state = self._apply(state, tuple(q for q in qubits if q in state.legs), matrix, qubits)
        return state

    def product(self, first: Operand, second: Operand) -> Operand:
        """Summed over the legs that both have. `second` should be the smaller."""
        made = second.other_legs(first.legs)
        summed, made = second.other_legs(made), made + (None,) * (2 - len(made))
        matrix = self.reordered(second, (*made[:2], *summed, *made[2:]))
        return self._apply(first, summed, matrix, made)

    def reordered(self, array: Operand, legs: Legs) -> Operand:
        if legs == array.legs and None not in legs:
            return array
        summed = tuple(leg for leg in legs[:2] if leg is not None)
        return self._apply(array, summed, self._identity, legs[:2], legs[2:])

    def read(self, state: Operand, observables: Operand) -> None:
        """Each output is the product of the state with one observable, whose legs are the same."""
        table = self._index(np.arange(0, state.size, LANES))
        for output, at in enumerate(range(0, observables.size, state.size)):
            self._dot(output, state, table, replace(observables.moved(at), size=state.size))

    def read_strings(
        self, state: Operand, output: int, entries: Sequence[tuple[int, float]]
    ) -> None:
        """Add to an output some of the state's entries, each given by its place and a factor."""
        strings, by = map(np.array, zip(*entries, strict=True))
        observable = self.constant(by[:, None] * np.eye(LANES)[strings % LANES])
        self._dot(output, state, self._index(strings // LANES * LANES), observable)

    def _dot(self, output: int, state: Operand, table: int, observable: Operand) -> None:
        operands = state.start, state.gradient, observable.start, observable.gradient
        self.steps[True].append(
            DensityStep(DOT, observable.size // LANES, table, 0, *operands, output, 0)
        )

    def _matrix(self, factor: Factor) -> Operand:
        count, _, before = factor.parts.shape
        parts = self.constant(factor.parts.reshape(count, -1, LANES, before).swapaxes(2, 3))
        if factor.angle is None:
            return parts
        is_wanted = ("per_row" if factor.per_row else "shared") in self._wanted
        matrix = self._new(parts.size // 3, factor.per_row, is_wanted)
        operands = parts.start, 0, 0, 0, matrix.start, matrix.gradient
        self.steps[factor.per_row].append(DensityStep(MIX, matrix.size // LANES, 0, 0, *operands))
        self.angles[factor.per_row].append(factor.angle)
        return matrix

    def _then(self, first: Operand, second: Operand) -> Operand:
        return self._apply(replace(first, legs=(0, 1)), (0, 1), second, (0, 1))

    def _apply(
        self, old: Operand, summed: Legs, matrix: Operand, made: Legs, rest: Legs | None = None
    ) -> Operand:
        """`old` times a matrix, with the legs `made` and then the `rest` of its own.

        The matrix's axes are the first two legs that it makes, the `summed` ones, and its others.
        """
        rest = old.other_legs(summed) if rest is None else rest
        copies, width, depth = old.size // 4 ** len(old.legs), 4 ** len(made), 4 ** len(summed)
        count, terms = copies * 4 ** len(rest), min(LANES, depth)
        has_gradient = max(old.gradient, matrix.gradient) != _NO_GRADIENT
        new = self._new(count * width, old.per_row or matrix.per_row, has_gradient)
        bases, offsets = self._table(old.legs, rest, copies), self._table(old.legs, summed, 1)
        for row, column in product(range(0, width, LANES), range(0, depth, LANES)):
            tile = matrix.moved(row * depth + column * LANES)
            reads = bases, offsets + column, old.start, old.gradient, tile.start, tile.gradient
            writes = new.start + row, new.gradient + row * has_gradient, width, column
            self.steps[new.per_row].append(DensityStep(terms, count, *reads, *writes))
        for used, other in ((old, matrix), (matrix, old)):
            if used.per_row == new.per_row and not used.is_kept:
                if other.gradient == _NO_GRADIENT:  # else the backward pass reads it
                    self._free[used.size, used.per_row, False].append(used.start)
                if used.gradient != _NO_GRADIENT:
                    self._free[used.size, used.per_row, True].append(used.gradient)
        return replace(new, legs=(*made, *rest))

    def _table(self, legs: Legs, varied: Legs, copies: int) -> int:
        """The places of the entries that differ only on the `varied` legs, in each copy."""
        if (key := (copies, len(legs), *map(legs.index, varied))) not in self._tables:
            places = 4 ** len(legs) * np.arange(copies)
            for leg in reversed(varied):
                places = np.add.outer(places, 4 ** legs.index(leg) * np.arange(4)).ravel()
            self._tables[key] = self._index(places)
        return self._tables[key]

    def _index(self, values: Sequence[int] | np.ndarray) -> int:
        self.indices.append(np.asarray(values, np.int32))
        self._num_indices += len(values)
        return self._num_indices - len(values)

    def _new(self, size: int, per_row: bool, has_gradient: bool) -> Operand:
        def take(is_gradient: bool) -> int:
            if free := self._free[size, per_row, is_gradient]:
                return free.pop()
            self.size += size
            return self.size - size

        return Operand(take(False), size, take(True) if has_gradient else _NO_GRADIENT, per_row)
