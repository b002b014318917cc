"""Turns whatever a user holds into a `LayerCircuit`, without running a device."""

from typing import Any

import torch
from qiskit import QuantumCircuit
from qiskit_machine_learning.neural_networks import NeuralNetwork
from torch import Tensor, nn

from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.parameter_roles import assign_roles
from qmetric_lightning.layers.qiskit.fitted_estimator import is_estimator
from qmetric_lightning.layers.qiskit.networks import describe_network
from qmetric_lightning.simulator import logical_qubits


def layer_circuit(source: Any, *example: Any) -> LayerCircuit:
    """The circuit of `source`, which may be accelerated.

    Args:
        source: A Qiskit circuit, network, connector or estimator; a PennyLane `TorchLayer`, QNode
            or quantum function; or a model with one quantum layer.
        example: For PennyLane, arguments to call it with, whose shapes it needs.
    """
    return circuit_and_weights(source, *example)[0]


def circuit_and_weights(source: Any, *example: Any) -> tuple[LayerCircuit, Tensor | None]:
    """As `layer_circuit`, and the present value of each weight if `source` has any."""
    if isinstance(source, LayerCircuit):
        return source, None
    if isinstance(source, QuantumCircuit):
        roles, readout = assign_roles(source), Outcomes(logical_qubits(source))
        return LayerCircuit(source, roles.inputs, roles.weights, readout), None
    if isinstance(source, NeuralNetwork):
        return describe_network(source), None
    if is_estimator(source):
        weights = None if source._fit_result is None else torch.tensor(source.weights)
        return describe_network(source.neural_network), weights
    if isinstance(source, nn.Module):
        return _of_module(source, example)
    raise TypeError(
        "circuit must be a QuantumCircuit, a Qiskit network or connector, or a PennyLane QNode, "
        f"quantum function or TorchLayer; got {type(source).__name__}."
    )


def _of_module(module: nn.Module, example: tuple[Any, ...]) -> tuple[LayerCircuit, Tensor]:
    layers = find_quantum_layers(module)
    if len(layers) != 1:
        raise ValueError(
            f"{type(module).__name__} has {len(layers)} quantum layers "
            f"{[layer.name for layer in layers]}. Pass exactly one."
        )
    (layer,) = layers
    rows = layer.rows([torch.as_tensor(example[0])], {}) if example else None
    return layer.describe(rows), layer.weights()
