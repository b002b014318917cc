"""Runs a `RotationCircuit` on the compiled kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.expressions import Terms
from qmetric_lightning.simulator.kernel import compile_kernel
from qmetric_lightning.simulator.kernel_writer import LANES, Arguments
from qmetric_lightning.simulator.rotations import RotationCircuit
from qmetric_lightning.simulator.stage import Precision

# The kernel makes one pass for each rotation, which pays while a state fits the cache.
_TALLEST_STATE = 2**16
_AMPLITUDES_WORTH_THREADS = 2**12


def kernel_is_faster(circuit: RotationCircuit, plan_cost: float) -> bool:
    """Whether a step on the kernel should beat a plan of that cost, as `schedule` counts it."""
    heights = [height for _, _, height in circuit.layout]
    return heights[-1] <= _TALLEST_STATE and sum(heights) * 0.007 < plan_cost


def kernel_bytes(circuit: RotationCircuit, rows: int) -> int:
    """The most that a step holds: the kernel keeps every row's final state."""
    states = rows + LANES * (1 + torch.get_num_threads())
    return 16 * states * circuit.layout[-1][2] + 32 * rows * len(circuit.layout)


class _Tape(NamedTuple):
    arguments: Arguments
    threads: int
    wanted: set[str]
    memory: tuple[Tensor, Tensor, Buffer]
    """Keeps alive what the arguments point to."""


class KernelExecutor:
    """Expectation values in one precision on the CPU."""

    def __init__(
        self, circuit: RotationCircuit, per_row: Terms, shared: Terms, precision: Precision
    ) -> None:
        rotations, cpu = circuit.rotations, precision.device
        self._kernel = compile_kernel(precision.real == torch.float64)
        self._like = torch.zeros(0, dtype=precision.real, device=cpu)
        self._axes = torch.tensor(circuit.layout, dtype=torch.int64, device=cpu)
        self._sizes = circuit.layout[-1][2], len(rotations), len(circuit.layout)
        self._is_worth_threads = bool(self._axes[:, 2].sum() >= _AMPLITUDES_WORTH_THREADS)
        self._per_row = per_row.linear_map([r.angle if r.per_row else {} for r in rotations], cpu)
        self._shared = shared.linear_map([{} if r.per_row else r.angle for r in rotations], cpu)
        kinds = ["per_row" if rotation.per_row else "shared" for rotation in rotations]
        self._first = {kind: [*kinds, kind].index(kind) for kind in ("per_row", "shared")}
        terms, width = circuit.observables
        self._sums = torch.zeros(len(terms), width, dtype=torch.float64, device=cpu)
        for at, (term, axis) in enumerate(zip(terms, circuit.observed, strict=True)):
            self._sums[at, term.observable] = term.coefficient * axis.sign
        self._doubled_sums = 2 * self._sums

    def _states(self, count: int) -> Buffer:
        return Buffer(count, self._sizes[0] * 2 * LANES, self._like)

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: None, wanted: set[str]
    ) -> tuple[Tensor, _Tape]:
        rows = per_row.shape[0]
        groups = -(-rows // LANES)
        threads = torch.get_num_threads() if self._is_worth_threads and groups > 1 else 1
        with torch.inference_mode():
            angles = self._per_row(per_row.double().T).add_(self._shared(shared.double()[:, None]))
            angles = angles.contiguous()
            cosines, sines, states = angles.cos(), angles.sin_(), self._states(groups)
            terms = angles.new_empty(self._sums.shape[0], rows)
            addresses = [t.data_ptr() for t in (self._axes, cosines, sines, terms, states.tensor)]
            arguments = Arguments(rows, *self._sizes, *addresses)
            self._kernel.run("forward", arguments, threads)
        outputs = torch.mm(terms.T, self._sums).to(self._like.dtype)
        return outputs, _Tape(arguments, threads, wanted, (cosines, sines, states))

    def backward(self, tape: _Tape, by_output: Tensor) -> list[Tensor | None]:
        arguments = tape.arguments
        with torch.inference_mode():
            by_term = torch.mm(self._doubled_sums, by_output.double().T).contiguous()
            by_angle, adjoints = torch.zeros_like(tape.memory[0]), self._states(tape.threads)
            arguments.first = min(self._first[kind] for kind in tape.wanted)
            arguments.terms, arguments.gradients = by_term.data_ptr(), by_angle.data_ptr()
            arguments.adjoints = adjoints.tensor.data_ptr()
            self._kernel.run("backward", arguments, tape.threads)
        wants_rows, wants_shared = "per_row" in tape.wanted, "shared" in tape.wanted
        return [
            torch.mm(self._per_row.transposed, by_angle).T if wants_rows else None,
            torch.mv(self._shared.transposed, by_angle.sum(1)) if wants_shared else None,
            None,
        ]
