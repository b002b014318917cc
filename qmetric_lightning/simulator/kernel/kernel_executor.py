"""Runs a job on the compiled kernel."""

from collections.abc import Set
from ctypes import memmove
from math import ceil
from typing import Any, ClassVar

import torch
from torch import Tensor

from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.buffers import Buffer, plain, zeros
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.kernel.columns import Columns
from qmetric_lightning.simulator.kernel.kernel_tables import Tables
from qmetric_lightning.simulator.kernel.machine_code import Target, this_processor
from qmetric_lightning.simulator.kernel.passes import Passes, PassSettings
from qmetric_lightning.simulator.kernel.real_circuit import RealCircuit
from qmetric_lightning.simulator.kernel.steps import Arguments
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.openmp import MICROSECONDS_TO_START

# Costs count the vectors that a rotation passes over in a training step.
_VECTOR_MICROSECONDS = 1.4e-3
_AXIS_VECTORS = 30  # what an axis costs beside its pass
_TALLEST_FOR_ROWS_IN_LANES = 2**9
_SWEPT_BYTES_A_MICROSECOND = 2**14
_MOST_PASSES = 64
_BYTES = torch.zeros(0, dtype=torch.uint8, device="cpu")


class KernelMethod:
    """Runs the circuit as Pauli rotations in machine code."""

    supports: ClassVar = {
        *("states", "probabilities", "expectations"),
        *("gates", "amplitude encoding", "cpu"),
    }

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        self.job, self.memory_budget, self.circuit = job, memory_budget, RealCircuit(job)
        axes = self.circuit.rotations + self.circuit.terms
        self._count, self._work = len(axes), sum(2**axis.bits for axis in axes)

    def team_bytes(self, real_bytes: int) -> int:
        """A state, its adjoint, and the sums of its probabilities."""
        sums = self.circuit.width * (self.job.measurand.kind == "probabilities")
        return (2 * real_bytes << self.circuit.bits) + 8 * sums

    def require_memory(self, real: torch.dtype, rows: int) -> None:
        """The rows do not count: if their states do not fit, the backward pass simulates again."""
        places = 16 << self.circuit.bits if self.job.measurand.kind != "expectations" else 0
        needed = 2 * self.team_bytes(real.itemsize) + places
        require_memory(needed, self.memory_budget, f"Simulating {self.job.num_qubits} qubits")

    def vectors(self, rows: int, lanes: int) -> dict[int, float]:
        """The cost of a step, by the rows in a group."""
        overhead = _AXIS_VECTORS * self._count
        costs = {1: rows * (self._work / lanes + overhead)}
        if 2**self.circuit.bits <= _TALLEST_FOR_ROWS_IN_LANES:
            costs[lanes] = ceil(rows / lanes) * (self._work + overhead)
        return costs

    def cost(self, rows: int) -> float:
        lanes = Target(this_processor(), is_double=False).lanes
        # On two cores, as the other methods were timed.
        return min(self.vectors(rows, lanes).values()) * _VECTOR_MICROSECONDS / 2 * 32 / rows

    def executor(self, precision: Precision) -> "KernelExecutor":
        return KernelExecutor(self, precision.real)


