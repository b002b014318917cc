"""Plans a noisy job as a list of small products, on arrays that lie in one stretch of memory.

A density matrix is 4ⁿ real numbers, one for each Pauli string: an array with an axis of length 4,
a *leg*, for each qubit. A leg appears when its qubit is first used, and a block moves its own two
legs to the front, so that the sixteen numbers which it gives lie side by side.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, product

import numpy as np

from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.noisy.factors import Block, Factor
from qmetric_lightning.simulator.noisy.step_code import DOT, MIX, Step
from qmetric_lightning.simulator.noisy.vector_code import LANES

_GROUND = np.array([1.0, 0, 0, 1])  # |0⟩⟨0| = (I + Z) / 2
_NO_GRADIENT = -1


@dataclass(frozen=True)
class Array:
    """Where some numbers lie, and their gradient if one is needed."""

    start: int
    size: int
    gradient: int = _NO_GRADIENT
    per_row: bool = False
    is_constant: bool = False
    legs: tuple[int, ...] = ()
    """The qubit of each axis, fastest first. Several observables' arrays follow one another."""


class Contraction:
    """The steps that give a job's outputs, and its gradients by the `wanted` kinds of term.

    Attributes:
        steps: Those that all rows share, under False, and each row's own.
        size: How many numbers the memory holds.
    """

    def __init__(self, job: SimulationJob, wanted: frozenset[str]) -> None:
        self.steps: dict[bool, list[Step]] = {False: [], True: []}
        self.constants: list[tuple[int, np.ndarray]] = []
        self.indices: list[np.ndarray] = []
        self.slopes: list[float] = []
        self.size, self._num_indices, self._wanted = 0, 0, wanted
        self._columns = [
            {term: at for at, term in enumerate(table.columns())}
            for table in (job.shared, job.per_row)
        ]
        self._free: dict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        self._tables: dict[tuple[int, ...], tuple[int, int]] = {}

    def constant(self, values: np.ndarray, legs: Sequence[int] = ()) -> Array:
        self.constants.append((self.size, values.ravel()))
        start, self.size = self.size, self.size + -(-values.size // LANES) * LANES
        return Array(start, values.size, is_constant=True, legs=tuple(legs))

    def evolve(self, state: Array, blocks: Sequence[Block]) -> Array:
        """The state, or observables, after the blocks. A qubit without a leg is in |0⟩."""
        for first, *others in blocks:
            qubits = first.qubits
            if len(qubits) > 2:
                state = self._apply(state, qubits, self._tiles(first.parts[0]))
                continue
            starts = [np.eye(4) if q in state.legs else _GROUND[:, None] for q in qubits]
            first = first._replace(parts=first.parts @ np.kron(*starts[::-1]))
            runs = groupby(map(self._matrix, [first, *others]), lambda matrix: matrix.per_row)
            matrix = reduce(self._then, (reduce(self._then, run) for _, run in runs))
            state = self._apply(state, qubits, [[matrix]])
        return state

    def reordered(self, array: Array, legs: Sequence[int]) -> Array:
        identity = self.constant(np.eye(LANES))
        for at in reversed(range(0, len(legs) - 1, 2)):
            array = self._apply(array, tuple(legs[at : at + 2]), [[identity]])
        return array

    def read(self, state: Array, observables: Array) -> None:
        """Each output is the product of the state with one observable, whose legs are the same."""
        table = self._index(np.arange(0, state.size, LANES))
        for output, at in enumerate(range(0, observables.size, state.size)):
            gradient = observables.gradient + at * (observables.gradient != _NO_GRADIENT)
            self._dot(output, state, table, Array(observables.start + at, state.size, gradient))

    def read_strings(self, state: Array, output: int, strings: np.ndarray, by: np.ndarray) -> None:
        """An output is the sum of the state's entries at `strings`, times `by`."""
        observable = self.constant(by[:, None] * np.eye(LANES)[strings % LANES])
        self._dot(output, state, self._index(strings // LANES * LANES), observable)

    def _dot(self, output: int, state: Array, table: int, observable: Array) -> None:
        operands = state.start, state.gradient, observable.start, observable.gradient
        self.steps[True].append(Step(DOT, observable.size // LANES, table, 0, *operands, output, 0))

    def _matrix(self, factor: Factor) -> Array:
        """As (before, after), the order in which `_apply` reads it."""
        parts = self.constant(factor.parts.swapaxes(1, 2))
        if factor.angle is None:
            return parts
        is_wanted = ("per_row" if factor.per_row else "shared") in self._wanted
        matrix = self._new(parts.size // 3, factor.per_row, is_wanted)
        terms = {term: slope for term, slope in factor.angle.items() if term != ONE}
        columns = self._index([self._columns[factor.per_row][term] for term in terms])
        operands = parts.start, 0, len(self.slopes), len(terms), matrix.start, matrix.gradient
        self.steps[factor.per_row].append(Step(MIX, matrix.size // LANES, columns, 0, *operands))
        self.slopes += [*terms.values(), factor.angle.get(ONE, 0.0)]
        return matrix

    def _then(self, first: Array, second: Array) -> Array:
        return self._apply(replace(first, legs=(0, 1)), (0, 1), [[second]])

    def _tiles(self, matrix: np.ndarray) -> list[list[Array]]:
        count = len(matrix) // LANES
        tiles = matrix.reshape(count, LANES, count, LANES).transpose(0, 2, 3, 1)
        return [[self.constant(tile) for tile in row] for row in tiles]

    def _apply(self, old: Array, qubits: tuple[int, ...], tiles: list[list[Array]]) -> Array:
        """`old` times a matrix on `qubits`, which comes in tiles of at most 16 × 16."""
        matrix, places = tiles[0][0], [old.legs.index(q) for q in qubits if q in old.legs]
        count, terms = old.size // 4 ** len(places), min(LANES, 4 ** len(places))
        has_gradient = max(old.gradient, matrix.gradient) != _NO_GRADIENT
        new = self._new(count * 4 ** len(qubits), old.per_row or matrix.per_row, has_gradient)
        bases, offsets = self._table(count, places)
        for row, column in product(range(len(tiles)), repeat=2):
            tile, at = tiles[row][column], LANES * row
            reads = bases, offsets + LANES * column, old.start, old.gradient
            writes = new.start + at, new.gradient + at * has_gradient, LANES * len(tiles), column
            step = Step(terms, count, *reads, tile.start, tile.gradient, *writes)
            self.steps[new.per_row].append(step)
        for used, other in ((old, matrix), (matrix, old)):
            if used.per_row == new.per_row and not used.is_constant:
                if other.gradient == _NO_GRADIENT:  # else the backward pass reads it
                    self._free[used.size, used.per_row, False].append(used.start)
                if used.gradient != _NO_GRADIENT:
                    self._free[used.size, used.per_row, True].append(used.gradient)
        return replace(new, legs=(*qubits, *(leg for leg in old.legs if leg not in qubits)))

    def _table(self, count: int, places: list[int]) -> tuple[int, int]:
        """An entry lies at a base, for the other legs, plus an offset, for the legs at `places`."""
        if (key := (count, *places)) not in self._tables:
            bases, offsets = np.arange(count), np.zeros(1, int)
            for step in (4**place for place in sorted(places)):
                bases = bases // step * 4 * step + bases % step
            for place in places:
                offsets = np.add.outer(4**place * np.arange(4), offsets).ravel()
            self._tables[key] = self._index(bases), self._index(offsets)
        return self._tables[key]

    def _index(self, values: Sequence[int] | np.ndarray) -> int:
        self.indices.append(np.asarray(values, np.int32))
        self._num_indices += len(values)
        return self._num_indices - len(values)

    def _new(self, size: int, per_row: bool, has_gradient: bool) -> Array:
        def take(is_gradient: bool) -> int:
            if free := self._free[size, per_row, is_gradient]:
                return free.pop()
            self.size += size
            return self.size - size

        return Array(take(False), size, take(True) if has_gradient else _NO_GRADIENT, per_row)
