"""Machine code for Pauli rotations on a CPU, compiled once for each precision.

On a small state a torch operation costs more to start than to do, and a step needs about a hundred.
This kernel does the whole step in two calls. It knows no gates, only `Axis`. LLVM is used directly
since that compiles in a tenth of a second, where Numba takes seconds.

A state is `2**qubits` × (real, imaginary) × `LANES` numbers: one vector lane for each row.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

LANES = 8

_INT, _DOUBLE = ir.IntType(64), ir.DoubleType()
_FUSABLE = ("contract",)
_Complex = tuple[Any, Any]
_Apply = Callable[[list[_Complex], int], list[_Complex]]


class Arguments(NamedTuple):
    """What both passes take: counts, and the addresses of contiguous arrays."""

    start: Any
    stop: Any
    """The rows of this call, which starts at a multiple of `LANES`."""
    rows: Any
    height: Any
    """2**qubits."""
    first: Any
    """The first rotation to go through."""
    num_rotations: Any
    num_axes: Any
    axes: Any
    """int64 `(axes, 2)`: the x and z masks of the rotations, and then of the observed terms."""
    cosines: Any
    """float64 `(rotations, rows)`."""
    sines: Any
    terms: Any
    """float64 `(terms, rows)`: forward's values come out, and 2 × their gradients go in."""
    states: Any
    """A state for each `LANES` rows, which forward fills and backward uses up."""
    adjoint: Any = 0
    """Backward: room for one state."""
    gradients: Any = 0
    """Backward: float64 `(rotations, rows)`, the gradients by the angles."""


class _Writer:
    """Writes the code of one pass. Its methods emit instructions; they do not compute."""

    def __init__(self, module: ir.Module, name: str, real: ir.Type) -> None:
        self.real, self.vector = real, ir.VectorType(real, LANES)
        self.zero, self.one = self.vector(None), self.vector([1.0] * LANES)
        signature = ir.FunctionType(ir.VoidType(), [_INT] * len(Arguments._fields))
        function = ir.Function(module, signature, name)
        self.args = Arguments(*function.args)
        self.b = ir.IRBuilder(function.append_basic_block())
        self.total, self.signs = self.b.alloca(self.vector), self.b.alloca(self.vector, 2)
        self.b.store(self.one, self.signs)
        self.b.store(self.b.fneg(self.one), self.b.gep(self.signs, [_INT(1)]))

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        b, entry = self.b, self.b.block
        head, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        index = b.phi(_INT)
        index.add_incoming(start, entry)
        b.cbranch(b.icmp_signed("<", index, stop), body, end)
        b.position_at_end(body)
        yield index
        index.add_incoming(b.add(index, _INT(step)), b.block)
        b.branch(head)
        b.position_at_end(end)

    def element(self, address: Any, kind: ir.Type, index: Any, part: int = 0, of: int = 1) -> Any:
        at = self.b.add(self.b.mul(index, _INT(of)), _INT(part))
        return self.b.gep(self.b.inttoptr(address, kind.as_pointer()), [at])

    def lanes(self, table: Any, line: Any, row: Any) -> list[Any]:
        """Where a table holds the lanes' numbers. Lanes past the last row repeat that row."""
        b, last = self.b, self.b.sub(self.args.rows, _INT(1))
        rows = [b.add(row, _INT(lane)) for lane in range(LANES)]
        rows = [b.select(b.icmp_signed("<", own, last), own, last) for own in rows]
        return [self.element(table, _DOUBLE, b.add(b.mul(line, self.args.rows), r)) for r in rows]

    def read(self, table: Any, line: Any, row: Any) -> Any:
        vector = self.zero
        for lane, place in enumerate(self.lanes(table, line, row)):
            number = self.b.fptrunc(self.b.load(place), self.real)
            vector = self.b.insert_element(vector, number, _INT(lane))
        return vector

    @contextmanager
    def sum_into(self, table: Any, line: Any, row: Any) -> Iterator[None]:
        """Write to the table what `add_overlap` collects inside."""
        self.b.store(self.zero, self.total)
        yield
        for lane, place in enumerate(self.lanes(table, line, row)):
            number = self.b.extract_element(self.b.load(self.total), _INT(lane))
            self.b.store(self.b.fpext(number, _DOUBLE), place)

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
        with self.loop(_INT(0), self.args.height) as index:
            self.store(state, [index], [(self.zero, self.zero)])

    def each_state(self) -> Iterator[tuple[Any, Any]]:
        """Each group's first row, and the address of its state."""
        row_bytes = self.b.mul(self.args.height, _INT(16 if self.real == _DOUBLE else 8))
        with self.loop(self.args.start, self.args.stop, LANES) as row:
            yield row, self.b.add(self.args.states, self.b.mul(row, row_bytes))
        self.b.ret_void()

    def each_pair(self, axis: Any) -> Iterator[tuple[list[Any], Any, _Apply]]:
        """Loop over the sets of indices that an axis mixes.

        With each set come a sign and a function, which together apply the axis. The caller's code
        is emitted three times: for a diagonal axis, and for an odd and an even number of Y.
        """
        b, height = self.b, self.args.height
        x, z = (b.load(self.element(self.args.axes, _INT, axis, part, 2)) for part in (0, 1))

        def parity(mask: Any) -> Any:
            return b.and_(b.ctpop(b.and_(mask, z)), _INT(1))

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

        with b.if_else(b.icmp_signed("==", x, _INT(0))) as (diagonal, flipping):
            with diagonal, self.loop(_INT(0), height) as index:
                yield [index], sign(index), partial(apply, 0)
            with flipping, b.if_else(b.trunc(parity(x), ir.IntType(1))) as branches:
                for odd_y, branch in zip((1, 0), branches, strict=True):
                    with branch, self.loop(_INT(0), b.lshr(height, _INT(1))) as pair:
                        # Insert a zero at x's lowest bit, so that each pair comes up once.
                        index = b.add(pair, b.and_(pair, b.neg(b.and_(x, b.neg(x)))))
                        yield [index, b.xor(index, x)], sign(index), partial(apply, odd_y)


