"""Puts a model's quantum layers on the torch simulator, each in the form that its adapter gives."""

import logging
from dataclasses import replace
from typing import Literal, TypeVar, cast

import torch
from torch import nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.discovery import find_nested_layers, replace_module
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.output_noise import Noise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

logger = logging.getLogger(__name__)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def accelerate(
    module: ModuleT,
    noise: Noise = None,
    shots: int | Literal["own"] | None = None,
    *,
    seed: int | None = None,
    trajectories: int | None = None,
    ignore_noise: bool = False,
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> ModuleT:
    """Replace each `TorchConnector` in `module` with one that runs on the torch simulator.

    Parameters, `state_dict` keys, outputs and gradients stay the same, in the limit of infinitely
    many shots. If one layer is refused, none is replaced.

    Args:
        module: A model, which is changed in place, or a bare connector.
        noise: An Aer `NoiseModel`, or a backend, whose calibration is read but which gets no job.
            By default each layer keeps the noise that it has.
        shots: Sample the outputs and the gradients as so many shots for each circuit would, or
            with "own" as the layer's primitive does. By default they are exact.
        seed: Of the samples. By default the one that torch was last given.
        trajectories: Sample the noise, with so many pure states for each row. By default that is
            done only beyond 11 qubits, with 32.
        ignore_noise: Simulate the ideal circuit even if the primitive has a noise model or runs
            on hardware.
        method: The way to simulate, such as "kernel" or "stages". By default the fastest.
        memory_budget: The bytes that simulating one layer may hold at a time.

    Returns:
        `module`, or the new connector if `module` is one.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"accelerate takes a torch module, but received {type(module).__name__}. "
            "For a Qiskit network, call accelerate(TorchConnector(network))."
        )
    forms, asked = {}, Engine(memory_budget, method, noise, shots, ignore_noise, trajectories)
    seed = torch.initial_seed() if seed is None else seed
    require_count(seed, "seed")
    for stream, layer in enumerate(find_nested_layers(module)):
        may_sample = shots or noise is not None or (layer.noise().device and not ignore_noise)
        engine = replace(asked, draws=Draws(int(seed), stream) if may_sample else None)
        try:
            if (form := layer.accelerated(engine)) is None:
                continue
        except NotMeasurableError as error:
            raise type(error)(f"Cannot accelerate layer {layer.name!r}. {error}") from None
        forms[layer] = form
    if not forms:
        logger.warning("accelerate found no TorchConnector in %s.", type(module).__name__)
    if not shots and any(
        f is not layer.module and layer.noise().is_sampled for layer, f in forms.items()
    ):
        logger.warning(
            "accelerate computes the infinite-shot limit: the primitive's sampling noise is gone. "
            'To keep it, pass shots="own".'
        )
    for fault in {layer.misreading() for layer in forms} - {None}:
        logger.warning("accelerate gives the circuit's own outputs. %s.", fault)
    for layer, form in forms.items():
        module = cast(ModuleT, replace_module(module, layer.module, form))
    return module
