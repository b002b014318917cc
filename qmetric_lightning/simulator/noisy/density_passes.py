"""A `Contraction` as a forward and a backward pass. The backward one runs each row again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.compiled import column_steps
from qmetric_lightning.simulator.compiled.columns import Columns, summand_tables
from qmetric_lightning.simulator.compiled.machine_code import Target
from qmetric_lightning.simulator.compiled.passes import Pass, Passes, PassSettings
from qmetric_lightning.simulator.compiled.steps import Arguments, StepLine
from qmetric_lightning.simulator.noisy import step_code
from qmetric_lightning.simulator.noisy.contraction import Contraction, Operand
from qmetric_lightning.simulator.noisy.step_code import DOT, MIX, WRITERS


@dataclass
class _Workspace:
    """The memory of each team. The `stamp` tells for which call it holds the shared arrays."""

    memory: Tensor
    address: int
    stamp: object = None


class DensityTables:
    """A contraction in the form that the steps read, with the workspaces that are not in use."""

    def __init__(self, plan: Contraction, last: Operand, itemsize: int) -> None:
        self.steps, self.angles, self.last = plan.steps, plan.angles, last
        self.lines = {per_row: np.array(own, np.int64) for per_row, own in plan.steps.items()}
        self.indices, self.bytes = np.concatenate(plan.indices), plan.size * itemsize
        self.idle: dict[int, list[_Workspace]] = defaultdict(list)  # by the number of teams
        self._constants, self._size = plan.constants, plan.size
        self._real = torch.float64 if itemsize == 8 else torch.float32

    def new_workspace(self, teams: int) -> _Workspace:
        memory = torch.zeros(teams, self._size, dtype=self._real, device="cpu")
        numbers = memory.numpy()
        for start, values in self._constants:
            numbers[:, start : start + len(values)] = values
        return _Workspace(memory, memory.data_ptr())


class _BorrowingPass(Pass):
    """Holds a workspace only while it runs, so memory does not grow with the calls that wait."""

    def __init__(
        self, passes: "DensityPasses", *steps: Iterable[StepLine], is_forward: bool
    ) -> None:
        super().__init__(passes, *steps)
        self._tables, self._is_forward = passes.tables, is_forward
        self._idle = passes.tables.idle[passes.call.teams]

    def run(self, arguments: Arguments) -> None:
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._tables.new_workspace(arguments.teams)
        if self._is_forward:
            arguments.stamp = object()
        is_known, space.stamp = space.stamp is arguments.stamp, arguments.stamp
        arguments.first_step = self.counts.first_repeated if is_known else 0
        arguments.states = space.address - arguments.memory
        Pass.run(self, arguments)
        self._idle.append(space)


class DensityPasses(Passes):
    """A group is one row. The axes are the shared angles, and then each row's own."""

    def __init__(
        self,
        tables: DensityTables,
        job: SimulationJob,
        columns: Columns,
        target: Target,
        call: PassSettings,
    ) -> None:
        axes = [
            columns.summands(angle, per_row)
            for per_row, angles in tables.angles.items()
            for angle in angles
        ]
        arrays = summand_tables(axes) | {"places": tables.indices}
        super().__init__(columns, target, call, arrays, {"sums": 8 << len(job.encoded_qubits)}, {})
        self.arguments.team_stride = tables.bytes
        self.tables, self._measurand = tables, job.measurand
        count = len(tables.angles[False])
        self._axes = {False: range(count), True: range(count, len(axes))}

        angles = self.step(column_steps.find_angles, self._axes[False])
        before = *self.read_shared(), angles, *self._multiply(False)
        self.forward = _BorrowingPass(self, before, self._read(), is_forward=True)
        if call.wanted:
            totals = self.step(column_steps.share_totals, self._varied(False))
            after = *self._multiply(False, is_backward=True), totals, *self.write_by_shared()
            steps = self._multiply(False), self._differentiate(), after
            self.backward = _BorrowingPass(self, *steps, is_forward=False)

    def _varied(self, per_row: bool) -> range:
        """The axes that get a total: all of a kind, or none."""
        steps = self.tables.steps[per_row]
        return (
            self._axes[per_row] if any(s.kind == MIX and s.by_c >= 0 for s in steps) else range(0)
        )

    def _multiply(
        self, per_row: bool, is_backward: bool = False, reads: bool = False
    ) -> list[StepLine]:
        lines, axes, found = self.tables.lines[per_row], iter(self._axes[per_row]), []
        start, stride = lines.ctypes.data, lines.strides[0]
        for at, step in enumerate(self.tables.steps[per_row]):
            first = next(axes) if step.kind == MIX else self.columns.outputs.start
            if step.by_c >= 0 if is_backward else (reads or step.kind != DOT):
                write = WRITERS[step.kind][is_backward]
                found.append(self.step(write, first=first, table=start + at * stride))
        return found[::-1] if is_backward else found

    def _read(self) -> Iterator[StepLine]:
        (kind, _, width, _), outputs = self._measurand, self.columns.outputs
        yield from self.read_rows(self._axes[True])
        yield self.step(column_steps.clear_columns, outputs)
        yield from self._multiply(True, reads=True)
        if kind == "probabilities":
            yield self.step(step_code.to_probabilities, outputs)
        if kind == "paulis":
            start = self.tables.last.start
            yield self.step(step_code.write_paulis, range(start, start + width), "outputs")
        else:
            yield self.on_outputs(column_steps.write_rows)

    def _differentiate(self) -> Iterator[StepLine]:
        yield from self.read_rows(self._axes[True])
        yield from self._multiply(True)
        yield self.on_outputs(column_steps.read_rows)
        if self._measurand.kind == "probabilities":
            yield self.step(step_code.to_probabilities, self.columns.outputs, on_adjoint=True)
        yield from self._multiply(True, is_backward=True)
        if self._varied(True) or "per_row" in self.call.wanted:
            yield from self.write_by_rows(self._varied(True))
