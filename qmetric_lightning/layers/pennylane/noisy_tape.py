"""A PennyLane layer's circuit with its noise in it, for given inputs and weights.

The quantum function runs, and so do the transforms of its QNode and of its device, which may add
the noise. The device itself never does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pennylane as qml
import torch
from qiskit import QuantumCircuit
from qiskit.quantum_info import Kraus
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.output_noise import CircuitPair
from qmetric_lightning.layers.pennylane.operations import Qubits, append_step, decompose
from qmetric_lightning.layers.pennylane.tape_reader import no_random_draws, record_tape


@dataclass(frozen=True)
class NoisyTape:
    """The `Channels` of a `TorchLayer` whose function gets a row shaped like `example`."""

    layer: qml.qnn.TorchLayer
    example: Tensor

    def __call__(self, inputs: Tensor, weights: Tensor) -> CircuitPair:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), no_random_draws():
                written = record_tape(self.layer, self._arguments(inputs, weights))
                return _circuit_pair(self.layer.qnode, written)
        except Exception as error:  # the user's function and transforms may raise anything
            raise NotMeasurableError(
                f"The layer's own noise cannot be read: {str(error).rstrip('.')}. Pass an Aer "
                "NoiseModel or a backend as noise."
            ) from error

    def _arguments(self, inputs: Tensor, weights: Tensor) -> dict[str, Tensor]:
        like = {self.layer.input_arg: self.example, **self.layer.qnode_weights}
        parts = inputs, *weights.split([part.numel() for part in like.values()][1:])
        return {
            name: part.reshape(like[name].shape).to(self.example)
            for name, part in zip(like, parts, strict=True)
        }


def _circuit_pair(qnode: qml.QNode, tape: qml.tape.QuantumScript) -> CircuitPair:
    if tape.batch_size is not None:
        (tape,), _ = qml.transforms.broadcast_expand(tape)
    # One plain measurement: no transform then splits the circuit or turns the state for readout.
    written = tape = tape.copy(measurements=[qml.probs(tape.wires)])
    for transform in (*qnode.compile_pipeline, *qnode.device.preprocess_transforms()):
        if transform.tape_transform is qml.batch_input.tape_transform:
            continue
        args, kwargs = map(_without_readout, transform.args), transform.kwargs.items()
        tapes, _ = transform.tape_transform(
            tape, *args, **{name: _without_readout(value) for name, value in kwargs}
        )
        if len(tapes) != 1:
            raise NotMeasurableError(f"{transform.tape_transform.__name__} runs several circuits")
        (tape,) = tapes
    qubits = {wire: index for index, wire in enumerate(written.wires + tape.wires)}
    gates = [gate for gate in written.operations if not isinstance(gate, qml.operation.Channel)]
    return CircuitPair(_circuit(gates, qubits), _circuit(tape.operations, qubits))


def _without_readout(argument: Any) -> Any:
    if isinstance(argument, qml.NoiseModel):
        return qml.NoiseModel(argument.model_map, **argument.metadata)
    return argument


def _circuit(operations: list[qml.operation.Operator], qubits: Qubits) -> QuantumCircuit:
    circuit = QuantumCircuit(len(qubits))
    for step in decompose(operations):
        operation = step.operation
        if not isinstance(operation, qml.operation.Channel):
            parts = qml.math.unwrap(operation.data)
            append_step(
                circuit, step, [x for part in parts for x in np.ravel(part).tolist()], qubits
            )
            continue
        matrices = [np.asarray(m, complex) for m in qml.math.unwrap(operation.kraus_matrices())]
        # Qiskit rejects single precision's rounding, so the channel is made to keep the trace.
        scales, basis = np.linalg.eigh(sum(m.conj().T @ m for m in matrices))
        channel = Kraus([m @ (basis / np.sqrt(scales)) @ basis.conj().T for m in matrices])
        circuit.append(channel, [qubits[wire] for wire in operation.wires][::-1])
    return circuit
