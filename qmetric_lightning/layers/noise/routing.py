"""Puts a circuit on a device's qubits and couplings, as Qiskit's default transpilation does.

Parameters may be unbound, so that one routing serves all rows.
"""

from collections.abc import Iterable, Iterator, Sequence

from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.transpiler import CouplingMap, InstructionProperties, Target, TranspilerError

from qmetric_lightning.layers.noise.gate_noise import GateNoise, has_error
from qmetric_lightning.layers.noise.placed_gates import (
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


def route(
    circuit: QuantumCircuit, device: Target, seed: int
) -> tuple[list[PlacedGate], dict[int, int]]:
    """The transpiled circuit's gates, and where the circuit's qubits end up."""
    logical, gates = logical_qubits(circuit), list(unroll(circuit))
    used = sorted(working_qubits(gates).union(logical))
    if len(used) < circuit.num_qubits or circuit.layout is not None:
        # It was made for another device, whose idle qubits and schedule mean nothing here.
        index = {qubit: at for at, qubit in enumerate(used)}
        gates = [gate for gate in gates if gate.noise_name != "delay"]
        circuit = assemble(moved(gates, index), len(used))
    elif circuit.num_clbits:  # routing may move a qubit after it is measured
        circuit = circuit.remove_final_measurements(inplace=False)
    try:
        routed = transpile(circuit, target=device, seed_transpiler=seed)
        gates = list(unroll(routed))
    except TranspilerError:  # Qiskit cannot turn a cx round on a device that mixes it with ecr
        routed = transpile(circuit, target=_with_cx_both_ways(device), seed_transpiler=seed)
        gates = list(_with_cx_turned(unroll(routed), device))
    places = routed.layout.final_index_layout() if routed.layout else range(circuit.num_qubits)
    return gates, dict(zip(used, places, strict=True))


def _with_cx_both_ways(device: Target) -> Target:
    both = Target(num_qubits=device.num_qubits, dt=device.dt)
    for name in device.operation_names & STANDARD_GATES.keys():
        places = dict(device[name])
        back = {at[::-1]: each for at, each in places.items() if at and name == "cx"}
        both.add_instruction(device.operation_from_name(name), back | places, name=name)
    return both


def _with_cx_turned(gates: Iterable[PlacedGate], device: Target) -> Iterator[PlacedGate]:
    turned = QuantumCircuit(2)
    turned.h([0, 1])
    turned.cx(1, 0)
    turned.h([0, 1])
    basis = sorted(device.operation_names & STANDARD_GATES.keys())
    steps = list(unroll(transpile(turned, basis_gates=basis, optimization_level=0)))
    for gate in gates:
        is_wrong = gate.noise_name == "cx" and not device.instruction_supported("cx", gate.qubits)
        yield from moved(steps, gate.qubits) if is_wrong else [gate]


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
