"""Lowers a circuit to the few kinds of gate that the simulator runs.

Every parameter ends up in a diagonal gate: a rotation is a fixed change of basis, a phase, and the
change back. The matrices come from Qiskit, so no gate is defined a second time here.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from qiskit.circuit import Operation, Parameter, ParameterExpression, QuantumCircuit
from qiskit.circuit.library import (
    CXGate,
    PauliEvolutionGate,
    PhaseGate,
    RYGate,
    SwapGate,
    UnitaryGate,
    XGate,
    get_standard_gate_name_mapping,
)
from qiskit.quantum_info import SparsePauliOp
from qiskit.synthesis import SuzukiTrotter

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.channel import Channel
from qmetric_lightning.simulator.circuit.instructions import (
    is_gate,
    is_measurement,
    is_reset,
    walk,
)


@dataclass(frozen=True, eq=False)
class Fixed:
    """A constant unitary. As in Qiskit, `qubits[0]` is the lowest bit of the matrix's index."""

    qubits: tuple[int, ...]
    matrix: np.ndarray
    standard: Operation | None = field(default=None, kw_only=True)
    """The standard gate that it is, if Qiskit has an exact definition of that."""
    feature = "gates"

    def parts(self) -> Iterator["Gate"]:
        """The gates that define the `standard` gate."""
        assert self.standard is not None
        return _lower_definition(self.standard, self.qubits, frozenset())


@dataclass(frozen=True, eq=False)
class BasisChange(Fixed):
    """Comes before the phase of a rotation whose angle varies, and its inverse after."""


@dataclass(frozen=True, eq=False)
class Flip(Fixed):
    """X, CX or SWAP: a run of these only reorders the amplitudes."""

    name: str


@dataclass(frozen=True, eq=False)
class Phase:
    """The diagonal gate exp(i · angle · generator); with no angle, exp(i · generator)."""

    qubits: tuple[int, ...]
    generator: np.ndarray
    angle: ParameterExpression | None = None
    per_row: bool = False
    """Whether the angle depends on an input, and so differs between the rows of a batch."""
    feature = "gates"

    @property
    def matrix(self) -> np.ndarray:
        """At an angle of 1."""
        return np.diag(np.exp(1j * self.generator))


@dataclass(frozen=True, eq=False)
class Amplitudes:
    """Sets untouched qubits to the normalised `values`."""

    qubits: tuple[int, ...]
    values: tuple[ParameterExpression | complex, ...]
    feature = "amplitude encoding"


@dataclass(frozen=True, eq=False)
class Noise:
    """A channel, by its Pauli transfer matrix."""

    qubits: tuple[int, ...]
    transfer: np.ndarray
    feature = "noise"


Gate = Fixed | Phase
Lowered = Gate | Amplitudes | Noise

# The diagonal gate that each rotation equals, once each of its qubits is in the named basis.
_ROTATIONS = {
    "rx": ("rz", "X"),
    "ry": ("rz", "Y"),
    "crx": ("crz", "ZX"),
    "cry": ("crz", "ZY"),
    "rxx": ("rzz", "XX"),
    "ryy": ("rzz", "YY"),
    "rzx": ("rzz", "ZX"),
    **{name: (name, "") for name in ("rz", "p", "u1", "crz", "cp", "cu1", "rzz")},
}
_EIGENVECTORS = {
    "X": np.array([[1, 1], [1, -1]]) / np.sqrt(2),
    "Y": np.array([[1, 1], [1j, -1j]]) / np.sqrt(2),
}
_FLIPS = {XGate: "x", CXGate: "cx", SwapGate: "swap"}
_WIDEST_EXACT_EVOLUTION = 10


def lower(circuit: QuantumCircuit, inputs: Set[Parameter]) -> list[Lowered]:
    """The gates and channels, in order."""
    gates: list[Lowered] = []
    touched: set[int] = set()
    measured: set[int] = set()
    for instruction, qubits in walk(circuit, _needs_own_lowering):
        name, operation = instruction.name, instruction.operation
        encodes, count = is_encoding(operation), len(gates)
        if is_measurement(operation):
            measured.update(qubits)
        elif measured.intersection(qubits):
            raise UnsupportedCircuitError(
                f"The circuit measures a qubit and then applies {name!r} to it, so it has no "
                "single final state. Move the measurement to the end."
            )
        elif (encodes or is_reset(operation)) and touched.intersection(qubits):
            raise UnsupportedCircuitError(
                f"The circuit resets a qubit that is in use ({name!r}), so it has no single "
                "final state. Use a fresh qubit instead."
            )
        elif encodes:
            gates.append(Amplitudes(qubits, tuple(instruction.params)))
        elif isinstance(operation, Channel):
            gates.append(Noise(qubits, operation.transfer))
        elif is_gate(operation):
            gates.extend(_lower_gate(operation, qubits, inputs))
        touched.update(qubits if len(gates) > count else ())
    return gates


