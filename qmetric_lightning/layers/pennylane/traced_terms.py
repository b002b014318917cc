"""The terms that a trace records, and their translation into Qiskit parameter expressions."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from qiskit.circuit import ParameterExpression
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError

Value: TypeAlias = ParameterExpression | complex


def _sigmoid(x: Value) -> Value:
    return 1 / (1 + np.exp(-x))


def detached(x: Value) -> Value:
    """The same value, through which torch passes no gradient."""
    return x


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("add", "radd"), operator.add),
    **dict.fromkeys(("mul", "multiply", "rmul"), operator.mul),
    **dict.fromkeys(("sub", "subtract"), operator.sub),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), operator.truediv),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda x, y: y / x),
    **dict.fromkeys(("neg", "negative"), operator.neg),
    **dict.fromkeys(("abs", "absolute"), abs),
    **dict.fromkeys(("acos", "arccos"), np.arccos),
    **dict.fromkeys(("asin", "arcsin"), np.arcsin),
    **dict.fromkeys(("atan", "arctan"), np.arctan),
    "cos": np.cos,
    "deg2rad": lambda x: x * (math.pi / 180),
    "exp": np.exp,
    "log": np.log,
    "log1p": lambda x: np.log(1 + x),
    "pow": operator.pow,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: (x + abs(x)) / 2,
    "rpow": lambda x, y: y**x,
    "rsub": lambda x, y: y - x,
    "sigmoid": _sigmoid,
    "sin": np.sin,
    "sqrt": lambda x: x**0.5,
    "square": lambda x: x * x,
    "tan": np.tan,
    "tanh": lambda x: 2 * _sigmoid(2 * x) - 1,
}
"""Torch's functions that a parameter expression can hold, by name without underscores."""


class TracedTerms:
    """A numbered list of terms: each a symbol, a number, or a function of earlier terms.

    Expressions are built only for the terms that reach a gate. Most never do, and the norm that
    each amplitude is divided by would make their total size quadratic.
    """

    def __init__(self) -> None:
        # Term 0 is the number 0, so that padding a shadow with zeros means what it should.
        self._terms: list[tuple[Any, Sequence[int]]] = [(0.0, ())]
        self._values: dict[int, Value] = {}
        self.uses_detached = False
        """Whether a term that was asked for comes from a `detached` one."""

    def leaves(self, values: Sequence[Value]) -> Tensor:
        """New terms for symbols or numbers."""
        return self._extend([(value, ()) for value in values])

    def unknown(self, shape: Sequence[int], source: str) -> Tensor:
        """A shadow whose elements have no expression, because they come from `source`."""
        return self._extend([(source, ())]).repeat(math.prod(shape)).reshape(tuple(shape))

    def apply(self, function: Callable[..., Value], *shadows: Tensor) -> Tensor:
        """The shadow of an elementwise function."""
        return self.reduce(function, torch.stack(torch.broadcast_tensors(*shadows), -1), -1)

    def reduce(
        self, function: Callable[..., Value], shadow: Tensor, dim: int | None, keepdim: bool = False
    ) -> Tensor:
        """The shadow of a function of all the elements along `dim`, or of all."""
        groups = shadow.flatten() if dim is None else shadow.movedim(dim, -1)
        operands = groups.reshape(-1, groups.shape[-1]).tolist()
        result = self._extend([(function, group) for group in operands]).reshape(groups.shape[:-1])
        if not keepdim:
            return result
        return result.reshape([1] * shadow.ndim) if dim is None else result.unsqueeze(dim)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """The shadow of a product with a vector or a matrix."""
        if right.ndim > 2:
            raise NotImplementedError
        if right.ndim == 2:
            left, right = left.unsqueeze(-2), right.T
        return self.reduce(lambda *parts: sum(parts), self.apply(operator.mul, left, right), -1)

    def without_common_divisor(self, numbers: list[int]) -> list[int]:
        """The numerators, if all the terms are quotients with one denominator."""
        terms = [self._terms[number] for number in numbers]
        if all(head is operator.truediv for head, _ in terms):
            numerators, denominators = zip(*(operands for _, operands in terms), strict=True)
            if len(set(denominators)) == 1:
                return list(numerators)
        return numbers

    def value(self, number: int) -> Value:
        """A term as a parameter expression, or as a number if it holds no symbol."""
        pending = [number]
        while pending:
            head, operands = self._terms[pending[-1]]
            if isinstance(head, str):
                raise NotMeasurableError(
                    f"a gate depends on {head}, which has no form as a gate's angle. Compute it "
                    "before the layer, and pass it in as an input"
                )
            self.uses_detached |= head is detached
            if missing := [operand for operand in operands if operand not in self._values]:
                pending += missing
            else:
                values = [self._values[operand] for operand in operands]
                self._values[pending.pop()] = head(*values) if operands else head
        return self._values[number]

    def _extend(self, terms: Sequence[tuple[Any, Sequence[int]]]) -> Tensor:
        self._terms += terms
        return torch.arange(len(self._terms) - len(terms), len(self._terms))
