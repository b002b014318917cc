"""Reads the gradient that each optimizer step consumes: accumulated, unscaled, not yet clipped."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.recording.loop import Loop

Reading = tuple[Tensor, tuple[int, ...]]
"""All parameters' gradients, flat, and the indices of those that were consumed; the others are
zeros. With a gradient scaler one more element follows: 1 if it skipped the step, else 0."""


class GradientReader:
    """Copies the gradients after every backward pass, and keeps those that a step then uses."""

    def __init__(self, loop: Loop, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self._loop = loop
        device = parameters[0].device
        self._zeros = [torch.zeros(p.numel(), device=device) for p in parameters]
        self._one = torch.ones(1, device=device)
        self._owned: dict[tuple[Optimizer, int], list[int]] = {}
        self._latest: dict[int, Tensor] = {}
        self._latest_scale: Tensor | None = None
        self._consumed: dict[int, Tensor] = {}
        self._consumed_scale: Tensor | None = None
        self._last_step = -1
        self._readings: list[Reading] = []
        self._manual = loop.is_manual
        self._hooks: dict[int, RemovableHandle] = {}

    def after_backward(self) -> None:
        # With accumulation only the last copy of a window is used, and DDP has averaged that one.
        # A toggled optimizer's parameters keep theirs through another's backward pass.
        self._latest |= {
            index: _flat_copy(gradient)
            for index, parameter in enumerate(self._parameters)
            if (gradient := parameter.grad) is not None and parameter.requires_grad
        }
        self._latest_scale = self._scale()
        if self._manual:
            # A plain `loss.backward()` calls no hook of Lightning's, and would leave a stale copy.
            for index in self._latest.keys() - self._hooks.keys():
                register = self._parameters[index].register_post_accumulate_grad_hook
                self._hooks[index] = register(partial(self._forget, index))

    def before_step(self, optimizer: Optimizer, step: int) -> None:
        taken = {
            index: self._latest.pop(index)
            for index in self._owned_by(optimizer)
            if index in self._latest
            and (self._parameters[index].grad is not None or self._has_overflowed())
        }
        # LBFGS comes here once for each evaluation of its closure. The first is the step's.
        if not taken or step == self._last_step:
            return
        self._last_step = step
        # Optimizers that share out the quantum parameters make one step together.
        if not self._consumed.keys().isdisjoint(taken):
            self._close_step()
        if self._latest_scale is None:  # a plain loop's scaler shows only at its first step
            self._latest_scale = self._scale()
        if self._latest_scale is not None:
            taken = {index: gradient / self._latest_scale for index, gradient in taken.items()}
        self._consumed |= taken
        self._consumed_scale = self._latest_scale

    def end_batch(self) -> list[Reading]:
        """The batch's steps: usually one, none while accumulating."""
        self._close_step()
        readings, self._readings = self._readings, []
        return readings

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def _forget(self, index: int, parameter: Tensor) -> None:
        self._latest.pop(index, None)

    def _close_step(self) -> None:
        if not self._consumed:
            return
        parts = [self._consumed.get(index, zeros) for index, zeros in enumerate(self._zeros)]
        if self._consumed_scale is not None and (scale := self._scale()) is not None:
            # The scaler lowers its scale after it skips a step, whichever gradient overflowed.
            parts.append((scale < self._consumed_scale).float())
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        self._readings.append((flat, tuple(self._consumed)))
        self._consumed = {}

    def _has_overflowed(self) -> bool:
        """A plain loop reports a skipped step only after its gradient has been cleared."""
        scale = self._scale()
        return (
            scale is not None
            and self._latest_scale is not None
            and bool(scale < self._latest_scale)
        )

    def _scale(self) -> Tensor | None:
        # `get_scale()` would wait for the device.
        return None if self._loop.scaler is None else self._loop.scaler.scale(self._one)

    def _owned_by(self, optimizer: Optimizer) -> list[int]:
        # Fine-tuning adds parameter groups in the middle of a run.
        key = (optimizer, len(optimizer.param_groups))
        if key not in self._owned:
            held = optimized_ids([optimizer])
            self._owned[key] = [i for i, p in enumerate(self._parameters) if id(p) in held]
        return self._owned[key]


def _flat_copy(gradient: Tensor) -> Tensor:
    # This runs at every step, where each operation that is not needed shows.
    if gradient.is_sparse or gradient.is_complex():
        raise NotMeasurableError("The gradient is sparse or complex, as no circuit's angles are.")
    copy = (gradient.detach() if gradient.requires_grad else gradient).clone()
    return copy if copy.ndim == 1 else copy.flatten()


def optimized_ids(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ids of all parameters that the optimizers update."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}
