"""Turns whatever a user holds into a `LayerCircuit`, without running a device."""

import inspect
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from qiskit import QuantumCircuit
from qiskit_machine_learning.neural_networks import NeuralNetwork
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.layer import offers_circuit
from qmetric_lightning.layers.parameter_roles import assign_roles
from qmetric_lightning.layers.pennylane.bare_qnode import BareQNodeLayer
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall
from qmetric_lightning.layers.pennylane.torch_layer import PennyLaneLayer
from qmetric_lightning.layers.qiskit.fitted_estimator import fitted_weights, is_estimator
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


def as_quantum_circuit(source: Any, example: Any = ()) -> QuantumCircuit:
    """The gates of `layer_circuit(source, *example)`. A lone example need not be in a tuple."""
    if isinstance(source, QuantumCircuit):
        return source
    return layer_circuit(source, *example_arguments(example)).circuit


def example_arguments(example: Any) -> tuple[Any, ...]:
    return example if isinstance(example, tuple) else (example,)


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
        return describe_network(source.neural_network), fitted_weights(source)
    if isinstance(source, nn.Module):
        return _of_module(source, example)
    if callable(source) and "pennylane" in sys.modules:
        return _of_quantum_function(source, example)
    raise TypeError(
        "circuit must be a QuantumCircuit, a Qiskit network or connector, or a PennyLane QNode, "
        f"quantum function or TorchLayer; got {type(source).__name__}. The functions on tensors "
        "are in qmetric_lightning.functional."
    )


def _of_module(module: nn.Module, example: tuple[Any, ...]) -> tuple[LayerCircuit, Tensor]:
    layers = find_quantum_layers(module)
    if len(layers) != 1:
        raise ValueError(
            f"{type(module).__name__} has {len(layers)} quantum layers "
            f"{[layer.name for layer in layers]}. Pass exactly one."
        )
    (layer,) = layers
    if isinstance(layer, PennyLaneLayer) and not example and not offers_circuit(layer.module):
        raise TypeError("A TorchLayer does not say how many inputs it takes. Pass example=(x,).")
    if isinstance(layer, BareQNodeLayer):
        raise ValueError(
            f"{type(module).__name__} calls the QNode {layer.name!r} itself. Pass that QNode, with "
            "example arguments."
        )
    rows = layer.rows([_real(example[0])], {}) if example else None
    return layer.describe(rows), layer.weights()


def _of_quantum_function(function: Any, example: tuple[Any, ...]) -> tuple[LayerCircuit, Tensor]:
    from qmetric_lightning.layers.pennylane.tape_reader import read_call

    qml = sys.modules["pennylane"]
    try:
        inspect.signature(function.func if isinstance(function, qml.QNode) else function).bind(
            *example
        )
    except TypeError as error:
        raise TypeError(
            "A PennyLane circuit needs example arguments, which give the shapes of its inputs and "
            f"weights, as in example=(x, weights): {error}."
        ) from None
    if not isinstance(function, qml.QNode):
        function = qml.QNode(function, qml.device("default.qubit", seed=0))
    call = QuantumCall(function, [_as_variable(value) for value in example], {})
    try:
        roles = call.guess_roles()
        circuit = read_call(call, roles, any_readout=True).circuit
    except NotMeasurableError as error:
        raise NotMeasurableError(f"The PennyLane circuit cannot be read: {error}.") from None
    return circuit, roles.flat_weights(call.tensors).detach()


def _as_variable(value: Any) -> Any:
    """Floats, and arrays and lists of them, stand for any values. All else is a setting."""
    if isinstance(value, float | list | np.ndarray):
        with suppress(ValueError, RuntimeError):  # a ragged list, or one of tensors
            if (array := np.array(value)).dtype.kind == "f":
                return array.astype(float)
    return value


def _real(value: Any) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor if tensor.is_floating_point() else tensor.float()
