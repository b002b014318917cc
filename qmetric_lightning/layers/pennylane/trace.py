"""Follows torch arithmetic from a layer's inputs and weights to the angles of its gates.

A PennyLane quantum function is ordinary torch code, so it runs here on real tensors. Beside each
tensor that depends on a symbol lies a shadow: an integer tensor of the same shape that numbers each
element's term. Indexing, reshaping and stacking are repeated on the shadows; arithmetic adds terms.
"""

import math
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qmetric_lightning.layers.pennylane.traced_terms import ELEMENTWISE, TracedTerms, detached

_MOVES = {
    *("T", "cat", "chunk", "column_stack", "concat", "concatenate", "expand", "flatten", "flip"),
    *("getitem", "hstack", "index_select", "iter", "mT", "moveaxis", "movedim", "narrow", "pad"),
    *("permute", "ravel", "repeat", "repeat_interleave", "reshape", "roll", "select", "split"),
    *("squeeze", "stack", "swapaxes", "t", "tile", "transpose", "unbind", "unflatten"),
    *("unsqueeze", "view", "vstack", "atleast_1d", "atleast_2d", "broadcast_to"),
}
_COPIES = {
    *("as_tensor", "asarray", "clone", "contiguous", "cpu", "data", "deepcopy", "detach", "double"),
    *("cuda", "float", "pos", "tensor", "to", "type", "type_as"),
}
_BLANKS = {f"{fill}_like" for fill in ("empty", "full", "ones", "zeros")} | {
    f"new_{fill}" for fill in ("empty", "full", "ones", "zeros")
}
_READS = {"allclose", "array", "bool", "complex", "equal", "float", "index", "int", "item"}
_READS |= {"numpy", "tolist"}
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_NORM_SCALE = 1e5  # Qiskit drops a summand as small as 1e-24


