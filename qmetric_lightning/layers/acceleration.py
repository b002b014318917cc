"""Puts quantum layers on the torch simulator, each in the form that its adapter gives."""

import dis
import logging
import sys
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from itertools import count
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
from qiskit_machine_learning.neural_networks import NeuralNetwork
from torch import nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.discovery import find_bare_qnodes, find_nested_layers, replace_module
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.output_noise import Noise, OutputNoise
from qmetric_lightning.layers.pennylane.channels import qnode_noise
from qmetric_lightning.layers.pennylane.qnode_layer import QNodeLayer
from qmetric_lightning.layers.qiskit.accelerated_network import accelerated_network
from qmetric_lightning.layers.qiskit.fitted_estimator import is_estimator
from qmetric_lightning.layers.qiskit.networks import misreading
from qmetric_lightning.layers.qiskit.primitives import network_noise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

logger = logging.getLogger(__name__)

T = TypeVar("T")
_EngineFor = Callable[[OutputNoise], Engine]
"""Gives the next layer, which has this noise of its own, an engine with its own random numbers."""


def accelerate(
    module: T,
    noise: Noise = None,
    shots: int | Literal["own"] | None = None,
    *,
    seed: int | None = None,
    trajectories: int | None = None,
    ignore_noise: bool = False,
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> T:
    """Run the quantum layers of `module` on the torch simulator.

    Parameters, `state_dict` keys, outputs and gradients stay the same, in the limit of infinitely
    many shots. If one layer is refused, none is replaced.

    Args:
        module: A torch model or a Qiskit estimator such as `VQC`, which is changed in place. Or a
            bare `TorchConnector`, `EstimatorQNN`, `SamplerQNN`, `TorchLayer` or QNode.
        noise: An Aer `NoiseModel`, or a backend, whose calibration is read but which gets no job.
            By default each layer keeps the noise that it has.
        shots: Sample the outputs and the gradients as so many shots for each circuit would, or
            with "own" as the layer's primitive does. By default they are exact.
        seed: Of the samples. By default from torch's last seed and the module's weights.
        trajectories: Sample the noise, with so many pure states for each row. By default that is
            done only beyond 11 qubits, with 32.
        ignore_noise: Simulate the ideal circuit even if the primitive has a noise model or runs
            on hardware.
        method: The way to simulate, such as "kernel" or "stages". By default the fastest.
        memory_budget: The bytes that simulating one layer may hold at a time.

    Returns:
        The model or estimator; for anything bare, its accelerated twin.
    """
    asked = Engine(memory_budget, method, noise, shots, ignore_noise, trajectories)
    streams, first_stream = count(), cache(lambda: _first_stream(module) if seed is None else 0)
    first = torch.initial_seed() if seed is None else seed
    require_count(first, "seed")

    def engine_for(own: OutputNoise) -> Engine:
        stream = next(streams)
        if not (shots or noise is not None or (own.device and not ignore_noise)):
            return asked
        return replace(asked, draws=Draws(int(first), first_stream() + stream))

    result = _accelerated(module, engine_for, keeps_shots=bool(shots))
    if result is not module and _drops_result(sys._getframe(1)):
        logger.warning(
            "accelerate leaves a bare %s as it is, and its result is not used. Assign it: "
            "layer = accelerate(layer).",
            type(module).__name__,
        )
    return result


def _first_stream(target: Any) -> int:
    """From the weights, so that layers which are accelerated one by one get noise of their own."""
    weights = target.parameters() if isinstance(target, nn.Module) else ()
    known = (each for each in weights if not (nn.parameter.is_lazy(each) or each.is_meta))
    return zlib.crc32(str([each.detach().flatten()[:8].tolist() for each in known]).encode())


def _accelerated(target: Any, engine_for: _EngineFor, keeps_shots: bool) -> Any:
    if isinstance(target, nn.Module):
        return _accelerated_model(target, engine_for, keeps_shots)
    if is_estimator(target):
        target._neural_network = _accelerated(target.neural_network, engine_for, keeps_shots)
        return target
    if isinstance(target, NeuralNetwork):
        own, fault = network_noise(target), misreading(target)
        network = accelerated_network(target, engine_for(own))
        _say_differences(
            own.is_sampled and not keeps_shots, [fault and f"SamplerQNN gives {fault}"]
        )
        return network
    if "pennylane" in sys.modules and isinstance(target, sys.modules["pennylane"].QNode):
        from qmetric_lightning.layers.pennylane.accelerated_qnode import AcceleratedQNode

        return AcceleratedQNode(target, engine_for(qnode_noise(target)))
    raise TypeError(
        "accelerate takes a torch module, a Qiskit network, classifier or regressor, or a "
        f"PennyLane QNode, but received {type(target).__name__}."
    )


def _accelerated_model(model: nn.Module, engine_for: _EngineFor, keeps_shots: bool) -> nn.Module:
    forms = {}
    for layer in find_nested_layers(model):
        try:
            if (form := layer.accelerated(engine_for(layer.noise()))) is not None:
                forms[layer] = form
        except NotMeasurableError as error:
            raise type(error)(f"Cannot accelerate layer {layer.name!r}. {error}") from None
    callers = {layer.owner: layer for layer in find_bare_qnodes(model)}
    if not forms and not callers:
        logger.warning(
            "accelerate found no TorchConnector, TorchLayer or QNode in %s.", type(model).__name__
        )
    # A QNode's simulator speaks for itself, when it is first called.
    changed = [e for e, f in forms.items() if f is not e.module and not isinstance(e, QNodeLayer)]
    loses_shots = not keeps_shots and any(layer.noise().is_sampled for layer in changed)
    _say_differences(loses_shots, [layer.misreading() for layer in forms])
    for bare in callers.values():
        bare.accelerate_owner(engine_for(bare.noise()))
    for layer, form in forms.items():
        model = replace_module(model, layer.module, form)
    return model


def _say_differences(loses_shots: bool, faults: Iterable[str | None]) -> None:
    if loses_shots:
        logger.warning(
            "accelerate computes the infinite-shot limit: the primitive's sampling noise is gone. "
            'To keep it, pass shots="own".'
        )
    for fault in set(faults) - {None}:
        logger.warning("accelerate gives the circuit's own outputs. %s.", fault)


def _drops_result(caller: FrameType) -> bool:
    """Whether the call is a statement of its own, in a script or in a notebook."""
    later = (step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti)
    return next(later).opname in ("POP_TOP", "PRINT_EXPR", "CALL_INTRINSIC_1")
