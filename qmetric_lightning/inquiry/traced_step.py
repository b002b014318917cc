"""Finds the inputs, the targets and the predictions in a traced training step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qmetric_lightning.inquiry.operation_trace import MEAN_DRAWS, Node, ancestry, descendants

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
    factor: int = 1
    """What the loop has divided the user's loss by, in order to accumulate batches."""

    def __post_init__(self) -> None:
        self.nodes = ancestry([self.loss])
        self.layers = [node for node in self.nodes if node.layer is not None]

    @property
    def reaches_model(self) -> bool:
        return any(node.layer is not None or node.is_parameter for node in self.nodes)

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
    def has_penalty(self) -> bool:
        """Whether the loss takes weights directly."""
        parents = (parent for node in self.loss_nodes for parent in node.parents)
        return self.prediction is not None and any(parent.is_parameter for parent in parents)

    @property
    def sampling(self) -> str | None:
        """An operation between the circuits and the predictions that stands for shots or noise."""
        after = set(ancestry([self.prediction or self.loss])) - set(ancestry(self.layers))
        return min({node.name for node in after if self.layers} & set(MEAN_DRAWS), default=None)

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
            "loss_operations": [node.name for node in self.loss_nodes if node.function][:32],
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


def read_step(
    loss: Node,
    fields: Mapping[Node, str],
    rows: int,
    guess: str | None,
    *,
    is_certain: bool,
    state: Collection[int],
) -> TracedStep:
    """The roles of a step's tensors.

    Args:
        guess: The path of the field that looks like the targets, or that `is_certain` to be.
        state: The ids of the tensors that the model holds.
    """
    fields = {_as_given(node): path for node, path in fields.items()}
    step = TracedStep(loss, dict(fields), rows)
    for node in fields:  # a plain loop makes its batch within the step
        node.parents, node.function, node.tensor = [], None, None
    step.__post_init__()
    nodes = step.nodes
    step.stale = {n for n in nodes if n.shape[:1] == (rows,) and _is_from_outside(n, state)}
    stacked = (n for n in nodes if len(n.parents) == rows > 2 and n.shape[:1] == (rows,))
    step.stale |= {n for n in stacked if all(_is_from_outside(each, state) for each in n.parents)}
    weighted = [n for n in nodes if n.layer or any(parent.is_parameter for parent in n.parents)]
    feeding = set(ancestry(weighted))
    step.input_fields = [path for node, path in fields.items() if node in feeding]
    returned = {*weighted, *(node for node in nodes if node.modules)}
    model = descendants(returned, nodes)
    others = [node for node in nodes if node in fields and node not in feeding]
    others = [node for node in others if fields[node] == guess or not is_certain]

    def meeting(source: Node) -> int:
        return min((n.order for n in descendants([source], nodes) & model), default=loss.order + 1)

    # A weight for each row joins the loss after the targets have.
    source = min(others, key=lambda node: (meeting(node), fields[node] != guess), default=None)
    if source is None:
        is_unsupervised = step.reaches_model and not step.stale and not is_certain
        step.target_field = None if is_unsupervised else guess
        return step
    step.target_field, known = fields[source], descendants([source], nodes)
    joins = [node for node in nodes if node in known and node in model]
    sides = [(join, side) for join in joins for side in join.parents if rows in side.shape[:1]]
    outputs = [(j, _before_logarithm(j, s, returned)) for j, s in sides if s not in known]
    step.prediction = _common(outputs, model - known)
    step.target = _common([(j, s) for j, s in sides if s not in model], known - model)
    if step.prediction and step.target and step.prediction.name == step.target.name == "getitem":
        # Columns that the loss leaves out are predicted all the same.
        whole = step.prediction.parents[0]
        if step.target.parents[0] is source and whole.shape == source.shape:
            step.prediction, step.target = whole, source
    return step


def _is_from_outside(node: Node, state: Collection[int]) -> bool:
    return node.tensor is not None and id(node.tensor) not in state and not node.is_parameter


def _as_given(field: Node) -> Node:
    """A tensor of the batch before the step changed it in place, which is how its rows are kept."""
    first = field
    while first.in_place:
        first = first.parents[0]
    return field if first.function else first


def _before_logarithm(join: Node, side: Node, returned: set[Node]) -> Node:
    """Targets may pick from a table of each class's loss, such as -(1 - p)² log(p). This is p."""
    if side.name in ("neg", "mul") and join.name in ("getitem", "gather", "mul"):
        chain = (node for node in ancestry([side], returned) if node not in returned)
        return next((n.parents[0] for n in chain if n.name in ("log", "log_softmax")), side)
    return side


def _common(sides: Sequence[tuple[Node, Node]], among: set[Node]) -> Node | None:
    """The last node from which all sides follow, as p for log(p) and log(1 - p)."""
    # In -y * out the sign belongs to the loss, not to either factor, as does the log in y * log(p).
    ends = [s.parents[0] if s.name in ("neg", "log") and "mul" in j.name else s for j, s in sides]
    lines = [set(ancestry([end])) for end in ends if end in among]
    shared = among.intersection(*lines) if lines else ()
    return max(shared, key=lambda node: node.order, default=None)
