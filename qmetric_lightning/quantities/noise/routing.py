"""Puts a circuit on a device's qubits and couplings, as Qiskit's default transpilation does.

Parameters may be unbound, so that one routing serves all rows.
"""

from collections.abc import Sequence

from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.transpiler import CouplingMap, InstructionProperties, Target

from qmetric_lightning.quantities.noise.gate_noise import GateNoise, has_error
from qmetric_lightning.quantities.noise.placed_gates import (
    PlacedGate,
    assemble,
    moved,
    unroll,
    working_qubits,
)
from qmetric_lightning.simulator import logical_qubits

STANDARD_GATES = get_standard_gate_name_mapping()
_ON_ANY_DEVICE = ("delay", "measure", "reset")
# Routing avoids gates that fail more often than this. It does not rank the others: a model's errors
# include relaxation, so that would pick better qubits than transpiling for the device does.
_BROKEN = 0.1


def fits(circuit: QuantumCircuit, device: Target) -> bool:
    """Whether the device runs the circuit as it is."""
    return all(
        item.name == "barrier"
        or device.instruction_supported(
            item.name, tuple(circuit.find_bit(qubit).index for qubit in item.qubits)
        )
        for item in circuit.data
    )


def route(circuit: QuantumCircuit, device: Target, seed: int) -> tuple[list[PlacedGate], list[int]]:
    """The transpiled circuit's gates, and where the user's qubits end up."""
    logical, gates = logical_qubits(circuit), list(unroll(circuit))
    used = sorted(working_qubits(gates).union(logical))
    if len(used) < circuit.num_qubits or circuit.layout is not None:
        # It was made for another device, whose idle qubits and schedule mean nothing here.
        index = {qubit: at for at, qubit in enumerate(used)}
        gates = [gate for gate in gates if gate.noise_name != "delay"]
        circuit, logical = assemble(moved(gates, index), len(used)), [index[q] for q in logical]
    routed = transpile(circuit, target=device, seed_transpiler=seed)
    places = routed.layout.final_index_layout() if routed.layout else range(circuit.num_qubits)
    return list(unroll(routed)), [places[qubit] for qubit in logical]


def implied_device(noise: GateNoise, gates: Sequence[PlacedGate]) -> Target | None:
    """The device that a noise model's couplings describe, if some of the gates lie off them."""
    errors = noise.given_errors
    listed = {(name, qubits) for name, qubits in errors if qubits and name in STANDARD_GATES}
    couplings = {qubits for _, qubits in listed if len(qubits) == 2}
    if not couplings or all(
        len(qubits) == 1 or has_error(errors, name, qubits) for _, qubits, name in gates
    ):
        return None
    coupled = {qubit for pair in couplings for qubit in pair}
    is_calibration = coupled <= {qubits[0] for _, qubits in listed if len(qubits) == 1}
    room = len(CouplingMap(sorted(couplings)).largest_connected_component())
    if room < len(working_qubits(gates)) and not is_calibration:
        return None  # errors for a few pairs, and the others are meant to be ideal

    assert noise.given_model is not None
    device = Target(num_qubits=max(coupled) + 1)
    for name in sorted(STANDARD_GATES.keys() & {*noise.given_model.basis_gates, *_ON_ANY_DEVICE}):
        places = sorted(qubits for at, qubits in listed if at == name)
        if STANDARD_GATES[name].num_qubits == 1:
            places = [(qubit,) for qubit in range(device.num_qubits)]
        if places:
            rates = {at: errors.get((name, at), 0.0) for at in places}
            broken = {at: InstructionProperties(error=r * (r > _BROKEN)) for at, r in rates.items()}
            device.add_instruction(STANDARD_GATES[name], broken)
    return device
