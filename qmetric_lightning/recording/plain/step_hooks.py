"""Tells when a backward pass has ended and when an optimizer steps, with no help from the loop."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.autograd import Variable
from torch.optim import Optimizer

_SEARCHED_FRAMES = 12


class StepListener(Protocol):
    def before_backward(self) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def muted(self) -> AbstractContextManager[None]: ...


class StepHooks:
    """Hooks on the parameters and the optimizers, until `remove`."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], listener: StepListener
    ) -> None:
        self._listener = listener
        self._unhooked = list(model.parameters())
        self._handles = [each.register_step_pre_hook(self._on_step) for each in optimizers]
        self.refresh()

    def refresh(self) -> None:
        """Call before each backward pass: a frozen or lazy parameter takes no hook until then."""
        self._has_begun = self._is_queued = False  # a backward pass that raised never ended
        waiting, self._unhooked = self._unhooked, []
        for parameter in waiting:
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                self._handles.append(parameter.register_hook(self._before_grad))
                self._handles.append(parameter.register_post_accumulate_grad_hook(self._on_grad))
            else:
                self._unhooked.append(parameter)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._unhooked = []

    def _before_grad(self, gradient: Tensor) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._listener.before_backward()

    def _on_grad(self, parameter: Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            # As DistributedDataParallel does. Queued twice, ours runs after its averaging.
            queue = Variable._execution_engine.queue_callback
            queue(lambda: queue(self._on_backward_end))

    def _on_backward_end(self) -> None:
        self._has_begun = self._is_queued = False
        self._listener.after_backward()

    def _on_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The first of `args` is the optimizer itself.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrapped(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._wrapped(optimizer, args[1]), *args[2:]), kwargs
        self._listener.before_step(optimizer)
        return None

    def _wrapped(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure's first evaluation is the step's own. LBFGS's others are trial points."""
        is_first = True

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            with nullcontext() if is_first else self._listener.muted():
                loss = closure(*args, **kwargs)
            if is_first:
                is_first = False
                self._listener.before_step(optimizer)
            return loss

        return evaluate


def stepping_scaler() -> GradScaler | None:
    """The scaler whose `step` is running. It leaves no other trace on an optimizer."""
    frame = inspect.currentframe()
    for _ in range(_SEARCHED_FRAMES):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), GradScaler):
            return frame.f_locals["self"]
    return None
