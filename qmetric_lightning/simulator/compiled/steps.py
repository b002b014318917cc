"""A pass is a list of steps, each a compiled function, that is run for each group of rows.

A group is as many rows as a vector has lanes if the state is small, and then entry i of row r is
number i · lanes + r of the state. Otherwise it is one row, and a vector holds successive entries.
Each *team* of threads takes a share of the groups. A team has one thread or, on a wide state, many:
its *parts*, which each take a share of the state's blocks.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from qmetric_lightning.simulator.compiled.emitter import (
    DOUBLE,
    INT,
    Array,
    Emitter,
    IntegerFields,
    Value,
)
from qmetric_lightning.simulator.compiled.machine_code import Target, function_address

ARGUMENTS = (
    *("rows", "group_rows", "groups", "teams", "parts"),
    *("first_group", "stop_group", "steps", "first_step", "stop_step"),  # what this call runs
    "next_task",  # starts at 0; each thread takes the next part of a team until none is left
    *("first_summands", "summands", "factors", "axes", "places"),  # the circuit's tables
    # A team's room is at memory + team · room_bytes, and a group's state at
    # memory + states + team · team_stride + group · group_stride.
    *("memory", "room_bytes", "states", "team_stride", "group_stride"),
    # Within a room. The first two have a vector of float64 for each column.
    *("values", "by_values", "angles", "cos", "sin", "sums", "adjoint"),
    # Each part has two blocks of a state, and a vector of float64 for each axis.
    *("part_bytes", "block", "adjoint_block", "totals"),
    # The addresses of contiguous tensors.
    *("per_row", "shared", "amplitudes", "outputs", "by_per_row", "by_shared", "by_amplitudes"),
)


class Arguments(ctypes.Structure):
    """What a call of the machine code takes."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ARGUMENTS)
    stamp: object
    """A method may tell one forward pass from another by this."""


class StepLine(NamedTuple):
    """One line of the list. Each function reads only the fields that it needs."""

    function: int
    in_all_parts: int = 0
    first: int = 0
    stop: int = 0
    """With `first`, a range of axes, columns or entries."""
    tensor: int = 0
    """The index of an address among the `ARGUMENTS`."""
    is_double: int = 0
    on_adjoint: int = 0
    height: int = 0
    """The state's bytes."""
    known: int = 0
    """The bytes that earlier steps have filled. The rest count as zeros."""
    block_bytes: int = 0
    block_mask: int = 0
    """The bits of an offset in the state that are 0 at a block's start."""
    table: int = 0
    """The address of further numbers for the function."""


class StepCounts(NamedTuple):
    """What precedes the list. A team runs each step that is not repeated only once."""

    first_repeated: int
    stop_repeated: int
    stop: int


class StepWriter(Emitter):
    """Writes the function of one kind of step."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, 6)
        arguments, step, self.team, self.part, self.group, self.room = self.parameters
        self.args, self.step = (
            IntegerFields(arguments, ARGUMENTS),
            IntegerFields(step, StepLine._fields),
        )
        self.target, self.lanes = target, target.lanes
        self.vector = ir.VectorType(target.real, target.lanes)
        self.wide = ir.VectorType(DOUBLE, target.lanes)

    def each_row(self) -> Iterator[tuple[Value, Value]]:
        """The lane and the number of each of the group's rows. The last group may be short."""
        first = self.group * self.args.group_rows
        with self.loop(0, self.args.group_rows.at_most(self.args.rows - first)) as lane:
            yield lane, first + lane

    def tensor(self) -> Value:
        return self.args.items[self.step.tensor]

    def in_room(self, name: str, kind: ir.Type, stride: Value | None = None) -> Array:
        return Array(self.room + getattr(self.args, name), kind, stride)

    def in_part(self, name: str, part: Value) -> Value:
        return self.room + getattr(self.args, name) + part * self.args.part_bytes

    def by_axis(self, name: str, real: ir.Type) -> Array:
        """Numbers for each axis and row. A vector of them is valid in the group's first lanes."""
        stride = self.args.group_rows * (8 if real == DOUBLE else 4)
        return self.in_room(name, ir.VectorType(real, self.lanes), stride)

    def state(self) -> Value:
        args = self.args
        within = self.team * args.team_stride + self.group * args.group_stride
        return args.memory + args.states + within

    def adjoint(self) -> Value:
        return self.room + self.args.adjoint


Writer = Callable[[StepWriter], None]


def write_step(write: Writer, target: Target) -> ir.Module:
    writer = StepWriter("step", target)
    write(writer)
    writer.b.ret_void()
    return writer.module


@cache
def compile_step(write: Writer, target: Target) -> int:
    return function_address(write_step(write, target), "step", target.processor)


def write_driver() -> ir.Module:
    """The function that each thread runs."""
    w = Emitter("driver", 1)
    (address,) = w.parameters
    args, b = IntegerFields(address, ARGUMENTS), w.b
    counter, tasks = args.items.pointer(ARGUMENTS.index("next_task")), args.teams * args.parts
    kind = ir.FunctionType(ir.VoidType(), [INT] * 6).as_pointer()

    def next_task(_: object = None) -> Value:
        return Value(b, b.atomic_rmw("add", counter, INT(1), "monotonic"))

    with w.loop(next_task(), tasks, next_task) as task:
        team = task // args.parts
        part, room = task - team * args.parts, args.memory + team * args.room_bytes
        first, stop = (end * args.groups // args.teams for end in (team, team + 1))
        with w.loop(first.at_least(args.first_group), stop.at_most(args.stop_group)) as group:
            counts = IntegerFields(args.steps, StepCounts._fields)
            start = group.equals(first).choose(w.constant(0), counts.first_repeated)
            end = group.equals(stop - 1).choose(counts.stop, counts.stop_repeated)
            lines = args.steps + 8 * len(StepCounts._fields)
            with w.loop(start.at_least(args.first_step), end.at_most(args.stop_step)) as index:
                step = IntegerFields(lines, StepLine._fields, index)
                with w.when(part.equals(0) | (step.in_all_parts >= 1)):
                    given = address, step.items.address, team, part, group, room
                    b.call(step.function.emit("inttoptr", kind).ir, [value.ir for value in given])
    b.ret_void()
    return w.module


@cache
def compile_driver(target: Target) -> Callable[..., None]:
    address = function_address(write_driver(), "driver", target.processor)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
