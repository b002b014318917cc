"""One state vector's worth of gates, prepared for any precision and device."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor

from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator.circuit.expressions import LinearMap, Terms
from qmetric_lightning.simulator.circuit.gates import Amplitudes, Gate, Phase
from qmetric_lightning.simulator.circuit.rotations import as_rotations
from qmetric_lightning.simulator.differentiation import Executor, execute
from qmetric_lightning.simulator.kernel.kernel_executor import (
    KernelExecutor,
    kernel_bytes,
    kernel_is_faster,
)
from qmetric_lightning.simulator.readouts import Expectations, Observables, Probabilities, States
from qmetric_lightning.simulator.stages.assembly import Assembly
from qmetric_lightning.simulator.stages.schedule import schedule
from qmetric_lightning.simulator.stages.stage import Precision
from qmetric_lightning.simulator.stages.stage_executor import WORKING_STATES, StageExecutor


class RowTerms(Terms):
    """The terms of expressions that are evaluated for each row, weights included if any has one."""

    def __init__(
        self, expressions: Sequence[Any], inputs: Sequence[Parameter], weights: Sequence[Parameter]
    ) -> None:
        used = {p for expression in expressions for p in getattr(expression, "parameters", ())}
        self._has_weights = not used.isdisjoint(weights)
        super().__init__([*inputs, *weights] if self._has_weights else inputs)

    def of(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """`(rows, terms)`."""
        if self._has_weights:
            inputs = torch.cat([inputs, weights.expand(len(inputs), -1)], 1)
        return self.evaluate(inputs)


class ExpressionValues:
    """The values of expressions, `(expressions, rows)`, in float64."""

    def __init__(
        self,
        expressions: Sequence[ParameterExpression | complex],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
    ) -> None:
        self._terms = RowTerms(expressions, inputs, weights)
        self._forms = [self._terms.form(expression) for expression in expressions]
        self._maps: dict[torch.device, LinearMap] = {}

    def __call__(self, inputs: Tensor, weights: Tensor) -> Tensor:
        if inputs.device not in self._maps:
            self._maps[inputs.device] = self._terms.linear_map(self._forms, inputs.device)
        return self._maps[inputs.device](self._terms.of(inputs, weights).double().T)


class Simulation:
    """Runs `gates` and takes `reading`, with `read_qubits` as the state's lowest, in that order."""

    def __init__(
        self,
        gates: Sequence[Gate | Amplitudes],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        read_qubits: Sequence[int],
        reading: States | Probabilities | Observables,
        memory_budget: int,
    ) -> None:
        others = {qubit for gate in gates for qubit in gate.qubits}.difference(read_qubits)
        bit = {qubit: at for at, qubit in enumerate([*read_qubits, *sorted(others)])}
        self.num_qubits = max(1, len(bit))
        self._reading, self._memory_budget = reading, memory_budget
        self._require_memory(torch.float32)

        placed = [_place(gate, bit) for gate in gates]
        encodings = [gate for gate in placed if isinstance(gate, Amplitudes)]
        unitary = [gate for gate in placed if not isinstance(gate, Amplitudes)]
        self._encodings = [ExpressionValues(gate.values, inputs, weights) for gate in encodings]
        self._amplitude_rows = _amplitude_rows(encodings) if encodings else None

        angles = [gate for gate in unitary if isinstance(gate, Phase) and gate.angle is not None]
        per_row = [gate.angle for gate in angles if gate.per_row]
        self._per_row, self._shared = RowTerms(per_row, inputs, weights), Terms(weights)
        self._angles = {
            gate: (self._per_row if gate.per_row else self._shared).form(gate.angle)
            for gate in angles
        }
        self._rows_differ = bool(per_row or encodings)
        self._plan, plan_cost = schedule(unitary, self.num_qubits)
        self._rotations = None
        if isinstance(reading, Observables) and not encodings:
            rotations = as_rotations(unitary, self._angles, reading, self.num_qubits)
            if rotations and kernel_is_faster(rotations, plan_cost):
                self._rotations = rotations
        self._executors: dict[tuple[Precision, bool], Executor] = {}

    def _require_memory(self, real: torch.dtype, stage_bytes: int = 0) -> None:
        table_bytes = self._reading.table_bytes if isinstance(self._reading, Observables) else 0
        needed = 2**self.num_qubits * (
            WORKING_STATES * 2 * real.itemsize + table_bytes + stage_bytes
        )
        require_memory(needed, self._memory_budget, f"Simulating {self.num_qubits} qubits")

    def __call__(self, inputs: Tensor, weights: Tensor, real: torch.dtype) -> Tensor:
        rows = inputs.shape[0]
        is_repeated = rows > 1 and not self._rows_differ
        if is_repeated:
            inputs = inputs[:1]
        amplitudes = None
        for encoding in self._encodings:
            values = encoding(inputs, weights)
            values = values / torch.linalg.vector_norm(values, dim=0)
            amplitudes = (
                values if amplitudes is None else (values[:, None] * amplitudes).flatten(0, 1)
            )
        terms = self._per_row.of(inputs, weights), self._shared.evaluate(weights)
        outputs = execute(self._executor(Precision(real, inputs.device), rows), *terms, amplitudes)
        return outputs.repeat(rows, 1) if is_repeated else outputs

    def _executor(self, precision: Precision, rows: int) -> Executor:
        rotations = self._rotations
        if rotations and (
            precision.device.type != "cpu"
            or kernel_bytes(rotations, rows) > self._memory_budget // 2
        ):
            rotations = None
        key = precision, rotations is None
        if key not in self._executors:
            with torch.inference_mode():
                self._executors[key] = (
                    KernelExecutor(rotations, self._per_row, self._shared, precision)
                    if rotations
                    else self._stage_executor(precision)
                )
        return self._executors[key]

    def _stage_executor(self, precision: Precision) -> StageExecutor:
        size, reading = self.num_qubits, self._reading
        require_room = partial(self._require_memory, precision.real)
        require_room(0)
        assembly = Assembly(
            self._plan, size, self._angles, self._per_row, self._shared, precision, require_room
        )
        readout = (
            Expectations(reading, size, precision) if isinstance(reading, Observables) else reading
        )
        return StageExecutor(
            assembly, readout, size, self._amplitude_rows, precision, self._memory_budget
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executors": {}}


def _place(gate: Gate | Amplitudes, bit: dict[int, int]) -> Gate | Amplitudes:
    if isinstance(gate, Phase) and not gate.qubits:
        return replace(gate, qubits=(0,), generator=gate.generator.repeat(2))
    return replace(gate, qubits=tuple(bit[qubit] for qubit in gate.qubits))


def _amplitude_rows(encodings: Sequence[Amplitudes]) -> np.ndarray:
    rows = np.zeros(1, dtype=np.int64)
    for encoding in encodings:
        for qubit in encoding.qubits:
            rows = np.concatenate([rows, rows + (1 << qubit)])
    return rows
