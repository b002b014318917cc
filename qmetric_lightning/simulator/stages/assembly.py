"""Turns a schedule into stages, tracking which qubit each bit of the state's index stands for."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from qmetric_lightning.simulator.circuit.expressions import ONE, Form, combine
from qmetric_lightning.simulator.circuit.gates import Flip, Gate, Phase
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.parities import Wire, parity_terms
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.stages.blocks import Block, BlockFamily, Round
from qmetric_lightning.simulator.stages.permutations import Permutation, trace_back
from qmetric_lightning.simulator.stages.phases import Phases
from qmetric_lightning.simulator.stages.schedule import GateGroup, PlanStep
from qmetric_lightning.simulator.stages.stage import Source, Stage


class Assembly:
    """The stages of a plan, and the linear maps from the terms to the coefficients they read.

    The state starts and ends with qubit `i` as bit `i` of its index. `require_room` is told the
    bytes for each amplitude that the stages' tables will hold, before they are made.
    """

    def __init__(
        self,
        plan: Sequence[PlanStep],
        job: SimulationJob,
        precision: Precision,
        require_room: Callable[[int], None],
    ) -> None:
        self.stages: list[Stage] = []
        self._require_room, self._table_bytes = require_room, 0
        self._num_qubits, self._angles, self._precision = job.num_qubits, job.angles, precision
        self._forms: dict[str, list[Form]] = {"per_row": [], "shared": []}
        self._permutations: dict[tuple[Wire, ...], Permutation] = {}
        self._constant_phases: dict[tuple[float, ...], Phases] = {}
        self._order = list(range(job.num_qubits))

        families: dict[tuple[int, bool], list[Block]] = defaultdict(list)
        for step in plan:
            self._add_run(step.run, self._order_for(step.round))
            blocks = [self._block(group) for group in step.round]
            if blocks:
                self.stages.append(Round(blocks, job.num_qubits, precision))
            for block in blocks:
                if block.depth:
                    families[block.size, block.is_real].append(block)
        self._add_run([], list(range(job.num_qubits)))
        self.families = [
            BlockFamily(blocks, lambda forms: self._add("shared", forms), job.angles, precision)
            for blocks in families.values()
        ]
        self.per_row_map = job.per_row.linear_map(self._forms["per_row"], precision.device)
        self.shared_map = job.shared.linear_map(self._forms["shared"], precision.device)

    def _add(self, kind: str, forms: list[Form]) -> slice:
        start = len(self._forms[kind])
        self._forms[kind] += forms
        return slice(start, start + len(forms))

    def _reserve(self, bytes_per_amplitude: int) -> None:
        self._table_bytes += bytes_per_amplitude
        self._require_room(self._table_bytes)

    def _order_for(self, groups: Sequence[GateGroup]) -> list[int]:
        """An order in which each group's qubits are neighbours: if possible, the present one."""
        for order in (self._order, sorted(self._order)):
            places = [[order.index(qubit) for qubit in group.qubits] for group in groups]
            if all(max(bits) - min(bits) < len(bits) for bits in places):
                return order
        grouped = [qubit for group in groups for qubit in sorted(group.qubits)]
        # Idle qubits go lowest, where a block's products would be smallest and slowest.
        return [qubit for qubit in self._order if qubit not in grouped] + grouped

    def _block(self, group: GateGroup) -> Block:
        qubits = sorted(group.qubits, key=self._order.index)
        return Block(group.gates, qubits, self._order.index(qubits[0]))

    def _add_run(self, run: Sequence[Gate], order: list[int]) -> None:
        """Add a reordering that ends in `order`, and then the run's phases in that order."""
        wires = [(1 << order.index(qubit), 0) for qubit in range(self._num_qubits)]
        sums: dict[Source, dict[int, list[tuple[float, Form]]]] = {}
        for gate in reversed(run):
            if isinstance(gate, Flip):
                trace_back(wires, gate)
                continue
            assert isinstance(gate, Phase)
            kind: Source = "per_row" if gate.per_row else "shared"
            angle = self._angles.get(gate, {ONE: 1.0})
            for mask, coefficient in parity_terms(gate, wires):
                sums.setdefault(kind, {}).setdefault(mask, []).append((coefficient, angle))

        sources = tuple(wires[qubit] for qubit in self._order)
        if sources != tuple((1 << bit, 0) for bit in range(self._num_qubits)):
            if sources not in self._permutations:
                self._reserve(16)
                self._permutations[sources] = Permutation(sources, self._precision.device)
            self.stages.append(self._permutations[sources])
        self._order = order

        for kind in sorted(sums, reverse=True):
            masks, forms = list(sums[kind]), [combine(parts) for parts in sums[kind].values()]
            self.stages.append(self._phases(kind, masks, forms))

    def _phases(self, kind: Source, masks: list[int], forms: list[Form]) -> Phases:
        if any(form.keys() != {ONE} for form in forms):
            return Phases(self._num_qubits, masks, (kind, self._add(kind, forms)), self._precision)
        constants = [form[ONE] for form in forms]
        key = *masks, *constants
        if key not in self._constant_phases:
            self._reserve(2 * self._precision.real.itemsize)
            stage = Phases(self._num_qubits, masks, np.array(constants), self._precision)
            self._constant_phases[key] = stage
        return self._constant_phases[key]
