"""Holds a model's forward calls back from the watchers, until it is clear what they were for.

A loop may train in evaluation mode, validate with gradients on, or draw a plot in between. Only
what follows a call tells which: a backward pass, or the user's word.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.recording.forward_tap import divert, has_listeners, tell

# Past these the oldest calls are forgotten, which bounds the memory held.
_MOST_VALUES, _MOST_PASSES = 2**25, 2**14


@dataclass
class ForwardPass:
    """A call that the user's loop made, and all calls within it."""

    module: nn.Module
    has_gradients: bool
    is_training_mode: bool
    source: Any
    """The first argument itself, not a copy."""
    calls: list[tuple[nn.Module, Sequence[Any], Mapping[str, Any], Any]] = field(
        default_factory=list
    )
    """Each module with copies of its arguments and its output, the outermost last."""
    values: int = 0
    live_arguments: list[Any] | None = None
    """The arguments themselves, if the listeners heard the pass as it ran."""

    @property
    def inputs(self) -> list[Tensor]:
        _, args, kwargs, _ = self.calls[-1]
        arguments = self.live_arguments or (*args, *kwargs.values())
        return [each for each in arguments if isinstance(each, Tensor)]


class HeldCalls:
    """Takes the model's calls until `release`.

    Args:
        before_pass: Called before each outermost call that has gradients. If it gives True, the
            listeners hear that one as it runs.
        after_pass: Called after each outermost call.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Iterable[nn.Module],
        before_pass: Callable[[], bool],
        after_pass: Callable[[], None],
    ) -> None:
        self._layers, self._before_pass, self._after_pass = set(layers), before_pass, after_pass
        # A loop may call the model's parts, and never the model.
        heard = filter(has_listeners, model.modules())
        self._modules = {model, *model.children(), *self._layers, *heard}
        self._passes: deque[ForwardPass] = deque()
        self._with_graph: dict[nn.Module, ForwardPass] = {}
        self._running: ForwardPass | None = None
        self._values = 0
        self.is_muted = False
        for module in self._modules:
            divert(module, self._run)

    def release(self) -> None:
        for module in self._modules:
            divert(module, None)
        self.take()

    @contextmanager
    def muted(self) -> Iterator[None]:
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = was_muted

    def take(self) -> list[ForwardPass]:
        passes = list(self._passes)
        self._passes, self._with_graph, self._values = deque(), {}, 0
        return passes

    def take_trained(self) -> list[ForwardPass]:
        """The passes that a backward pass can be for. If there are any, the rest are dropped."""
        if not any(each.has_gradients for each in self._passes):
            return []
        passes = [each for each in self.take() if each.has_gradients]
        trained = {each.module for each in passes if each.is_training_mode}
        return [each for each in passes if each.is_training_mode or each.module not in trained]

    def take_latest(self) -> list[ForwardPass]:
        """Each module's last pass, for a loop that has no backward pass to tell them apart."""
        return self.take_trained() or list({each.module: each for each in self.take()}.values())

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        running, is_outermost = self._begin(module, args, kwargs)
        try:
            output = forward(*args, **kwargs)
        finally:
            if is_outermost:
                self._running = None
        if running:
            self._hold(running, (module, args, kwargs, output), is_outermost)
        return output

    @torch.compiler.disable
    def _begin(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[ForwardPass | None, bool]:
        # Within a backward pass, activation checkpointing runs a part of the model again.
        if self.is_muted or torch._C._current_graph_task_id() != -1:
            return None, False
        if self._running is not None:
            return self._running, False
        source = args[0] if args else None
        running = ForwardPass(module, torch.is_grad_enabled(), module.training, source)
        if running.has_gradients and self._before_pass():
            running.live_arguments = [*args, *kwargs.values()]
        self._running = running
        return running, True

    @torch.compiler.disable
    def _hold(self, running: ForwardPass, call: tuple[Any, ...], is_outermost: bool) -> None:
        if running.live_arguments is not None:
            tell(*call)
        if not (is_outermost or call[0] in self._layers or has_listeners(call[0])):
            return

        def copy(tensor: Tensor) -> Tensor:
            running.values += tensor.numel()
            return tensor.clone()  # the model may go on to change it in place

        # This runs inside the user's forward pass, which must go on whatever its values are like.
        with suppress(Exception):
            module, args, kwargs, output = call
            args, kwargs = _map_tensors(copy, args), kwargs and _map_tensors(copy, kwargs)
            running.calls.append((module, args, kwargs, _map_tensors(copy, output)))
            if is_outermost:
                self._add(running)
                self._after_pass()

    def _add(self, latest: ForwardPass) -> None:
        # A graph holds all activations, so only each module's latest pass keeps its own.
        if (earlier := self._with_graph.pop(latest.module, None)) is not None:
            earlier.calls, earlier.source = _map_tensors(Tensor.detach, earlier.calls), None
        if latest.has_gradients:
            self._with_graph[latest.module] = latest
        while self._passes and (self._values > _MOST_VALUES or len(self._passes) >= _MOST_PASSES):
            self._values -= self._passes.popleft().values
        self._passes.append(latest)
        self._values += latest.values


def replay(passes: Iterable[ForwardPass]) -> None:
    """Tell the modules' listeners of the calls, as if they were made now."""
    for each in passes:
        for call in each.calls:
            tell(*call)


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([_map_tensors(change, each) for each in value])
    if type(value) is dict:
        return {key: _map_tensors(change, each) for key, each in value.items()}
    return value
