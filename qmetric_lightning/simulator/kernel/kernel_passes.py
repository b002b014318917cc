"""The kernel's steps for a forward and a backward pass."""

from collections.abc import Iterator
from typing import Any

from qmetric_lightning.simulator.compiled import column_steps
from qmetric_lightning.simulator.compiled.columns import Columns
from qmetric_lightning.simulator.compiled.machine_code import Target
from qmetric_lightning.simulator.compiled.passes import ALIGNMENT, Pass, Passes, PassSettings
from qmetric_lightning.simulator.compiled.steps import StepLine, Writer
from qmetric_lightning.simulator.kernel import state_steps, sweep_steps
from qmetric_lightning.simulator.kernel.kernel_tables import Tables
from qmetric_lightning.simulator.kernel.real_circuit import RealCircuit


class KernelPasses(Passes):
    """Holds on to the tables that its steps point to."""

    def __init__(
        self,
        circuit: RealCircuit,
        columns: Columns,
        tables: Tables,
        target: Target,
        call: PassSettings,
    ) -> None:
        self._circuit, self._tables = circuit, tables
        self._height = height = tables.state_bytes(circuit.bits)
        sweeps = tables.rotation_sweeps + tables.term_sweeps
        # The gap keeps the two blocks' vectors from sharing their low address bits.
        block = max((sweep.block_bytes for sweep in sweeps), default=0) + 5 * ALIGNMENT
        sums = 8 * circuit.width * (circuit.measurand.kind == "probabilities")
        room = {"sums": sums, "adjoint": height * bool(call.wanted)}
        part = {"block": block, "adjoint_block": block}
        super().__init__(
            columns, target, call, tables.arrays, room, part, tables.group_rows, height
        )
        forward = *self.read_rows(tables.rotations), *self._simulate(), *self._read()
        self.forward = Pass(self, self.read_shared(), forward)
        if call.wanted:
            self.backward = Pass(self, (), self._differentiate(), self.write_by_shared())

    def _sweep(self, write: Writer, sweep: Any, **more: Any) -> StepLine:
        return self.step(write, **(sweep._asdict() | more), in_all_parts=True)

    def _simulate(self) -> Iterator[StepLine]:
        tables, bits = self._tables, self._circuit.encoded_bits
        known = tables.state_bytes(bits)
        yield self.step(state_steps.start_state, height=known * (tables.group_rows > 1))
        if bits:
            yield self.step(state_steps.read_amplitudes, range(2**bits), "amplitudes")
        for sweep in tables.rotation_sweeps:
            yield self._sweep(sweep_steps.rotate, sweep, known=known)
            known = sweep.height

    def _read(self) -> Iterator[StepLine]:
        outputs, kind = self.columns.outputs, self._circuit.measurand.kind
        if kind != "expectations":
            write = state_steps.write_state if kind == "states" else state_steps.write_probabilities
            yield self.step(write, self._entries_and_width(), "outputs")
            return
        yield from (self._sweep(sweep_steps.measure, sweep) for sweep in self._tables.term_sweeps)
        yield self.step(column_steps.clear_columns, outputs)
        yield self.step(column_steps.share_totals, self._tables.terms)
        yield self.on_outputs(column_steps.write_rows)

    def _entries_and_width(self) -> range:
        return range(2**self._circuit.bits, self._circuit.width)

    def _seed(self) -> Iterator[StepLine]:
        kind = self._circuit.measurand.kind
        if kind != "expectations":
            yield self.step(state_steps.start_state, height=self._height, on_adjoint=True)
            write = (
                state_steps.seed_from_state
                if kind == "states"
                else state_steps.seed_from_probabilities
            )
            yield self.step(write, self._entries_and_width(), "outputs")
            return
        yield self.on_outputs(column_steps.read_rows)
        yield self.step(column_steps.find_angles, self._tables.terms, on_adjoint=True)
        for at, sweep in enumerate(self._tables.term_sweeps):
            yield self._sweep(sweep_steps.seed_adjoint, sweep, known=sweep.height if at else 0)

    def _differentiate(self) -> Iterator[StepLine]:
        call, columns, tables = self.call, self.columns, self._tables
        yield from self.read_rows(tables.rotations)
        if not call.keeps_states:
            yield from self._simulate()
        yield from self._seed()
        # The circuit is undone only as far back as the first angle that wants a gradient.
        wanted = [c for kind in call.wanted - {"amplitudes"} for c in getattr(columns, kind)]
        stop = tables.rotations.stop
        first = min((tables.first_use.get(column, stop) for column in wanted), default=stop)
        first = 0 if "amplitudes" in call.wanted else first
        for sweep in reversed(tables.rotation_sweeps):
            if sweep.stop > first:
                yield self._sweep(sweep_steps.undo, sweep, first=max(first, sweep.first))
        yield from self.write_by_rows(range(first, stop))
        if "amplitudes" in call.wanted:
            encoded = range(2**self._circuit.encoded_bits)
            yield self.step(state_steps.write_by_amplitudes, encoded, "by_amplitudes")
