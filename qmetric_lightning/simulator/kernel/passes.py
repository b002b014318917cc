"""The steps of a forward and a backward pass on some number of rows, and their memory."""

import ctypes
from collections.abc import Iterator, Set
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from qmetric_lightning.simulator.kernel import row_steps, sweep_steps
from qmetric_lightning.simulator.kernel.columns import Columns
from qmetric_lightning.simulator.kernel.kernel_tables import Tables
from qmetric_lightning.simulator.kernel.machine_code import Target
from qmetric_lightning.simulator.kernel.real_circuit import RealCircuit
from qmetric_lightning.simulator.kernel.steps import (
    ARGUMENTS,
    FIRST_GROUP,
    FIRST_PART,
    LAST_GROUP,
    Arguments,
    KernelStep,
    Writer,
    compile_driver,
    compile_step,
)
from qmetric_lightning.simulator.openmp import run_on_threads

_ALIGNMENT = 128


class PassSettings(NamedTuple):
    """What the passes of a circuit depend on."""

    rows: int
    wanted: Set[str]
    is_double: bool
    """Whether the tensors of values are in float64. The states have the target's precision."""
    teams: int
    parts: int
    thread_bytes: int
    """How much of a state is worth a thread of its own."""
    keeps_states: bool
    """Whether each row's final state waits for the backward pass, which else simulates again."""


class Pass:
    """A list of steps."""

    def __init__(self, steps: list[KernelStep], target: Target, call: PassSettings) -> None:
        self._steps, self._driver, self._call = steps, compile_driver(target), call
        self._table = np.array(steps, np.int64)
        self._address = self._table.ctypes.data

    def run(self, arguments: Arguments) -> None:
        arguments.steps, address = self._address, ctypes.addressof(arguments)
        if self._call.parts == 1:
            arguments.stop_step, arguments.next_task = len(self._steps), 0
            return run_on_threads(self._driver, address, self._call.teams)
        # A step must be over before any part starts the next.
        for group in range(arguments.groups):
            arguments.first_group, arguments.stop_group = group, group + 1
            for at, step in enumerate(self._steps):
                arguments.first_step, arguments.stop_step, arguments.next_task = at, at + 1, 0
                worth = step.height // self._call.thread_bytes if step.block_bytes else 1
                run_on_threads(self._driver, address, max(1, min(worth, self._call.parts)))
        return None


