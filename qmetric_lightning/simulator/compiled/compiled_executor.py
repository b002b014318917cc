"""Hands tensors to a method's machine code."""

from collections import deque
from collections.abc import Callable, Set
from ctypes import memmove
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer, zeros
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.compiled.columns import Columns
from qmetric_lightning.simulator.compiled.machine_code import Target, this_processor
from qmetric_lightning.simulator.compiled.passes import Passes, PassSettings
from qmetric_lightning.simulator.compiled.steps import Arguments

_MOST_PREPARED = 64
_IDLE_TAPE_BYTES = 2**19  # a larger tape returns to the pool that all programs share
_BYTES = torch.zeros(0, dtype=torch.uint8, device="cpu")

Planner = Callable[[Columns, Target, PassSettings], Passes]
"""The settings that it gets have a team for each thread that it may use."""


class CompiledExecutor:
    """One precision on the CPU. If `is_fused`, it takes inputs and weights in place of terms.

    Args:
        outputs: How many columns the method needs for its outputs.
    """

    def __init__(
        self,
        job: SimulationJob,
        real: torch.dtype,
        plan: Planner,
        outputs: int,
        is_fused: bool = False,
    ) -> None:
        self._job, self._real, self._plan, self.is_fused = job, real, plan, is_fused
        self._columns = Columns(job, is_fused, outputs)
        self._prepared: dict[tuple[Any, ...], PreparedExecutor] = {}
        products = job.per_row.products(), job.shared.products()
        spares_work = (any(products) or job.per_row.has_weights) and not is_fused
        self._can_fuse = None not in products and not job.encodings
        is_twinned = spares_work and self._can_fuse
        self._twin = CompiledExecutor(job, real, plan, outputs, True) if is_twinned else None

    @property
    def fused(self) -> "CompiledExecutor | None":
        """The executor that takes the inputs and weights as they are, if one can."""
        return (self._twin or self) if self._can_fuse else None

    def prepared(self, rows: int, wanted: Set[str], dtype: torch.dtype) -> "PreparedExecutor":
        """For tensors of this type, which is float32 or float64."""
        call = PassSettings(
            rows, frozenset(wanted), dtype == torch.float64, torch.get_num_threads()
        )
        if (prepared := self._prepared.get(call)) is None:
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            target = Target(this_processor(), self._real == torch.float64)
            passes = self._plan(self._columns, target, call)
            prepared = self._prepared[call] = PreparedExecutor(self._job, passes, self._real, dtype)
        return prepared

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, wanted: Set[str]
    ) -> tuple[Tensor, Any]:
        dtype = per_row.dtype
        if dtype is not shared.dtype or dtype.itemsize < 4 or not dtype.is_floating_point:
            per_row, shared, dtype = per_row.double(), shared.double(), torch.float64
        prepared = self.prepared(per_row.shape[0], wanted, dtype)
        outputs, tape = prepared.forward(per_row, shared, amplitudes, wanted)
        return outputs, (prepared, tape)

    def backward(self, tape: Any, by_output: Tensor) -> list[Tensor | None]:
        return tape[0].backward(tape[1], by_output)


class _Tape(Arguments):
    """Arguments that keep alive the memory which they point to."""

    buffer: Buffer
    encoded: Tensor


class PreparedExecutor:
    """For one number of rows, type and choice of gradients. Little is left to do in a step."""

    def __init__(
        self, job: SimulationJob, passes: Passes, real: torch.dtype, dtype: torch.dtype
    ) -> None:
        self._passes, self._real, call = passes, real, passes.call
        self.is_fused = passes.columns.is_fused
        self._rows, self._width, self._teams = call.rows, job.measurand.width, call.teams
        self._counts = len(passes.columns.per_row), len(passes.columns.shared)
        self._row_bytes = call.rows * self._counts[0] * dtype.itemsize
        self._is_state = job.measurand.kind == "states"
        self._output_type = real.to_complex() if self._is_state else real
        self._new_outputs, self._new_values = (
            torch.empty(0, dtype=own, device="cpu").new_empty for own in (self._output_type, dtype)
        )
        self._wanted = call.wanted
        self._idle: deque[_Tape] = deque(maxlen=_IDLE_TAPE_BYTES // passes.memory_bytes)

    def _new_tape(self) -> _Tape:
        tape = _Tape.from_buffer_copy(self._passes.arguments)
        tape.buffer = Buffer(self._passes.memory_bytes, 1, _BYTES)
        tape.memory = tape.buffer.tensor.data_ptr()
        tape.per_row = tape.memory + self._passes.saved_rows
        return tape

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, wanted: Set[str]
    ) -> tuple[Tensor, Any]:
        try:
            tape = self._idle.pop()
        except IndexError:
            tape = self._new_tape()
        tape.shared = _address(shared) or (shared := _copy(shared)).data_ptr()
        rows = _address(per_row) or (per_row := _copy(per_row)).data_ptr()
        if wanted:  # the caller may overwrite the rows before the backward pass
            memmove(tape.per_row, rows, self._row_bytes)
        else:
            tape.per_row = rows
        if amplitudes is not None:
            tape.encoded = amplitudes.T.to(self._real).contiguous()
            tape.amplitudes = tape.encoded.data_ptr()
        if self._is_state:
            outputs = zeros(self._rows, self._width, self._output_type)
        else:
            outputs = self._new_outputs(self._rows, self._width)
        tape.outputs = outputs.data_ptr()
        self._passes.forward.run(tape)
        if wanted:
            return outputs, tape
        self._idle.append(tape)
        return outputs, None

    def backward(self, tape: _Tape, by_output: Tensor) -> list[Tensor | None]:
        if by_output.dtype is not self._output_type or self._is_state:
            by_output = by_output.to(self._output_type).resolve_conj()
        tape.outputs = _address(by_output) or (by_output := _copy(by_output)).data_ptr()
        wanted = self._wanted
        by_per_row = by_shared = by_amplitudes = None
        if "per_row" in wanted:
            by_per_row = self._new_values(self._rows, self._counts[0])
            tape.by_per_row = by_per_row.data_ptr()
        if "shared" in wanted:
            if self._teams == 1:
                by_shared = self._new_values(self._counts[1])
            else:  # each team has a sum of its own
                by_shared = self._new_values(self._teams, self._counts[1], dtype=torch.float64)
            tape.by_shared = by_shared.data_ptr()
        if "amplitudes" in wanted:
            by_amplitudes = torch.empty_like(tape.encoded).T
            tape.by_amplitudes = by_amplitudes.data_ptr()
        self._passes.backward.run(tape)
        self._idle.append(tape)
        if self._teams > 1 and by_shared is not None:
            by_shared = by_shared.sum(0)
        return [by_per_row, by_shared, by_amplitudes]


def _address(tensor: Tensor) -> int:
    """0 unless the values lie there in order. The gradient of sgn(), for one, has no memory."""
    return tensor.data_ptr() if tensor.is_contiguous() and not tensor.is_neg() else 0


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor) if tensor.numel() else tensor
