"""Emits the vector instructions of the kernel's passes.

A state is `height` × (real, imaginary) × `LANES` numbers: one vector lane for each row.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from math import factorial, tau
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

LANES = 8

INT, DOUBLE = ir.IntType(64), ir.DoubleType()
_WIDE = ir.VectorType(DOUBLE, LANES)
_TAYLOR_TERMS = 12  # enough for float64 up to a quarter turn
_FUSABLE = ("contract",)
_Complex = tuple[Any, Any]
_Apply = Callable[[list[_Complex], int], list[_Complex]]


class Arguments(ctypes.Structure):
    """What both passes take: counts, and the addresses of contiguous arrays."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "rows",
            "height",  # the amplitudes of a state
            "num_rotations",
            "num_axes",
            "axes",  # int64 (axes + 1, 4): x, z, height and the first entry; rotations, then terms
            "offsets",  # float64 (rotations,): the angles' constants
            # An angle is a weighted sum of columns of `values`; a term adds to one of `outputs`.
            "columns",  # int64 (entries,)
            "factors",  # float64 (entries,)
            "values",  # float64 (rows, values_width)
            "values_width",
            "outputs",  # float64 (rows, outputs_width); in the backward pass, their gradients
            "outputs_width",
            "states",  # one for each LANES rows, which forward fills and backward uses up
            "first",  # backward: the earliest rotation to go back to
            "gradients",  # backward: float64, by the values
            "adjoints",  # backward: room for a state per thread; each thread takes the next
            "next_row",  # starts at 0; each thread takes the next LANES rows until none are left
        )
    )


