"""Listening to a module's forward calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import getitem
from time import perf_counter
from typing import Any

import torch
from torch import nn

Listener = Callable[[Sequence[Any], Mapping[str, Any], Any], None]
"""Takes a call's positional arguments, its keyword arguments and its output. It must not raise."""

Diversion = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a module, its own `forward` and a call's arguments, and returns the call's output."""


class _Tap:
    """Stands in for one module's `forward`. A forward hook would miss `module.forward(x)`."""

    def __init__(self, module: nn.Module) -> None:
        self.original = module.forward
        self.was_patched = "forward" in vars(module)
        self.listeners: list[Listener] = []
        self.seconds = 0.0
        self.diverted: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.diverted:
            return self.diverted(self.original, args, kwargs)
        start = _clock()
        output = self.original(*args, **kwargs)
        self.seconds = _clock() - start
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
    tap = _tap(module)
    if listener not in tap.listeners:
        tap.listeners.append(listener)


def unlisten(module: nn.Module, listener: Listener) -> None:
    """Stop telling `listener`. The last one to go leaves the module as it was."""
    tap = vars(module).get("forward")
    if not isinstance(tap, _Tap) or listener not in tap.listeners:
        return
    tap.listeners.remove(listener)
    _untap(module, tap)


def last_call_seconds(module: nn.Module) -> float:
    """For a listener: how long the call took. 0 if it was diverted or compiled."""
    return vars(module)["forward"].seconds


def _clock() -> float:
    return 0.0 if torch.compiler.is_compiling() else perf_counter()


def has_listeners(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("forward"), "listeners", None))


def divert(module: nn.Module, diversion: Diversion | None) -> None:
    """Let `diversion` run the module's calls, of which listeners then hear only through `tell`."""
    tap = _tap(module)
    tap.diverted = diversion and partial(diversion, module)
    _untap(module, tap)


def tell(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
    """Pass a diverted call on to the module's listeners."""
    if isinstance(tap := vars(module).get("forward"), _Tap):
        tap._tell(args, kwargs, output)


def _tap(module: nn.Module) -> _Tap:
    tap = vars(module).get("forward")
    if not isinstance(tap, _Tap):
        tap = vars(module)["forward"] = _Tap(module)
    return tap


def _untap(module: nn.Module, tap: _Tap) -> None:
    if tap.listeners or tap.diverted:
        return
    if tap.was_patched:
        vars(module)["forward"] = tap.original
    else:
        del vars(module)["forward"]
