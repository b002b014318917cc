"""Puts a model's quantum layers on the torch simulator, each in the form that its adapter gives."""

import logging
from typing import TypeVar, cast

from torch import nn

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.layers.discovery import find_nested_layers, replace_module
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

logger = logging.getLogger(__name__)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def accelerate(
    module: ModuleT,
    *,
    ignore_noise: bool = False,
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> ModuleT:
    """Replace each `TorchConnector` in `module` with one that runs on the torch simulator.

    Parameters, `state_dict` keys, outputs and gradients stay the same, in the limit of infinitely
    many shots. If one layer is refused, none is replaced.

    Args:
        module: A model, which is changed in place, or a bare connector.
        ignore_noise: Simulate the ideal circuit even if the primitive has a noise model or runs
            on hardware.
        method: The way to simulate, "kernel" or "stages". By default the faster one.
        memory_budget: The bytes that simulating one layer may hold at a time.

    Returns:
        `module`, or the new connector if `module` is one.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"accelerate takes a torch module, but received {type(module).__name__}. "
            "For a Qiskit network, call accelerate(TorchConnector(network))."
        )
    forms, engine = {}, Engine(memory_budget, method)
    for layer in find_nested_layers(module):
        try:
            if (form := layer.accelerated(engine)) is None:
                continue
            if (device := layer.noise().device) and not ignore_noise:
                raise UnsupportedCircuitError(
                    f"{device}, and the simulator is ideal. To train on the ideal circuit, call "
                    "accelerate(model, ignore_noise=True)."
                )
        except NotMeasurableError as error:
            raise type(error)(f"Cannot accelerate layer {layer.name!r}. {error}") from None
        forms[layer] = form
    if not forms:
        logger.warning("accelerate found no TorchConnector in %s.", type(module).__name__)
    if any(layer.noise().is_sampled for layer in forms):
        logger.warning(
            "accelerate computes the infinite-shot limit: the primitive's sampling noise is gone."
        )
    for fault in {layer.misreading() for layer in forms} - {None}:
        logger.warning("accelerate gives the circuit's own outputs. %s.", fault)
    for layer, form in forms.items():
        module = cast(ModuleT, replace_module(module, layer.module, form))
    return module
