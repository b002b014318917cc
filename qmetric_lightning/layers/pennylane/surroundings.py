"""The Python state that a quantum function's gates may depend on, and whether it has changed."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qmetric_lightning.layers.pennylane.channels import transform_names
from qmetric_lightning.layers.pennylane.reach import CONTAINERS, MISSING, PLAIN, Reach, Slot


class Surroundings(Reach):
    """Equal surroundings give equal gates, for equal values of the arguments and `variables`.

    Args:
        roots: A QNode, and those of its arguments that are neither numbers nor real tensors.
        is_fresh: Whether its function is made anew for each call, around that call's tensors.

    Attributes:
        variables: The tensors that are reached and may take any value, each with its name and
            with the closure's cell through which another can be put in its place.
    """

    def __init__(self, roots: Sequence[Any], is_fresh: bool = False) -> None:
        self.roots = roots
        self.variables: list[tuple[str, Tensor, CellType | None]] = []
        cells = getattr(roots[0].func, "__closure__", None) if is_fresh else None
        self._fresh_cells = set(map(id, cells or ()))
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._key: list[Any] = []
        super().__init__(roots)
        self._hash = hash(tuple(self._key))
        self._sizes = [(vars(o), len(vars(o))) for o, _ in self._objects if hasattr(o, "__dict__")]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Surroundings) and self._key == other._key

    def hold(self) -> bool:
        """Whether all is as it was. This runs at every call of an accelerated layer."""
        for get, holder, name, value in self.slots:
            now = get(holder, name, MISSING)
            if now is not value and not (type(now) is MethodType and now == value):
                return False
        for attributes, size in self._sizes:
            if len(attributes) != size:
                return False
        return all(_is_unchanged(*pair) for pair in self._contents.values())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the function does to its surroundings, such as counting its calls."""
        try:
            yield
        finally:
            for get, holder, name, value in self.slots:
                if get(holder, name, MISSING) is not value and not isinstance(value, MethodType):
                    _put(holder, name, value)
            for now, before in self._contents.values():
                if not _is_unchanged(now, before):
                    _refill(now, before)

    def meet(self, value: Any, label: str, slot: Slot | None) -> bool:
        qml, note = sys.modules["pennylane"], self._key.append
        if known := self._seen.get(id(value)):
            note(known[0])  # Its contents are not noted again, so this must say whose they are.
        if isinstance(value, (*PLAIN, torch.device)):
            note((label, type(value), value))
        elif isinstance(value, Tensor | np.ndarray):
            self._meet_array(value, label, slot.holder if slot else None)
        elif isinstance(value, qml.QNode):
            note((value.shots, *sorted(transform_names(value))))
            for name in ("func", "device"):
                self.follow(getattr, value, name)
            self.slots.append(Slot(getattr, value, "shots", value.shots))
        elif isinstance(value, qml.devices.Device):
            note((type(value), value.name, value.wires, getattr(value, "readout_err", None)))
        elif isinstance(value, qml.operation.Operator):
            note(value.hash)
            self.visit(value.data, label, None)
        elif isinstance(value, CONTAINERS):
            note((type(value), len(value), *(value if isinstance(value, dict) else ())))
            if not isinstance(value, tuple | frozenset):
                self._contents[id(value)] = value, copy(value)
            return True
        else:
            function = value.__func__ if isinstance(value, MethodType) else value
            note((label, function.__code__ if isinstance(function, FunctionType) else id(function)))
            return True
        return False

    def _meet_array(self, value: Any, label: str, holder: Any) -> None:
        is_fresh = id(holder) in self._fresh_cells
        if is_real_tensor(value) and (
            is_fresh or value.requires_grad or isinstance(value, nn.Parameter)
        ):
            known = [id(tensor) for _, tensor, _ in self.variables]
            if id(value) not in known:
                self.variables.append((label, value, holder if is_fresh else None))
            self._key.append(([*known, id(value)].index(id(value)), value.shape))
        else:
            if isinstance(value, Tensor):  # it may be made to train later
                self.slots.append(Slot(getattr, value, "requires_grad", value.requires_grad))
            numbers = _numbers(value).copy()
            self._contents[id(value)] = value, numbers
            self._key.append((numbers.shape, numbers.dtype, numbers.tobytes()))


def is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _numbers(value: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _is_unchanged(now: Any, before: Any) -> bool:
    if isinstance(before, np.ndarray):
        return _numbers(now).tobytes() == before.tobytes()
    if isinstance(now, dict) and not all(map(is_, now.values(), before.values())):
        return False
    return len(now) == len(before) and all(map(is_, now, before))


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = value
    elif type(holder) is dict:
        holder[name] = value
    else:
        with suppress(AttributeError):  # a property
            setattr(holder, name, value)


def _refill(now: Any, before: Any) -> None:
    if isinstance(now, Tensor):
        now.data.copy_(torch.from_numpy(before))
    elif isinstance(now, np.ndarray):
        now[...] = before
    else:
        now.clear()
        (now.update if isinstance(now, dict | set) else now.extend)(before)
