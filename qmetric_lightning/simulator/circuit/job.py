"""What a method is given to run: one state's gates, their angles, and what is read at the end."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import torch
from qiskit.circuit import Parameter
from torch import Tensor

from qmetric_lightning.simulator.circuit.expressions import LinearMap, TermTable
from qmetric_lightning.simulator.circuit.gates import Amplitudes, Gate, Lowered, Phase


class PauliTerm(NamedTuple):
    """One term of an observable, with the letter X, Y or Z for each qubit that it acts on."""

    observable: int
    paulis: dict[int, str]
    coefficient: float

    def mask(self, letters: str) -> int:
        """The qubits that have one of the letters, as bits."""
        return sum(1 << qubit for qubit, letter in self.paulis.items() if letter in letters)


class Measurand(NamedTuple):
    """`width` values for each row, read from `qubits`."""

    kind: Literal["states", "probabilities", "expectations", "paulis"]
    qubits: Sequence[int]
    width: int
    terms: Sequence[PauliTerm] = ()


class RowExpressions(TermTable):
    """Expressions that are evaluated for each row, with the weights if any of them has one."""

    def __init__(
        self, expressions: Sequence[Any], inputs: Sequence[Parameter], weights: Sequence[Parameter]
    ) -> None:
        used = {p for expression in expressions for p in getattr(expression, "parameters", ())}
        self.has_weights = not used.isdisjoint(weights)
        super().__init__([*inputs, *weights] if self.has_weights else inputs)
        self.forms = [self.form(expression) for expression in expressions]
        # Amplitude encoding has thousands of expressions, each of them the next input.
        first = next(iter(self.forms[0]), 0) if self.forms else 0
        is_run = all(form == {at: 1.0} for at, form in enumerate(self.forms, first))
        is_run &= first >= 0 and first + len(self.forms) <= len(inputs)
        self._run = slice(first, first + len(self.forms)) if is_run else None
        self._to_values: dict[torch.device, LinearMap] = {}

    def terms(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """`(rows, terms)`."""
        if self.has_weights:
            inputs = torch.cat([inputs, weights.expand(len(inputs), -1)], 1)
        return self.evaluate(inputs)

    def values(self, inputs: Tensor, weights: Tensor, real: torch.dtype) -> Tensor:
        """`(rows, expressions)`."""
        if self._run:
            is_all = len(self.forms) == inputs.shape[1]
            return (inputs if is_all else inputs[:, self._run]).to(real, copy=True)
        if inputs.device not in self._to_values:
            self._to_values[inputs.device] = self.linear_map(self.forms, inputs.device)
        return self._to_values[inputs.device](self.terms(inputs, weights).double().T).T.to(real)


class SimulationJob:
    """The gates, renumbered so that the qubits which are read are the state's lowest.

    `angles` gives each varying gate's angle as a form over the `per_row` or the `shared` terms.
    """

    def __init__(
        self,
        gates: Sequence[Lowered],
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        measurand: Measurand,
    ) -> None:
        others = {qubit for gate in gates for qubit in gate.qubits}.difference(measurand.qubits)
        bit = {qubit: at for at, qubit in enumerate([*measurand.qubits, *sorted(others)])}
        self.num_qubits, self.measurand = max(1, len(bit)), measurand
        self.num_inputs, self.num_weights = len(inputs), len(weights)
        self.terms = [
            term._replace(paulis={bit[qubit]: letter for qubit, letter in term.paulis.items()})
            for term in measurand.terms
        ]
        placed = [_place(gate, bit) for gate in gates]
        self.needs = {measurand.kind, *(gate.feature for gate in placed)}
        self.gates: list[Any] = [gate for gate in placed if not isinstance(gate, Amplitudes)]
        encodings = [gate for gate in placed if isinstance(gate, Amplitudes)]
        self.encodings = [RowExpressions(gate.values, inputs, weights) for gate in encodings]
        self.encoded_qubits = [qubit for gate in encodings for qubit in gate.qubits]

        varying = [gate for gate in placed if isinstance(gate, Phase) and gate.angle is not None]
        per_row = [gate for gate in varying if gate.per_row]
        # Inputs that are only amplitudes are many, and need not be carried along as terms.
        self._has_only_amplitudes = bool(encodings and not per_row)
        inputs = () if self._has_only_amplitudes else inputs
        self.per_row = RowExpressions([gate.angle for gate in per_row], inputs, weights)
        self.shared = TermTable(weights)
        self.angles = {gate: self.shared.form(gate.angle) for gate in varying if not gate.per_row}
        self.angles.update(zip(per_row, self.per_row.forms, strict=True))
        self.rows_differ = bool(per_row or encodings)

    def content(self) -> Hashable:
        """Equal for jobs without noise that give the same results."""
        shared = [form for gate, form in self.angles.items() if not gate.per_row]
        tables = [self.per_row, *self.encodings]
        return (
            (self.num_qubits, self.num_inputs, self.num_weights, *self.encoded_qubits),
            (self.measurand.kind, len(self.measurand.qubits), self.measurand.width),
            tuple((output, *paulis.items(), factor) for output, paulis, factor in self.terms),
            tuple(map(_content, self.gates)),
            (self.shared.content(shared), *(table.content(table.forms) for table in tables)),
        )

    def term_values(self, inputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The per-row terms `(rows, n)`, and the shared ones `(n,)`."""
        if self._has_only_amplitudes:
            inputs = inputs.detach()[:, :0]
        return self.per_row.terms(inputs, weights), self.shared.evaluate(weights)

    def amplitudes(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """The state of the `encoded_qubits`, `(2**qubits, rows)`."""
        parts = [encoding.values(inputs, weights, torch.float64) for encoding in self.encodings]
        parts = [part / torch.linalg.vector_norm(part, dim=1, keepdim=True) for part in parts]
        return reduce(lambda low, high: (high[:, :, None] * low[:, None]).flatten(1), parts).T


def _content(gate: Gate) -> Hashable:
    if isinstance(gate, Phase):
        return gate.qubits, gate.generator.tobytes(), gate.angle is None, gate.per_row
    return type(gate).__name__, gate.qubits, gate.matrix.tobytes(), gate.standard is None


def _place(gate: Lowered, bit: dict[int, int]) -> Lowered:
    if isinstance(gate, Phase) and not gate.qubits:
        return replace(gate, qubits=(0,), generator=gate.generator.repeat(2))
    return replace(gate, qubits=tuple(bit[qubit] for qubit in gate.qubits))
