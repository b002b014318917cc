"""The channels that an Aer `NoiseModel` puts after a gate, by Aer's own rules.

Aer has no public way to look an error up. Its attributes are read with no default, so that a test
fails when one goes away.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import PTM
from qiskit_aer.noise import NoiseModel

from qmetric_lightning.layers.noise.placed_gates import PlacedGate, assemble
from qmetric_lightning.simulator.circuit.channel import Channel, transfer_matrix


class ModelChannels:
    """Converts each of the model's errors once."""

    def __init__(self, model: NoiseModel) -> None:
        self._model: Any = model
        self._known: dict[int, tuple[Any, Channel]] = {}

    def after(self, gate: PlacedGate) -> Iterator[PlacedGate]:
        """An error on these very qubits replaces that on all qubits."""
        model, name, errors = self._model, gate.noise_name, []
        if name == "delay" and (passes := model._pass_manager()):
            relaxed = passes.run(assemble([gate], gate.qubits[0] + 1))
            errors += [each.operation._quantum_error for each in relaxed if each.name != "delay"]
        everywhere = model._default_quantum_errors.get(name)
        errors.append(model._local_quantum_errors.get(name, {}).get(gate.qubits, everywhere))
        for error in errors:
            if error is not None and error.num_qubits <= len(gate.qubits):
                if id(error) not in self._known:
                    self._known[id(error)] = error, Channel(_transfer(error))
                yield PlacedGate(self._known[id(error)][1], gate.qubits[: error.num_qubits], "")

    def misreading(self, qubit: int) -> Channel | None:
        """The readout error, as a channel that measures and then flips the bit."""
        model = self._model
        error = model._local_readout_errors.get((qubit,), model._default_readout_error)
        return (
            None
            if error is None
            else bit_flips(error.probabilities[0][1], error.probabilities[1][0])
        )


def bit_flips(up: float, down: float) -> Channel:
    """A measurement that reads 0 as 1 with probability `up`, and 1 as 0 with `down`."""
    transfer = np.diag([1, 0, 0, 1 - up - down]).astype(float)
    transfer[3, 0] = down - up
    return Channel(transfer)


def _transfer(error: Any) -> Any:
    """Many times quicker than `to_quantumchannel`, since an error's circuits share their steps."""
    error = error.to_quantum_error() if hasattr(error, "to_quantum_error") else error
    return sum(map(np.multiply, error.probabilities, map(_of_circuit, error.circuits)))


def _of_circuit(circuit: QuantumCircuit) -> np.ndarray:
    n = circuit.num_qubits
    total = np.eye(4**n).reshape([4] * n + [-1])
    for step in circuit.data:
        if step.name in ("kraus", "unitary"):
            matrix = transfer_matrix(step.operation.params)
        elif step.name in ("id", "x", "y", "z", "pauli", "reset"):
            matrix = _of_plain_step(step.name, len(step.qubits), *step.operation.params)
        else:
            matrix = PTM(step.operation).data.real
        axes = [n - 1 - circuit.find_bit(qubit).index for qubit in reversed(step.qubits)]
        front = np.moveaxis(total, axes, range(len(axes)))
        moved = (matrix @ front.reshape(len(matrix), -1)).reshape(front.shape)
        total = np.moveaxis(moved, range(len(axes)), axes)
    return total.reshape(4**n, 4**n)


@lru_cache(maxsize=512)
def _of_plain_step(name: str, width: int, *label: str) -> np.ndarray:
    circuit = QuantumCircuit(width)
    getattr(circuit, name)(*label, range(width))
    return PTM(circuit).data.real
