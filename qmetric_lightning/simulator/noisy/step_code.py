"""The functions that run the steps of a `Contraction`, on vectors of sixteen numbers.

Gradients are added to their places, which the backward pass clears again as it reads them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

from llvmlite import ir

from qmetric_lightning.simulator.compiled.emitter import (
    DOUBLE,
    INT,
    WORD,
    Array,
    IntegerFields,
    Value,
    Variable,
    size_of,
)
from qmetric_lightning.simulator.compiled.steps import StepWriter, Writer

LANES = 16
MIX, DOT, ENCODE = -1, -2, -3


class DensityStep(NamedTuple):
    """One operation on vectors, for each i below `count`.

    | `kind` | Does |
    | --- | --- |
    | 1, 4, 16 | c[i] = Σ a[bases[i] + offsets[j]] · b[j] over so many j. `adds` makes it += |
    | `MIX` | c[i] = a[i] + cos · a[count + i] + sin · a[2 · count + i], of the step's axis |
    | `DOT` | Output number `c` += a[bases[i]] · b[i] |
    | `ENCODE` | c is the row's `count` amplitudes as a state. `bases[i]` is i's bits in base 4 |

    `by_a`, `by_b` and `by_c` are where the gradients lie, or -1.
    """

    kind: int
    count: int  # type: ignore[assignment]
    bases: int
    offsets: int
    a: int
    by_a: int
    b: int
    by_b: int
    c: int
    by_c: int
    stride: int = LANES
    adds: int = 0


class _Operands:
    """The step's fields, and the memory that they refer to."""

    def __init__(self, w: StepWriter) -> None:
        fields = IntegerFields(w.step.table, DensityStep._fields)
        self.s: Any = DensityStep(*(getattr(fields, name) for name in DensityStep._fields))
        self._w, self._memory, self._indices = w, w.state(), Array(w.args.places, WORD)
        self.real, self.vector = w.target.real, ir.VectorType(w.target.real, LANES)

    def at(self, start: Any, kind: ir.Type | None = None, stride: Any = 1) -> Array:
        """Vectors, or other items, that lie `stride` numbers apart."""
        size = self._w.target.real_bytes
        return Array(self._memory + start * size, kind or self.vector, stride * size)

    def vectors(self, start: Any) -> Array:
        return self.at(start, stride=LANES)

    def index(self, table: Value, i: Any) -> Value:
        return self._indices[table + i].emit("zext", INT)

    def entries(self, start: Value, terms: int) -> list[Array]:
        """For each j, the numbers to be found by `bases[i]`."""
        return [self.at(start + self.index(self.s.offsets, j), self.real) for j in range(terms)]

    def weighted(self, weights: Sequence[Value], vectors: Sequence[Value]) -> Value:
        """Σ weight · vector, in four chains that do not wait for each other."""
        products = [a.spread(self.vector) * b for a, b in zip(weights, vectors, strict=True)]
        return reduce(add, [reduce(add, products[at::4]) for at in range(min(4, len(products)))])

    def new_sum(self) -> Variable:
        return Variable(self._w.constant(None, self.vector))

    def cos_and_sin(self) -> Iterator[Value]:
        for name in ("cos", "sin"):
            yield self._w.in_room(name, self.real)[self._w.step.first].spread(self.vector)

    def parts(self, i: Value) -> Iterator[Value]:
        return (self.vectors(self.s.a)[i + self.s.count * part] for part in range(3))


def _outputs(w: StepWriter, columns: Value) -> Array:
    """The first lane of each of the step's columns, which begin at this offset in the room."""
    return Array(w.room + columns + w.step.first * size_of(w.wide), DOUBLE, size_of(w.wide))


def mix(w: StepWriter) -> None:
    o = _Operands(w)
    cos, sin = o.cos_and_sin()
    with w.loop(0, o.s.count) as i:
        constant, along, across = o.parts(i)
        o.vectors(o.s.c)[i] = constant + cos * along + sin * across


