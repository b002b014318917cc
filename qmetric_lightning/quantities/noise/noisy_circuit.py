"""Rewrites a bound circuit so that Aer attaches the intended noise to each gate.

Aer picks a gate's noise by its label, or by its name if it has none, and silently adds none if
neither is in the model. So the circuit is first translated into the gates that the noise is
defined on, with no optimization, which would remove noisy gates. Then each gate is labelled with
the name of its noise. Most become unitaries, which both of Aer's methods can run.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Instruction, Operation, Parameter
from qiskit.circuit.library import UnitaryGate, get_standard_gate_name_mapping
from qiskit.exceptions import QiskitError
from qiskit.providers import BackendV2
from qiskit.quantum_info import Operator
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, depolarizing_error

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.simulator.circuit.instructions import logical_qubits, walk

DEFAULT_DEPOLARIZING = {1: 0.001, 2: 0.01}
"""Aer's depolarizing parameter after a gate, by the gate's number of qubits."""

_STANDARD_NAMES = frozenset(get_standard_gate_name_mapping())
# Both methods have these, and apply them without a matrix product.
_FAST_IN_AER = frozenset({"cx", "cz", "p", "rz", "x"})


class _Step(NamedTuple):
    operation: Instruction
    qubits: tuple[int, ...]
    noise_name: str


@dataclass(frozen=True)
class NoisyCircuit:
    """A circuit as it runs under the noise, on the device's qubits if there is a device."""

    steps: list[_Step]
    logical: list[int]
    """Where the user's qubits end up, in the user's order."""

    @property
    def active(self) -> list[int]:
        """The qubits that need simulating, in ascending order."""
        return sorted({*self.logical, *(qubit for step in self.steps for qubit in step.qubits)})

    def for_aer(self) -> QuantumCircuit:
        """The circuit to run. Qubits keep their numbers, and with them their own noise."""
        circuit = QuantumCircuit(self.active[-1] + 1)
        for operation, qubits, noise_name in self.steps:
            if operation.name in _FAST_IN_AER:
                operation = operation.base_class(*operation.params, label=noise_name)
            elif operation.name != "delay":
                operation = UnitaryGate(Operator(operation).data, noise_name, check_input=False)
            circuit.append(operation, qubits, copy=False)
        return circuit


def translate(
    circuit: QuantumCircuit, values: Mapping[Parameter, float], noise: NoiseModel | BackendV2 | None
) -> NoisyCircuit:
    """The circuit at `values`, in the gates that `noise` is defined on."""
    logical = logical_qubits(circuit)
    try:
        circuit = circuit.assign_parameters(values, strict=False)
        if noise is None:
            return NoisyCircuit(list(_to_narrow_gates(circuit)), logical)
        if isinstance(noise, AerSimulator) and noise.coupling_map is None:
            noise = noise.options.noise_model or NoiseModel()
        if isinstance(noise, NoiseModel):
            return NoisyCircuit(_to_model_basis(circuit, noise), logical)
        return _to_device(circuit, logical, noise)
    except QiskitError as error:
        raise NotMeasurableError(
            f"The circuit cannot be translated for the given noise: {error.message}"
        ) from error


def noise_model_for(
    circuits: Sequence[NoisyCircuit], noise: NoiseModel | BackendV2 | None
) -> NoiseModel:
    """The model under which to run circuits that `translate` made for `noise`."""
    if isinstance(noise, NoiseModel):
        return noise
    if isinstance(noise, AerSimulator):
        return noise.options.noise_model or NoiseModel()
    if noise is None:
        model = NoiseModel()
        for width, strength in DEFAULT_DEPOLARIZING.items():
            model.add_all_qubit_quantum_error(depolarizing_error(strength, width), f"{width}q")
        return model
    # Modelling every gate of a large device takes seconds; the circuits use a handful.
    device = noise.target
    used = Target(
        num_qubits=device.num_qubits, dt=device.dt, qubit_properties=device.qubit_properties
    )
    for name in device.operation_names & {s.noise_name for c in circuits for s in c.steps}:
        places = {s.qubits for c in circuits for s in c.steps if s.noise_name == name}
        properties = {qubits: device[name].get(qubits) for qubits in places}
        used.add_instruction(device.operation_from_name(name), properties, name=name)
    return NoiseModel.from_backend(AerSimulator(target=used), readout_error=False)


def count_noisy_gates(model: NoiseModel, circuits: Sequence[NoisyCircuit]) -> int:
    """How many gates one of the model's errors applies to, in the circuit that has the most."""
    places = {
        (name, qubits)
        for error in model.to_dict()["errors"]
        if error["type"] == "qerror"
        for name in error["operations"]
        for qubits in error.get("gate_qubits", [None])
    }
    return max(
        sum((name, qubits) in places or (name, None) in places for _, qubits, name in circuit.steps)
        for circuit in circuits
    )


def _to_narrow_gates(circuit: QuantumCircuit) -> Iterator[_Step]:
    for gate, qubits, name in _unroll(circuit):
        if len(qubits) > 2:
            for part in _to_narrow_gates(gate.definition):
                yield part._replace(qubits=tuple(qubits[index] for index in part.qubits))
        elif name != "delay":
            yield _Step(gate, qubits, f"{len(qubits)}q")


def _to_model_basis(circuit: QuantumCircuit, model: NoiseModel) -> list[_Step]:
    custom_names = set(model.noise_instructions) - _STANDARD_NAMES

    def custom_name(gate: Operation) -> str | None:
        names = (getattr(gate, "label", None), gate.name)
        return next((name for name in names if name in custom_names), None)

    basis = sorted(_STANDARD_NAMES & {*model.basis_gates, "delay"})
    unrolled = _unroll(circuit, lambda gate: custom_name(gate) is not None)
    steps: list[_Step] = []
    # Translation would lose a gate's label, so gates with noise of their own go round it.
    for name, run in groupby(unrolled, lambda step: custom_name(step.operation)):
        if name:
            steps += [step._replace(noise_name=name) for step in run]
        else:
            stretch = _assemble(run, circuit.num_qubits)
            steps += _unroll(transpile(stretch, basis_gates=basis, optimization_level=0))
    return steps


def _to_device(circuit: QuantumCircuit, logical: Sequence[int], backend: BackendV2) -> NoisyCircuit:
    routed = transpile(
        _assemble(_unroll(circuit), circuit.num_qubits),
        target=backend.target,
        optimization_level=0,
        seed_transpiler=0,
    )
    places = routed.layout.final_index_layout() if routed.layout else range(circuit.num_qubits)
    return NoisyCircuit(list(_unroll(routed)), [places[qubit] for qubit in logical])


def _unroll(
    circuit: QuantumCircuit, keep: Callable[[Operation], bool] = lambda gate: False
) -> Iterator[_Step]:
    """The circuit's standard gates, unitaries and delays, and the gates that `keep` accepts."""
    for is_delay, run in groupby(circuit.data, lambda item: item.name == "delay"):
        if is_delay:
            for item in run:
                yield _Step(item.operation, (circuit.find_bit(item.qubits[0]).index,), "delay")
            continue
        stretch = QuantumCircuit.from_instructions(run, qubits=circuit.qubits)
        for item, qubits in walk(stretch, keep):
            # The simulator took the circuit, so its measurements are final and its resets first.
            if qubits and item.name not in ("measure", "reset"):
                yield _Step(item.operation, qubits, item.name)


def _assemble(steps: Iterator[_Step], n_qubits: int) -> QuantumCircuit:
    circuit = QuantumCircuit(n_qubits)
    for step in steps:
        circuit.append(step.operation, step.qubits, copy=False)
    return circuit
