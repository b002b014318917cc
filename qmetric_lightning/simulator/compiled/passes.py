"""The steps of a forward and a backward pass on some number of rows, and their memory."""

from collections.abc import Iterable, Iterator, Set
from ctypes import addressof
from itertools import accumulate, chain
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from qmetric_lightning.simulator.compiled import column_steps
from qmetric_lightning.simulator.compiled.columns import Columns
from qmetric_lightning.simulator.compiled.machine_code import Target
from qmetric_lightning.simulator.compiled.steps import (
    ARGUMENTS,
    Arguments,
    StepCounts,
    StepLine,
    Writer,
    compile_driver,
    compile_step,
)
from qmetric_lightning.simulator.openmp import run_on_threads

ALIGNMENT = 128
_ALL_STEPS = 2**62


class PassSettings(NamedTuple):
    """What the passes of a circuit depend on."""

    rows: int
    wanted: Set[str]
    is_double: bool
    """Whether the tensors of values are in float64. The states have the target's precision."""
    teams: int
    parts: int = 1
    thread_bytes: int = 1
    """How much of a state is worth a thread of its own."""
    keeps_states: bool = False
    """Whether each row's final state waits for the backward pass, which else simulates again."""


class Pass:
    """A team runs the `repeated` steps for each group, and those `before` and `after` once."""

    def __init__(
        self,
        passes: "Passes",
        before: Iterable[StepLine],
        repeated: Iterable[StepLine],
        after: Iterable[StepLine] = (),
    ) -> None:
        lists = [list(before), list(repeated), list(after)]
        self._steps, self.counts = [*chain(*lists)], StepCounts(*accumulate(map(len, lists)))
        self._table = np.array([*chain(self.counts, *self._steps)], np.int64)
        self._address, self._driver = self._table.ctypes.data, compile_driver(passes.target)
        self._call, self._is_alone = passes.call, passes.call.teams == passes.call.parts == 1

    def run(self, arguments: Arguments) -> None:
        arguments.steps, arguments.next_task = self._address, 0
        if self._is_alone:
            return self._driver(addressof(arguments))
        call, address = self._call, addressof(arguments)
        if call.parts == 1:
            return run_on_threads(self._driver, address, call.teams)
        # A step must be over before any part starts the next.
        for group in range(arguments.groups):
            arguments.first_group, arguments.stop_group = group, group + 1
            for at, step in enumerate(self._steps):
                arguments.first_step, arguments.stop_step, arguments.next_task = at, at + 1, 0
                worth = step.height // call.thread_bytes if step.block_bytes else 1
                run_on_threads(self._driver, address, max(1, min(worth, call.parts)))
        return None


class Passes:
    """The memory of one call, and the steps at both ends of a pass. A method adds those between.

    Args:
        arrays: The tables, by their argument's name. They are kept while the passes are.
        room, part: The bytes of what else each team, and each of its parts, needs.
        height: The bytes of a group's state.
    """

    forward: Pass
    backward: Pass

    def __init__(
        self,
        columns: Columns,
        target: Target,
        call: PassSettings,
        arrays: dict[str, np.ndarray],
        room: dict[str, int],
        part: dict[str, int],
        group_rows: int = 1,
        height: int = 0,
    ) -> None:
        self.columns, self.target, self.call, self._arrays = columns, target, call, arrays
        lanes, axes = target.lanes, len(arrays["first_summands"]) - 1
        groups, by_axis = ceil(call.rows / group_rows), axes * group_rows + lanes
        part_offsets, part_bytes = _offsets(part | {"totals": 8 * lanes * axes})
        offsets, room_bytes = _offsets(
            dict.fromkeys(("values", "by_values"), 8 * lanes * columns.outputs.stop)
            | dict.fromkeys(("angles", "cos", "sin"), 8 * by_axis)
            | room
            | {"parts": part_bytes * call.parts}
        )
        start = offsets.pop("parts")
        whole, self.memory_bytes = _offsets(
            {
                "rooms": room_bytes * call.teams,
                "states": height * (groups if call.keeps_states else call.teams),
                "rows": 8 * call.rows * len(columns.per_row) * bool(call.wanted),
            }
        )
        self.saved_rows = whole["rows"]
        self.arguments = Arguments(
            *(call.rows, group_rows, groups, call.teams, call.parts),
            stop_group=groups,
            stop_step=_ALL_STEPS,
            room_bytes=room_bytes,
            part_bytes=part_bytes,
            states=whole["states"],
            **{"group_stride" if call.keeps_states else "team_stride": height},
            **{name: start + offset for name, offset in part_offsets.items()},
            **offsets,
            **{name: array.ctypes.data for name, array in arrays.items()},
        )

    def step(
        self, write: Writer, among: range = range(0), tensor: str = "rows", **more: Any
    ) -> StepLine:
        fields = {"first": among.start, "stop": among.stop, "tensor": ARGUMENTS.index(tensor)}
        return StepLine(compile_step(write, self.target), **(fields | more))

    def read_shared(self) -> Iterator[StepLine]:
        """The room keeps the shared values for the backward pass."""
        columns, is_double = self.columns, self.call.is_double
        yield self.step(column_steps.clear_columns, range(columns.outputs.stop))
        yield self.step(column_steps.read_shared, columns.shared, "shared", is_double=is_double)

    def read_rows(self, axes: range) -> Iterator[StepLine]:
        own, is_double = self.columns.per_row, self.call.is_double
        yield self.step(column_steps.read_rows, own, "per_row", is_double=is_double)
        yield self.step(column_steps.find_angles, axes)

    def on_outputs(self, write: Writer) -> StepLine:
        return self.step(write, self.columns.outputs, "outputs", is_double=self.target.is_double)

    def write_by_rows(self, axes: range) -> Iterator[StepLine]:
        """The gradients, from these axes' totals. The shared values' add up in the room."""
        own, is_double = self.columns.per_row, self.call.is_double
        yield self.step(column_steps.clear_columns, own, on_adjoint=True)
        yield self.step(column_steps.share_totals, axes)
        if "per_row" in self.call.wanted:
            yield self.step(column_steps.write_rows, own, "by_per_row", is_double=is_double)

    def write_by_shared(self) -> Iterator[StepLine]:
        if "shared" in self.call.wanted:
            own, is_double = self.columns.shared, self.call.is_double or self.call.teams > 1
            yield self.step(column_steps.write_shared, own, "by_shared", is_double=is_double)


def _offsets(sizes: dict[str, int]) -> tuple[dict[str, int], int]:
    """Where each piece starts when they are put end to end, and their total size."""
    offsets, total = {}, 0
    for name, size in sizes.items():
        offsets[name], total = total, total + ceil(size / ALIGNMENT) * ALIGNMENT
    return offsets, total
