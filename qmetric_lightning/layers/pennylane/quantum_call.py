"""One call of a QNode: the tensors that go in, and all else that may decide its gates."""

import inspect
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.parameter_roles import INPUT_NAME
from qmetric_lightning.layers.pennylane.reach import PLAIN
from qmetric_lightning.layers.pennylane.surroundings import Surroundings

WEIGHT_NAME = re.compile(r".*(weight|param|theta).*|w[\d_]*", re.IGNORECASE)
_IN_PLACE = re.compile(r"(__i)?(add|sub|mul|(true)?div|pow)__?")
_MOST_GUESSES = 64


@dataclass(frozen=True)
class Roles:
    """Which of a call's tensors, by index, are inputs and weights. Any other is a constant."""

    inputs: Sequence[int]
    weights: Sequence[int]
    axes: Mapping[int, int] = field(default_factory=dict)
    """For each input that holds a batch, the dimension that counts the rows."""

    def rows(self, tensors: Sequence[Tensor]) -> Tensor:
        """The inputs, `(rows, n_in)`."""
        parts = []
        for index in self.inputs:
            part, axis = tensors[index], self.axes.get(index)
            if axis is None:
                part = part.reshape(1, -1)
            elif axis or part.ndim != 2:
                part = part.movedim(axis, 0).unsqueeze(-1).flatten(1)
            parts.append(part)
        if len(parts) < 2:
            return parts[0] if parts else self.flat_weights(tensors).new_zeros(1, 0)
        rows = max(map(len, parts))
        return torch.cat([part.expand(rows, -1) for part in parts], 1)

    def flat_weights(self, tensors: Sequence[Tensor]) -> Tensor:
        parts = [tensors[index].flatten() for index in self.weights]
        return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.zeros(0)])