def mix_back(w: StepWriter) -> None:
    """The axis's total is the gradient by its angle."""
    o = _Operands(w)
    (cos, sin), total, by_c = o.cos_and_sin(), o.new_sum(), o.vectors(o.s.by_c)
    with w.loop(0, o.s.count) as i:
        _, along, across = o.parts(i)
        total.set(total.get() + (cos * across - sin * along) * by_c[i])
        by_c[i] = None
    by_angle = total.get().across_lanes().lane(0).to(DOUBLE)
    Array(w.in_part("totals", w.part), w.wide)[w.step.first] = by_angle.alone(w.wide)


def dot(w: StepWriter) -> None:
    o = _Operands(w)
    s, total = o.s, o.new_sum()
    with w.loop(0, s.count) as i:
        total.set(total.get() + o.at(s.a)[o.index(s.bases, i)] * o.vectors(s.b)[i])
    _outputs(w, w.args.by_values)[s.c] += total.get().across_lanes().lane(0).to(DOUBLE)


def dot_back(w: StepWriter) -> None:
    o = _Operands(w)
    s, by_output = o.s, _outputs(w, w.args.values)[o.s.c].to(o.real).spread(o.vector)
    with w.when(s.by_a >= 0), w.loop(0, s.count) as i:
        o.at(s.by_a)[o.index(s.bases, i)] += by_output * o.vectors(s.b)[i]
    with w.when(s.by_b >= 0), w.loop(0, s.count) as i:
        o.vectors(s.by_b)[i] += by_output * o.at(s.a)[o.index(s.bases, i)]


def _apply(w: StepWriter, terms: int) -> None:
    o = _Operands(w)
    s, results = o.s, o.at(o.s.c, stride=o.s.stride)
    matrix, entries = [o.vectors(s.b)[j] for j in range(terms)], o.entries(s.a, terms)
    with w.loop(0, s.count) as i:
        base = o.index(s.bases, i)
        total = o.weighted([each[base] for each in entries], matrix)
        for is_first in w.both_ways(s.adds.equals(0)):
            results[i] = total if is_first else results[i] + total


def _apply_back(w: StepWriter, terms: int) -> None:
    o = _Operands(w)
    s, by_results = o.s, o.at(o.s.by_c, stride=o.s.stride)
    with w.when(s.by_b >= 0):
        entries, totals = o.entries(s.a, terms), [o.new_sum() for _ in range(terms)]
        with w.loop(0, s.count) as i:
            base, by_c = o.index(s.bases, i), by_results[i]
            for total, each in zip(totals, entries, strict=True):
                total.set(total.get() + each[base].spread(o.vector) * by_c)
        for j, total in enumerate(totals):
            o.vectors(s.by_b)[j] += total.get()
    with w.when(s.by_a >= 0):
        columns = _transposed([o.vectors(s.b)[j % terms] for j in range(LANES)])
        first, second, fifth = (o.index(s.offsets, j % terms) for j in (0, 1, 4))
        # Whether the summed legs are the two fastest, in order.
        is_one_vector = (second - first).equals(1) & (fifth - first).equals(4)
        entries = o.entries(s.by_a, terms)
        for is_together in w.both_ways(is_one_vector):
            with w.loop(0, s.count) as i:
                base, by_row = o.index(s.bases, i), o.at(s.by_c + i * s.stride, o.real)
                by_a = o.weighted([by_row[j] for j in range(LANES)], columns)
                if is_together:
                    o.at(s.by_a + first)[base] += by_a
                for j, each in enumerate([] if is_together else entries):
                    each[base] += by_a.lane(j)
    with w.when(s.adds.equals(0)), w.loop(0, s.count) as i:
        by_results[i] = None


