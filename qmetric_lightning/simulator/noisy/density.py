"""The method "density": a noisy circuit's exact outputs, from its density matrix.

The gates after the last that reads an input are the same for all rows. Where it pays, the
observables are carried back through them once, and each row's state meets them there.
"""

from bisect import bisect
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_char
from itertools import accumulate
from math import inf
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.errors import MemoryBudgetError
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.circuit.job import PauliTerm, SimulationJob
from qmetric_lightning.simulator.circuit.parities import signs
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.noisy.contraction import Array, Contraction
from qmetric_lightning.simulator.noisy.factors import (
    Block,
    as_blocks,
    as_factors,
    split_at_last_inputs,
)
from qmetric_lightning.simulator.noisy.network import cheaper_network
from qmetric_lightning.simulator.noisy.step_code import Call, compile_pass

WIDEST_DENSITY_MATRIX = 11
_USUAL_ROWS = 1, 4, 32, 256  # a plan serves all batches of about its size
_VECTORS_WORTH_THREADS = 2**17


class DensityMethod:
    """Runs gates and channels as blocks of 16 × 16 on the 4ⁿ Pauli coefficients."""

    supports: ClassVar = {"expectations", "probabilities", "paulis", "gates", "noise", "cpu"}

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        self.job, self.memory_budget, self.num_qubits = job, memory_budget, max(2, job.num_qubits)
        if self.num_qubits > WIDEST_DENSITY_MATRIX:
            raise MemoryBudgetError(
                f"A density matrix holds up to {WIDEST_DENSITY_MATRIX} qubits, and this circuit "
                f"needs {self.num_qubits}."
            )
        self._terms, self.width = job.terms, job.measurand.width
        if job.measurand.kind == "probabilities":  # from the expectation of each string of Z
            bits = range(len(job.measurand.qubits))
            strings = ({bit: "Z" for bit in bits if mask >> bit & 1} for mask in range(self.width))
            self._terms = [PauliTerm(at, string, 1.0) for at, string in enumerate(strings)]
        self._factors: list[Any] | None = None

    def require_memory(self, real: torch.dtype, rows: int) -> None:
        """A training step, which keeps the state before each block, is checked when it comes."""
        work = f"A density matrix of {self.num_qubits} qubits"
        require_memory(3 * real.itemsize * 4**self.num_qubits, self.memory_budget, work)

    def cost(self, rows: int) -> float:
        """Without noise, a state of 2ⁿ amplitudes always serves better."""
        return 0.01 * len(self.job.gates) * 4**self.num_qubits if "noise" in self.job.needs else inf

    def executor(self, precision: Precision) -> "DensityExecutor":
        return DensityExecutor(self, precision.real)

    def plan(self, rows: int, wanted: frozenset[str], itemsize: int) -> tuple[Contraction, Array]:
        """The steps for so many rows, and the array that they end with."""
        self._factors = factors = self._factors or list(as_factors(self.job))
        plan, n = Contraction(self.job, wanted), self.num_qubits
        blocks, (head, tail) = as_blocks(factors, n), split_at_last_inputs(factors)
        front, back = as_blocks(head, n), as_blocks([f.transposed() for f in reversed(tail)], n)
        held = self.width * itemsize * 4**n * (6 + len(back) * bool(wanted))
        forward, meeting = rows * _work(blocks), inf
        if self._terms and held < self.memory_budget:
            meeting = rows * _work(front) + self.width * 4**n * (len(back) + 2 + rows / 4)
        room = self.memory_budget // itemsize
        if network := cheaper_network(blocks, self._terms, rows, min(forward, meeting), room):
            state = network.write(plan)
        else:
            meets = meeting < forward
            state = plan.evolve(plan.constant(np.ones(1)), front if meets else blocks)
            self._read(plan, state, back if meets else None, itemsize)
        work = f"Training {len(factors)} gates and channels on a density matrix of {n} qubits"
        require_memory(plan.size * itemsize, self.memory_budget, work)
        return plan, state

    def _read(
        self, plan: Contraction, state: Array, back: list[Block] | None, itemsize: int
    ) -> None:
        """The outputs, from observables that are first carried through the blocks `back`."""
        strings = defaultdict(list)
        for observable, paulis, coefficient in self._terms:
            digits = ("IXYZ".index(p) * 4 ** state.legs.index(q) for q, p in paulis.items())
            strings[observable].append((sum(digits), coefficient))
        dense = np.zeros((self.width, state.size) if back else 0, f"f{itemsize}")
        for observable, entries in strings.items():
            if back:
                np.add.at(dense[observable], *map(list, zip(*entries, strict=True)))
            else:
                plan.read_strings(state, observable, entries)
        if back:
            carried = plan.evolve(plan.constant(dense, state.legs), back)
            plan.read(state, plan.reordered(carried, state.legs))


def _work(blocks: list[Block]) -> int:
    """The products of vectors that one state takes. It grows as the qubits come into use."""
    used = accumulate((frozenset(block[0].qubits) for block in blocks), frozenset.union)
    return sum(4 ** len(qubits) for qubits in used)


