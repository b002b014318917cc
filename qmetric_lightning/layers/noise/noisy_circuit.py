"""A circuit as it runs under a given noise, in a form to which Aer attaches that noise.

Aer picks a gate's noise by its label, or by its name if it has none, and silently adds none if
neither is in the model. So the circuit is first translated into the gates that the noise is
defined on. Then each gate is labelled with the name of its noise. Most become unitaries, which
both of Aer's methods can run.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Gate, Operation, Parameter
from qiskit.circuit.library import StatePreparation, UnitaryGate
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Operator
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.noise.gate_noise import GateNoise
from qmetric_lightning.layers.noise.placed_gates import (
    PlacedGate,
    assemble,
    encodes_amplitudes,
    moved,
    unroll,
    working_qubits,
)
from qmetric_lightning.layers.noise.routing import STANDARD_GATES, fits, implied_device, route
from qmetric_lightning.layers.output_noise import CircuitPair
from qmetric_lightning.simulator import logical_qubits

# Both methods have these, and apply them without a matrix product.
_FAST_IN_AER = frozenset({"cx", "cz", "p", "rz", "x"})
# A gate that Aer has stays whole, up to the width at which its matrix would be a burden.
_WIDEST_WHOLE_GATE = 10
_NO_DEVICE = 2**20


@dataclass(frozen=True)
class NoisyCircuit:
    """A circuit as it runs under the noise, on the device's qubits if there is a device."""

    gates: list[PlacedGate]
    logical: list[int]
    """Where the user's qubits end up, in the user's order. Those that only wait are left out."""
    is_routed: bool = False
    """Whether it had to be transpiled for the device."""
    ideal_gates: list[PlacedGate] | None = None
    """The circuit without its noise, if the noise is among `gates` and not in a model."""
    moves: Mapping[int, int] = field(default_factory=dict)
    """After routing, where each qubit of the user's circuit ends up."""

    def place(self, qubit: int) -> int:
        """Where the qubit ends up. One that routing left out, as it is idle, is on no device."""
        return self.moves.get(qubit, _NO_DEVICE + qubit) if self.is_routed else qubit

    @cached_property
    def active(self) -> list[int]:
        """The qubits that need simulating, in ascending order."""
        return sorted(working_qubits(self.gates).union(self.logical))

    @cached_property
    def _circuit(self) -> QuantumCircuit:
        return assemble(self.gates, max(self.active, default=0) + 1)

    def bind(self, values: Mapping[Parameter, float]) -> "NoisyCircuit":
        """The same gates, with these values for their parameters."""
        bound = self._circuit.assign_parameters(values, strict=False).data
        pairs = zip(self.gates, bound, strict=True)
        return replace(self, gates=[gate._replace(operation=at.operation) for gate, at in pairs])

    def for_aer(self, gates: Iterable[PlacedGate]) -> QuantumCircuit:
        """Its `gates` or `ideal_gates`, to run. Qubits keep their numbers, and so their noise."""
        circuit = QuantumCircuit(self.active[-1] + 1)
        for operation, qubits, noise_name in gates:
            if operation.name in _FAST_IN_AER:
                operation = operation.base_class(*operation.params, label=noise_name)
            elif isinstance(operation, Gate) or operation.name not in ("delay", "kraus"):
                operation = UnitaryGate(Operator(operation).data, noise_name, check_input=False)
            circuit.append(operation, qubits, copy=False)
        return circuit


class Translation:
    """Gives a circuit as it runs under `noise`, translating it once for all rows if it can.

    Attributes:
        unbound: That one translation. None for an amplitude encoding, whose gates differ by row.
    """

    def __init__(self, circuit: QuantumCircuit, noise: GateNoise, seed: int = 0) -> None:
        self._circuit, self._noise, self._seed = circuit, noise, seed
        self.unbound = None if encodes_amplitudes(circuit) else _translate(circuit, noise, seed)

    def at(self, values: Mapping[Parameter, float]) -> NoisyCircuit:
        """The circuit at these values of its parameters."""
        if self.unbound is not None:
            return self.unbound.bind(values)
        bound = self._circuit.assign_parameters(values, strict=False)
        return _translate(assemble(unroll(bound), bound.num_qubits), self._noise, self._seed)


