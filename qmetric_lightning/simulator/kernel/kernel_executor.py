"""Runs a `RotationCircuit` on the compiled kernel."""

from itertools import accumulate
from math import inf
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.rotations import RotationCircuit, as_rotations
from qmetric_lightning.simulator.kernel.kernel_writer import LANES, Arguments
from qmetric_lightning.simulator.kernel.machine_code import compile_kernel
from qmetric_lightning.simulator.method import Precision

# The kernel makes one pass for each rotation, which pays while a state fits the cache.
_TALLEST_STATE = 2**16
_AMPLITUDES_WORTH_THREADS = 2**12
_MOST_QUBITS = 64


class KernelMethod:
    """Runs the circuit as Pauli rotations in one compiled loop."""

    supports: ClassVar = {"expectations", "gates", "cpu"}

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        if job.num_qubits > _MOST_QUBITS:
            raise UnsupportedCircuitError(f"The kernel runs on up to {_MOST_QUBITS} qubits.")
        self._job, self._memory_budget, self._circuit = job, memory_budget, as_rotations(job)

    def require_memory(self, real: torch.dtype, rows: int) -> None:
        """Every row's final state is kept, in at most half of the budget."""
        states = rows + LANES * (1 + torch.get_num_threads())
        needed = 32 * (states * self._circuit.height + rows * len(self._circuit.layout))
        require_memory(needed, self._memory_budget, f"Running {rows} rows on the kernel")

    def cost(self, rows: int) -> float:
        return 0.007 * self._circuit.work if self._circuit.height <= _TALLEST_STATE else inf

    def executor(self, precision: Precision) -> "KernelExecutor":
        return KernelExecutor(self._circuit, self._job, precision)


class _KernelTape(NamedTuple):
    """Also keeps alive the memory that the arguments point to."""

    arguments: Arguments
    threads: int
    wanted: set[str]
    values: Tensor
    states: Buffer


class KernelExecutor:
    """Expectation values in one precision on the CPU."""

    def __init__(self, circuit: RotationCircuit, job: SimulationJob, precision: Precision) -> None:
        rotations, terms, self._width = circuit.rotations, job.terms, job.measurand.width
        self._kernel = compile_kernel(precision.real == torch.float64)
        self._like = torch.zeros(0, dtype=precision.real, device=precision.device)
        self._height = circuit.height
        self._is_worth_threads = circuit.work >= _AMPLITUDES_WORTH_THREADS
        kinds = ["per_row" if rotation.per_row else "shared" for rotation in rotations]
        self._first = {kind: [*kinds, kind].index(kind) for kind in ("per_row", "shared")}

        # Each row of values holds its own terms, and then the shared ones.
        self._own_columns = len(job.per_row.columns())
        columns = {
            "per_row": {term: at for at, term in enumerate(job.per_row.columns())},
            "shared": {term: at for at, term in enumerate(job.shared.columns(), self._own_columns)},
        }
        entries = [
            [(columns[kind][term], factor) for term, factor in each.angle.items() if term != ONE]
            for kind, each in zip(kinds, rotations, strict=True)
        ] + [
            [(term.observable, term.coefficient * axis.sign)]
            for term, axis in zip(terms, circuit.observed, strict=True)
        ]
        starts = accumulate(map(len, entries), initial=0)
        axes = zip([*circuit.layout, (0, 0, 0)], starts, strict=True)
        self._tables = (
            np.array([(*axis, start) for axis, start in axes], np.int64),
            np.array([rotation.angle.get(ONE, 0) for rotation in rotations], np.float64),
            np.array([column for own in entries for column, _ in own], np.int64),
            np.array([factor for own in entries for _, factor in own], np.float64),
        )
        addresses = [table.ctypes.data for table in self._tables]
        self._fixed = self._height, len(rotations), len(entries), *addresses

    def _states(self, count: int) -> Buffer:
        return Buffer(count, self._height * 2 * LANES, self._like)

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: None, wanted: set[str]
    ) -> tuple[Tensor, _KernelTape]:
        rows = per_row.shape[0]
        groups = -(-rows // LANES)
        threads = torch.get_num_threads() if self._is_worth_threads and groups > 1 else 1
        values = torch.cat([per_row, shared.expand(rows, -1)], 1).double().contiguous()
        outputs, states = values.new_zeros(rows, self._width), self._states(groups)
        tables = values.data_ptr(), values.shape[1], outputs.data_ptr(), self._width
        arguments = Arguments(rows, *self._fixed, *tables, states.tensor.data_ptr())
        self._kernel.run("forward", arguments, threads)
        return outputs.to(dtype=self._like.dtype), _KernelTape(
            arguments, threads, wanted, values, states
        )

    def backward(self, tape: _KernelTape, by_output: Tensor) -> list[Tensor | None]:
        # A copy, since a gradient may have no memory of its own, as that of sgn() has none.
        by_output = by_output.to(
            dtype=torch.float64, copy=True, memory_format=torch.contiguous_format
        )
        arguments = tape.arguments
        by_value, adjoints = torch.zeros_like(tape.values), self._states(tape.threads)
        arguments.first = min(self._first[kind] for kind in tape.wanted)
        arguments.outputs, arguments.gradients = by_output.data_ptr(), by_value.data_ptr()
        arguments.adjoints = adjoints.tensor.data_ptr()
        self._kernel.run("backward", arguments, tape.threads)
        return [
            by_value[:, : self._own_columns] if "per_row" in tape.wanted else None,
            by_value.sum(0)[self._own_columns :] if "shared" in tape.wanted else None,
            None,
        ]
