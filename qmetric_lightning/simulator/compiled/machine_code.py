"""Turns functions into machine code for this CPU, each when it is first needed.

LLVM is used directly since that compiles a function in milliseconds, where Numba takes seconds.
"""

from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from qmetric_lightning.simulator.compiled.emitter import DOUBLE, FLOAT, WORD, Value

_BYTE = ir.IntType(8)
# By a CPU's feature: the bytes of a vector, the instruction that reorders one, and what it moves.
_REORDERING = {
    "avx512f": (64, "llvm.x86.avx512.permvar.sf.512", FLOAT),
    "avx2": (32, "llvm.x86.avx2.permps", FLOAT),
    "ssse3": (16, "llvm.x86.ssse3.pshuf.b.128", _BYTE),
    "neon": (16, "llvm.aarch64.neon.tbl1.v16i8", _BYTE),
}
_COMPILING = Lock()
_ENGINES: list[llvm.ExecutionEngine] = []  # which own the machine code


class Processor(NamedTuple):
    """A kind of CPU, in LLVM's words."""

    triple: str
    name: str
    features: str

    @property
    def _reordering(self) -> tuple[int, str | None, ir.Type]:
        features = set(self.features.split(","))
        if self.triple.startswith(("aarch64", "arm64")):  # where macOS lists none
            features.add("+neon")
        elif not self.triple.startswith("x86"):
            features.clear()
        found = (way for feature, way in _REORDERING.items() if f"+{feature}" in features)
        return next(found, (16, None, FLOAT))

    @property
    def vector_bytes(self) -> int:
        return self._reordering[0]

    def lane_swap(self, distance: Value) -> Callable[[Value], Value]:
        """A function that moves each byte of a vector from place i to place i ^ distance."""
        size, instruction, unit = self._reordering
        b, count = distance.b, size if unit == _BYTE else size // 4
        units, places = (ir.VectorType(k, count) for k in (unit, _BYTE if unit == _BYTE else WORD))
        order = (distance // (size // count)).emit("trunc", places.element).spread(places)
        order ^= list(range(count))

        def swap(vector: Value) -> Value:
            old, new = b.bitcast(vector.ir, units), units(None)
            if instruction:
                signature = ir.FunctionType(units, [units, places])
                new = b.call(
                    b.module.declare_intrinsic(instruction, (), signature), [old, order.ir]
                )
            for at in map(WORD, range(0 if instruction else count)):
                new = b.insert_element(
                    new, b.extract_element(old, b.extract_element(order.ir, at)), at
                )
            return Value(b, b.bitcast(new, vector.ir.type))

        return swap

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=1, jit=True)


@cache
def this_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not tell
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Target(NamedTuple):
    """What code is written for."""

    processor: Processor
    is_double: bool

    @property
    def real(self) -> ir.Type:
        return DOUBLE if self.is_double else FLOAT

    @property
    def real_bytes(self) -> int:
        return 8 if self.is_double else 4

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // self.real_bytes


def optimised(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The module with its variables in registers. Other passes would cost more than they gain."""
    code, passes = llvm.parse_assembly(str(module)), llvm.create_new_module_pass_manager()
    code.verify()  # LLVM would end the process
    passes.add_sroa_pass()
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return code


def function_address(module: ir.Module, name: str, processor: Processor) -> int:
    """Compile the module. The function stays for as long as the process."""
    with _COMPILING:
        machine = processor.machine()
        engine = llvm.create_mcjit_compiler(optimised(module, machine), machine)
        engine.finalize_object()
        _ENGINES.append(engine)
        return engine.get_function_address(name)
