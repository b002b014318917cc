"""Listening to a module's forward calls."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import nn

Listener = Callable[[Sequence[Any], Mapping[str, Any], Any], None]
"""Takes a call's positional arguments, its keyword arguments and its output. It must not raise."""


class _Tap:
    """Stands in for one module's `forward`. A forward hook would miss `module.forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.original = module.forward
        self.was_patched = "forward" in vars(module)
        self.listeners: list[Listener] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.original(*args, **kwargs)
        self._tell(args, kwargs, output)
        return output

    @torch.compiler.disable
    def _tell(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        for listener in tuple(self.listeners):
            listener(args, kwargs, output)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle of the model gets its own plain `forward`, and nothing of ours.
        return getitem, ((self.original,), 0)


def listen(module: nn.Module, listener: Listener) -> None:
    """Tell `listener` of each of the module's forward calls, until `unlisten`."""
    tap = vars(module).get("forward")
    if not isinstance(tap, _Tap):
        tap = vars(module)["forward"] = _Tap(module)
    if listener not in tap.listeners:
        tap.listeners.append(listener)


def unlisten(module: nn.Module, listener: Listener) -> None:
    """Stop telling `listener`. The last one to go leaves the module as it was."""
    tap = vars(module).get("forward")
    if not isinstance(tap, _Tap) or listener not in tap.listeners:
        return
    tap.listeners.remove(listener)
    if tap.listeners:
        return
    if tap.was_patched:
        vars(module)["forward"] = tap.original
    else:
        del vars(module)["forward"]
