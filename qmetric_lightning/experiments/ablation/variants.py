"""The four variants. Each changes one simulated layer in place, and yields its caveats."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from qmetric_lightning.experiments.ablation.classical_layers import (
    SURROGATE_FREQUENCIES,
    fourier_surrogate,
    matched_network,
)
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.edits import entangling_gates, without_entanglement
from qmetric_lightning.layers.layer import flat_copy
from qmetric_lightning.quantities.frequencies import AllowedFrequencies


class Traffic(NamedTuple):
    """What passes through a layer before training."""

    inputs: Tensor
    """(rows, inputs), of training rows."""
    shape: torch.Size
    """That of one row's outputs."""


def circuits_of(model: nn.Module) -> dict[str, CircuitModule]:
    """The model's simulated layers, by name."""
    return {n: module for n, module in model.named_modules() if isinstance(module, CircuitModule)}


def trainable_weights(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def traffic_of(bench: Workbench, model: LightningModule) -> dict[str, Traffic]:
    """For each layer that the training step calls. This uses `model` up."""
    seen: dict[str, list[Traffic]] = {}

    def tapped(name: str, exact: Outputs) -> Outputs:
        def outputs(inputs: Tensor | None, weights: Tensor | None) -> Tensor:
            assert inputs is not None
            result = exact(inputs, weights)
            seen.setdefault(name, []).append(Traffic(inputs.detach(), result.shape[1:]))
            return result

        return outputs

    for name, layer in circuits_of(model).items():
        layer.use_outputs(tapped(name, layer.quantum_circuit().compile_outputs()))
    bench.predict(model, "train")
    return {
        name: Traffic(torch.cat([call.inputs for call in calls]), calls[0].shape)
        for name, calls in seen.items()
    }


def no_entanglement(layer: CircuitModule, traffic: Traffic, seed: int) -> Iterator[str]:
    before = layer.quantum_circuit()
    after = without_entanglement(before)
    if entangling_gates(after):
        yield "The amplitude encoding stays, and its states can be entangled."
    lost = set(before.circuit.parameters) - set(after.circuit.parameters)
    for kind, own in (("weights", before.weight_params), ("inputs", before.input_params)):
        if count := len(lost.intersection(own)):
            yield f"With the entangling gates go {count} of the circuit's {len(own)} {kind}."
    layer.set_circuit(after)


def frozen_circuit(layer: CircuitModule, traffic: Traffic, seed: int) -> Iterator[str]:
    for weight in layer.parameters():
        if weight.requires_grad:  # the others are part of the design
            weight.requires_grad_(False).uniform_(-math.pi, math.pi)
    yield from ()


def classical(layer: CircuitModule, traffic: Traffic, seed: int) -> Iterator[str]:
    wanted = trainable_weights(layer)
    dense = (traffic.inputs.shape[1] + 1) * traffic.shape.numel()
    outputs, weights = matched_network(layer.quantum_circuit(), *traffic, wanted or dense)
    if not wanted:
        yield "The circuit has no trainable weights, so the classical layer is fixed and random."
    elif abs(len(weights) - wanted) > max(wanted / 4, 1):
        yield f"The classical layer has {len(weights)} weights for the circuit's {wanted}."
    _substitute(layer, outputs, weights, trains=wanted > 0)


def surrogate(layer: CircuitModule, traffic: Traffic, seed: int) -> Iterator[str]:
    circuit = layer.quantum_circuit()
    allowed = AllowedFrequencies(circuit, flat_copy(layer.parameters()))
    outputs, weights, is_sampled = fourier_surrogate(circuit, allowed, traffic.shape, seed)
    if is_sampled:
        yield (
            f"The surrogate has a sample of at most {SURROGATE_FREQUENCIES} frequencies, so a "
            "larger one may do better."
        )
    if allowed.trainable:
        yield "The circuit trains its frequencies, and the surrogate keeps those of the start."
    _substitute(layer, outputs, weights, trains=True)


def _substitute(layer: CircuitModule, outputs: Outputs, weights: Tensor, trains: bool) -> None:
    """The new weights take the old ones' names, by which the user's optimizer may ask for them."""
    old = dict(layer.named_parameters(remove_duplicate=False)) or {"weight": nn.Parameter()}
    distinct = list(dict.fromkeys(old.values()))
    parts = zip(distinct, weights.tensor_split(len(distinct)), strict=True)
    new = {weight: nn.Parameter(part.to(weight, copy=True), trains) for weight, part in parts}
    layer.use_outputs(outputs)
    for name, weight in old.items():
        layer.register_parameter(name, new[weight])


VARIANTS: dict[str, Callable[[CircuitModule, Traffic, int], Iterator[str]]] = {
    variant.__name__: variant for variant in (no_entanglement, frozen_circuit, classical, surrogate)
}