class Trace(TorchFunctionMode):
    """While active, records what each tensor is in terms of the watched ones."""

    def __init__(self) -> None:
        super().__init__()
        self.terms = TracedTerms()
        self.reads_values = False
        """Whether a watched value left torch, where it may have chosen which gates to apply."""
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # holding the tensor keeps its id

    def watch(self, tensor: Tensor, symbols: Sequence[Parameter]) -> None:
        """Let the tensor's elements, in order, stand for the symbols."""
        self._attach(tensor, self.terms.leaves(symbols).reshape(tensor.shape))

    def follows(self, value: Any) -> bool:
        """Whether the value depends on a watched tensor, or on anything else that trains."""
        return isinstance(value, Tensor) and (id(value) in self._shadows or value.requires_grad)

    def shadow(self, value: Any) -> Tensor:
        """The number of each element's term."""
        if id(value) in self._shadows:
            return self._shadows[id(value)][1]
        if self.follows(value):
            return self.terms.unknown(value.shape, "a trainable tensor from outside the layer")
        constant = torch.as_tensor(_on_cpu(value), dtype=torch.complex128, device="cpu")
        numbers = [z if z.imag else z.real for z in constant.flatten().tolist()]
        return self.terms.leaves(numbers).reshape(constant.shape)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if not any(map(self.follows, _tensors([args, list(kwargs.values())]))):
            return func(*args, **kwargs)
        full_name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = full_name.strip("_")
        in_place = name == "setitem" or (full_name == f"{name}_" and name != "requires_grad")
        if name.startswith("i") and name[1:] in ELEMENTWISE:
            name, in_place = name[1:], True
        if in_place:
            self._attach(args[0], self.shadow(args[0]))
        result = func(*args, **kwargs)
        if not args:
            args = [kwargs.pop(key) for key in ("input", "tensors", "data") if key in kwargs]
        outputs = [args[0]] if in_place else list(_tensors(result))
        if not outputs:
            self.reads_values |= name in _READS and not _in_pennylane_constructor()
        elif name not in _BLANKS:
            shadows = self._follow(func, name, args, kwargs, outputs)
            for output, shadow in zip(outputs, shadows, strict=False):
                if in_place:
                    self.shadow(output).copy_(shadow.clone())  # views of it change too
                elif id(output) not in self._shadows:
                    self._attach(output, shadow)
        return result

    def _attach(self, tensor: Tensor, shadow: Tensor) -> None:
        self._shadows[id(tensor)] = (tensor, shadow)

    def _follow(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Any, outputs: list[Tensor]
    ) -> list[Tensor]:
        """The outputs' shadows. One that cannot be had matters only if it reaches a gate."""
        if name in _COPIES and not any(map(self.follows, _tensors(args[:1]))):
            return []  # a constant, given the dtype of a watched tensor
        if all(output.is_floating_point() or output.is_complex() for output in outputs):
            try:
                return list(_tensors(self._repeat(func, name, args, kwargs)))
            except (NotImplementedError, RuntimeError, TypeError, ValueError):
                pass
        return [self.terms.unknown(output.shape, f"torch's {name}") for output in outputs]

    def _repeat(self, func: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        first, *rest = args
        if name in _MOVES | {"setitem"} and any(map(self.follows, _tensors(rest[:1]))):
            raise NotImplementedError  # an index that depends on the values
        if name == "setitem":
            self.shadow(first)[_on_cpu(rest[0])] = self.shadow(rest[1])
            return self.shadow(first)
        several = isinstance(first, list | tuple)
        shadow = [self.shadow(part) for part in first] if several else self.shadow(first)
        if name in _MOVES:
            return func(shadow, *_on_cpu(rest), **{k: _on_cpu(v) for k, v in kwargs.items()})
        if name in _COPIES:
            shadow = torch.stack(shadow) if isinstance(shadow, list) else shadow.clone()
            cuts = name in ("data", "detach", "tensor") or several
            return self.terms.apply(detached, shadow) if cuts else shadow
        if name in ELEMENTWISE and not kwargs:
            return self.terms.apply(ELEMENTWISE[name], *map(self.shadow, args))
        if name in ("matmul", "mm", "mv", "dot", "rmatmul"):
            return self.terms.matmul(*map(self.shadow, args[:: -1 if name == "rmatmul" else 1]))
        if name == "linear":
            product = self.terms.matmul(self.shadow(first), self.shadow(rest[0]).T)
            bias = rest[1] if len(rest) > 1 else kwargs.get("bias")
            return self.terms.apply(operator.add, product, self.shadow(0 if bias is None else bias))
        return self._reduce(name, self.shadow(first), rest, kwargs)

    def _reduce(self, name: str, shadow: Tensor, rest: list[Any], kwargs: Any) -> Tensor:
        takes_order = name in (*_NORMS, "normalize")
        options = dict(zip(("p", "dim", "keepdim")[not takes_order :], rest, strict=False)) | kwargs
        dim = options.get("dim", options.get("axis"))
        if takes_order and options.get("p", options.get("ord")) not in (None, 2, "fro"):
            raise NotImplementedError
        if name == "normalize":
            norm = self.terms.reduce(_norm, shadow, 1 if dim is None else dim, keepdim=True)
            return self.terms.apply(operator.truediv, shadow, norm)
        if name not in _REDUCTIONS:
            raise NotImplementedError
        keepdim = options.get("keepdim", options.get("keepdims", False))
        return self.terms.reduce(_REDUCTIONS[name], shadow, dim, keepdim=keepdim)


def _norm(*values: ParameterExpression) -> ParameterExpression:
    # At zero, torch's norm has a finite gradient, and `normalize` divides by 1e-12.
    return (sum((_NORM_SCALE * value) ** 2 for value in values) + 1e-14) ** 0.5 / _NORM_SCALE


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lambda *values: sum(values),
    "mean": lambda *values: sum(values) / len(values),
    "prod": lambda *values: math.prod(values),
    **dict.fromkeys(_NORMS, _norm),
}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


def _on_cpu(value: Any) -> Any:
    """Shadows are on the CPU, so the constants and indices that meet them must be."""
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


def _in_pennylane_constructor() -> bool:
    """Operators read their arguments to validate them, which chooses no gate."""
    return any(
        frame.f_code.co_name == "__init__" and frame.f_globals["__name__"].startswith("pennylane.")
        for frame, _ in traceback.walk_stack(None)
    )
