"""A model's loss on one batch as a function of its quantum weights, on a copy."""

import inspect
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.description import CallConvention
from qmetric_lightning.layers.discovery import find_nested_layers
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.layer import component_names, flat_copy
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.progress_bar import progress_bar

Criterion = Callable[[Any, Any], Tensor]


class BatchLoss:
    """The loss on one batch, of a copy that runs on the simulator, in evaluation mode."""

    def __init__(self, module: nn.Module, batch: Any, loss: Criterion | None, budget: int) -> None:
        self._loss, self._seconds, replica = loss, 0.0, Replica(module)
        self._batch = apply_to_collection(batch, Tensor, lambda t: t.detach().cpu().clone())
        replica.model.cpu()
        if loss is None:  # there is no Trainer to log to
            vars(replica.model).update(log=_ignore, log_dict=_ignore)
        for name, reason in replica.simulate(self._run, budget).items():
            wrapper = replica.layers.get(name)  # the user's code around a simulated layer is fine
            if not (wrapper and any(map(find_nested_layers, wrapper.module.children()))):
                raise NotMeasurableError(f"A landscape needs each layer's own circuit. {reason}")
        self._model = replica.model.eval().requires_grad_(False)
        self.parameters: dict[Tensor, None] = {}
        for layer in replica.layers.values():
            if isinstance(layer.module, CircuitModule):
                # Or the weights of a circuit that feeds this one would seem to do nothing.
                layer.module.convention = replace(layer.module.convention, input_gradients=True)
                self.parameters |= {p.requires_grad_(): None for p in layer.parameters()}
        self.start = flat_copy(self.parameters)
        returned = [getattr(m, "convention", None) for m in self._model.modules()]
        self.is_double = self.start.dtype == torch.float64 and not any(
            isinstance(each, CallConvention) and each.dtype == torch.float32 for each in returned
        )
        own: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        self.names = [n for p in self.parameters for n in component_names(own[p], p.shape)]

    def _run(self, model: Any) -> Tensor:
        batch = apply_to_collection(self._batch, Tensor, Tensor.clone)  # a step may change it
        # A step may take derivatives of its own, as a physics-informed one does.
        with torch.enable_grad():
            if self._loss is not None:
                result = self._loss(model(batch[0]), batch[1])
            else:
                takes_index = len(inspect.signature(model.training_step).parameters) > 1
                result = model.training_step(*(batch, 0)[: 1 + takes_index])
        result = result.get("loss") if isinstance(result, dict) else result
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise TypeError(
                "The loss must be a tensor of one number. Return it from training_step, or pass "
                "loss=, a function of the outputs and the targets."
            )
        return result.reshape(())

    @torch.inference_mode(False)
    def __call__(self, offset: Tensor) -> Tensor:
        """The loss with `offset` added to the quantum weights."""
        parts = (self.start + offset).split([p.numel() for p in self.parameters])
        with torch.no_grad():
            for parameter, part in zip(self.parameters, parts, strict=True):
                parameter.copy_(part.view_as(parameter))
        started = time.perf_counter()
        with isolated_rng(0):  # a step that draws gets the same numbers each time
            loss = self._run(self._model)
        self._seconds = time.perf_counter() - started
        return loss

    def progress(self, title: str, total: int, losses_each: int = 1) -> Any:
        """A progress bar, shown if the work will take over a second."""
        return progress_bar(title, total, total * losses_each * self._seconds > 1)

    def derivative(self, value: Tensor, create_graph: bool = False) -> Tensor:
        """Of a number, by the flat quantum weights."""
        if not value.requires_grad:
            return torch.zeros_like(self.start)
        parts = torch.autograd.grad(
            value, list(self.parameters), None, True, create_graph, materialize_grads=True
        )
        return torch.cat([part.flatten() for part in parts])


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
