"""The method "density": a noisy circuit's exact outputs, from its density matrix.

Each plan takes the cheapest of three orders. The state goes through all gates; or it meets the
observables, which are carried back once through the gates after the last that reads an input; or
the circuit is multiplied as a `Network`.
"""

from bisect import bisect
from collections import defaultdict
from functools import partial
from itertools import accumulate
from math import inf
from operator import or_
from typing import Any, ClassVar

import numpy as np
import torch

from qmetric_lightning.errors import MemoryBudgetError
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.circuit.job import PauliTerm, SimulationJob
from qmetric_lightning.simulator.compiled.columns import Columns
from qmetric_lightning.simulator.compiled.compiled_executor import CompiledExecutor
from qmetric_lightning.simulator.compiled.machine_code import Target
from qmetric_lightning.simulator.compiled.passes import PassSettings
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.noisy.contraction import Contraction, Operand
from qmetric_lightning.simulator.noisy.density_passes import DensityPasses, DensityTables
from qmetric_lightning.simulator.noisy.factors import (
    Block,
    as_blocks,
    as_factors,
    split_at_last_inputs,
)
from qmetric_lightning.simulator.noisy.network import cheaper_network

WIDEST_DENSITY_MATRIX = 11
_USUAL_ROWS = 1, 4, 32, 256  # a plan serves all batches of about its size
# About a millisecond. Less would gain little, and on a busy machine threads wait for each other.
_VECTORS_WORTH_THREADS = 2**16


class DensityMethod:
    """Runs gates and channels as blocks of 16 × 16 on the 4ⁿ Pauli coefficients."""

    supports: ClassVar = {
        *("expectations", "probabilities", "paulis"),
        *("gates", "amplitude encoding", "noise", "cpu"),
    }

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        self.job, self.memory_budget, self.num_qubits = job, memory_budget, max(2, job.num_qubits)
        if self.num_qubits > WIDEST_DENSITY_MATRIX:
            raise MemoryBudgetError(
                f"A density matrix holds up to {WIDEST_DENSITY_MATRIX} qubits, and this circuit "
                f"needs {self.num_qubits}."
            )
        self._terms, self.width = job.terms, job.measurand.width
        if job.measurand.kind == "probabilities":  # from the expectation of each string of Z
            bits = range(len(job.measurand.qubits))
            strings = ({bit: "Z" for bit in bits if mask >> bit & 1} for mask in range(self.width))
            self._terms = [PauliTerm(at, string, 1.0) for at, string in enumerate(strings)]
        self._factors: list[Any] | None = None

    def require_memory(self, real: torch.dtype, rows: int) -> None:
        """A training step, which keeps the state before each block, is checked when it comes."""
        work = f"A density matrix of {self.num_qubits} qubits"
        require_memory(3 * real.itemsize * 4**self.num_qubits, self.memory_budget, work)

    def cost(self, rows: int) -> float:
        """Without noise, a state of 2ⁿ amplitudes always serves better."""
        return 0.01 * len(self.job.gates) * 4**self.num_qubits if "noise" in self.job.needs else inf

    def executor(self, precision: Precision) -> CompiledExecutor:
        outputs = self.width * (self.job.measurand.kind != "paulis")
        return CompiledExecutor(self.job, precision.real, partial(self._passes, {}), outputs)

    def _passes(
        self, known: dict[Any, DensityTables], columns: Columns, target: Target, call: PassSettings
    ) -> DensityPasses:
        wanted, rows = (
            frozenset(call.wanted),
            _USUAL_ROWS[bisect(_USUAL_ROWS, call.rows // 2, 0, 3)],
        )
        if columns.is_fused and self.job.per_row.has_weights and "shared" in wanted:
            wanted |= {"per_row"}
        if (key := (rows, wanted)) not in known:
            known[key] = DensityTables(*self.plan(*key, target.real_bytes), target.real_bytes)
        tables = known[key]
        shared, own = (sum(step.count for step in each) for each in tables.steps.values())
        # Each team runs the shared steps itself.
        is_worth = call.rows * own > max(_VECTORS_WORTH_THREADS, shared / 2)
        teams = min(call.teams, call.rows, self.memory_budget // tables.bytes) if is_worth else 1
        call = call._replace(teams=teams)
        return DensityPasses(tables, self.job, columns, target, call)

    def plan(self, rows: int, wanted: frozenset[str], itemsize: int) -> tuple[Contraction, Operand]:
        """The steps for so many rows, and the array that they end with."""
        self._factors = factors = self._factors or list(as_factors(self.job))
        plan, n, encoded = Contraction(wanted), self.num_qubits, self.job.encoded_qubits
        blocks, (head, tail) = as_blocks(factors, n), split_at_last_inputs(factors)
        front, back = as_blocks(head, n), as_blocks([f.transposed() for f in reversed(tail)], n)
        held = self.width * itemsize * 4**n * (6 + len(back) * bool(wanted))
        forward, meeting = rows * _work(blocks, encoded), inf
        if self._terms and held < self.memory_budget:
            meeting = rows * _work(front, encoded) + self.width * 4**n * (len(back) + 2 + rows / 4)
        room = self.memory_budget // itemsize
        terms = [] if encoded else self._terms  # a network starts from single qubits
        if network := cheaper_network(blocks, terms, rows, min(forward, meeting), room):
            state = network.write(plan)
        else:
            meets = meeting < forward
            state = plan.evolve(plan.start(encoded), front if meets else blocks)
            self._read(plan, state, back if meets else None, itemsize)
        if self.job.measurand.kind == "paulis":  # those that are read come first
            state = plan.reordered(state, tuple(range(n)))
        work = f"Training {len(factors)} gates and channels on a density matrix of {n} qubits"
        require_memory(plan.size * itemsize, self.memory_budget, work)
        return plan, state

    def _read(
        self, plan: Contraction, state: Operand, back: list[Block] | None, itemsize: int
    ) -> None:
        """The outputs, from observables that are first carried through the blocks `back`."""
        strings = defaultdict(list)
        for observable, paulis, coefficient in self._terms:
            digits = ("IXYZ".index(p) * 4 ** state.legs.index(q) for q, p in paulis.items())
            strings[observable].append((sum(digits), coefficient))
        dense = np.zeros((self.width, state.size) if back else 0, f"f{itemsize}")
        for observable, entries in strings.items():
            if back:
                np.add.at(dense[observable], *map(list, zip(*entries, strict=True)))
            else:
                plan.read_strings(state, observable, entries)
        if back:
            carried = plan.evolve(plan.constant(dense, state.legs), back)
            plan.read(state, plan.reordered(carried, state.legs))


def _work(blocks: list[Block], encoded: list[int]) -> int:
    """The products of vectors that one state takes. It grows as the qubits come into use."""
    used = accumulate(({*encoded, *block[0].qubits} for block in blocks), or_)
    return sum(4 ** len(qubits) for qubits in used)
