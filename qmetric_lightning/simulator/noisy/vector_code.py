"""Writes loops and arithmetic on vectors of sixteen numbers, and turns them into machine code."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

LANES = 16
INT, INDEX, DOUBLE, POINTER = ir.IntType(64), ir.IntType(32), ir.DoubleType(), ir.PointerType()
_FAST = ("contract",)


class VectorWriter:
    """Writes the function `name`, which takes one pointer."""

    def __init__(self, name: str, real: ir.Type) -> None:
        self.real, self.vector = real, ir.VectorType(real, LANES)
        self.function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), name)
        self.function.attributes.add("nounwind")
        self.b = ir.IRBuilder(self.function.append_basic_block())
        self.sums = [self.b.alloca(self.vector) for _ in range(LANES)]

    def compile(self, structure: type[ctypes.Structure]) -> Callable[[Any], None]:
        """The finished function, for a pointer to such a structure."""
        module, name = self.function.module, self.function.name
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
        function = ctypes.CFUNCTYPE(None, ctypes.POINTER(structure))(
            engine.get_function_address(name)
        )
        function.engine = engine  # type: ignore[attr-defined]  # owns the machine code
        return function

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        b, before = self.b, self.b.block
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        i = b.phi(INT)
        b.cbranch(b.icmp_signed("<", i, count), body, after)
        b.position_at_end(body)
        yield i
        i.add_incoming(INT(0), before)
        i.add_incoming(b.add(i, INT(1)), b.block)
        b.branch(test)
        b.position_at_end(after)

    def when(self, relation: str, left: Any, right: Any) -> Any:
        return self.b.if_then(self.b.icmp_signed(relation, left, right))

    @contextmanager
    def summing(self, count: int) -> Iterator[list[Any]]:
        """A list that afterwards holds the sums which `add_product` made."""
        totals: list[Any] = []
        for total in self.sums[:count]:
            self.b.store(self.vector(None), total)
        yield totals
        totals += map(self.b.load, self.sums[:count])

    def add_product(self, number: int, left: Any, right: Any) -> None:
        self.b.store(self.fma(left, right, self.b.load(self.sums[number])), self.sums[number])

    def weighted(self, weights: Sequence[Any], vectors: Sequence[Any]) -> Any:
        """Σ weight · vector, in four chains that do not wait for each other."""
        add = partial(self.b.fadd, flags=_FAST)
        pairs = zip(map(self.spread, weights), vectors, strict=True)
        products = [self.b.fmul(*pair, flags=_FAST) for pair in pairs]
        return reduce(add, [reduce(add, products[at::4]) for at in range(min(4, len(products)))])

    def fma(self, left: Any, right: Any, addend: Any) -> Any:
        return self.b.fadd(self.b.fmul(left, right, flags=_FAST), addend, flags=_FAST)

    def across(self, vector: Any) -> Any:
        """The sum of the lanes."""
        for half in (8, 4, 2, 1):
            vector = self.b.fadd(vector, self.shuffle(vector, vector, range(half, LANES + half)))
        return self.b.extract_element(vector, INDEX(0))

    def spread(self, number: Any) -> Any:
        first = self.b.insert_element(self.vector(None), self.b.fptrunc(number, self.real), INT(0))
        return self.shuffle(first, first, [0] * LANES)

    def riffle(self, left: Any, right: Any, start: int) -> Any:
        return self.shuffle(left, right, [start + j // 2 + j % 2 * LANES for j in range(LANES)])

    def shuffle(self, left: Any, right: Any, lanes: Sequence[int]) -> Any:
        return self.b.shuffle_vector(left, right, ir.VectorType(INDEX, LANES)(list(lanes)))

    def nth(self, start: Any, i: Any) -> Any:
        return self.b.add(start, self.b.mul(i, INT(LANES)))

    def at(self, pointer: Any, i: Any, kind: ir.Type) -> Any:
        return self.b.gep(pointer, [i], source_etype=kind)

    def load(self, pointer: Any, i: Any, kind: ir.Type) -> Any:
        return self.b.load(self.at(pointer, i, kind), typ=kind)

    def add_at(self, place: Any, value: Any) -> None:
        old = self.b.load(place, typ=value.type, align=4)
        self.b.store(self.b.fadd(old, value), place, align=4)
