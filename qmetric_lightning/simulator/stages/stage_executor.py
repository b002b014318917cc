"""Runs the stages forward, and backward by the adjoint method.

Stages are unitary, so the backward pass can recover each state by undoing them. Only a fixed
amount of states is kept to save that work, and memory does not grow with the circuit's depth.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise, starmap
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.expressions import LinearMap
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.stages import readouts
from qmetric_lightning.simulator.stages.assembly import Assembly
from qmetric_lightning.simulator.stages.phases import Phases
from qmetric_lightning.simulator.stages.schedule import (
    PlanStep,
    least_step_cost,
    schedule,
    step_cost,
)
from qmetric_lightning.simulator.stages.stage import Coefficients

# How many copies of one chunk's state a backward pass may hold at once.
_WORKING_STATES = 8
# On a CPU, rows are simulated in chunks that stay in the cache, but enough for wide products.
_CPU_CHUNK_BYTES = 4 * 2**20
_FEWEST_CHUNK_ROWS = 8
_KEPT_BYTES = 64 * 2**20
_READOUTS: dict[str, type[readouts.Readout]] = {
    "states": readouts.Readout,
    "probabilities": readouts.ProbabilityReadout,
    "expectations": readouts.ExpectationReadout,
}


@dataclass
class _Trace:
    """What one chunk's forward pass leaves for its backward pass, by stage."""

    final: Buffer
    states: dict[int, Buffer]
    operators: dict[int, Any]


@dataclass
class _StageTape:
    """What one call leaves for its backward pass."""

    coefficients: Coefficients
    amplitudes: Tensor | None
    wanted: set[str]
    chunks: list[slice]
    tails: list[list[Tensor]]
    varying: list[int]
    """The stages whose gradients are wanted."""
    kept: list[int]
    """The last of these, after which the state is kept."""
    traces: list[_Trace] = field(default_factory=list)


class StageMethod:
    """Runs any pure state with torch operations."""

    supports: ClassVar = {*_READOUTS, "gates", "amplitude encoding", "cpu", "cuda"}

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        self._job, self._memory_budget = job, memory_budget
        self._readout_bytes = readouts.table_bytes(job)

    @cached_property
    def _plan(self) -> list[PlanStep]:
        return schedule(self._job.gates, self._job.num_qubits)

    def require_memory(self, real: torch.dtype, rows: int, stage_bytes: int = 0) -> None:
        """The rows do not count, since they are run in chunks."""
        qubits, working = self._job.num_qubits, _WORKING_STATES * 2 * real.itemsize
        needed = 2**qubits * (working + self._readout_bytes + stage_bytes)
        require_memory(needed, self._memory_budget, f"Simulating {qubits} qubits")

    def cost(self, rows: int) -> float:
        return step_cost(self._plan, self._job.num_qubits, rows) * 32 / rows

    def least_cost(self, rows: int) -> float:
        return least_step_cost(self._job.gates, self._job.num_qubits, rows) * 32 / rows

    def executor(self, precision: Precision) -> "StageExecutor":
        require_room = partial(self.require_memory, precision.real, 1)
        assembly = Assembly(self._plan, self._job, precision, require_room)
        return StageExecutor(assembly, self._job, precision, self._memory_budget)


