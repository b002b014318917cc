"""The circuit and the weights at which a one-call measurement takes what the user holds."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import Values, as_real
from qmetric_lightning.layers.any_circuit import circuit_and_weights, example_arguments
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.pennylane.torch_layer import is_torch_layer

_USUAL_WIRES = 16


def read_circuit(source: Any, example: Any) -> tuple[LayerCircuit, Tensor | None, list[str]]:
    """The circuit, its present weights, and a sentence for what had to be guessed."""
    arguments = example_arguments(example)
    layers = [*filter(is_torch_layer, source.modules())] if isinstance(source, nn.Module) else []
    if len(layers) == 1 and not arguments:
        # A TorchLayer does not say how many inputs it takes. Most take one for each wire.
        wires = len(getattr(layers[0], "qnode").device.wires or range(_USUAL_WIRES))  # noqa: B009
        for width in (*range(wires, 0, -1), *range(wires + 1, 4 * wires + 1)):
            with suppress(NotMeasurableError):
                layer, weights = circuit_and_weights(source, torch.zeros(1, width))
                if layer.input_params[-1] in layer.circuit.parameters:
                    guess = (
                        f"The layer was taken to have {width} inputs; example= can say otherwise."
                    )
                    return layer, weights, [guess]
        arguments = (torch.zeros(1, wires),)  # to give the reason
    return *circuit_and_weights(source, *arguments), []


def is_more_than_its_circuit(source: Any) -> bool:
    """Whether it is a module whose own code or layers stand around a circuit."""
    layers = find_quantum_layers(source) if isinstance(source, nn.Module) else []
    return any(layer.module is not source or layer.overrides_forward for layer in layers)


def flat_weights(layer: LayerCircuit, weights: Values | None) -> Tensor:
    """One float64 value for each of the layer's `weight_params`, on the CPU."""
    flat = torch.zeros(0) if weights is None else as_real(weights, "weights").flatten()
    if len(flat) != len(layer.weight_params) or not flat.isfinite().all():
        raise ValueError(
            f"The circuit has {len(layer.weight_params)} weights, and there are "
            f"{int(flat.isfinite().sum())} finite values for them. Pass weights= with one for each."
        )
    return flat.double().cpu()
