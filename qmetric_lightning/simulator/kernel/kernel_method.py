"""The method "kernel": what it costs, and how its lanes and threads share the rows."""

from functools import partial
from math import ceil
from typing import Any, ClassVar

import torch

from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.compiled.columns import Columns
from qmetric_lightning.simulator.compiled.compiled_executor import CompiledExecutor
from qmetric_lightning.simulator.compiled.machine_code import Target, this_processor
from qmetric_lightning.simulator.compiled.passes import PassSettings
from qmetric_lightning.simulator.kernel.kernel_passes import KernelPasses
from qmetric_lightning.simulator.kernel.kernel_tables import Tables
from qmetric_lightning.simulator.kernel.real_circuit import RealCircuit
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.openmp import MICROSECONDS_TO_START

# Costs count the vectors that a rotation passes over in a training step.
_VECTOR_MICROSECONDS = 1.4e-3
_AXIS_VECTORS = 30  # what an axis costs beside its pass
_TALLEST_FOR_ROWS_IN_LANES = 2**9
_SWEPT_BYTES_A_MICROSECOND = 2**14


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

    def executor(self, precision: Precision) -> CompiledExecutor:
        plan = partial(self._plan, {})
        outputs = self.job.measurand.width * (self.job.measurand.kind == "expectations")
        return CompiledExecutor(self.job, precision.real, plan, outputs)

    def _plan(
        self, known: dict[Any, Tables], columns: Columns, target: Target, call: PassSettings
    ) -> KernelPasses:
        costs = self.vectors(call.rows, target.lanes)
        group_rows = min(costs, key=costs.__getitem__)
        if (key := (columns, group_rows)) not in known:
            known[key] = Tables(self.circuit, columns, target, group_rows)
        tables, groups = known[key], ceil(call.rows / group_rows)
        height, half = tables.state_bytes(self.circuit.bits), self.memory_budget // 2

        microseconds = costs[group_rows] * _VECTOR_MICROSECONDS / 4  # of the forward pass
        threads = max(1, min(call.teams, int(microseconds / MICROSECONDS_TO_START)))
        teams, parts = max(1, min(threads, groups, half // self.team_bytes(target.real_bytes))), 1
        # Threads share a state if that keeps more of them busy than a row each does.
        thread_bytes = ceil(_SWEPT_BYTES_A_MICROSECOND * MICROSECONDS_TO_START)
        if (sharing := min(threads, height // thread_bytes)) >= 1.5 * groups / ceil(groups / teams):
            teams, parts = 1, sharing
        keeps_states = bool(call.wanted) and groups * height <= half
        call = call._replace(
            teams=teams, parts=parts, thread_bytes=thread_bytes, keeps_states=keeps_states
        )
        return KernelPasses(self.circuit, columns, tables, target, call)
