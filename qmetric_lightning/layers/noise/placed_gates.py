"""A circuit as a flat list of gates, each with its qubits and the name that its noise goes by."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Operation
from qiskit.circuit.library import StatePreparation

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.simulator.circuit.gates import is_encoding
from qmetric_lightning.simulator.circuit.instructions import is_delay, is_gate, walk


class PlacedGate(NamedTuple):
    """A gate, a delay or a channel."""

    operation: Instruction
    qubits: tuple[int, ...]
    noise_name: str


def unroll(
    circuit: QuantumCircuit, keep: Callable[[Operation], bool] = lambda gate: False
) -> Iterator[PlacedGate]:
    """The circuit's standard gates, unitaries and delays, and the gates that `keep` accepts."""
    for are_delays, run in groupby(circuit.data, is_delay):
        if are_delays:
            for item in run:
                yield PlacedGate(item.operation, (circuit.find_bit(item.qubits[0]).index,), "delay")
            continue
        stretch = QuantumCircuit.from_instructions(run, qubits=circuit.qubits)
        for item, qubits in walk(stretch, lambda gate: is_encoding(gate) or keep(gate)):
            if is_encoding(item.operation) and not keep(item.operation):
                yield from moved(unroll(_preparation(item.operation), keep), qubits)
            # The simulator took the circuit, so its measurements are final and its resets first.
            elif qubits and is_gate(item):
                yield PlacedGate(item.operation, qubits, item.name)


def moved(
    gates: Iterable[PlacedGate], places: tuple[int, ...] | dict[int, int]
) -> Iterator[PlacedGate]:
    """The gates with each qubit `i` replaced by `places[i]`."""
    return (gate._replace(qubits=tuple(places[qubit] for qubit in gate.qubits)) for gate in gates)


def assemble(gates: Iterable[PlacedGate], n_qubits: int) -> QuantumCircuit:
    """A circuit of these gates."""
    circuit = QuantumCircuit(n_qubits)
    for gate in gates:
        circuit.append(gate.operation, gate.qubits, copy=False)
    return circuit


def working_qubits(gates: Iterable[PlacedGate]) -> set[int]:
    """The qubits that do more than wait."""
    return {qubit for gate in gates if gate.noise_name != "delay" for qubit in gate.qubits}


def has_parameters(gate: Instruction) -> bool:
    """Qiskit's `is_parameterized` overlooks those of a controlled gate."""
    return any(getattr(value, "parameters", None) for value in gate.params)


def encodes_amplitudes(circuit: QuantumCircuit) -> bool:
    """Whether the circuit's gates themselves, and not only their angles, depend on parameters."""
    return any(is_encoding(item.operation) for item, _ in walk(circuit, is_encoding))


def _preparation(encoding: Instruction) -> QuantumCircuit:
    # The encoding's own definition refuses a vector that was normalised in single precision.
    amplitudes = np.array([complex(amplitude) for amplitude in encoding.params])
    if not amplitudes.any():
        raise NotMeasurableError("A row of inputs is all zeros, so it encodes no state.")
    circuit = QuantumCircuit(encoding.num_qubits)
    circuit.append(StatePreparation(amplitudes / np.linalg.norm(amplitudes)), circuit.qubits)
    return circuit
