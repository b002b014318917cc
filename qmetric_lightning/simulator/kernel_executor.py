"""Runs a `RotationCircuit` on the compiled kernel."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.expressions import Terms
from qmetric_lightning.simulator.kernel import LANES, Arguments, compile_kernel
from qmetric_lightning.simulator.rotations import RotationCircuit
from qmetric_lightning.simulator.stage import Precision

# The kernel makes one pass for each rotation, which pays while a state fits the cache.
_WIDEST = 16
_WORK_FOR_A_THREAD = 2**18


def kernel_is_faster(circuit: RotationCircuit, num_qubits: int, plan_cost: float) -> bool:
    """Whether a step on the kernel should beat a plan of that cost, as `schedule` counts it."""
    passes = len(circuit.rotations) + len(circuit.observed)
    return num_qubits <= _WIDEST and passes * 2**num_qubits * 0.007 < plan_cost


def kernel_bytes(circuit: RotationCircuit, num_qubits: int, rows: int) -> int:
    """The most that a step holds: the kernel keeps every row's final state."""
    return (rows + 2 * LANES) * (16 * 2**num_qubits + 32 * len(circuit.rotations))


class _Tape(NamedTuple):
    arguments: Arguments
    wanted: set[str]
    memory: tuple[Tensor, Tensor, Buffer]
    """Keeps alive what the arguments point to."""


class KernelExecutor:
    """Expectation values in one precision on the CPU."""

    def __init__(
        self,
        circuit: RotationCircuit,
        num_qubits: int,
        per_row: Terms,
        shared: Terms,
        precision: Precision,
    ) -> None:
        rotations, cpu = circuit.rotations, precision.device
        self._kernel = compile_kernel(precision.real == torch.float64)
        self._like = torch.zeros(0, dtype=precision.real, device=cpu)
        self._height, self._num_rotations = 2**num_qubits, len(rotations)
        axes = [*(rotation.axis for rotation in rotations), *circuit.observed]
        self._axes = torch.tensor([axis[:2] for axis in axes], dtype=torch.int64, device=cpu)
        self._per_row = per_row.linear_map([r.angle if r.per_row else {} for r in rotations], cpu)
        self._shared = shared.linear_map([{} if r.per_row else r.angle for r in rotations], cpu)
        self._first = {
            kind: next((at for at, r in enumerate(rotations) if r.per_row == is_per_row), len(axes))
            for kind, is_per_row in (("per_row", True), ("shared", False))
        }
        terms, width = circuit.observables
        self._sums = torch.zeros(len(terms), width, dtype=torch.float64, device=cpu)
        for at, (term, axis) in enumerate(zip(terms, circuit.observed, strict=True)):
            self._sums[at, term.observable] = term.coefficient * axis.sign
        self._doubled_sums = 2 * self._sums

    def _states(self, rows: int) -> Buffer:
        return Buffer(-(-rows // LANES), self._height * 2 * LANES, self._like)

    def _shares(self, whole: Arguments) -> list[Arguments]:
        """The rows divided among as many of torch's threads as the work repays."""
        groups = -(-whole.rows // LANES)
        work = groups * whole.num_axes * whole.height
        count = min(work // _WORK_FOR_A_THREAD, groups, torch.get_num_threads())
        if count < 2:
            return [whole]
        ends = (groups * share // count * LANES for share in range(count + 1))
        return [whole._replace(start=start, stop=stop) for start, stop in pairwise(ends)]

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: None, wanted: set[str]
    ) -> tuple[Tensor, _Tape]:
        rows, num_axes = per_row.shape[0], self._axes.shape[0]
        with torch.inference_mode():
            angles = self._per_row(per_row.double().T).add_(self._shared(shared.double()[:, None]))
            angles = angles.contiguous()
            cosines, sines, states = angles.cos(), angles.sin_(), self._states(rows)
            terms = angles.new_empty(num_axes - self._num_rotations, rows)
            addresses = (t.data_ptr() for t in (self._axes, cosines, sines, terms, states.tensor))
            arguments = Arguments(
                0, rows, rows, self._height, 0, self._num_rotations, num_axes, *addresses
            )
            _run_together(self._kernel.forward, self._shares(arguments))
        outputs = torch.mm(terms.T, self._sums).to(self._like.dtype)
        return outputs, _Tape(arguments, wanted, (cosines, sines, states))

    def backward(self, tape: _Tape, by_output: Tensor) -> list[Tensor | None]:
        with torch.inference_mode():
            by_term = torch.mm(self._doubled_sums, by_output.double().T).contiguous()
            by_angle = torch.zeros_like(tape.memory[0])
            shares = self._shares(
                tape.arguments._replace(
                    first=min(self._first[kind] for kind in tape.wanted),
                    terms=by_term.data_ptr(),
                    gradients=by_angle.data_ptr(),
                )
            )
            adjoints = [self._states(1) for _ in shares]
            calls = zip(shares, adjoints, strict=True)
            _run_together(
                self._kernel.backward,
                [share._replace(adjoint=adjoint.tensor.data_ptr()) for share, adjoint in calls],
            )
        wants_rows, wants_shared = "per_row" in tape.wanted, "shared" in tape.wanted
        return [
            torch.mm(self._per_row.transposed, by_angle).T if wants_rows else None,
            torch.mv(self._shared.transposed, by_angle.sum(1)) if wants_shared else None,
            None,
        ]


def _run_together(function: Callable[..., None], calls: list[Arguments]) -> None:
    if len(calls) == 1:
        function(*calls[0])
        return
    # Leaving the block waits for the threads, so that even on Ctrl-C their memory outlives them.
    with ThreadPoolExecutor(len(calls) - 1) as threads:
        for call in calls[1:]:
            threads.submit(function, *call)
        function(*calls[0])
