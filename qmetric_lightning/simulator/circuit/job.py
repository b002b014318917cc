"""What a method is given to run: one state's gates, their angles, and what is read at the end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor

from qmetric_lightning.simulator.circuit.expressions import LinearMap, TermTable
from qmetric_lightning.simulator.circuit.gates import Amplitudes, Gate, Phase


class PauliTerm(NamedTuple):
    """One term of an observable: X on the qubits of `x_mask`, Z on those of `z_mask`, Y on both."""

    observable: int
    x_mask: int
    z_mask: int
    coefficient: float


class Measurand(NamedTuple):
    """`width` values for each row, read from `qubits`. Bit `i` of a mask is `qubits[i]`."""

    kind: Literal["states", "probabilities", "expectations"]
    qubits: Sequence[int]
    width: int
    terms: Sequence[PauliTerm] = ()


class RowTermTable(TermTable):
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
        self._terms = RowTermTable(expressions, inputs, weights)
        self._forms = [self._terms.form(expression) for expression in expressions]
        self._maps: dict[torch.device, LinearMap] = {}

    def __call__(self, inputs: Tensor, weights: Tensor) -> Tensor:
        if inputs.device not in self._maps:
            self._maps[inputs.device] = self._terms.linear_map(self._forms, inputs.device)
        return self._maps[inputs.device](self._terms.of(inputs, weights).double().T)


class SimulationJob:
    """The gates, renumbered so that the qubits which are read are the state's lowest.

    `angles` gives each varying gate's angle as a form over the `per_row` or the `shared` terms.
    """

    def __init__(
        self,
        gates: Sequence[Gate | Amplitudes],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        measurand: Measurand,
    ) -> None:
        others = {qubit for gate in gates for qubit in gate.qubits}.difference(measurand.qubits)
        bit = {qubit: at for at, qubit in enumerate([*measurand.qubits, *sorted(others)])}
        self.num_qubits, self.measurand = max(1, len(bit)), measurand
        placed = [_place(gate, bit) for gate in gates]
        self.needs = {measurand.kind, *(gate.feature for gate in placed)}
        self.gates = [gate for gate in placed if not isinstance(gate, Amplitudes)]
        encodings = [gate for gate in placed if isinstance(gate, Amplitudes)]
        self.encodings = [ExpressionValues(gate.values, inputs, weights) for gate in encodings]
        self.encoded_qubits = [qubit for gate in encodings for qubit in gate.qubits]

        varying = [gate for gate in placed if isinstance(gate, Phase) and gate.angle is not None]
        per_row = [gate.angle for gate in varying if gate.per_row]
        self.per_row, self.shared = RowTermTable(per_row, inputs, weights), TermTable(weights)
        self.angles = {
            gate: (self.per_row if gate.per_row else self.shared).form(gate.angle)
            for gate in varying
        }
        self.rows_differ = bool(per_row or encodings)


def _place(gate: Gate | Amplitudes, bit: dict[int, int]) -> Gate | Amplitudes:
    if isinstance(gate, Phase) and not gate.qubits:
        return replace(gate, qubits=(0,), generator=gate.generator.repeat(2))
    return replace(gate, qubits=tuple(bit[qubit] for qubit in gate.qubits))