class StageExecutor:
    """Runs the assembled stages in one precision on one device."""

    def __init__(
        self, assembly: Assembly, job: SimulationJob, precision: Precision, memory_budget: int
    ) -> None:
        self._assembly, self._precision, self._memory_budget = assembly, precision, memory_budget
        self._stages = list(assembly.stages)
        self._readout = _READOUTS[job.measurand.kind](job, precision)
        self._start = Buffer(2**job.num_qubits, 1, precision.tensor(np.zeros(0, complex)))
        self._start.tensor.zero_()[0] = 1
        self._row_bytes = self._start.tensor.nbytes
        # Where in the state the encoded amplitudes go.
        bits = list(enumerate(job.encoded_qubits))
        index = torch.arange(2 ** len(bits), device=precision.device)
        self._amplitude_rows = sum((index >> at & 1) << qubit for at, qubit in bits)
        if not job.encodings:
            unused = Coefficients(self._start.tensor, self._start.tensor, {})
            while self._stages and self._stages[0].reads is None:
                stage = self._stages.pop(0)
                self._start = stage.apply(stage.prepare(unused), self._start)
        self._chunk_rows = max(1, memory_budget // (2 * _WORKING_STATES * self._row_bytes))
        if precision.device.type == "cpu":
            in_cache = max(_FEWEST_CHUNK_ROWS, _CPU_CHUNK_BYTES // self._row_bytes)
            self._chunk_rows = min(self._chunk_rows, in_cache)

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, wanted: set[str]
    ) -> tuple[Tensor, _StageTape]:
        rows, real = per_row.shape[0], self._precision.real
        dtype = real.to_complex() if type(self._readout) is readouts.Readout else real
        outputs = per_row.new_empty(rows, self._readout.width, dtype=dtype)
        with torch.inference_mode(), self._without_autocast():
            coefficients = Coefficients(
                self._phases(self._assembly.per_row_map, per_row.T),
                self._phases(self._assembly.shared_map, shared[:, None]),
                {},
            )
            tails = [family.build(coefficients, rows) for family in self._assembly.families]
            count = math.ceil(rows / self._chunk_rows)
            chunks = list(starmap(slice, pairwise(rows * n // count for n in range(count + 1))))
            varying = [at for at, stage in enumerate(self._stages) if stage.reads in wanted]
            batch_bytes = rows * self._row_bytes
            room = min(_KEPT_BYTES, self._memory_budget // 8) // batch_bytes
            kept = varying[-room:] if room else []
            tape = _StageTape(coefficients, amplitudes, wanted, chunks, tails, varying, kept)
            # If even the final states do not fit, the backward pass simulates each chunk again.
            keeps_traces = wanted and batch_bytes <= self._memory_budget // 4
            for chunk in chunks:
                trace = self._run(tape, chunk)
                outputs[chunk] = self._readout.read(trace.final).T
                if keeps_traces:
                    tape.traces.append(trace)
        return outputs, tape

    def _without_autocast(self) -> AbstractContextManager[Any]:
        kind = self._precision.device.type
        return (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        )

    def _phases(self, linear: LinearMap, terms: Tensor) -> Tensor:
        # Wrapped while still in float64, so that angles of many turns keep their precision.
        return linear(terms.double()).remainder_(2 * math.pi).to(self._precision.real)

    def _run(self, tape: _StageTape, chunk: slice) -> _Trace:
        coefficients = _columns(tape.coefficients, chunk)
        state = self._initial_state(tape.amplitudes, chunk)
        states, operators = {}, {}
        for at, stage in enumerate(self._stages):
            operator = stage.prepare(coefficients)
            state = stage.apply(operator, state)
            if at in tape.kept:
                states[at], operators[at] = state, operator
        return _Trace(state, states, operators)

    def _initial_state(self, amplitudes: Tensor | None, chunk: slice) -> Buffer:
        first = self._stages[0] if self._stages else None
        if amplitudes is None and isinstance(first, Phases) and first.reads == "per_row":
            return self._start  # which that stage broadcasts
        state = Buffer(self._start.height, chunk.stop - chunk.start, self._start.tensor)
        if amplitudes is None:
            state.tensor.copy_(self._start.tensor)
        else:
            state.tensor.zero_()[self._amplitude_rows] = amplitudes[:, chunk].to(state.tensor.dtype)
        return state

    def backward(self, tape: _StageTape, by_output: Tensor) -> list[Tensor | None]:
        assembly, wanted = self._assembly, tape.wanted
        with torch.inference_mode(), self._without_autocast():
            values = tape.coefficients
            gradients = Coefficients(
                torch.zeros_like(values.per_row), torch.zeros_like(values.shared), {}
            )
            by_amplitudes = []
            for number, chunk in enumerate(tape.chunks):
                trace = tape.traces[number] if tape.traces else self._run(tape, chunk)
                adjoint = self._readout.adjoint(trace.final, by_output[chunk].T)
                adjoint = self._run_back(tape, trace, chunk, adjoint, _columns(gradients, chunk))
                if "amplitudes" in wanted:
                    by_amplitudes.append(adjoint.tensor[self._amplitude_rows].real)
            if "shared" in wanted:
                for family, tails in zip(assembly.families, tape.tails, strict=True):
                    family.collect(tails, gradients)
        # Outside inference mode, so that the results are ordinary tensors.
        per_row, shared = assembly.per_row_map.transposed, assembly.shared_map.transposed
        return [
            torch.mm(per_row, gradients.per_row.double()).T if "per_row" in wanted else None,
            torch.mm(shared, gradients.shared.double()).view(-1) if "shared" in wanted else None,
            torch.cat(by_amplitudes, 1) if by_amplitudes else None,
        ]

    def _run_back(
        self,
        tape: _StageTape,
        trace: _Trace,
        chunk: slice,
        adjoint: Buffer,
        gradients: Coefficients,
    ) -> Buffer:
        coefficients = _columns(tape.coefficients, chunk)
        first_varying = tape.varying[0] if tape.varying else len(self._stages)
        first_kept = tape.kept[0] if tape.kept else len(self._stages)
        to_the_start = "amplitudes" in tape.wanted
        state = trace.final
        for at in reversed(range(0 if to_the_start else first_varying, len(self._stages))):
            stage = self._stages[at]
            state = trace.states.get(at, state)
            if stage.reads in tape.wanted:
                stage.collect(state, adjoint, gradients)
            if at > first_varying or to_the_start:
                operator = trace.operators.get(at) or stage.prepare(coefficients)
                adjoint = stage.undo(operator, adjoint)
                if first_varying < at <= first_kept:
                    state = stage.undo(operator, state)
        return adjoint


def _columns(coefficients: Coefficients, chunk: slice) -> Coefficients:
    if chunk.stop - chunk.start == coefficients.per_row.shape[1]:
        return coefficients
    return Coefficients(coefficients.per_row[:, chunk], coefficients.shared, coefficients.blocks)
