"""The torch operations of one training step, as a graph that can be run again.

Running the graph calls torch alone, on copies. So a trial can use the user's own front, head and
loss without running any of the user's code.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

# Starting values are kept of so many weights. Of the others, a trial takes the final ones.
_MOST_STARTING_VALUES = 2**22
_CPU = torch.device("cpu")
_ORDER = count()
# These leave it to their modules to check shapes, and write out of bounds on wrong ones.
_UNCHECKED = re.compile(r"(quantized_)?(lstm|gru|rnn_)\w*|_[a-z]\w*")
_DROPS_WITHIN = re.compile(r"lstm|gru|rnn_(tanh|relu)|.*attention(_forward)?")
# For each operation that samples, the mean of what it draws.
MEAN_DRAWS: dict[str, Callable[..., Any]] = {
    "randn": lambda *args: 0,
    "randn_like": lambda *args: 0,
    "normal": lambda mean=0, *args: mean,
    "bernoulli": lambda chance, *args: chance,
    "binomial": lambda count, chance, *args: count * chance,
    "poisson": lambda rate, *args: rate,
}
# And what leaves the rows as they are, for the draws that augment them.
PLAIN_DRAWS: dict[str, Callable[..., Any]] = MEAN_DRAWS | {
    "rand": lambda *args: 0.5,
    "rand_like": lambda *args: 0.5,
    "randperm": lambda count, *args: torch.arange(count),
}


@dataclass(eq=False)
class Node:
    """One tensor of the step: an operation's result, a quantum layer's, or one that was there."""

    shape: tuple[int, ...]
    differentiable: bool = False
    function: Callable[..., Any] | None = None
    arguments: Any = ((), {})
    """Positional and named, with a node in each tensor's place."""
    parents: list["Node"] = field(default_factory=list)
    part: int | None = None
    """Which of the function's results it is, if there are several."""
    in_place: bool = False
    layer: str | None = None
    tensor: Tensor | None = None
    """The tensor itself, if no traced operation made it."""
    start: Tensor | None = None
    """A parameter's values in the first step that was traced."""
    modules: list[str] = field(default_factory=list)
    """The module calls that returned it, innermost first."""
    dtype: torch.dtype = torch.float32
    """The precision to run it in again, if it holds real numbers."""
    is_mask: bool = False
    order: int = field(default_factory=lambda: next(_ORDER))

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "").strip("_")

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)


def ancestry(ends: Iterable[Node], stops: Collection[Node] = ()) -> list[Node]:
    """`ends` and all that they depend on, in the order of the step, but nothing before `stops`."""
    found = set(waiting := list(ends))
    while waiting:
        if (node := waiting.pop()) not in stops:
            waiting += (new := set(node.parents) - found)
            found |= new
    return sorted(found, key=lambda node: node.order)


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """`sources`, and those of the ordered `nodes` that depend on them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.parents):
            found.add(node)
    return found


def run_operation(
    node: Node,
    values: Mapping[Node, Tensor],
    *,
    dropout: bool = False,
    noise: bool = True,
    batch_statistics: bool = True,
) -> Tensor:
    """The node's tensor from those of its parents. Without `noise`, a draw gives its mean."""
    assert node.function is not None
    is_unchecked = _UNCHECKED.fullmatch(getattr(node.function, "__name__", ""))
    if is_unchecked and any(values[each].shape != each.shape for each in node.parents):
        raise ValueError(f"{node.name} can only be run again on the shapes that it had.")
    args, kwargs = _mapped(node.arguments, lambda v: values[v] if isinstance(v, Node) else v)
    if "dropout" in node.name and not dropout:
        return args[0]
    if not dropout and _DROPS_WITHIN.fullmatch(node.name):  # The rate is its only real argument.
        args = tuple(0.0 if isinstance(each, float) else each for each in args)
        kwargs |= {"dropout_p": 0.0} if "dropout_p" in kwargs else {}
    if node.function is nn.functional.batch_norm and not batch_statistics and args[1] is not None:
        kwargs["training"] = False
    if node.in_place:
        args = (args[0].clone(), *args[1:])
    if node.name.startswith("sparse_") and node.name.endswith("_tensor"):
        kwargs["check_invariants"] = True  # Other rows may give indices beyond its size.
    result = node.function(*args, **kwargs)
    if node.name in PLAIN_DRAWS and not noise:
        return torch.zeros_like(result) + PLAIN_DRAWS[node.name](*args[node.in_place :])
    return args[0] if node.in_place else result if node.part is None else result[node.part]


