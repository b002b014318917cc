"""The steps that do the arithmetic. Each copies a state's blocks in turn to where they stay in the
cache, applies a run of axes to each, and copies it back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from llvmlite import ir

from qmetric_lightning.simulator.compiled.emitter import INT, Array, IntegerFields, Value, Variable
from qmetric_lightning.simulator.compiled.steps import StepWriter

FEWEST_VECTOR_BITS = 4
"""A state has at least 2⁴ vectors, so that a loop can take four pairs of one sign at a time."""
STATE_SHIFT = 24
"""The offset in a block and that of the block fit one integer, the second shifted this far."""


class AxisLine(NamedTuple):
    """An axis for the block of its sweep. The first five masks are for offsets in bytes."""

    x: int
    z: int
    """For the offset in the block and, from STATE_SHIFT on, for that of the block."""
    skipped: int
    """The bits that are 0 in the first of four pairs."""
    second: int
    third: int
    """What leads from the first pair to two others; both together lead to the fourth."""
    lane_x: int
    lane_z: int


class _Pair(NamedTuple):
    """Two vectors that an axis mixes, or one whose lanes it mixes with each other."""

    offsets: list[Value]
    swap: Callable[[Value], Value]

    def load(self, block: Array) -> tuple[Value, Value]:
        """The first vector, and the partner of each of its lanes."""
        return block[self.offsets[0]], self.swap(block[self.offsets[-1]])

    def store(self, block: Array, own: Value, partners: Value) -> None:
        block[self.offsets[0]] = own
        if len(self.offsets) == 2:
            block[self.offsets[1]] = self.swap(partners)

    def rotate(self, block: Array, loaded: tuple[Value, Value], cos: Value, sin: Value) -> None:
        own, partners = loaded
        self.store(block, cos * own + sin * partners, cos * partners - sin * own)


class _Sweep:
    def __init__(self, w: StepWriter) -> None:
        self._w, self._size = w, w.target.processor.vector_bytes
        names = "block", "adjoint_block"
        self.block, self.adjoint_block = (Array(w.in_part(n, w.part), w.vector, 1) for n in names)
        self.totals = Array(w.in_part("totals", w.part), w.wide)
        self._bytes, self._axes = w.step.block_bytes, w.args.axes
        lanes = range(w.lanes)
        # For each lane_z, the lanes' signs and their opposites; then zeros.
        signs = [
            [(-1.0) ** ((z & lane).bit_count() + odd) for lane in lanes]
            for z in lanes
            for odd in (0, 1)
        ]
        self._signs = w.table(w.vector, [*signs, None])
        # A row's numbers are in the lane of its own, or else in the first for all lanes.
        self._is_one_row = w.args.group_rows.equals(1)

    def clear_totals(self) -> None:
        with self._w.loop(self._w.step.first, self._w.step.stop) as axis:
            self.totals[axis] = None

    @contextmanager
    def each_block(self) -> Iterator[None]:
        """This part's share of them."""
        w, mask = self._w, self._w.step.block_mask
        count, parts, start = w.step.height // self._bytes, w.args.parts, Variable(w.constant(0))
        first, stop = ((part * count + parts - 1) // parts for part in (w.part, w.part + 1))
        with w.loop(0, stop) as number:
            self._start = start.get()
            with w.when(number >= first):
                yield
            start.set(_next_without(self._start, mask))

    def _each_vector(self) -> Iterator[tuple[Value, Value]]:
        """The offset in the block, and that in the state."""
        w, offset = self._w, Variable(self._start)
        walk = Array(w.step.table, INT)
        with w.loop(0, self._bytes, self._size) as at:
            present = offset.get()
            yield at, present
            zeros = (at + self._size).emit("cttz", ir.IntType(1)(1))
            offset.set(present ^ walk[zeros - (self._size.bit_length() - 1)])

    def copy_in(self, state: Value, block: Array, known: Value) -> None:
        zeros = self._signs.address + 2 * self._w.lanes * self._size
        for at, offset in self._each_vector():
            block[at] = Array((offset < known).choose(state + offset, zeros), block.kind)[0]

    def copy_out(self, state: Value, block: Array) -> None:
        for at, offset in self._each_vector():
            Array(state, block.kind, 1)[offset] = block[at]

    def for_lanes(self, name: str, axis: Value) -> Value:
        numbers = self._w.by_axis(name, self._w.target.real)[axis]
        first = numbers.lane(0).spread(self._w.vector)
        return self._is_one_row.choose(first, numbers)

    def each_four(self, axis: Value) -> Iterator[tuple[Value, list[_Pair]]]:
        """Pairs, with their first vectors' signs. The caller's code is emitted twice."""
        w, line = self._w, IntegerFields(self._axes, AxisLine._fields, axis)
        x, z, skipped, second, third = line.x, line.z, line.skipped, line.second, line.third
        swap = w.target.processor.lane_swap(line.lane_x * w.target.real_bytes)
        signs = Array(self._signs.address + line.lane_z * (2 * self._size), w.vector)
        start = self._start << STATE_SHIFT
        for is_alone in w.both_ways(x.equals(0)):
            with w.loop(0, self._bytes, lambda at: _next_without(at, skipped)) as at:
                firsts = at, at ^ second, at ^ third, at ^ second ^ third
                pairs = [_Pair([own] if is_alone else [own, own ^ x], swap) for own in firsts]
                # A lookup, since a branch on the parity could not be predicted.
                yield signs[((at | start) & z).emit("ctpop") & 1], pairs

    @contextmanager
    def adding_to_total(self, axis: Value) -> Iterator[Variable]:
        """A sum over one block, which is then added in float64."""
        total = Variable(self._w.constant(None, self._w.vector))
        yield total
        self.totals[axis] += total.get().to(self._w.wide)


def _next_without(offset: Value, mask: Value) -> Value:
    """The next number in which the mask's bits are 0."""
    return ((offset | mask) + 1) & (mask ^ -1)


def rotate(w: StepWriter) -> None:
    """v[i] becomes cos · v[i] + sin · sign[i] · v[i ^ x]."""
    s, state = _Sweep(w), w.state()
    with s.each_block():
        s.copy_in(state, s.block, w.step.known)
        with w.loop(w.step.first, w.step.stop) as axis:
            cos, sin = s.for_lanes("cos", axis), s.for_lanes("sin", axis)
            for sign, pairs in s.each_four(axis):
                for pair in pairs:
                    pair.rotate(s.block, pair.load(s.block), cos, sign * sin)
        s.copy_out(state, s.block)


def measure(w: StepWriter) -> None:
    """A term's total is the sum of v[i] · sign[i] · v[i ^ x]."""
    s = _Sweep(w)
    s.clear_totals()
    with s.each_block():
        s.copy_in(w.state(), s.block, w.step.height)
        with w.loop(w.step.first, w.step.stop) as axis, s.adding_to_total(axis) as total:
            for sign, pairs in s.each_four(axis):
                both = sign + sign if len(pairs[0].offsets) == 2 else sign
                products = [mul(*pair.load(s.block)) for pair in pairs]
                total.set(total.get() + both * reduce(add, products))


def seed_adjoint(w: StepWriter) -> None:
    """Add to the adjoint, the loss's gradient by the state, what comes through each term."""
    s, adjoint = _Sweep(w), w.adjoint()
    with s.each_block():
        s.copy_in(w.state(), s.block, w.step.height)
        s.copy_in(adjoint, s.adjoint_block, w.step.known)
        with w.loop(w.step.first, w.step.stop) as axis:
            by_term = s.for_lanes("sin", axis)
            for sign, pairs in s.each_four(axis):
                for pair in pairs:
                    (own, partners), old = pair.load(s.block), pair.load(s.adjoint_block)
                    factor = sign * by_term
                    pair.store(s.adjoint_block, old[0] + factor * partners, old[1] + factor * own)
        s.copy_out(adjoint, s.adjoint_block)


def undo(w: StepWriter) -> None:
    """Turn the state and the adjoint back. A rotation's total is the gradient by its angle."""
    s, state, adjoint = _Sweep(w), w.state(), w.adjoint()
    s.clear_totals()
    with s.each_block():
        s.copy_in(state, s.block, w.step.height)
        s.copy_in(adjoint, s.adjoint_block, w.step.height)
        with w.loop(w.step.first, w.step.stop) as count:
            axis = w.step.first + w.step.stop - 1 - count
            cos, sin = s.for_lanes("cos", axis), s.for_lanes("sin", axis).emit("fneg")
            with s.adding_to_total(axis) as total:
                for sign, pairs in s.each_four(axis):
                    products = []
                    for pair in pairs:
                        own, by = pair.load(s.block), pair.load(s.adjoint_block)
                        pair.rotate(s.block, own, cos, sign * sin)
                        pair.rotate(s.adjoint_block, by, cos, sign * sin)
                        products += [by[0] * own[1], by[1].emit("fneg") * own[0]][
                            : len(pair.offsets)
                        ]
                    total.set(total.get() + sign * reduce(add, products))
        s.copy_out(state, s.block)
        s.copy_out(adjoint, s.adjoint_block)
