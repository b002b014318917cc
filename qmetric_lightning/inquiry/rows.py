"""Rows of the data with all that the model made of them, and the task that they show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.operation_trace import Node, ancestry, run_operation
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.task import Task

LAST_OUTPUT, STEP = "last output", "step"
_MOST_COLUMNS = 1024
_FOLDING = {"norm", "linalg_norm", "linalg_vector_norm", "square", "pow", "abs"}
_TO_LENGTHS = _FOLDING | {"sum", "mean", "sqrt", "add", "clamp", "squeeze", "unsqueeze", "view"}


def field_key(path: str) -> str:
    return f"field {path}"


def input_key(layer: str) -> str:
    return f"inputs of {layer}"


def output_key(layer: str) -> str:
    return f"outputs of {layer}"


@dataclass(frozen=True)
class Rows:
    """Tensors on the CPU, each with one entry for each row."""

    columns: dict[str, Tensor]
    """The batch's fields, the quantum layers' inputs and outputs, and some modules' outputs."""
    inputs: Tensor
    """(rows, columns)"""
    targets: Tensor
    """As the loss takes them."""
    predictions: Tensor | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, chosen: Tensor | slice) -> Self:
        columns = {key: column[chosen] for key, column in self.columns.items()}
        predictions = None if self.predictions is None else self.predictions[chosen]
        return type(self)(columns, self.inputs[chosen], self.targets[chosen], predictions)

    def at_most(self, rows: int) -> Self:
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        return self if len(self) <= rows else self[order[:rows]]

    def joined(self, keys: Sequence[str]) -> Tensor | None:
        """The columns side by side; None if one is missing."""
        parts = [self.columns[key] for key in keys if key in self.columns]
        return side_by_side(parts) if parts and len(parts) == len(keys) else None


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """(rows, columns). Neighbouring columns of something as wide as an image are averaged."""
    table = torch.cat([part.reshape(len(part), -1).double() for part in parts], dim=1)
    is_wide = table.shape[1] > _MOST_COLUMNS
    return F.adaptive_avg_pool1d(table, _MOST_COLUMNS) if is_wide else table


def full_batches(count: int, size: int) -> tuple[Tensor, ...]:
    """The places of `count` rows in batches of `size`. The first rows fill up the last batch."""
    return (torch.arange(count + -count % size) % count).split(size)


def read_rows(columns: dict[str, Tensor], target: str | None, step: TracedStep | None) -> Rows:
    """Give the captured columns their roles. `target` is the path of the targets' field."""
    count, key = len(columns[STEP]), field_key(target or "")
    keys = [field_key(path) for path in step.input_fields] if step else []
    if not keys or not all(each in columns for each in keys):
        keys = [each for each in columns if each.startswith(field_key("")) and each != key]
    inputs = side_by_side([columns[each] for each in keys] or [torch.zeros(count, 1)])
    if target is None or key not in columns:
        return Rows(columns, inputs, torch.zeros(count, 0), columns.get(LAST_OUTPUT))
    rows = Rows(columns, inputs, columns[key], columns.get(LAST_OUTPUT))
    if step is None or step.prediction is None or step.target is None:
        return rows
    try:
        predictions, targets = (_redo(end, step, columns) for end in (step.prediction, step.target))
    except (KeyError, RuntimeError, IndexError, ValueError):
        return rows  # Validation takes another way through the model.
    if len(predictions) != count or len(targets) != count:
        return rows
    is_spoilt = len(targets.unique()) < min(2, len(rows.targets.unique()))
    return replace(rows, predictions=predictions, targets=rows.targets if is_spoilt else targets)


