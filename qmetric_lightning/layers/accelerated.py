"""Runs a `TorchConnector`'s circuit on the torch simulator in place of its primitive."""

import logging
from copy import copy
from math import prod
from typing import Any, TypeVar, cast

import cloudpickle
import torch
from qiskit_machine_learning.connectors import TorchConnector
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.layers.qiskit.networks import describe_network, misreading, readout_state
from qmetric_lightning.layers.qiskit.primitives import network_noise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

logger = logging.getLogger(__name__)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class AcceleratedConnector(TorchConnector):
    """A `TorchConnector` that gives its network's exact outputs without calling its primitive.

    It shares the parameters, and so the `state_dict`, of the connector that it is made from.
    """

    def __init__(
        self, connector: TorchConnector, memory_budget: int = DEFAULT_MEMORY_BUDGET
    ) -> None:
        # TorchConnector's constructor would draw new weights from the global random stream.
        vars(self).update(
            (name, copy(value) if isinstance(value, dict | set) else value)
            for name, value in vars(connector).items()
        )
        self.memory_budget = memory_budget
        self._compile()

    def _compile(self) -> None:
        self._outputs = describe_network(self.neural_network).compile_outputs(self.memory_budget)
        self._readout = readout_state(self.neural_network)

    @torch.compiler.disable  # the simulator has compiled the circuit already
    def forward(self, input_data: Tensor | None = None) -> Tensor:
        """Outputs `(..., *output_shape)` for inputs `(..., num_inputs)`."""
        network, weights = self.neural_network, self.weight
        inputs = weights.new_zeros(0) if input_data is None else input_data
        if inputs.ndim == 0 or inputs.shape[-1] != network.num_inputs:
            raise ValueError(
                f"The quantum layer takes {network.num_inputs} inputs in the last dimension, "
                f"but received shape {tuple(inputs.shape)}."
            )
        if readout_state(network) != self._readout:
            self._compile()
        if inputs.requires_grad and not network.input_gradients:
            inputs = inputs.detach()
        if inputs.dtype != weights.dtype:
            inputs = inputs.to(torch.promote_types(weights.dtype, torch.float32))
        if inputs.ndim == 2:
            outputs = self._outputs(inputs, weights)
        else:
            leading = inputs.shape[:-1]
            outputs = self._outputs(inputs.reshape(prod(leading), network.num_inputs), weights)
            outputs = outputs.reshape(*leading, *outputs.shape[1:])
        if outputs.dtype != weights.dtype:  # half precision, which is simulated in single
            outputs = outputs.to(weights.dtype)
        return outputs.to_sparse() if self.sparse else outputs

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_outputs"], state["_readout"]
        # A SamplerQNN's interpret function is a lambda by default, which pickle refuses.
        state["_neural_network"] = cloudpickle.dumps(self.neural_network)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        network = cloudpickle.loads(state["_neural_network"])
        super().__setstate__({**state, "_neural_network": network})
        self._compile()


def accelerate(
    module: ModuleT, *, ignore_noise: bool = False, memory_budget: int = DEFAULT_MEMORY_BUDGET
) -> ModuleT:
    """Replace each `TorchConnector` in `module` with one that runs on the torch simulator.

    Parameters, `state_dict` keys, outputs and gradients stay the same, in the limit of infinitely
    many shots. If one layer is refused, none is replaced.

    Args:
        module: A model, which is changed in place, or a bare connector.
        ignore_noise: Simulate the ideal circuit even if the primitive has a noise model or runs
            on hardware.
        memory_budget: The bytes that simulating one layer may hold at a time.

    Returns:
        `module`, or the new connector if `module` is one.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"accelerate takes a torch module, but received {type(module).__name__}. "
            "For a Qiskit network, call accelerate(TorchConnector(network))."
        )
    connectors = {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, TorchConnector)
    }
    if not connectors:
        logger.warning("accelerate found no TorchConnector in %s.", type(module).__name__)
    stock = {
        layer: name
        for name, layer in connectors.items()
        if not isinstance(layer, AcceleratedConnector)
    }
    replacements = {
        layer: _replacement(name, layer, ignore_noise, memory_budget)
        for layer, name in stock.items()
    }
    noises = [network_noise(layer.neural_network) for layer in stock]
    if any(noise.precision or noise.shots for noise in noises):
        logger.warning(
            "accelerate computes the infinite-shot limit: the primitive's sampling noise is gone."
        )
    for fault in {misreading(layer.neural_network) for layer in stock} - {None}:
        logger.warning("accelerate gives the circuit's own outputs. SamplerQNN gives %s.", fault)
    if module in replacements:
        return cast(ModuleT, replacements[module])
    for name, layer in connectors.items():
        if layer in replacements:
            module.set_submodule(name, replacements[layer])
    return module


def _replacement(
    name: str, connector: TorchConnector, ignore_noise: bool, memory_budget: int
) -> AcceleratedConnector:
    try:
        if type(connector) is not TorchConnector:
            raise UnsupportedCircuitError(
                f"Replacing it would lose what {type(connector).__name__} adds to TorchConnector. "
                "Hold a plain TorchConnector in your module instead of subclassing it."
            )
        device = network_noise(connector.neural_network).device
        if device and not ignore_noise:
            raise UnsupportedCircuitError(
                f"{device}, and the simulator is ideal. To train on the ideal circuit, call "
                "accelerate(model, ignore_noise=True)."
            )
        return AcceleratedConnector(connector, memory_budget)
    except NotMeasurableError as error:
        layer = f"layer {name!r}" if name else "this layer"
        raise type(error)(f"Cannot accelerate {layer}. {error}") from None