def _write_forward(w: _Writer) -> None:
    args, b = w.args, w.b
    for row, state in w.each_state():
        w.clear(state)
        w.store(state, [_INT(0)], [(w.one, w.zero)])
        with w.loop(args.first, args.num_rotations) as rotation:
            cos, sin = w.read(args.cosines, rotation, row), w.read(args.sines, rotation, row)
            for indices, sign, apply in w.each_pair(rotation):
                psi = w.load(state, indices)
                w.store(state, indices, w.mix(cos, psi, b.fmul(sign, sin), apply(psi, 1)))
        with (
            w.loop(args.num_rotations, args.num_axes) as axis,
            w.sum_into(args.terms, b.sub(axis, args.num_rotations), row),
        ):
            for indices, sign, apply in w.each_pair(axis):
                psi = w.load(state, indices)
                w.add_overlap(psi, sign, apply(psi, 0))


def _write_backward(w: _Writer) -> None:
    args, b = w.args, w.b
    for row, state in w.each_state():
        w.clear(args.adjoint)
        with w.loop(args.num_rotations, args.num_axes) as axis:
            weight = w.read(args.terms, b.sub(axis, args.num_rotations), row)
            for indices, sign, apply in w.each_pair(axis):
                psi, adjoint = w.load(state, indices), w.load(args.adjoint, indices)
                adjoint = w.mix(w.one, adjoint, b.fmul(sign, weight), apply(psi, 0))
                w.store(args.adjoint, indices, adjoint)
        last = b.sub(args.num_rotations, _INT(1))
        with w.loop(_INT(0), b.sub(args.num_rotations, args.first)) as undone:
            rotation = b.sub(last, undone)
            cos, sin = w.read(args.cosines, rotation, row), w.read(args.sines, rotation, row)
            with w.sum_into(args.gradients, rotation, row):
                for indices, sign, apply in w.each_pair(rotation):
                    psi, adjoint = w.load(state, indices), w.load(args.adjoint, indices)
                    back = b.fmul(sign, b.fneg(sin))
                    w.add_overlap(adjoint, sign, apply(psi, 1))
                    w.store(state, indices, w.mix(cos, psi, back, apply(psi, 1)))
                    w.store(args.adjoint, indices, w.mix(cos, adjoint, back, apply(adjoint, 1)))


class Kernel(NamedTuple):
    """Both passes take the fields of `Arguments`."""

    forward: Callable[..., None]
    backward: Callable[..., None]
    engine: Any
    """Owns the machine code."""


@cache
def compile_kernel(is_double: bool) -> Kernel:
    module, real = ir.Module(), _DOUBLE if is_double else ir.FloatType()
    _write_forward(_Writer(module, "forward", real))
    _write_backward(_Writer(module, "backward", real))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    code = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    passes.getModulePassManager().run(code, passes)
    engine = llvm.create_mcjit_compiler(code, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(Arguments._fields))
    forward, backward = (signature(engine.get_function_address(n)) for n in ("forward", "backward"))
    return Kernel(forward, backward, engine)
