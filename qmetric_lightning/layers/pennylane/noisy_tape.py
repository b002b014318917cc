"""A QNode's circuit with its noise in it, for given inputs and weights.

The quantum function runs, and so do the transforms of its QNode and of its device, which may add
the noise. The device itself never does.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pennylane as qml
from qiskit import QuantumCircuit
from qiskit.quantum_info import Kraus
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.output_noise import CircuitPair, OutputNoise
from qmetric_lightning.layers.pennylane.channels import qnode_noise
from qmetric_lightning.layers.pennylane.operations import Qubits, append_step, decompose
from qmetric_lightning.layers.pennylane.tape_reader import Reading, no_random_draws


@dataclass(frozen=True)
class NoisyTape:
    """The `Channels` of a call that has been read."""

    reading: Reading

    @property
    def readout_error(self) -> float:
        return getattr(self.reading.call.qnode.device, "readout_err", None) or 0.0

    def __call__(self, inputs: Tensor, weights: Tensor, measured: bool = False) -> CircuitPair:
        call = self.reading.call.again()
        try:
            with call.on_the_side(), no_random_draws():
                tape, _ = call.record(self._tensors(inputs, weights))
                return _circuit_pair(call.qnode, tape, self.reading.wires if measured else None)
        except Exception as error:  # the user's function and transforms may raise anything
            raise NotMeasurableError(
                f"The layer's own noise cannot be read: {str(error).rstrip('.')}. Pass an Aer "
                "NoiseModel or a backend as noise."
            ) from error

    def _tensors(self, inputs: Tensor, weights: Tensor) -> list[Tensor]:
        roles, tensors = self.reading.roles, list(self.reading.call.tensors)
        for indices, values in ((roles.inputs, inputs.flatten()), (roles.weights, weights)):
            for index in indices:
                like = tensors[index]
                like = like.narrow(roles.axes[index], 0, 1) if index in roles.axes else like
                part, values = values.tensor_split([like.numel()])
                tensors[index] = part.reshape(like.shape).to(like)
        return tensors


def reading_noise(reading: Reading, qnode: qml.QNode) -> OutputNoise:
    """The QNode's noise, with its channels if it runs on a simulator."""
    noise = qnode_noise(qnode, reading.has_channels)
    return (
        replace(noise, source=NoisyTape(reading))
        if noise.device and not noise.is_hardware
        else noise
    )


def _circuit_pair(qnode: qml.QNode, tape: qml.tape.QuantumScript, wires: Any) -> CircuitPair:
    """With `wires`, they are the qubits in order, and the measurements' channels are kept."""
    if tape.batch_size is not None:
        (tape,), _ = qml.transforms.broadcast_expand(tape)
    # One plain measurement: no transform then splits the circuit or turns the state for readout.
    written = tape = tape if wires else tape.copy(measurements=[qml.probs(tape.wires)])
    for transform in (*qnode.compile_pipeline, *qnode.device.preprocess_transforms()):
        if transform.tape_transform is qml.batch_input.tape_transform:
            continue
        given = (lambda value: value) if wires else _without_readout
        args, kwargs = map(given, transform.args), transform.kwargs.items()
        tapes, _ = transform.tape_transform(
            tape, *args, **{name: given(value) for name, value in kwargs}
        )
        if len(tapes) != 1:
            raise NotMeasurableError(f"{transform.tape_transform.__name__} runs several circuits")
        (tape,) = tapes
    qubits = {
        wire: index
        for index, wire in enumerate(qml.wires.Wires(wires or []) + written.wires + tape.wires)
    }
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
