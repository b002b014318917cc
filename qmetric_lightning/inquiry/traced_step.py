"""A traced training step, and what its graph shows of the model."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qmetric_lightning.inquiry.operation_trace import (
    MEAN_DRAWS,
    PLAIN_DRAWS,
    Node,
    ancestry,
    descendants,
)

# Their results are differentiable in name only.
_FLAT_OPERATIONS = ("sign", "sgn", "round", "floor", "ceil", "trunc", "heaviside", "floor_divide")
_SHAPE_READERS = ("_like", "new_zeros", "new_ones", "new_full")


@dataclass
class TracedStep:
    """The graph from a batch to its loss."""

    loss: Node
    fields: dict[Node, str]
    """The batch's tensors, with their paths."""
    rows: int
    stale: set[Node] = field(default_factory=set)
    """Rows that came from outside torch, such as NumPy, and so cannot be made for other rows."""
    target_field: str | None = None
    input_fields: list[str] = field(default_factory=list)
    prediction: Node | None = None
    """The model's last tensor before the loss combines it with the targets."""
    target: Node | None = None
    """The targets as the loss takes them."""
    skips_rows: bool = False
    """Whether the loss may leave out the rows that have a certain target."""
    compares_rows: bool = False
    """Whether the loss only compares the rows' targets with each other, to embed or rank them."""
    factor: int = 1
    """What the loop has divided the user's loss by, in order to accumulate batches."""

    def __post_init__(self) -> None:
        self.nodes = ancestry([self.loss])
        self.layers = [node for node in self.nodes if node.layer is not None]

    @property
    def reaches_model(self) -> bool:
        return any(node.layer is not None or node.is_parameter for node in self.nodes)

    @property
    def ends_in_circuit(self) -> bool:
        """Whether no weights follow the quantum layers."""
        stages = {self.stage_of(node) for node in self.nodes if node.is_parameter}
        return bool(self.layers) and "head" not in stages

    def runs_again(self, layer: Node) -> bool:
        """Whether the step calls this quantum layer more than once, as a recurrent cell does."""
        return sum(each.layer == layer.layer for each in self.layers) > 1

    @property
    def anchors(self) -> list[Node]:
        """The last modules' outputs, from which the prediction follows."""
        returned = {node for node in self.nodes if node.modules}
        before = ancestry([self.prediction], returned) if self.prediction else []
        return [node for node in before if node in returned]

    @property
    def loss_nodes(self) -> list[Node]:
        """All that the loss does with the prediction, and any other terms."""
        earlier = set(ancestry([self.prediction] if self.prediction else self.layers))
        return [node for node in self.nodes if node not in earlier]

    @property
    def loss_operations(self) -> list[str]:
        """The names of those that the prediction passes through, and not those of other heads."""
        passed = descendants([self.prediction] if self.prediction else self.nodes, self.nodes)
        return [node.name for node in self.loss_nodes if node.function and node in passed]

    @property
    def has_penalty(self) -> bool:
        """Whether the loss takes weights directly."""
        parents = (parent for node in self.loss_nodes for parent in node.parents)
        return self.prediction is not None and any(parent.is_parameter for parent in parents)

    @property
    def sampling(self) -> str | None:
        """An operation between the circuits and the predictions that stands for shots or noise."""
        after = set(ancestry([self.prediction or self.loss])) - set(ancestry(self.layers))
        return min({node.name for node in after if self.layers} & set(MEAN_DRAWS), default=None)

    @property
    def augmentation(self) -> Node | None:
        """A random draw that goes into the circuits' inputs."""
        return next((node for node in ancestry(self.layers) if node.name in PLAIN_DRAWS), None)

    def stage_of(self, node: Node) -> str:
        if node in ancestry(self.layers):
            return "front"
        return "loss" if self.prediction and node in self.loss_nodes else "head"

    def first(self, name: str) -> Node | None:
        """The first operation with `name` in its own."""
        return next((node for node in self.nodes if name in node.name), None)

    def describe(self, known: Collection[int]) -> dict[str, Any]:
        """What the rules need to know of the step, as plain values.

        Args:
            known: The ids of the parameters that the model or an optimizer holds.
        """
        trainable = (node for node in self.nodes if node.is_parameter and node.differentiable)
        return {
            "stray": next((self.stage_of(n) for n in trainable if id(n.tensor) not in known), None),
            "cuts": self._cuts(),
            "reaches_model": self.reaches_model,
            "reaches_circuit": bool(self.layers),
            "loss_operations": self.loss_operations[:32],
            "last_operations": [
                n.name for n in ancestry([self.prediction or self.loss], self.layers) if n.function
            ][-8:],
            "shapes": [list(node.shape) for node in (self.prediction, self.target) if node],
            "broadcasts": self._broadcasts(),
            "reads_targets": self.target_field in [self.fields.get(node) for node in self.nodes],
            "frozen": next(
                (self.stage_of(n) for n in self.nodes if n.is_parameter and not n.differentiable),
                None,
            ),
            "front_operations": sorted({n.name for n in ancestry(self.layers) if n.function}),
            "front_gain": max(map(_gain, self._front_weights()), default=None),
            "has_penalty": self.has_penalty,
            "sampling": self.sampling,
            "augmentation": self.augmentation and self.augmentation.name,
        } | {
            name: self.stage_of(n) for name in ("dropout", "batch_norm") if (n := self.first(name))
        }

    def _front_weights(self) -> list[Tensor]:
        """The starting weights of the linear and convolutional layers before the circuits."""
        mixing = (n for n in ancestry(self.layers) if n.name.startswith(("linear", "conv")))
        starts = (parent.start for node in mixing for parent in node.parents)
        return [start for start in starts if start is not None and start.ndim > 1]

    def _broadcasts(self) -> bool:
        """Whether an operation of the loss is given a column and a row."""
        pair = {(self.rows,), (self.rows, 1)}
        return self.rows > 1 and any(
            {p.shape for p in n.parents} == pair
            for n in self.loss_nodes
            if n.name.endswith(("loss", "sub", "mul"))
        )

    def _cuts(self) -> list[dict[str, Any]]:
        """The operations through which no gradient passes, of those that should pass one."""
        cuts = []
        for node in self.nodes:
            takes = any(parent.differentiable for parent in node.parents)
            is_cut = node.name in _FLAT_OPERATIONS or not node.differentiable
            if takes and is_cut and node.function and not node.name.endswith(_SHAPE_READERS):
                name = "data" if node.name == "get" else node.name
                stage = "loss" if self._follows_model(node) else self.stage_of(node)
                cuts.append({"operation": name, "stage": stage})
        return cuts

    def _follows_model(self, node: Node) -> bool:
        """Whether it runs after a module that holds the circuits has returned, and within none."""
        if any(each.modules or each.layer for each in descendants([node], self.nodes)):
            return False
        returned = {key.rpartition("#")[0] for each in ancestry([node]) for key in each.modules}
        paths = [str(layer.layer) for layer in self.layers]
        return "" in returned or any(p.startswith(f"{name}.") for p in paths for name in returned)


def _gain(weights: Tensor) -> float:
    """By how much a layer scales independent inputs: 0.58 as torch initialises it."""
    return float(weights.double().flatten(1).norm(dim=1).mean())
