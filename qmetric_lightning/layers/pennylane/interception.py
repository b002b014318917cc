"""Sees the calls that a torch module makes to a QNode, wherever the QNode is kept or made.

A QNode may be a global that several models share, or live for one call only. So `QNode.__call__`
is replaced while a module is listened to or has a route, and the stack tells whose call it is.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn

_ROUTE = "_qnode_route"


class CallListener(Protocol):
    def listens_to(self, module: nn.Module) -> bool: ...

    def before_call(
        self, qnode: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_fresh: bool
    ) -> Callable[[Any], None] | None:
        """May give a function that takes the call's results. Neither may raise."""


class Route:
    """Answers a module's calls in the QNodes' place. It is copied and pickled with the module."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer
        _ROUTES.add(self)
        _switch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, (None,), {"answer": self.answer}


_ROUTES: WeakSet[Route] = WeakSet()
_LISTENERS: WeakSet[CallListener] = WeakSet()
_stock_call: Any = None


def set_route(module: nn.Module, answer: Callable[..., Any]) -> None:
    """Let `answer(qnode, args, kwargs, is_fresh)` give the results of the module's QNodes."""
    vars(module)[_ROUTE] = Route(answer)


def remove_route(module: nn.Module) -> None:
    _ROUTES.discard(vars(module).pop(_ROUTE))
    _switch()


def route_of(module: nn.Module) -> Any:
    """What `set_route` was given, or None."""
    return getattr(vars(module).get(_ROUTE), "answer", None)


def start_listening(listener: CallListener) -> None:
    _LISTENERS.add(listener)
    _switch()


def stop_listening(listener: CallListener) -> None:
    _LISTENERS.discard(listener)
    _switch()


def _switch() -> None:
    """Intercept while there is a route or a listener. The last to go leaves PennyLane as it was."""
    global _stock_call
    if bool(_ROUTES or _LISTENERS) != bool(_stock_call):
        from pennylane import QNode

        if _stock_call:
            QNode.__call__, _stock_call = _stock_call, None
        else:
            QNode.__call__, _stock_call = _call, QNode.__call__


def _call(qnode: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_call)(qnode, *args, **kwargs)
    stock_call = _stock_call or type(qnode).__call__
    answer, listeners, is_fresh = _caller(qnode)
    told = [listener.before_call(qnode, args, kwargs, is_fresh) for listener in listeners]
    results = (
        answer(qnode, args, kwargs, is_fresh) if answer else stock_call(qnode, *args, **kwargs)
    )
    for tell in filter(None, told):
        tell(results)
    return results


def _caller(qnode: Any) -> tuple[Any, list[CallListener], bool]:
    """The nearest calling module's route and listeners, and whether the call made the function."""
    everyone = list(_LISTENERS) if _LISTENERS else []
    code = getattr(qnode.func, "__closure__", None) and qnode.func.__code__
    frame: Any = sys._getframe(2)
    listeners: list[CallListener] = []
    answer, is_fresh, is_inside = None, False, True
    while frame and not (answer and (listeners or not everyone)):
        if code and is_inside:
            is_fresh |= id(code) in map(id, frame.f_code.co_consts)
        if frame.f_code.co_argcount:
            module = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(module, nn.Module):
                if isinstance(module, sys.modules["pennylane"].qnn.TorchLayer):
                    break  # a layer in its own right
                is_inside = is_inside and frame.f_code.co_name != "_call_impl"
                answer = answer or route_of(module)
                listeners = listeners or [each for each in everyone if each.listens_to(module)]
        frame = frame.f_back
    return answer, listeners, is_fresh and bool(answer or listeners)