def with_channels(pair: CircuitPair) -> NoisyCircuit:
    """A circuit that holds its noise itself."""
    ideal, noisy = (list(unroll(each, lambda gate: gate.name == "kraus")) for each in pair)
    return NoisyCircuit(noisy, sorted(working_qubits(ideal + noisy)), ideal_gates=ideal)


def _translate(circuit: QuantumCircuit, noise: GateNoise, seed: int) -> NoisyCircuit:
    logical, model, device = logical_qubits(circuit), noise.given_model, None
    moves: dict[int, int] = {}
    try:
        if noise.backend is not None:
            gates = list(unroll(circuit))
            device = None if fits(circuit, noise.backend.target) else noise.backend.target
        elif model is None:
            gates = list(_to_narrow_gates(circuit))
        else:
            gates = _as_written(circuit) if noise.is_own else _to_model_basis(circuit, model)
            device = implied_device(noise, gates)
            if device is not None and any(_custom_name(gate.operation, model) for gate in gates):
                raise QiskitError("routing would lose its labelled errors. Transpile it first.")
        if device is not None:
            gates, moves = route(circuit, device, seed)
            logical = [moves[qubit] for qubit in logical]
        if any(name == "delay" and gate.unit == "expr" for gate, _, name in gates):
            raise QiskitError("the length of a delay is not known.")
    except QiskitError as error:
        raise NotMeasurableError(
            f"The circuit cannot be translated for the given noise: {error.message}"
        ) from error
    # Relaxation does nothing to |0⟩, so a qubit that only waits matters only to an explicit error.
    kept = working_qubits(gates)
    if model is not None and "delay" in model.noise_instructions:
        kept |= set(logical)
    gates = [gate for gate in gates if gate.qubits[0] in kept]
    logical = [qubit for qubit in logical if qubit in kept]
    return NoisyCircuit(gates, logical, device is not None, moves=moves)


def _to_narrow_gates(circuit: QuantumCircuit) -> Iterator[PlacedGate]:
    for gate, qubits, name in unroll(circuit):
        if len(qubits) > 2:
            yield from moved(_to_narrow_gates(gate.definition), qubits)
        elif name != "delay":
            yield PlacedGate(gate, qubits, f"{len(qubits)}q")


def _as_written(circuit: QuantumCircuit) -> list[PlacedGate]:
    names = set(AerSimulator().operation_names)

    def is_whole(gate: Operation) -> bool:
        in_aer = isinstance(gate, StatePreparation) or gate.name in names
        return in_aer and isinstance(gate, Gate) and gate.num_qubits <= _WIDEST_WHOLE_GATE

    gates = unroll(circuit, is_whole)
    return [gate._replace(noise_name=gate.operation.label or gate.noise_name) for gate in gates]


def _to_model_basis(circuit: QuantumCircuit, model: NoiseModel) -> list[PlacedGate]:
    """With no optimization, which would remove noisy gates."""
    basis = sorted(STANDARD_GATES.keys() & {*model.basis_gates, "delay"})
    unrolled = unroll(circuit, lambda gate: _custom_name(gate, model) is not None)
    gates: list[PlacedGate] = []
    # Translation would lose a gate's label, so gates with noise of their own go round it.
    for name, run in groupby(unrolled, lambda gate: _custom_name(gate.operation, model)):
        if name:
            gates += [gate._replace(noise_name=name) for gate in run]
        else:
            stretch = assemble(run, circuit.num_qubits)
            gates += unroll(transpile(stretch, basis_gates=basis, optimization_level=0))
    return gates


def _custom_name(gate: Operation, model: NoiseModel) -> str | None:
    """The gate's label or name, if that is no standard gate's and the model has errors for it."""
    names = (
        name for name in (getattr(gate, "label", None), gate.name) if name not in STANDARD_GATES
    )
    return next((name for name in names if name in model.noise_instructions), None)
