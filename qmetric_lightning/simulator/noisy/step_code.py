"""Machine code that runs the steps of a `Contraction`, compiled once for each precision.

Gradients are added to their places, which the backward pass clears again as it reads them.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir

from qmetric_lightning.simulator.noisy.vector_code import (
    DOUBLE,
    INDEX,
    INT,
    LANES,
    POINTER,
    VectorWriter,
)

MIX, DOT = -1, -2


class DensityStep(NamedTuple):
    """One operation on vectors of sixteen numbers, for each i below `count`.

    | `kind` | Does |
    | --- | --- |
    | 1, 4, 16 | c[i] = Σ a[bases[i] + offsets[j]] · b[j] over so many j. `adds` makes it += |
    | `MIX` | c[i] = a[i] + cos · a[count + i] + sin · a[2 · count + i]. The angle has `by_b` |
    | | terms, whose columns are at `bases` and whose slopes, and then a constant, are at `b` |
    | `DOT` | Output number `c` += a[bases[i]] · b[i] |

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


class DensityCall(ctypes.Structure):
    """Numbers, then addresses. In a backward pass `outputs` holds the gradient by them.

    The terms are doubles. With a `first_turn` of 1, the shared steps' results are in the memory.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("shared_steps", "all_steps", "terms", "width", "steps", "indices", "slopes"),
            *("memory", "per_row", "shared", "outputs", "by_per_row", "by_shared"),
            *("rows", "first_turn"),
        )
    )


class _StepWriter(VectorWriter):
    """Writes the function that runs a range of steps for one row, forward or backward."""

    def __init__(self, real: ir.Type, is_backward: bool) -> None:
        super().__init__("backward" if is_backward else "forward", real)
        b, function = self.b, self.function
        self.angle = b.alloca(DOUBLE)
        self.call = call = {
            name: self.load(function.args[0], INT(at), INT)
            for at, (name, *_) in enumerate(DensityCall._fields_)
        }
        for name, *_ in DensityCall._fields_[4:-2]:
            call[name] = b.inttoptr(call[name], POINTER)
        # Turn 0 runs the shared steps, then each row has one, and the last goes back through them.
        with self.loop(b.add(call["rows"], INT(1 + is_backward))) as turn:
            row = b.sub(turn, INT(1))
            is_row = b.icmp_unsigned("<", row, call["rows"])
            self.outputs = self.at(call["outputs"], b.mul(row, call["width"]), real)
            for by, kind in (("", DOUBLE), ("by_", real)):
                values = self.at(call[by + "per_row"], b.mul(row, call["terms"]), kind)
                call[by + "per_row"] = b.select(is_row, values, call[by + "shared"])
            first = b.select(is_row, call["shared_steps"], INT(0))
            end = b.select(is_row, call["all_steps"], call["shared_steps"])
            is_due = self.when(">=", turn, call["first_turn"])
            with is_due, self.when("<=", turn, call["rows"]), self.loop(b.sub(end, first)) as done:
                self.step(b.add(first, done), self.mix, self.dot, self.apply)
            if is_backward:
                with self.when(">", turn, INT(0)), self.loop(b.sub(end, first)) as done:
                    number = b.sub(b.sub(end, INT(1)), done)
                    self.step(number, self.mix_back, self.dot_back, self.apply_back)
        b.ret_void()

    def step(self, number: Any, mix: Callable, dot: Callable, apply: Callable) -> None:
        start = self.at(self.call["steps"], self.b.mul(number, INT(len(DensityStep._fields))), INT)
        s = DensityStep(*(self.load(start, INT(at), INT) for at in range(len(DensityStep._fields))))
        is_backward = mix == self.mix_back
        writers = {MIX: mix, DOT: dot} | {n: partial(apply, terms=n) for n in (1, 4, LANES)}
        if self.b.function.name == "backward" and not is_backward:
            del writers[DOT]  # the outputs are known
        with self.when(">=", s.by_c if is_backward else INT(0), INT(0)):
            for kind, write in writers.items():
                with self.when("==", s.kind, INT(kind)):
                    write(s)

    def mix(self, s: DensityStep) -> None:
        cos, sin = map(self.spread, self.cos_and_sin(s))
        with self.loop(s.count) as i:
            constant, along, across = self.parts(s, i)
            self.put(self.nth(s.c, i), self.fma(sin, across, self.fma(cos, along, constant)))

    def mix_back(self, s: DensityStep) -> None:
        b, (cos, sin) = self.b, map(self.spread, self.cos_and_sin(s))
        with self.summing(1) as total, self.loop(s.count) as i:
            _, along, across = self.parts(s, i)
            slope = self.fma(cos, across, b.fneg(b.fmul(sin, along)))
            self.add_product(0, slope, self.get(self.nth(s.by_c, i)))
            self.put(self.nth(s.by_c, i), self.vector(None))
        by_angle = self.across(total[0])
        with self.loop(s.by_b) as term:
            slope = self.load(self.call["slopes"], b.add(s.b, term), DOUBLE)
            place = self.at(self.call["by_per_row"], self.index(s.bases, term), self.real)
            self.add_at(place, b.fmul(b.fptrunc(slope, self.real), by_angle))

    def dot(self, s: DensityStep) -> None:
        with self.summing(1) as total, self.loop(s.count) as i:
            state = self.get(self.b.add(s.a, self.index(s.bases, i)))
            self.add_product(0, state, self.get(self.nth(s.b, i)))
        self.add_at(self.at(self.outputs, s.c, self.real), self.across(total[0]))

    def dot_back(self, s: DensityStep) -> None:
        b, by_output = self.b, self.spread(self.load(self.outputs, s.c, self.real))
        with self.when(">=", s.by_a, INT(0)), self.loop(s.count) as i:
            place = self.place(b.add(s.by_a, self.index(s.bases, i)))
            self.add_at(place, b.fmul(by_output, self.get(self.nth(s.b, i))))
        with self.when(">=", s.by_b, INT(0)), self.loop(s.count) as i:
            state = self.get(b.add(s.a, self.index(s.bases, i)))
            self.add_at(self.place(self.nth(s.by_b, i)), b.fmul(by_output, state))

    def apply(self, s: DensityStep, terms: int) -> None:
        b, matrix = self.b, [self.get(self.nth(s.b, INT(j))) for j in range(terms)]
        with self.each_group(s, s.a, terms) as (places, target):
            total = self.weighted([b.load(place, typ=self.real) for place in places], matrix)
            with b.if_else(b.icmp_signed("==", s.adds, INT(0))) as (is_first, is_later):
                with is_first:
                    self.put(b.add(s.c, target), total)
                with is_later:
                    self.add_at(self.place(b.add(s.c, target)), total)

    def apply_back(self, s: DensityStep, terms: int) -> None:
        b = self.b
        with self.when(">=", s.by_b, INT(0)):
            with self.summing(terms) as totals, self.each_group(s, s.a, terms) as (places, target):
                by_c = self.get(b.add(s.by_c, target))
                for j, place in enumerate(places):
                    self.add_product(j, self.spread(b.load(place, typ=self.real)), by_c)
            for j, total in enumerate(totals):
                self.add_at(self.place(self.nth(s.by_b, INT(j))), total)
        with self.when(">=", s.by_a, INT(0)):
            columns = [self.get(self.nth(s.b, INT(j % terms))) for j in range(LANES)]
            for _ in range(4):  # so many perfect shuffles transpose the matrix
                pairs = zip(columns[:8], columns[8:], strict=True)
                columns = [self.riffle(*pair, half) for pair in pairs for half in (0, 8)]
            first, second, fifth = (self.index(s.offsets, INT(j % terms)) for j in (0, 1, 4))
            is_one_vector = b.and_(  # whether the summed legs are the two fastest, in order
                b.icmp_signed("==", b.sub(second, first), INT(1)),
                b.icmp_signed("==", b.sub(fifth, first), INT(4)),
            )
            with self.each_group(s, s.by_a, terms) as (places, target):
                start = self.place(b.add(s.by_c, target))
                by_c = [self.load(start, INT(j), self.real) for j in range(LANES)]
                total = self.weighted(by_c, columns)
                with b.if_else(is_one_vector) as (together, apart):
                    with together:
                        self.add_at(places[0], total)
                    with apart:
                        for j, place in enumerate(places):
                            self.add_at(place, b.extract_element(total, INDEX(j)))
        with self.when("==", s.adds, INT(0)), self.loop(s.count) as i:
            self.put(b.add(s.by_c, b.mul(i, s.stride)), self.vector(None))

    @contextmanager
    def each_group(self, s: DensityStep, start: Any, terms: int) -> Iterator[tuple[list[Any], Any]]:
        """For each i, the places of the entries that it reads, and the offset of its result."""
        offsets = [self.index(s.offsets, INT(j)) for j in range(terms)]
        starts = [self.place(self.b.add(start, offset)) for offset in offsets]
        with self.loop(s.count) as i:
            base = self.index(s.bases, i)
            yield [self.at(each, base, self.real) for each in starts], self.b.mul(i, s.stride)

    def cos_and_sin(self, s: DensityStep) -> list[Any]:
        b, slopes = self.b, self.at(self.call["slopes"], s.b, DOUBLE)
        b.store(self.load(slopes, s.by_b, DOUBLE), self.angle)
        with self.loop(s.by_b) as term:
            value = self.load(self.call["per_row"], self.index(s.bases, term), DOUBLE)
            self.add_at(self.angle, b.fmul(value, self.load(slopes, term, DOUBLE)))
        functions = [b.module.declare_intrinsic(f"llvm.{f}", [DOUBLE]) for f in ("cos", "sin")]
        return [b.call(function, [b.load(self.angle)]) for function in functions]

    def parts(self, s: DensityStep, i: Any) -> list[Any]:
        rows = (self.b.add(i, self.b.mul(s.count, INT(part))) for part in range(3))
        return [self.get(self.nth(s.a, row)) for row in rows]

    def index(self, table: Any, i: Any) -> Any:
        return self.b.zext(self.load(self.call["indices"], self.b.add(table, i), INDEX), INT)

    def place(self, offset: Any) -> Any:
        return self.at(self.call["memory"], offset, self.real)

    def get(self, offset: Any) -> Any:
        return self.b.load(self.place(offset), typ=self.vector, align=4)

    def put(self, offset: Any, vector: Any) -> None:
        self.b.store(vector, self.place(offset), align=4)


@cache
def compile_pass(is_double: bool, is_backward: bool) -> Callable[[DensityCall], None]:
    """The forward pass, or the backward one, which runs each row forward again as it goes."""
    return _StepWriter(DOUBLE if is_double else ir.FloatType(), is_backward).compile(DensityCall)