def _redo(end: Node, step: TracedStep, columns: dict[str, Tensor]) -> Tensor:
    """A node's values for all rows, from the last modules' real outputs."""
    given = {node: field_key(path) for node, path in step.fields.items()}
    for node in step.anchors:
        given[node] = next((k for k in reversed(node.modules) if k in columns), node.modules[0])
    nodes, count, parts = ancestry([end], given), len(columns[STEP]), []
    if len(nodes) == 1:
        return columns[given[end]]
    if step.stale.intersection(nodes).difference(given):
        raise ValueError("It comes from outside torch.")
    held = {node: node.tensor.detach().cpu() for node in nodes if node.tensor is not None}
    # The operations may hold the batch's size.
    for chosen in full_batches(count, step.rows):
        values = {node: tensor.clone() for node, tensor in held.items()}
        for node in nodes:
            if node in given:
                values[node] = columns[given[node]][chosen]
            elif node.function:
                values[node] = run_operation(node, values)
        parts.append(values[end])
    return torch.cat(parts)[:count]


def are_samples(rows: Rows, step: TracedStep) -> bool:
    """Whether the targets are draws from a distribution to be learned, with no inputs to go by."""
    if step.layers and not (step.input_fields or step.stale):
        return True
    outcomes = 0 if rows.predictions is None else rows.predictions.shape[1:].numel()
    return outcomes > 2 and len(rows) > 1 and bool((rows.inputs == rows.inputs[0]).all())


def read_task(sets: Sequence[Rows], step: TracedStep | None) -> Task:
    """The task, with the threshold that the loss implies for a single output."""
    if len({rows.targets.shape[1:].numel() for rows in sets}) > 1:
        raise NotMeasurableError("The targets have one shape in training, another in validation.")
    targets = torch.cat([rows.targets.reshape(len(rows), -1).double() for rows in sets])
    if step and step.compares_rows:
        task = Task.of(targets)
        return replace(task, outputs="rank" if task.kind == "regression" else "embedding")
    task = Task.of(targets, sets[-1].predictions)
    names = set(step.loss_operations) if step and step.prediction else set()
    if names & {"binary_cross_entropy_with_logits", "soft_margin_loss"} or _is_margin(
        step, sets[-1]
    ):
        return replace(task, threshold=0.0)
    if "binary_cross_entropy" in names:
        return replace(task, threshold=0.5)
    if step and task.kind == "classes" and task.width == 2 and _is_distance(step):
        return replace(task, outputs="distance")
    takes_exp = step and any(n.name == "exp" and n.parents == [step.prediction] for n in step.nodes)
    is_rate = task.kind == "regression" and (takes_exp or "poisson_nll_loss" in names)
    return replace(task, outputs="log_rate") if is_rate else task


def labelled_rows(rows: Rows, step: TracedStep | None) -> Rows:
    """Without the rows whose target is missing: NaN, or a negative code that the loss skips."""
    table = rows.targets.reshape(len(rows), -1).double()
    is_missing = ~table.isfinite()
    if step and step.skips_rows and len(values := table[~is_missing].unique()) > 2:
        code, lowest, highest = values[[0, 1, -1]].tolist()
        if code < 0 and code.is_integer() and (lowest >= 0 or lowest - code > highest - lowest):
            is_missing |= table == code
    is_kept = ~is_missing.any(1)
    return rows[is_kept] if is_kept.any() and not is_kept.all() else rows


def _is_distance(step: TracedStep) -> bool:
    """Whether the predictions are the lengths of differences between two of the model's values."""
    node, names = step.prediction, set()
    while node and len(node.parents) == 1 and node.name in _TO_LENGTHS:
        names.add(node.name)
        node = node.parents[0]
    if node is None or len(node.parents) != 2 or any(each.is_parameter for each in node.parents):
        return False
    is_length = not names.isdisjoint(_FOLDING) and node.name == "sub"
    return is_length or node.name == "pairwise_distance"


def _is_margin(step: TracedStep | None, rows: Rows) -> bool:
    """Whether the loss multiplies the targets by outputs that are no probabilities: a hinge."""
    if (
        step is None
        or rows.predictions is None
        or rows.predictions.clamp(0, 1).equal(rows.predictions)
    ):
        return False
    return any(
        n.name == "mul" and {*n.parents} == {step.prediction, step.target} for n in step.loss_nodes
    )