def _transposed(rows: list[Value]) -> list[Value]:
    """By four perfect shuffles."""
    halves = [[start + j // 2 + j % 2 * LANES for j in range(LANES)] for start in (0, 8)]
    for _ in range(4):
        rows = [
            a.shuffled(b, half) for a, b in zip(rows[:8], rows[8:], strict=True) for half in halves
        ]
    return rows


def _walsh_transform(w: StepWriter, sums: Array, count: Value, scale: float = 1.0) -> None:
    """In place. It is its own transpose."""
    with w.loop(1, count, lambda bit: bit * 2) as bit, w.loop(0, count >> 1) as pair:
        at = pair + (pair & (bit * -1))  # with a 0 put in at the bit
        low, high = sums[at], sums[at + bit]
        sums[at], sums[at + bit] = (low + high) * scale, (low - high) * scale


def _each_flip(w: StepWriter, o: _Operands) -> Iterator[tuple[Value, Array, Array, Callable]]:
    """Each mask x, the row's amplitudes, room for as many, and a function of a mask z.

    That gives the place of the Pauli string i^|x & z| · X^x · Z^z, and its factor's real part.
    """
    s, powers = o.s, w.table(o.real, [1.0, 0.0, -1.0, 0.0])
    amplitudes = Array(w.args.amplitudes + w.group * s.count * size_of(o.real), o.real)

    def string(z: Value) -> tuple[Value, Value]:
        return o.index(s.bases, x) ^ o.index(s.bases, z) * 3, powers[(x & z).emit("ctpop") & 3]

    with w.loop(0, s.count) as x:
        yield x, amplitudes, w.in_room("sums", o.real), string


def encode(w: StepWriter) -> None:
    o = _Operands(w)
    for x, amplitudes, sums, string in _each_flip(w, o):
        with w.loop(0, o.s.count) as i:
            sums[i] = amplitudes[i] * amplitudes[i ^ x]
        _walsh_transform(w, sums, o.s.count)
        with w.loop(0, o.s.count) as z:
            place, factor = string(z)
            o.at(o.s.c, o.real)[place] = sums[z] * factor


def encode_back(w: StepWriter) -> None:
    o = _Operands(w)
    for x, amplitudes, sums, string in _each_flip(w, o):
        with w.loop(0, o.s.count) as z:
            (place, factor), by_c = string(z), o.at(o.s.by_c, o.real)
            sums[z], by_c[place] = by_c[place] * factor, 0.0
        _walsh_transform(w, sums, o.s.count)
        by_amplitudes = amplitudes.moved(w.args.by_amplitudes - w.args.amplitudes)
        with w.loop(0, o.s.count) as i:
            part = sums[i] * amplitudes[i ^ x] * 2.0
            by_amplitudes[i] = x.equals(0).choose(part, by_amplitudes[i] + part)


def to_probabilities(w: StepWriter) -> None:
    """From the expectations of all strings of Z; or, `on_adjoint`, back."""
    count, is_forward = w.step.stop - w.step.first, w.step.on_adjoint.equals(0)
    sums = _outputs(w, is_forward.choose(w.args.by_values, w.args.values))
    _walsh_transform(w, sums, count, 0.5)
    with w.when(is_forward), w.loop(0, count) as at, w.when(sums[at] < 0.0):
        sums[at] = 0.0


def write_paulis(w: StepWriter) -> None:
    """The step's range of numbers is the row's outputs."""
    real, width = w.target.real, w.step.stop - w.step.first
    with w.loop(0, width) as at:
        Array(w.tensor(), real)[w.group * width + at] = Array(w.state(), real)[w.step.first + at]


WRITERS: dict[int, tuple[Writer, Writer]] = {
    MIX: (mix, mix_back),
    DOT: (dot, dot_back),
    ENCODE: (encode, encode_back),
    **{n: (partial(_apply, terms=n), partial(_apply_back, terms=n)) for n in (1, 4, LANES)},
}
"""Forward and backward, by the kind of step."""
