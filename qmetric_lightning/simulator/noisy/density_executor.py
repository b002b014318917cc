"""Hands tensors to the machine code that runs a `Contraction`, on one thread or several."""

from bisect import bisect
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import plain
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.parities import signs
from qmetric_lightning.simulator.noisy.contraction import Contraction, Operand
from qmetric_lightning.simulator.noisy.step_code import DensityCall, compile_pass

_USUAL_ROWS = 1, 4, 32, 256  # a plan serves all batches of about its size
_VECTORS_WORTH_THREADS = 2**17

Planner = Callable[[int, frozenset[str], int], tuple[Contraction, Operand]]


class _Workspace:
    """One thread's memory for a plan.

    Attributes:
        shared: The terms whose shared steps it has run. It need not run them again.
    """

    def __init__(self, machine: "_Machine") -> None:
        self.memory = torch.zeros(machine.size, dtype=machine.real, device="cpu")
        numbers = self.memory.numpy()
        for start, values in machine.constants:
            numbers[start : start + len(values)] = values
        self.call = DensityCall(*machine.fixed, self.memory.data_ptr())
        self.shared: Tensor | None = None


class _Machine:
    """A contraction in the form that the compiled passes take."""

    def __init__(
        self,
        plan: Contraction,
        state: Operand,
        job: SimulationJob,
        rows: int,
        real: Any,
        budget: int,
    ) -> None:
        shared, own = plan.steps.values()
        steps = np.array(shared + own, np.int64)
        self._tables = steps, np.concatenate(plan.indices), np.array(plan.slopes, np.float64)
        sizes = len(shared), len(steps), len(job.per_row.columns()), job.measurand.width
        self.fixed = *sizes, *(table.ctypes.data for table in self._tables)
        self.constants, self.size, self.real, self.state = plan.constants, plan.size, real, state
        shared_work, row_work = (sum(step.count for step in each) for each in (shared, own))
        is_worth_threads = rows * row_work > max(_VECTORS_WORTH_THREADS, 2 * shared_work)
        self._most_threads = budget // (plan.size * real.itemsize) if is_worth_threads else 1
        self._idle: list[_Workspace] = []

    def run(
        self,
        per_row: Tensor,
        shared: Tensor,
        outputs: Tensor,
        by_per_row: Tensor | None = None,
        by_shared: Tensor | None = None,
    ) -> Tensor:
        """A forward pass or, given a gradient to add to, a backward one. Returns the memory."""
        is_backward = by_per_row is not None or by_shared is not None
        code = compile_pass(self.real is torch.float64, is_backward)
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self)
        call = space.call
        call.rows, call.first_turn = per_row.shape[0], space.shared is shared
        call.per_row, call.shared = per_row.data_ptr(), shared.data_ptr()
        call.outputs = outputs.data_ptr()
        if by_per_row is not None:
            call.by_per_row = by_per_row.data_ptr()
        if by_shared is not None:
            call.by_shared = by_shared.data_ptr()
        code(call)
        space.shared = shared
        self._idle.append(space)
        return space.memory

    def run_all(self, per_row: Tensor, shared: Tensor, outputs: Tensor, *gradients: Any) -> None:
        """As `run`, with the rows divided among threads where that pays."""
        threads = self._most_threads
        if threads == 1 or (threads := min(threads, len(per_row), torch.get_num_threads())) == 1:
            self.run(per_row, shared, outputs, *gradients)
            return
        by_per_row, by_shared = gradients or (None, None)
        sums = None if by_shared is None else by_shared.repeat(threads, 1)
        parts = [
            [None] * threads if each is None else each.tensor_split(threads)
            for each in (per_row, outputs, by_per_row, sums)
        ]
        compile_pass(self.real is torch.float64, bool(gradients))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self.run, parts[0], [shared] * threads, *parts[1:]))
        if sums is not None:
            torch.sum(sums, 0, out=by_shared)


class DensityExecutor:
    """Keeps only the terms between the passes, so memory does not grow with the batch."""

    def __init__(self, job: SimulationJob, plan: Planner, real: torch.dtype, budget: int) -> None:
        self._job, self._plan, self._real, self._budget = job, plan, real, budget
        self._kind, self._width = job.measurand.kind, job.measurand.width
        self._zeros = torch.empty(0, dtype=real, device="cpu").new_zeros
        self._machines: dict[tuple[int, frozenset[str]], _Machine] = {}

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: None, wanted: Set[str]
    ) -> tuple[Tensor, Any]:
        rows = per_row.shape[0]
        key = usual, _ = _USUAL_ROWS[bisect(_USUAL_ROWS, rows // 2, 0, 3)], frozenset(wanted)
        if (machine := self._machines.get(key)) is None:
            planned = self._plan(*key, self._real.itemsize)
            machine = _Machine(*planned, self._job, usual, self._real, self._budget)
            self._machines[key] = machine
        per_row, shared = _copy_in_double(per_row), _copy_in_double(shared)
        outputs = self._zeros(rows, self._width)
        if self._kind == "paulis":
            self._copy_states(machine, per_row, shared, outputs)
        else:
            machine.run_all(per_row, shared, outputs)
        if self._kind == "probabilities":
            outputs = _walsh_transform(outputs).clamp_(min=0)
        return outputs, (machine, per_row, shared, wanted)

    def backward(self, tape: Any, by_output: Tensor) -> list[Tensor | None]:
        machine, per_row, shared, wanted = tape
        if by_output.dtype is not self._real:
            by_output = by_output.to(self._real)
        by_output = plain(by_output)
        if self._kind == "probabilities":
            by_output = _walsh_transform(by_output)
        by_per_row = self._zeros(*per_row.shape) if "per_row" in wanted else None
        by_shared = self._zeros(*shared.shape) if "shared" in wanted else None
        machine.run_all(per_row, shared, by_output, by_per_row, by_shared)
        return [by_per_row, by_shared, None]

    def _copy_states(self, machine: _Machine, per_row: Any, shared: Any, outputs: Any) -> None:
        """Each Pauli string's expectation. On the other qubits the string has I."""
        state, read = machine.state, len(self._job.measurand.qubits)
        axes = [state.legs[::-1].index(qubit) for qubit in reversed(range(len(state.legs)))]
        for row, output in zip(per_row.split(1), outputs.numpy(), strict=True):
            memory = machine.run(row, shared, outputs).numpy()
            entries = memory[state.start : state.start + state.size].reshape([4] * len(axes))
            output[:] = entries.transpose(axes)[(0,) * (len(axes) - read)].ravel()


def _copy_in_double(values: Tensor) -> Tensor:
    """The caller may overwrite its own before the backward pass."""
    return plain(values.clone() if values.dtype is torch.float64 else values.double())


def _walsh_transform(values: Tensor) -> Tensor:
    """Probabilities from the expectations of all strings of Z. It is its own transpose."""
    numbers, bits = values.numpy(force=True), values.shape[1].bit_length() - 1
    high, low = (signs(size, np.arange(2**size)) for size in (bits // 2, bits - bits // 2))
    found = (high @ numbers.reshape(-1, len(high), len(low)) @ low).reshape(values.shape) / 2**bits
    return torch.from_numpy(found.astype(numbers.dtype, copy=False))
