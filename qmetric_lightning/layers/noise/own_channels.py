"""Finds the places of a PennyLane layer's own channels in its circuit with free parameters.

They can only be read from a circuit with numbers in it. So that is read at two random points: what
is not one of the layer's own gates there is noise, and must be the same at both.
"""

from collections.abc import Iterator

import numpy as np
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Operation
from qiskit.circuit.library import StatePreparation

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.noise.placed_gates import (
    PlacedGate,
    assemble,
    encodes_amplitudes,
    has_parameters,
    unroll,
)
from qmetric_lightning.layers.noise.running_circuit import RunningCircuit
from qmetric_lightning.layers.output_noise import Channels
from qmetric_lightning.simulator.circuit.channel import Channel, transfer_matrix
from qmetric_lightning.simulator.circuit.gates import is_encoding

_TOLERANCE = 1e-4  # the quantum function computes in the model's precision
_REMEDY = "Pass an Aer NoiseModel or a backend as noise, or ignore_noise=True."


def with_own_channels(layer: LayerCircuit, channels: Channels) -> RunningCircuit:
    """The layer's circuit with the channels that it runs under."""
    parameters, generator = [*layer.input_params, *layer.weight_params], torch.Generator()
    free, readings = list(unroll(layer.circuit, _prepares)), []
    for seed in range(2):
        values = 0.1 + 0.8 * torch.rand(len(parameters), generator=generator.manual_seed(seed))
        if encodes_amplitudes(layer.circuit):  # PennyLane may insist on a norm of 1
            values[: len(layer.input_params)] /= values[: len(layer.input_params)].norm()
        inputs, weights = values.double().tensor_split([len(layer.input_params)])
        pair = channels(inputs, weights, measured=True)
        numbers = dict(zip(parameters, values.tolist(), strict=True))
        bound = assemble(free, layer.circuit.num_qubits).assign_parameters(numbers, strict=False)
        readings.append(list(_aligned(pair.noisy, list(unroll(bound, _prepares)), free)))
    if len(readings[0]) != len(readings[1]) or not all(map(_is_same, *readings)):
        raise UnsupportedCircuitError(f"Its noise depends on the inputs or the weights. {_REMEDY}")
    gates = [as_channel(gate) for gate in readings[0]]
    running = RunningCircuit.ideal(assemble(gates, pair.noisy.num_qubits))
    if not channels.readout_error:
        return running
    flips = Channel(np.diag([1, 0, 0, 1 - 2 * channels.readout_error]))
    misreadings = {qubit: [flips] for qubit in running.places}
    return RunningCircuit(running.circuit, running.places, misreadings=misreadings)


def as_channel(gate: PlacedGate) -> PlacedGate:
    """With Qiskit's `kraus` instruction as our own."""
    if gate.noise_name != "kraus":
        return gate
    return gate._replace(operation=Channel(transfer_matrix(gate.operation.params)))


def _prepares(step: Operation) -> bool:
    return is_encoding(step) or isinstance(step, StatePreparation)


def _aligned(
    noisy: QuantumCircuit, bound: list[PlacedGate], free: list[PlacedGate]
) -> Iterator[PlacedGate]:
    found = 0
    for gate in unroll(noisy, lambda step: step.name == "kraus" or _prepares(step)):
        is_own = found < len(bound) and _is_same(gate, bound[found])
        yield free[found] if is_own else gate
        found += is_own
    if found < len(bound):
        raise UnsupportedCircuitError(
            f"Its noise is added to other gates than those that it is written in. {_REMEDY}"
        )


def _is_same(one: PlacedGate, other: PlacedGate) -> bool:
    if is_encoding(other.operation):  # which a circuit with numbers has as a fixed preparation
        return _prepares(one.operation) and one.qubits == other.qubits
    ours, theirs = one.operation.params, other.operation.params
    return one is other or (
        one[1:] == other[1:]
        and not (has_parameters(one.operation) or has_parameters(other.operation))
        and len(ours) == len(theirs)
        and np.allclose(np.array(ours, complex), np.array(theirs, complex), 0, _TOLERANCE)
    )