class KernelExecutor:
    """One precision on the CPU. If `fused`, it takes inputs and weights in place of terms."""

    def __init__(self, method: KernelMethod, real: torch.dtype, fused: bool = False) -> None:
        job = method.job
        self._method, self._real, self._columns = method, real, Columns(job, fused)
        self.is_fused, self._target = fused, Target(this_processor(), real == torch.float64)
        self._width, self._is_state = job.measurand.width, job.measurand.kind == "states"
        dtype = real.to_complex() if self._is_state else real
        self._like = torch.empty(0, dtype=dtype, device="cpu")
        self._tables: dict[int, Tables] = {}
        self._passes: dict[tuple[Any, ...], Passes] = {}
        products = job.per_row.products(), job.shared.products()
        spares_work = (any(products) or job.per_row.has_weights) and not job.encodings
        if spares_work and None not in products and not fused:
            self.fused = KernelExecutor(method, real, fused=True)

    def _plan(self, rows: int, wanted: Set[str], dtype: torch.dtype, threads: int) -> Passes:
        method, target = self._method, self._target
        costs = method.vectors(rows, target.lanes)
        group_rows = min(costs, key=costs.__getitem__)
        if group_rows not in self._tables:
            self._tables[group_rows] = Tables(method.circuit, self._columns, target, group_rows)
        tables, groups = self._tables[group_rows], ceil(rows / group_rows)
        height, half = tables.state_bytes(method.circuit.bits), method.memory_budget // 2

        microseconds = costs[group_rows] * _VECTOR_MICROSECONDS / 4  # of the forward pass
        threads = max(1, min(threads, int(microseconds / MICROSECONDS_TO_START)))
        teams, parts = max(1, min(threads, groups, half // method.team_bytes(target.real_bytes))), 1
        # Threads share a state if that keeps more of them busy than a row each does.
        thread_bytes = ceil(_SWEPT_BYTES_A_MICROSECOND * MICROSECONDS_TO_START)
        if (sharing := min(threads, height // thread_bytes)) >= 1.5 * groups / ceil(groups / teams):
            teams, parts = 1, sharing
        keeps_states = bool(wanted) and groups * height <= half
        call = PassSettings(
            rows, wanted, dtype == torch.float64, teams, parts, thread_bytes, keeps_states
        )
        if len(self._passes) >= _MOST_PASSES:
            self._passes.clear()
        return Passes(method.circuit, self._columns, tables, target, call)

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, wanted: Set[str]
    ) -> tuple[Tensor, Any]:
        dtype, rows = per_row.dtype, per_row.shape[0]
        if dtype is not shared.dtype or dtype.itemsize < 4 or not dtype.is_floating_point:
            per_row, shared, dtype = per_row.double(), shared.double(), torch.float64
        per_row, shared = plain(per_row), plain(shared)
        key = rows, frozenset(wanted), dtype, torch.get_num_threads()
        passes = self._passes.get(key) or self._passes.setdefault(key, self._plan(*key))
        memory = Buffer(passes.memory_bytes, 1, _BYTES)
        arguments = Arguments.from_buffer_copy(passes.arguments)
        arguments.memory = memory.tensor.data_ptr()
        arguments.per_row, arguments.shared = per_row.data_ptr(), shared.data_ptr()
        if wanted:  # the caller may overwrite the rows before the backward pass
            saved = arguments.memory + passes.saved_rows
            arguments.per_row = memmove(saved, arguments.per_row, per_row.nbytes)
        if amplitudes is not None:
            amplitudes = amplitudes.T.to(self._real).contiguous()
            arguments.amplitudes = amplitudes.data_ptr()
        if self._is_state:
            outputs = zeros(rows, self._width, self._like.dtype)
        else:
            outputs = self._like.new_empty(rows, self._width)
        arguments.outputs = outputs.data_ptr()
        passes.forward.run(arguments)
        # The tape also keeps alive the memory that the arguments point to.
        return outputs, (passes, arguments, shared, amplitudes, memory)

    def backward(self, tape: Any, by_output: Tensor) -> list[Tensor | None]:
        passes, arguments, like, amplitudes, _ = tape
        rows, wanted, teams = passes.call.rows, passes.call.wanted, passes.call.teams
        if by_output.dtype is not self._like.dtype:
            by_output = by_output.to(self._like.dtype)
        by_output = plain(by_output)
        arguments.outputs = by_output.data_ptr()
        by_per_row = by_shared = by_amplitudes = None
        if "per_row" in wanted:
            by_per_row = like.new_empty(rows, len(self._columns.per_row))
            arguments.by_per_row = by_per_row.data_ptr()
        if "shared" in wanted:
            if teams == 1:
                by_shared = torch.empty_like(like)
            else:  # each team has a sum of its own
                by_shared = like.new_empty(teams, like.shape[0], dtype=torch.float64)
            arguments.by_shared = by_shared.data_ptr()
        if "amplitudes" in wanted:
            by_amplitudes = torch.empty_like(amplitudes).T
            arguments.by_amplitudes = by_amplitudes.data_ptr()
        passes.backward.run(arguments)
        if by_shared is not None and teams > 1:
            by_shared = by_shared.sum(0)
        return [by_per_row, by_shared, by_amplitudes]