class QuantumCall:
    """Calls with equal `key` run one circuit, whatever the values of their `tensors`.

    Args:
        earlier: The call before, whose surroundings are quicker to check than to find again.
        is_fresh: See `Surroundings`.
    """

    def __init__(
        self,
        qnode: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        earlier: "QuantumCall | None" = None,
        is_fresh: bool = False,
    ) -> None:
        self.qnode, self.args, self.kwargs, self.is_fresh = qnode, args, kwargs, is_fresh
        self.tensors: list[Tensor] = []
        """The real arrays among the arguments, and then the surroundings' variables."""
        roots, parts = [qnode], [len(args), *kwargs]
        self._note((*args, *kwargs.values()), parts, roots)
        known = earlier and earlier.surroundings
        is_same = known and len(roots) == len(known.roots) and all(map(is_, roots, known.roots))
        self.surroundings: Surroundings = (
            known if known and is_same and known.hold() else Surroundings(roots, is_fresh)
        )
        self._arguments = len(self.tensors)
        for _, tensor, _ in self.surroundings.variables:
            self.tensors.append(tensor)
            parts.append(tensor.shape)
        self.form: Hashable = tuple(parts)
        """The tensors' shapes and the plain arguments."""
        self.key = self.form, self.surroundings

    def _note(self, values: Any, parts: list[Any], roots: list[Any]) -> None:
        for value in values:
            if _is_variable(value):
                self.tensors.append(value if isinstance(value, Tensor) else torch.tensor(value))
                parts.append(value.shape)
            elif isinstance(value, PLAIN):
                parts.append((type(value), value))
            elif type(value) in (list, tuple, dict):
                is_dict = type(value) is dict
                parts.append((type(value), len(value), *(value if is_dict else ())))
                self._note(value.values() if is_dict else value, parts, roots)
            else:
                roots.append(value)
                parts.append(None)

    def again(self) -> "QuantumCall":
        """The same call in today's surroundings."""
        return QuantumCall(self.qnode, self.args, self.kwargs, self, self.is_fresh)

    @cached_property
    def labels(self) -> list[str]:
        """A different name for each tensor."""
        labels: list[str] = []
        names = list(inspect.signature(self.qnode.func).parameters) or ["argument"]
        names += names[-1:] * len(self.args)
        for name, value in (*zip(names, self.args, strict=False), *self.kwargs.items()):
            _replace_variables(value, lambda _, name=name: labels.append(name))  # type: ignore[misc]
        labels += [name for name, _, _ in self.surroundings.variables]
        return [f"{n}_{at}" if labels.count(n) > 1 else n for at, n in enumerate(labels)]

    def can_replace(self, index: int) -> bool:
        """Whether `record` can run the function on another value of this tensor."""
        outer = index - self._arguments
        return outer < 0 or self.surroundings.variables[outer][2] is not None

    @contextmanager
    def on_the_side(self) -> Iterator[None]:
        """A context for `record`, which the user's own run cannot notice."""
        device = self.tensors[0].device.type if self.tensors else "cpu"
        autocast = torch.autocast(
            device if torch.amp.is_autocast_available(device) else "cpu", None, False
        )
        with torch.inference_mode(False), torch.no_grad(), autocast, self.surroundings.kept():
            yield

    def record(self, tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        """The function's tape for these tensors, and the measurements as it returns them."""
        qml, variables = sys.modules["pennylane"], self.surroundings.variables
        # The function gets copies, because it may change its arguments in place.
        copies = (tensor.clone() for tensor in tensors)
        args, kwargs = _replace_variables(
            (tuple(self.args), dict(self.kwargs)), lambda _: next(copies)
        )
        cells = [(cell, old, new) for (_, old, cell), new in zip(variables, copies, strict=True)]
        cells = [entry for entry in cells if entry[0] is not None]
        is_numpy = any(type(value) is np.ndarray for value in (*self.args, *self.kwargs.values()))
        numbers = _AsInNumPy() if is_numpy else nullcontext()
        try:
            for cell, _, new in cells:
                cell.cell_contents = new  # type: ignore[union-attr]
            with qml.queuing.AnnotatedQueue() as queue, numbers:
                returned = self.qnode.func(*args, **kwargs)
        finally:
            for cell, old, _ in cells:
                cell.cell_contents = old  # type: ignore[union-attr]
        tape = qml.tape.QuantumScript.from_queue(queue)
        if any(isinstance(operation, qml.ops.MidMeasure) for operation in tape.operations):
            (tape,), _ = qml.defer_measurements(tape)
        return tape, returned

    def batch_axes(self) -> dict[int, int]:
        """As `Roles.axes`: the fewest tensors that give a larger batch if they get another row."""
        try:
            rows = self._batch_size({})
        except Exception as error:  # the user's function may raise anything
            raise NotMeasurableError(f"it raised {type(error).__name__}: {error}") from error
        if rows is None:
            return {}
        choices = [
            [None, *(axis for axis, size in enumerate(tensor.shape) if size == rows)]
            if self.can_replace(index)
            else [None]
            for index, tensor in enumerate(self.tensors)
        ]
        guesses = [
            {index: axis for index, axis in enumerate(choice) if axis is not None}
            for choice in islice(product(*choices), 1, _MOST_GUESSES**2)
        ]
        for axes in sorted(guesses, key=lambda axes: (len(axes), *axes))[:_MOST_GUESSES]:
            with suppress(Exception):  # a wrong guess may make the function raise anything
                if self._batch_size(axes) == rows + 1:
                    return axes
        raise NotMeasurableError("its gates get a batch that is no dimension of an argument")

    def guess_roles(self) -> Roles:
        """Inputs are the batched tensors; with none, those named so, or the first that may be."""
        everything, labels = range(len(self.tensors)), self.labels
        axes = self.batch_axes()
        free = [i for i in everything if self.can_replace(i) and not parameter_of(self.tensors[i])]
        inputs = (
            list(axes)
            or [index for index in free if INPUT_NAME.fullmatch(labels[index])]
            or [index for index in free if not WEIGHT_NAME.fullmatch(labels[index])][:1]
        )
        return Roles(inputs, [index for index in everything if index not in inputs], axes)

    def _batch_size(self, grown: Mapping[int, int]) -> int | None:
        with self.on_the_side(), isolated_rng():
            tensors = [
                torch.cat([t, t.narrow(grown[i], 0, 1)], grown[i]) if i in grown else t
                for i, t in enumerate(self.tensors)
            ]
            return self.record(tensors)[0].batch_size


class _AsInNumPy(TorchFunctionMode):
    """NumPy's single numbers never change, so `angle *= 2` must not reach the gates before it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _IN_PLACE.fullmatch(func.__name__) and not args[0].ndim:
            args = args[0].clone(), *args[1:]
        result = func(*args, **(kwargs or {}))
        if func.__name__ == "unbind" and args[0].ndim == 1:  # as in a loop over an array
            return tuple(number.clone() for number in result)
        return result.clone() if func.__name__ == "__getitem__" and not result.ndim else result


def parameter_of(tensor: Tensor) -> list[nn.Parameter]:
    """The parameter that `tensor` is, or is a reshaped or sliced view of; or none."""
    return [each for each in (tensor, tensor._base) if isinstance(each, nn.Parameter)][:1]


def _is_variable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return type(value) is np.ndarray and value.dtype in (np.float32, np.float64)


def _replace_variables(value: Any, replace: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _replace_variables(part, replace) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replace_variables(part, replace) for part in value)
    return replace(value) if _is_variable(value) else value