class PassWriter:
    """Writes the code of one pass. Its methods emit instructions; they do not compute."""

    def __init__(self, module: ir.Module, name: str, real: ir.Type) -> None:
        self.real, self.vector = real, ir.VectorType(real, LANES)
        self.zero, self.one = self.vector(None), self.vector([1.0] * LANES)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT.as_pointer()]), name)
        b = self.b = ir.IRBuilder(function.append_basic_block())
        self.total, self.signs = b.alloca(self.vector), b.alloca(self.vector, 2)
        self.wide_total = b.alloca(_WIDE)
        b.store(self.one, self.signs)
        b.store(b.fneg(self.one), b.gep(self.signs, [INT(1)]))
        self.fields = {
            field[0]: b.gep(function.args[0], [INT(at)])
            for at, field in enumerate(Arguments._fields_)
        }
        self.args = SimpleNamespace(**{name: b.load(place) for name, place in self.fields.items()})
        self.row_bytes = b.mul(self.args.height, INT(16 if real == DOUBLE else 8))

    def take(self, field: str, amount: Any) -> Any:
        """The value of a field that the threads share, which then moves on by `amount`."""
        return self.b.atomic_rmw("add", self.fields[field], amount, "monotonic")

    @contextmanager
    def loop(self, start: Any, stop: Any) -> Iterator[Any]:
        b, entry = self.b, self.b.block
        head, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        index = b.phi(INT)
        index.add_incoming(start, entry)
        b.cbranch(b.icmp_signed("<", index, stop), body, end)
        b.position_at_end(body)
        yield index
        index.add_incoming(b.add(index, INT(1)), b.block)
        b.branch(head)
        b.position_at_end(end)

    def element(self, address: Any, kind: ir.Type, index: Any, part: int = 0, of: int = 1) -> Any:
        at = self.b.add(self.b.mul(index, INT(of)), INT(part))
        return self.b.gep(self.b.inttoptr(address, kind.as_pointer()), [at])

    def _entries(
        self, table: Any, width: Any, axis: Any, row: Any
    ) -> Iterator[tuple[Any, Any, list[Any]]]:
        """Loop over an axis's entries: the factor, the table's column, and where its lanes lie."""
        b, args = self.b, self.args
        first, stop = (b.load(self.element(args.axes, INT, axis, part, 4)) for part in (3, 7))
        # Lanes past the last row repeat that row.
        rows, last = [b.add(row, INT(lane)) for lane in range(LANES)], b.sub(args.rows, INT(1))
        starts = [b.mul(b.select(b.icmp_signed("<", own, last), own, last), width) for own in rows]
        with self.loop(first, stop) as entry:
            column = b.load(self.element(args.columns, INT, entry))
            places = [self.element(table, DOUBLE, b.add(start, column)) for start in starts]
            factor = b.load(self.element(args.factors, DOUBLE, entry))
            yield self._pack([factor] * LANES), self._pack([b.load(at) for at in places]), places

    def _pack(self, numbers: list[Any]) -> Any:
        vector = _WIDE(None)
        for lane, number in enumerate(numbers):
            vector = self.b.insert_element(vector, number, INT(lane))
        return vector

    def _weighted_sum(self, table: Any, width: Any, axis: Any, row: Any, offset: Any) -> Any:
        self.b.store(self._pack([offset] * LANES), self.wide_total)
        for factor, column, _ in self._entries(table, width, axis, row):
            total = self.multiply_add(factor, column, self.b.load(self.wide_total))
            self.b.store(total, self.wide_total)
        return self.b.load(self.wide_total)

    def by_term(self, axis: Any, row: Any) -> Any:
        """The loss's gradient by an observed term."""
        total = self._weighted_sum(self.args.outputs, self.args.outputs_width, axis, row, DOUBLE(0))
        return self.b.fptrunc(total, self.vector)

    def cos_and_sin(self, rotation: Any, row: Any) -> tuple[Any, Any]:
        """Of a rotation's angle, in float64 by the Taylor series of half of it within one turn."""
        b, args = self.b, self.args
        offset = b.load(self.element(args.offsets, DOUBLE, rotation))
        angle = self._weighted_sum(args.values, args.values_width, rotation, row, offset)
        rounder = _WIDE(1.5 * 2**52)  # a sum with it has no fraction
        turns = b.fsub(b.fadd(b.fmul(angle, _WIDE(1 / tau)), rounder), rounder)
        half = b.fmul(self.multiply_add(turns, _WIDE(-tau), angle), _WIDE(0.5))
        square, cos, sin = b.fmul(half, half), _WIDE(None), _WIDE(None)
        for n in reversed(range(_TAYLOR_TERMS)):
            cos = self.multiply_add(cos, square, _WIDE((-1) ** n / factorial(2 * n)))
            sin = self.multiply_add(sin, square, _WIDE((-1) ** n / factorial(2 * n + 1)))
        sin = b.fmul(sin, half)
        doubled = b.fsub(b.fmul(cos, cos), b.fmul(sin, sin)), b.fmul(b.fadd(sin, sin), cos)
        return b.fptrunc(doubled[0], self.vector), b.fptrunc(doubled[1], self.vector)

    @contextmanager
    def adding_to(self, table: Any, width: Any, axis: Any, row: Any) -> Iterator[None]:
        """Add what `add_overlap` collects inside to the axis's columns of a table."""
        self.b.store(self.zero, self.total)
        yield
        total = self.b.fpext(self.b.load(self.total), _WIDE)
        for factor, column, places in self._entries(table, width, axis, row):
            column = self.multiply_add(factor, total, column)
            for lane, place in enumerate(places):
                self.b.store(self.b.extract_element(column, INT(lane)), place)

    def add_overlap(self, left: list[_Complex], sign: Any, right: list[_Complex]) -> None:
        """Collect sign · Re(left* · right)."""
        first, *others = zip(chain(*left), chain(*right), strict=True)
        overlap = self.b.fmul(*first)
        for pair in others:
            overlap = self.multiply_add(*pair, overlap)
        self.b.store(self.multiply_add(sign, overlap, self.b.load(self.total)), self.total)

    def multiply_add(self, left: Any, right: Any, offset: Any) -> Any:
        return self.b.fadd(self.b.fmul(left, right, flags=_FUSABLE), offset, flags=_FUSABLE)

    def load(self, state: Any, indices: list[Any]) -> list[_Complex]:
        places = [
            [self.element(state, self.vector, i, part, 2) for part in (0, 1)] for i in indices
        ]
        return [(self.b.load(real, align=1), self.b.load(imag, align=1)) for real, imag in places]

    def store(self, state: Any, indices: list[Any], amplitudes: list[_Complex]) -> None:
        for index, amplitude in zip(indices, amplitudes, strict=True):
            for part, value in enumerate(amplitude):
                self.b.store(value, self.element(state, self.vector, index, part, 2), align=1)

    def mix(self, a: Any, left: list[_Complex], c: Any, right: list[_Complex]) -> list[_Complex]:
        """a · left + c · right, for real a and c."""
        return [
            (
                self.multiply_add(c, other[0], self.b.fmul(a, one[0])),
                self.multiply_add(c, other[1], self.b.fmul(a, one[1])),
            )
            for one, other in zip(left, right, strict=True)
        ]

    def clear(self, state: Any) -> None:
        with self.loop(INT(0), self.args.height) as index:
            self.store(state, [index], [(self.zero, self.zero)])

    def each_state(self) -> Iterator[tuple[Any, Any]]:
        """Each group's first row, and the address of its state."""
        b = self.b
        with self.loop(INT(0), b.udiv(b.add(self.args.rows, INT(LANES - 1)), INT(LANES))):
            row = self.take("next_row", INT(LANES))
            with b.if_then(b.icmp_signed(">=", row, self.args.rows)):
                b.ret_void()
            yield row, b.add(self.args.states, b.mul(row, self.row_bytes))
        b.ret_void()

    def each_pair(self, axis: Any) -> Iterator[tuple[list[Any], Any, _Apply]]:
        """Loop over the sets of indices that an axis mixes.

        With each set come a sign and a function, which together apply the axis. The caller's code
        is emitted three times: for a diagonal axis, and for an odd and an even number of Y.
        """
        b = self.b
        x, z, height = (b.load(self.element(self.args.axes, INT, axis, n, 4)) for n in range(3))

        def parity(mask: Any) -> Any:
            return b.and_(b.ctpop(b.and_(mask, z)), INT(1))

        def sign(index: Any) -> Any:
            # A lookup, since a branch on the parity could not be predicted.
            return b.load(b.gep(self.signs, [parity(index)]))

        def apply(odd_y: int, amplitudes: list[_Complex], turns: int) -> list[_Complex]:
            """i^turns · axis · amplitudes, but for the sign."""
            results = []
            for member, (real, imag) in enumerate(amplitudes):
                for _ in range(turns + odd_y + 2 * odd_y * member):
                    real, imag = b.fneg(imag), real
                results.append((real, imag))
            return results[::-1]

        with b.if_else(b.icmp_signed("==", x, INT(0))) as (diagonal, flipping):
            with diagonal, self.loop(INT(0), height) as index:
                yield [index], sign(index), partial(apply, 0)
            with flipping, b.if_else(b.trunc(parity(x), ir.IntType(1))) as branches:
                for odd_y, branch in zip((1, 0), branches, strict=True):
                    with branch, self.loop(INT(0), b.lshr(height, INT(1))) as pair:
                        # Insert a zero at x's lowest bit, so that each pair comes up once.
                        index = b.add(pair, b.and_(pair, b.neg(b.and_(x, b.neg(x)))))
                        yield [index, b.xor(index, x)], sign(index), partial(apply, odd_y)