class _Machine:
    """A contraction in the form that the compiled passes take, with memory for each thread."""

    def __init__(self, method: DensityMethod, rows: int, wanted: frozenset[str], real: Any) -> None:
        plan, self.state = method.plan(rows, wanted, real.itemsize)
        shared, own = plan.steps.values()
        steps = np.array(shared + own, np.int64)
        self._tables = steps, np.concatenate(plan.indices), np.array(plan.slopes, np.float64)
        sizes = len(shared), len(steps), len(method.job.per_row.columns()), method.width
        self._fixed = *sizes, *(table.ctypes.data for table in self._tables)
        self._constants, self._size, self._real = plan.constants, plan.size, real
        shared_work, row_work = (sum(step.count for step in each) for each in (shared, own))
        is_worth_threads = rows * row_work > max(_VECTORS_WORTH_THREADS, 2 * shared_work)
        room = method.memory_budget // (plan.size * real.itemsize)
        self.most_threads = room if is_worth_threads else 1
        self.idle: list[Tensor] = []

    def run(self, is_backward: bool, rows: int, *arrays: np.ndarray) -> Tensor:
        """Run a pass, and return the memory that it used."""
        try:
            memory = self.idle.pop()
        except IndexError:
            memory = torch.zeros(self._size, dtype=self._real, device="cpu")
            numbers = memory.numpy()
            for start, values in self._constants:
                numbers[start : start + len(values)] = values
        addresses = [addressof(c_char.from_buffer(each)) if each.size else 0 for each in arrays]
        call = Call(*self._fixed, memory.data_ptr(), rows, *addresses)
        compile_pass(self._real == torch.float64, is_backward)(call)
        self.idle.append(memory)
        return memory


class DensityExecutor:
    """Keeps nothing between the passes, so memory does not grow with the batch."""

    def __init__(self, method: DensityMethod, real: torch.dtype) -> None:
        self._method, self._real, self._kind = method, real, method.job.measurand.kind
        self._machines: dict[tuple[int, frozenset[str]], _Machine] = {}

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: None, wanted: set[str]
    ) -> tuple[Tensor, Any]:
        rows = per_row.shape[0]
        key = _USUAL_ROWS[bisect(_USUAL_ROWS, rows // 2, hi=3)], frozenset(wanted)
        machine = self._machines.get(key) or self._machines.setdefault(
            key, _Machine(self._method, *key, self._real)
        )
        own, common = _in_double(per_row), _in_double(shared)
        outputs = np.zeros((rows, self._method.width))
        if self._kind == "paulis":
            self._copy_states(machine, own, common, outputs)
        else:
            self._run(machine, False, own, common, outputs)
        if self._kind == "probabilities":
            outputs = _walsh_transform(outputs).clip(min=0)
        return self._tensor(outputs), (machine, own, common, wanted)

    def backward(self, tape: Any, by_output: Tensor) -> list[Tensor | None]:
        machine, per_row, shared, wanted = tape
        by_outputs = _in_double(by_output)
        if self._kind == "probabilities":
            by_outputs = _walsh_transform(by_outputs)
        by_per_row, by_shared = self._run(machine, True, per_row, shared, by_outputs)
        return [
            self._tensor(by_per_row) if "per_row" in wanted else None,
            self._tensor(by_shared) if "shared" in wanted else None,
            None,
        ]

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values if self._real == torch.float64 else values.astype("f4"))

    def _run(
        self, machine: _Machine, is_backward: bool, per_row: Any, shared: Any, outputs: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = len(outputs)
        threads = min(machine.most_threads, rows, torch.get_num_threads())
        by_per_row, by_shared = np.zeros(per_row.shape), np.zeros((threads, len(shared)))
        if threads == 1:
            machine.run(is_backward, rows, per_row, shared, outputs, by_per_row, by_shared)
            return by_per_row, by_shared[0]

        def run(thread: int) -> None:
            first, end = rows * thread // threads, rows * (thread + 1) // threads
            arrays = per_row[first:], shared, outputs[first:], by_per_row[first:], by_shared[thread]
            machine.run(is_backward, end - first, *arrays)

        compile_pass(self._real == torch.float64, is_backward)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(threads)))
        return by_per_row, by_shared.sum(0)

    def _copy_states(self, machine: _Machine, per_row: Any, shared: Any, outputs: Any) -> None:
        """Each Pauli string's expectation. On the other qubits the string has I."""
        state, read = machine.state, len(self._method.job.measurand.qubits)
        axes = [state.legs[::-1].index(qubit) for qubit in reversed(range(len(state.legs)))]
        for row, output in zip(per_row, outputs, strict=True):
            memory = machine.run(False, 1, row, shared).numpy()
            entries = memory[state.start : state.start + state.size].reshape([4] * len(axes))
            output[:] = entries.transpose(axes)[(0,) * (len(axes) - read)].ravel()


def _in_double(values: Tensor) -> np.ndarray:
    """A copy, whose rows follow one another."""
    values = values.float() if values.dtype == torch.bfloat16 else values
    return values.numpy(force=True).astype(np.float64, order="C")


def _walsh_transform(values: np.ndarray) -> np.ndarray:
    """Probabilities from the expectations of all strings of Z. It is its own transpose."""
    bits = values.shape[1].bit_length() - 1
    high, low = (signs(size, np.arange(2**size)) for size in (bits // 2, bits - bits // 2))
    return (high @ values.reshape(-1, len(high), len(low)) @ low).reshape(values.shape) / 2**bits