class Tracer(TorchFunctionMode):
    """While entered, notes every operation up to the first backward pass, and changes none.

    Args:
        starts: The parameters' values when an earlier tracer first met them. It adds others.
    """

    def __init__(self, starts: WeakTensorKeyDictionary | None = None) -> None:
        super().__init__()
        self._starts = WeakTensorKeyDictionary() if starts is None else starts
        self.loss: Node | None = None
        self.has_failed = False
        self._nodes = WeakTensorKeyDictionary()
        self._outdated: set[Node] = set()
        self._room = _MOST_STARTING_VALUES

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self.loss is None and not self.has_failed:
            try:
                self._note(func, args, kwargs, result)
            except Exception:
                self.has_failed = True
        return result

    def node(self, tensor: Tensor) -> Node:
        """The tensor's node as it is now."""
        if tensor not in self._nodes:
            node = self._nodes[tensor] = _node_for(tensor, tensor=tensor)
            if node.is_parameter and tensor.numel() <= self._room:
                if tensor not in self._starts:
                    self._starts[tensor] = tensor.detach().clone()
                node.start, self._room = self._starts[tensor], self._room - tensor.numel()
        return self._nodes[tensor]

    def note_layer(self, name: str, inputs: Tensor | None, output: Tensor) -> None:
        """A quantum layer is one operation, whatever its framework did inside."""
        parents = [] if inputs is None else [self.node(inputs)]
        self._nodes[output] = _node_for(output, parents=parents, layer=name)

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        if name == "backward":
            self.loss = self.node(args[0] if isinstance(args[0], Tensor) else args[0][0])
            return
        in_place = name == "__setitem__" or bool(kwargs.get("inplace"))
        if args and result is args[0]:
            if not (in_place or name.startswith("__i") or name.removesuffix("__").endswith("_")):
                return  # such as float() of a float
            in_place = name != "requires_grad_"
            if not in_place:
                return
        results = args[0] if in_place else result
        several = isinstance(results, tuple | list)
        parts = enumerate(results) if several else [(None, results)]
        if not (tensors := [(part, t) for part, t in parts if isinstance(t, Tensor)]):
            return
        parents: list[Node] = []

        def replaced(value: Any) -> Any:
            if isinstance(value, Tensor):
                parents.append(self.node(value))
                return parents[-1]
            if isinstance(value, torch.Generator):
                return None  # A rerun must not draw from the user's.
            return _CPU if isinstance(value, torch.device) else value

        arguments = _mapped((args, kwargs), replaced)
        if name != "__setitem__" and not self._outdated.isdisjoint(parents):
            raise ValueError("A tensor was changed through a view, which the graph does not show.")
        if in_place and (base := args[0]._base) is not None and base in self._nodes:
            self._outdated.add(self._nodes[base])
        for part, tensor in tensors:
            if name == "__get__" and tensor in self._nodes:
                continue  # The base of a view is no new tensor.
            if name == "broadcast_tensors" and parents[part or 0].shape == tensor.shape:
                self._nodes[tensor] = parents[part or 0]  # It does not depend on the others.
                continue
            node = _node_for(tensor, function=function, arguments=arguments, parents=parents)
            node.part, node.in_place = part, in_place
            self._nodes[tensor] = node


def _node_for(value: Tensor, **fields: Any) -> Node:
    dtype = torch.float64 if value.dtype == torch.float64 else torch.float32
    is_mask = value.dtype == torch.bool
    return Node(tuple(value.shape), value.requires_grad, dtype=dtype, is_mask=is_mask, **fields)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(part, change) for part in value])
    if type(value) is dict:
        return {key: _mapped(part, change) for key, part in value.items()}
    return change(value)