class Passes:
    """Holds on to the tables that its steps and arguments point to."""

    def __init__(
        self,
        circuit: RealCircuit,
        columns: Columns,
        tables: Tables,
        target: Target,
        call: PassSettings,
    ) -> None:
        self._circuit, self._columns, self._tables = circuit, columns, tables
        self._target, self.call = target, call
        self._height = tables.state_bytes(circuit.bits)
        self.arguments, self.memory_bytes, self.saved_rows = self._lay_out()
        self.forward = Pass([*self._simulate(), *self._read()], target, call)
        if call.wanted:
            self.backward = Pass(list(self._differentiate()), target, call)

    def _lay_out(self) -> tuple[Arguments, int, int]:
        call, tables, lanes = self.call, self._tables, self._target.lanes
        group_rows, axes = tables.group_rows, tables.terms.stop
        groups, by_axis = ceil(call.rows / group_rows), axes * group_rows + lanes
        is_counted = self._circuit.measurand.kind == "probabilities"
        sweeps = tables.rotation_sweeps + tables.term_sweeps
        # The gap keeps the two blocks' vectors from sharing their low address bits.
        block = max((sweep.block_bytes for sweep in sweeps), default=0) + 5 * _ALIGNMENT
        part = {"block": block, "adjoint_block": block, "totals": 8 * lanes * axes}
        part_offsets, part_bytes = _offsets(part)
        offsets, room_bytes = _offsets(
            dict.fromkeys(("values", "by_values"), 8 * lanes * self._columns.outputs.stop)
            | dict.fromkeys(("angles", "cos", "sin"), 8 * by_axis)
            | {"sums": 8 * self._circuit.width * is_counted}
            | {"adjoint": self._height * bool(call.wanted), "parts": part_bytes * call.parts}
        )
        start = offsets.pop("parts")
        whole, total = _offsets(
            {
                "rooms": room_bytes * call.teams,
                "states": self._height * (groups if call.keeps_states else call.teams),
                "rows": 8 * call.rows * len(self._columns.per_row) * bool(call.wanted),
            }
        )
        arguments = Arguments(
            *(call.rows, group_rows, groups, call.teams, call.parts),
            stop_group=groups,
            room_bytes=room_bytes,
            part_bytes=part_bytes,
            states=whole["states"],
            **{"group_stride" if call.keeps_states else "team_stride": self._height},
            **{name: start + offset for name, offset in part_offsets.items()},
            **offsets,
            **tables.addresses,
        )
        return arguments, total, whole["rows"]

    def _step(
        self, write: Writer, among: range = range(0), tensor: str = "rows", **more: Any
    ) -> KernelStep:
        fields = {"first": among.start, "stop": among.stop, "tensor": ARGUMENTS.index(tensor)}
        return KernelStep(compile_step(write, self._target), **(fields | more))

    def _sweep(self, write: Writer, sweep: Any, **more: Any) -> KernelStep:
        return self._step(write, **(sweep._asdict() | more), when=0)

    def _read_rows(self) -> Iterator[KernelStep]:
        own = self._columns.per_row
        yield self._step(row_steps.read_rows, own, "per_row", is_double=self.call.is_double)
        yield self._step(row_steps.find_angles, self._tables.rotations)

    def _simulate(self, is_repeat: bool = False) -> Iterator[KernelStep]:
        columns, tables, bits = self._columns, self._tables, self._circuit.encoded_bits
        if not is_repeat:  # the room keeps the shared values for the backward pass
            once: dict[str, Any] = {
                "when": FIRST_GROUP | FIRST_PART,
                "is_double": self.call.is_double,
            }
            yield self._step(row_steps.clear_columns, range(columns.outputs.stop), **once)
            yield self._step(row_steps.read_shared, columns.shared, "shared", **once)
            yield from self._read_rows()
        known = tables.state_bytes(bits)
        yield self._step(row_steps.start_state, height=known * (tables.group_rows > 1))
        if bits:
            yield self._step(row_steps.read_amplitudes, range(2**bits), "amplitudes")
        for sweep in tables.rotation_sweeps:
            yield self._sweep(sweep_steps.rotate, sweep, known=known)
            known = sweep.height

    def _read(self) -> Iterator[KernelStep]:
        outputs, kind = self._columns.outputs, self._circuit.measurand.kind
        if kind != "expectations":
            write = row_steps.write_state if kind == "states" else row_steps.write_probabilities
            yield self._step(write, self._entries_and_width(), "outputs")
            return
        yield from (self._sweep(sweep_steps.measure, sweep) for sweep in self._tables.term_sweeps)
        yield self._step(row_steps.clear_columns, outputs)
        yield self._step(row_steps.share_totals, self._tables.terms)
        yield self._step(row_steps.write_rows, outputs, "outputs", is_double=self._target.is_double)

    def _entries_and_width(self) -> range:
        return range(2**self._circuit.bits, self._circuit.width)

    def _seed(self) -> Iterator[KernelStep]:
        outputs, kind = self._columns.outputs, self._circuit.measurand.kind
        if kind != "expectations":
            yield self._step(row_steps.start_state, height=self._height, on_adjoint=True)
            write = (
                row_steps.seed_from_state if kind == "states" else row_steps.seed_from_probabilities
            )
            yield self._step(write, self._entries_and_width(), "outputs")
            return
        yield self._step(row_steps.read_rows, outputs, "outputs", is_double=self._target.is_double)
        yield self._step(row_steps.find_angles, self._tables.terms, on_adjoint=True)
        for at, sweep in enumerate(self._tables.term_sweeps):
            yield self._sweep(sweep_steps.seed_adjoint, sweep, known=sweep.height if at else 0)

    def _differentiate(self) -> Iterator[KernelStep]:
        call, columns, tables = self.call, self._columns, self._tables
        yield from self._read_rows()
        if not call.keeps_states:
            yield from self._simulate(is_repeat=True)
        yield from self._seed()
        # The circuit is undone only as far back as the first angle that wants a gradient.
        wanted = [c for kind in call.wanted - {"amplitudes"} for c in getattr(columns, kind)]
        stop = tables.rotations.stop
        first = min((tables.first_use.get(column, stop) for column in wanted), default=stop)
        first = 0 if "amplitudes" in call.wanted else first
        for sweep in reversed(tables.rotation_sweeps):
            if sweep.stop > first:
                yield self._sweep(sweep_steps.undo, sweep, first=max(first, sweep.first))
        yield self._step(row_steps.clear_columns, columns.per_row, on_adjoint=True)
        yield self._step(row_steps.share_totals, range(first, stop))
        if "per_row" in call.wanted:
            yield self._step(
                row_steps.write_rows, columns.per_row, "by_per_row", is_double=call.is_double
            )
        if "shared" in call.wanted:
            last = {"when": LAST_GROUP | FIRST_PART, "is_double": call.is_double or call.teams > 1}
            yield self._step(row_steps.write_shared, columns.shared, "by_shared", **last)
        if "amplitudes" in call.wanted:
            encoded = range(2**self._circuit.encoded_bits)
            yield self._step(row_steps.write_by_amplitudes, encoded, "by_amplitudes")


def _offsets(sizes: dict[str, int]) -> tuple[dict[str, int], int]:
    """Where each piece starts when they are put end to end, and their total size."""
    offsets, total = {}, 0
    for name, size in sizes.items():
        offsets[name], total = total, total + ceil(size / _ALIGNMENT) * _ALIGNMENT
    return offsets, total
