"""Finds the QNodes that a module's own code calls, before it has run."""

import sys
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from qmetric_lightning.layers.pennylane.reach import CONTAINERS, Reach, Slot, is_library, package_of

_ENTRIES = ("forward", "__call__", "training_step", "validation_step", "test_step")
_LARGEST_CONTAINER = 256  # a larger one holds data


def qnodes_of(module: nn.Module) -> dict[str, Any]:
    """By the variable that holds each; `{"qnode": None}` if they are made when it is called."""
    if "pennylane" not in sys.modules:
        return {}
    methods = {
        name: method
        for kind in reversed(type(module).__mro__)
        for name, method in vars(kind).items()
        if callable(method) and not is_library(method) and name != "__init__"
    }
    if not methods:
        return {}
    entries = [methods[name] for name in _ENTRIES if name in methods] or list(methods.values())
    search = _Search(module, entries)
    return search.found or ({"qnode": None} if search.makes_one else {})


class _Search(Reach):
    def __init__(self, module: nn.Module, entries: list[Any]) -> None:
        self.found: dict[str, Any] = {}
        self._module, self._qml = module, sys.modules["pennylane"]
        self._sees_maker = False
        self._packages = {package_of(kind.__module__) for kind in type(module).__mro__}
        super().__init__([*entries, module])

    @property
    def makes_one(self) -> bool:
        """Whether the code names PennyLane's class or decorator, but no `TorchLayer`."""
        if "TorchLayer" in self.names:
            return False
        has_library = id(self._qml) in self._seen
        return self._sees_maker or (has_library and bool(self.names & {"QNode", "qnode"}))

    def meet(self, value: Any, label: str, slot: Slot | None) -> bool:
        if isinstance(value, self._qml.QNode):
            if not any(value is known for known in self.found.values()):
                self.found[label + "_" * (label in self.found)] = value
            return False
        self._sees_maker |= value is self._qml.QNode or value is self._qml.qnode
        if isinstance(value, nn.Module):
            return value is self._module  # another is searched in its own right
        if isinstance(value, CONTAINERS):
            return len(value) <= _LARGEST_CONTAINER
        return isinstance(value, FunctionType | MethodType | partial) or self._may_hold_one(value)

    def _may_hold_one(self, value: Any) -> bool:
        """Not if it comes from an installed package that the module has no part in."""
        kind = value if isinstance(value, type) else type(value)
        package = package_of(value.__name__ if isinstance(value, ModuleType) else kind.__module__)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in {*self._packages, "pennylane"} or "-packages" not in file
