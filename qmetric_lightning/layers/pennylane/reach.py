"""Finds the Python values that a function can reach, from its code and without running it."""

import dis
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

MISSING = object()
PLAIN = bool, int, float, complex, str, bytes, range, type(None), np.generic, torch.dtype
CONTAINERS = list, tuple, set, frozenset, deque, dict

# Their functions are taken to depend on their arguments alone, and are not looked into.
_LIBRARIES = {
    *("abc", "argparse", "autograd", "autoray", "builtins", "cmath", "collections", "contextlib"),
    *("copy", "dataclasses", "enum", "functools", "itertools", "lightning", "logging", "math"),
    *("networkx", "numpy", "operator", "pathlib", "pennylane", "pytorch_lightning"),
    *("qiskit", "qmetric_lightning", "scipy", "torch", "types", "typing", "warnings"),
}
# What Python or a library reads of an object, although the function's code does not name it.
_IMPLIED = {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__next__", "_adj"}
_OF_TORCH = {"_parameters", "_buffers", "_modules", "training"}
_LISTS_ATTRIBUTES = {
    *("getattr", "vars", "__dict__", "state_dict", "get_buffer", "get_parameter", "get_submodule"),
    *("buffers", "children", "modules", "parameters"),
    *("named_buffers", "named_children", "named_modules", "named_parameters"),
}
# Any other property of a library may have effects, such as waiting for other processes.
_HARMLESS_PROPERTIES = {"current_epoch", "device", "dtype", "global_step", "hparams"}
_OUTSIDE = {
    *("Generator", "RandomState", "default_rng", "eval", "exec", "globals", "input", "open"),
    *("is_grad_enabled", "is_inference_mode_enabled", "requires_grad"),
}
_MOST_VALUES = 20_000


class Slot(NamedTuple):
    """A place that holds a value."""

    get: Callable[[Any, Any, Any], Any]
    holder: Any
    name: str
    value: Any


def _cell_value(cell: CellType, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


class Reach:
    """Follows closures, defaults, the globals and attributes that the code names, and calls.

    Attributes:
        slots: Each variable and attribute on the way.
        names: The globals and attributes that the code names.
        unseen: Something reached whose state cannot be seen, such as the clock.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.slots: list[Slot] = []
        self.names: set[str] = set()
        self.unseen: str | None = None
        self._seen: dict[int, tuple[int, Any]] = {}  # numbered; holding an object keeps its id
        self._objects: list[tuple[Any, set[str]]] = []
        for root in roots:
            self.visit(root, "argument", None)
        # A function found late may name an attribute of an object found early.
        known = None
        while known != (known := len(self.names) + len(self._objects)):
            for owner, done in self._objects:
                with self._carefully(type(owner).__name__):
                    self._visit_attributes(owner, done)

    def meet(self, value: Any, label: str, slot: Slot | None) -> bool:
        """Called for each value, each time. Returns whether to look inside it."""
        raise NotImplementedError

    def visit(self, value: Any, label: str, slot: Slot | None) -> None:
        if len(self._seen) > _MOST_VALUES:
            self.unseen = f"more than {_MOST_VALUES} Python objects"
            return
        with self._carefully(label):
            if self.meet(value, label, slot) and id(value) not in self._seen:
                self._seen[id(value)] = len(self._seen), value
                self._look_inside(value, label)

    @contextmanager
    def _carefully(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # looking at a foreign object may raise anything
            self.unseen = label

    def follow(self, get: Any, holder: Any, name: str) -> None:
        slot = Slot(get, holder, name, get(holder, name, MISSING))
        self.slots.append(slot)
        self.visit(slot.value, name, slot)

    def _look_inside(self, value: Any, label: str) -> None:
        if isinstance(value, CONTAINERS):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                self.visit(part, f"{label}_{key}", None)
            if type(value) in CONTAINERS:
                return
        if isinstance(value, MethodType):
            self.visit(value.__func__, label, None)
        if isinstance(value, MethodType | BuiltinFunctionType):
            self.visit(value.__self__, label, None)
        elif isinstance(value, partial):
            self.visit((value.func, value.args, value.keywords), label, None)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif not isinstance(value, (*PLAIN, Tensor, np.ndarray)):
            self._visit_object(value, label)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if package_of(function.__globals__.get("__name__")) not in _LIBRARIES:
            variables, names, imports = _names_in(code)
            self.names |= names
            if outside := _OUTSIDE & names:
                self.unseen = min(outside)
            for name in variables:
                if name in function.__globals__:
                    self.follow(dict.get, function.__globals__, name)
            for name in imports:
                self.visit(sys.modules.get(name), name, None)
            self.slots.append(Slot(getattr, function, "__code__", code))  # a notebook reloads it
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.follow(getattr, function, name)
        elif "<locals>" not in code.co_qualname:  # else it may wrap a function of the user's
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.follow(_cell_value, cell, name)

    def _visit_object(self, value: Any, label: str) -> None:
        kind = value if isinstance(value, type) else type(value)
        package = package_of(value.__name__ if isinstance(value, ModuleType) else kind.__module__)
        if hasattr(type(value), "__next__") or isinstance(value, _GENERATORS):
            self.unseen = f"{label}, a {kind.__name__}"
        elif package in sys.stdlib_module_names and package not in _LIBRARIES:
            self.unseen = f"the module {package}"
        elif package not in _LIBRARIES or not isinstance(value, ModuleType | type):
            self.visit(inspect.getattr_static(value, "__wrapped__", None), label, None)
            self._objects.append((value, set()))

    def _visit_attributes(self, owner: Any, done: set[str]) -> None:
        own = getattr(owner, "__dict__", {})
        registered = [
            *own.get("_parameters", ()),
            *own.get("_buffers", ()),
            *own.get("_modules", ()),
        ]
        wanted = self.names | _IMPLIED | ({"__init__"} if isinstance(owner, type) else set())
        is_torch_own = isinstance(owner, nn.Module) and is_library(type(owner))
        if is_torch_own or self.names & _LISTS_ATTRIBUTES:
            wanted |= {name for name in own if name[0] != "_"} | _OF_TORCH
        if isinstance(owner, nn.Module) and self._calls_forward(owner):
            wanted.add("forward")
        new = sorted(wanted - done)
        done.update(new)
        for name in new:
            found = inspect.getattr_static(owner, name, MISSING)
            if isinstance(found, property | cached_property) and not isinstance(owner, type):
                self._visit_property(owner, name, found)
            elif name in registered or (found is not MISSING and name not in vars(object)):
                if name in own or not is_library(found) or not callable(found):
                    self.follow(getattr, owner, name)
                elif isinstance(found, FunctionType) and not isinstance(owner, nn.Module | type):
                    # A library's method, such as a scheduler's, reads its object's state.
                    for read in sorted((own.keys() & found.__code__.co_names) - done):
                        done.add(read)
                        self.follow(getattr, owner, read)
            elif name == "__init__":
                self.visit(found, name, None)

    def _calls_forward(self, module: nn.Module) -> bool:
        """Whether it was reached as a layer, and not as the `self` of a method."""
        return any(slot.value is module and slot.name != "self" for slot in self.slots)

    def _visit_property(self, owner: Any, name: str, found: Any) -> None:
        getter = found.fget if isinstance(found, property) else found.func
        if not is_library(getter):
            self.visit(getter, name, None)
        elif name in _HARMLESS_PROPERTIES:
            self.follow(getattr, owner, name)
        elif isinstance(owner, nn.Module):
            self.unseen = name


_GENERATORS = np.random.Generator, np.random.RandomState, torch.Generator


def is_library(value: Any) -> bool:
    """Whether a function or class belongs to Python, torch, PennyLane or the like."""
    return package_of(getattr(value, "__module__", type(value).__module__)) in _LIBRARIES


def package_of(module: str | None) -> str:
    package = (module or "builtins").partition(".")[0]
    return package if package == "__main__" else package.lstrip("_")


@lru_cache(1024)
def _names_in(code: CodeType) -> tuple[list[str], set[str], list[str]]:
    """The globals, all names, and the imports of some code and the functions within it."""
    steps = list(dis.get_instructions(code))
    variables = [step.argval for step in steps if step.opname.endswith("_GLOBAL")]
    imports = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more = _names_in(inner)
            variables, names, imports = variables + more[0], names | more[1], imports + more[2]
        elif isinstance(inner, str) and names & {"getattr", "hasattr"}:
            names.add(inner)
    return list(dict.fromkeys(variables)), names, imports
