"""Finds the inputs, the targets and the predictions in a traced training step."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import nn

from qmetric_lightning.inquiry.operation_trace import Node, ancestry, descendants
from qmetric_lightning.inquiry.row_loops import batch_row_loops
from qmetric_lightning.inquiry.traced_step import TracedStep

_COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
ERRORS = re.compile(r"r?sub|.*loss|.*cross_entropy.*|kl_div")


def read_steps(
    loss: Node,
    fields: Mapping[Node, str],
    rows: int,
    guess: str | None,
    *,
    is_certain: bool,
    state: Collection[int],
) -> list[TracedStep]:
    """The step once for each head that its loss compares with targets; once if there is none.

    Args:
        guess: The path of the field that looks like the targets, or that `is_certain` to be.
        state: The ids of the tensors that the model holds.
    """
    fields = {_as_given(node): path for node, path in fields.items()}
    for node in fields:  # a plain loop makes its batch within the step
        node.parents, node.function, node.tensor = [], None, None
    batch_row_loops(loss, rows)
    step = TracedStep(loss, dict(fields), rows)
    nodes = step.nodes
    step.stale = {n for n in nodes if n.shape[:1] == (rows,) and _is_from_outside(n, state)}
    stacked = (n for n in nodes if len(n.parents) == rows > 2 and n.shape[:1] == (rows,))
    step.stale |= {n for n in stacked if all(_is_from_outside(each, state) for each in n.parents)}
    weighted = {n for n in nodes if n.layer or any(parent.is_parameter for parent in n.parents)}
    feeding = set(ancestry(weighted))
    step.input_fields = [path for node, path in fields.items() if node in feeding]
    returned = {*weighted, *(node for node in nodes if node.modules)}
    model = descendants(returned, nodes)
    others = [node for node in nodes if node in fields and node not in feeding]
    others = [node for node in others if fields[node] == guess or not is_certain]

    meetings = {
        source: min(descendants([source], nodes) & model, key=lambda n: n.order, default=loss)
        for source in others
    }
    # A mask or an offset may join the outputs before the targets do, and a row's weight after.
    others.sort(key=lambda source: (meetings[source].order, fields[source] != guess))
    sources = [s for s in others if _is_compared(s, meetings[s])] or others[:1]
    if not sources:
        is_unsupervised = step.reaches_model and not step.stale and not is_certain
        step.target_field = None if is_unsupervised else guess
        return [step]
    return [head for source in sources for head in _heads(step, source, weighted, returned)]


def state_of(model: nn.Module) -> set[int]:
    """The ids of the tensors that the model holds."""
    held = [*model.buffers(), *(v for m in model.modules() for v in vars(m).values())]
    return set(map(id, held))


def _is_compared(source: Node, meeting: Node) -> bool:
    """Whether a field first meets the model as the target of an error, not as its weights."""
    return bool(ERRORS.fullmatch(meeting.name)) and source in ancestry(meeting.parents[:2])


def _heads(
    step: TracedStep, source: Node, weighted: set[Node], returned: set[Node]
) -> Iterator[TracedStep]:
    """The step with the roles of each head that is held against the targets in `source`."""
    nodes = step.nodes
    model, known = descendants(returned, nodes), descendants([source], nodes)
    joins = [node for node in nodes if node in known and node in model]
    tests = [node for node in nodes if node in known - model and node.name in _COMPARISONS]
    indexed = any(join.name in ("cross_entropy", "nll_loss") for join in joins)
    # A classifier beside a loss on pairs of rows is the main head.
    paired = descendants((n for n in tests if len(n.parents) == 2 and {*n.parents} <= known), nodes)
    compares_rows = bool(paired) and paired.issuperset(joins)
    joins = joins if compares_rows else [join for join in joins if join not in paired]
    step = replace(
        step,
        target_field=step.fields[source],
        skips_rows=indexed or any(len(node.parents) == 1 for node in tests),
        compares_rows=compares_rows,
    )
    if step.compares_rows:
        embeddings = [n for n in ancestry(joins) if n in returned and n not in known]
        yield replace(step, prediction=next(reversed(embeddings), None), target=source)
        return
    sides = [(j, side) for j in joins for side in j.parents if step.rows in side.shape[:1]]
    # A mask only picks the rows that count.
    sides = [(j, source if s.is_mask and j.name == "getitem" else s) for j, s in sides]
    targets = [(j, s) for j, s in sides if s not in model]
    by_head: dict[Node | None, list[tuple[Node, Node]]] = defaultdict(list)
    for join, side in sides:
        if side not in known:
            last = [node for node in ancestry([side]) if node in weighted][-1:]
            by_head[next(iter(last), None)].append((join, _before_logarithm(join, side, returned)))
    # A variance is a head too, but it meets the error or comes last in a loss's arguments.
    taken = [[(j, s) for j, s in targets if (j, _first(j, known)) in h] for h in by_head.values()]
    heads = [pair for pair in zip(by_head.values(), taken, strict=True) if pair[1]]
    if len(by_head) < 2 or not heads:
        heads = [([side for head in by_head.values() for side in head], targets)]
    for outputs, wanted in heads:
        prediction, target = _common(outputs, model - known), _common(wanted, known - model)
        if prediction and target and prediction.name == target.name == "getitem":
            # Columns that the loss leaves out are predicted all the same.
            whole = prediction.parents[0]
            if target.parents[0] is source and whole.shape == source.shape and len(heads) == 1:
                prediction, target = whole, source
        # An offset that is added to the outputs is an input too.
        added = (step.fields.get(node) for node in ancestry([prediction] if prediction else []))
        inputs = list(dict.fromkeys([*step.input_fields, *filter(None, added)]))
        yield replace(step, prediction=prediction, target=target, input_fields=inputs)


def _first(join: Node, known: set[Node]) -> Node | None:
    return next((side for side in join.parents if side not in known), None)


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
