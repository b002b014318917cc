"""Machine code for Pauli rotations on a CPU, compiled once for each precision.

On a small state a torch operation costs more to start than to do, and a step needs about a hundred.
This kernel does the whole step in two calls. It knows no gates, only `Axis`. LLVM is used directly
since that compiles in a fifth of a second, where Numba takes seconds.
"""

import ctypes
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

from qmetric_lightning.simulator.kernel.kernel_writer import INT, LANES, Arguments, PassWriter
from qmetric_lightning.simulator.openmp import run_in_parallel


def _write_forward(w: PassWriter) -> None:
    args, b = w.args, w.b
    for row, state in w.each_state():
        w.clear(state)
        w.store(state, [INT(0)], [(w.one, w.zero)])
        with w.loop(INT(0), args.num_rotations) as rotation:
            cos, sin = w.cos_and_sin(rotation, row)
            for indices, sign, apply in w.each_pair(rotation):
                psi = w.load(state, indices)
                w.store(state, indices, w.mix(cos, psi, b.fmul(sign, sin), apply(psi, 1)))
        with (
            w.loop(args.num_rotations, args.num_axes) as axis,
            w.adding_to(args.outputs, args.outputs_width, axis, row),
        ):
            for indices, sign, apply in w.each_pair(axis):
                psi = w.load(state, indices)
                w.add_overlap(psi, sign, apply(psi, 0))


def _write_backward(w: PassWriter) -> None:
    args, b = w.args, w.b
    adjoints = w.take("adjoints", b.mul(w.row_bytes, INT(LANES)))
    for row, state in w.each_state():
        w.clear(adjoints)
        with w.loop(args.num_rotations, args.num_axes) as axis:
            weight = b.fmul(w.by_term(axis, row), w.vector(2.0))
            for indices, sign, apply in w.each_pair(axis):
                psi, adjoint = w.load(state, indices), w.load(adjoints, indices)
                adjoint = w.mix(w.one, adjoint, b.fmul(sign, weight), apply(psi, 0))
                w.store(adjoints, indices, adjoint)
        last = b.sub(args.num_rotations, INT(1))
        with w.loop(INT(0), b.sub(args.num_rotations, args.first)) as undone:
            rotation = b.sub(last, undone)
            cos, sin = w.cos_and_sin(rotation, row)
            with w.adding_to(args.gradients, args.values_width, rotation, row):
                for indices, sign, apply in w.each_pair(rotation):
                    psi, adjoint = w.load(state, indices), w.load(adjoints, indices)
                    back = b.fmul(sign, b.fneg(sin))
                    w.add_overlap(adjoint, sign, apply(psi, 1))
                    w.store(state, indices, w.mix(cos, psi, back, apply(psi, 1)))
                    w.store(adjoints, indices, w.mix(cos, adjoint, back, apply(adjoint, 1)))


class Kernel:
    """The compiled passes."""

    def __init__(self, is_double: bool) -> None:
        module, real = ir.Module(), ir.DoubleType() if is_double else ir.FloatType()
        _write_forward(PassWriter(module, "forward", real))
        _write_backward(PassWriter(module, "backward", real))

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        code = llvm.parse_assembly(str(module))
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
        passes.getModulePassManager().run(code, passes)
        self._engine = llvm.create_mcjit_compiler(code, machine)  # owns the machine code
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.POINTER(Arguments))
        self._passes = {
            name: signature(self._engine.get_function_address(name))
            for name in ("forward", "backward")
        }

    def run(self, name: str, arguments: Arguments, threads: int) -> None:
        """Run the pass "forward" or "backward" on at most `threads` threads."""
        arguments.next_row = 0
        if threads > 1 and run_in_parallel:
            run_in_parallel(self._passes[name], ctypes.byref(arguments), threads, 0)
        else:
            self._passes[name](arguments)


compile_kernel = cache(Kernel)