def _needs_own_lowering(operation: Operation) -> bool:
    if isinstance(operation, PauliEvolutionGate):
        # Its definition is exact only as a Trotter formula, and only for commuting terms.
        paulis = _hamiltonian(operation).paulis
        commute = len(paulis.commutes_with_all(paulis)) == len(paulis)
        return not (commute and isinstance(operation.synthesis, SuzukiTrotter))
    return isinstance(operation, Channel) or is_encoding(operation)


def is_encoding(operation: Operation) -> bool:
    if "Initialize" not in type(operation).__name__:  # spares most circuits a slow import
        return False
    from qiskit_machine_learning.circuit.library.raw_feature_vector import ParameterizedInitialize

    return isinstance(operation, ParameterizedInitialize)


def _lower_gate(gate: Operation, qubits: tuple[int, ...], inputs: Set[Parameter]) -> Iterator[Gate]:
    def phase(on: tuple[int, ...], generator: np.ndarray, angle: ParameterExpression) -> Phase:
        if not getattr(angle, "parameters", None):
            return Phase(on, generator * float(angle))
        return Phase(on, generator, angle, per_row=not inputs.isdisjoint(angle.parameters))

    def rotation(name: str, angle: ParameterExpression) -> Iterator[Gate]:
        diagonal, bases = _ROTATIONS[name]
        pairs = zip(qubits, bases, strict=False)
        changes = [((qubit,), _EIGENVECTORS[basis]) for qubit, basis in pairs if basis != "Z"]
        yield from (BasisChange(on, vectors.conj().T) for on, vectors in changes)
        yield phase(qubits, _generator(diagonal), angle)
        yield from (BasisChange(on, vectors) for on, vectors in changes)

    if not qubits:
        yield phase((), np.ones(1), gate.params[0])
    elif isinstance(gate, PauliEvolutionGate):
        energies, vectors = _spectrum(gate)
        yield Fixed(qubits, vectors.conj().T)
        yield phase(qubits, -energies, gate.time)
        yield Fixed(qubits, vectors)
    elif not any(getattr(value, "parameters", None) for value in gate.params):
        yield _constant_gate(gate, qubits)
    elif gate.name in _ROTATIONS:
        yield from rotation(gate.name, gate.params[0])
    elif gate.name == "u":
        theta, phi, lam = gate.params
        for part in (PhaseGate(lam), RYGate(theta), PhaseGate(phi)):
            yield from _lower_gate(part, qubits, inputs)
    else:
        yield from _lower_definition(gate, qubits, inputs)


def _lower_definition(
    gate: Operation, qubits: tuple[int, ...], inputs: Set[Parameter]
) -> Iterator[Gate]:
    for instruction, inner_qubits in walk(gate.definition, qubits=qubits):
        yield from _lower_gate(instruction.operation, inner_qubits, inputs)


def _constant_gate(gate: Operation, qubits: tuple[int, ...]) -> Gate:
    matrix = gate.to_matrix()
    if gate.base_class in _FLIPS:
        return Flip(qubits, matrix, _FLIPS[gate.base_class])
    diagonal = matrix.diagonal()
    if np.count_nonzero(matrix) == np.count_nonzero(diagonal):
        return Phase(qubits, np.angle(diagonal))
    return Fixed(qubits, matrix, standard=None if isinstance(gate, UnitaryGate) else gate)


@cache
def _generator(diagonal_gate: str) -> np.ndarray:
    at_one_radian = get_standard_gate_name_mapping()[diagonal_gate].base_class(1.0)
    return np.angle(at_one_radian.to_matrix().diagonal()).round(12)


def _hamiltonian(gate: PauliEvolutionGate) -> SparsePauliOp:
    parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
    as_paulis = SparsePauliOp.from_sparse_observable
    return SparsePauliOp.sum([p if isinstance(p, SparsePauliOp) else as_paulis(p) for p in parts])


def _spectrum(gate: PauliEvolutionGate) -> tuple[np.ndarray, np.ndarray]:
    if gate.num_qubits > _WIDEST_EXACT_EVOLUTION:
        raise UnsupportedCircuitError(
            f"An evolution whose product formula is not exact runs on up to "
            f"{_WIDEST_EXACT_EVOLUTION} qubits, and this one has {gate.num_qubits}. "
            "Call circuit.decompose() to use its product formula."
        )
    return np.linalg.eigh(_hamiltonian(gate).to_matrix())
