"""Turns a step's loop over its rows into operations on the whole batch.

Tutorials call a circuit row by row. Run again like that, a trial would get a few steps only.
"""

from dataclasses import replace

import torch
from torch import Tensor

from qmetric_lightning.inquiry.operation_trace import Node, ancestry, run_operation

_PICKING = ("unbind", "getitem", "split")


def batch_row_loops(loss: Node, rows: int) -> None:
    """Change each `stack` or `cat` of one result for each row, where the rows are treated alike."""
    for join in ancestry([loss]):
        if join.name not in ("stack", "cat") or not len(join.parents) == rows > 2:
            continue
        if join.shape[0] != rows or join.parents[0].shape[:1] == (rows,):
            continue  # It may join as many patches or steps as the batch has rows.
        first, second = (ancestry([each]) for each in join.parents[:2])
        shared = set(first).intersection(second)
        own, other = ([node for node in each if node not in shared] for each in (first, second))
        is_alike = [(n.name, n.layer) for n in own] == [(n.name, n.layer) for n in other]
        is_traced = all(node.tensor is None for node in own)
        if is_alike and is_traced and any(node.layer is not None for node in own):
            _batch(join, own, rows)


def _batch(join: Node, first_row: list[Node], rows: int) -> None:
    batched: dict[Node, Node] = {}
    for node in first_row:
        parents = [batched.get(parent, parent) for parent in node.parents]
        varying = [parent in batched for parent in node.parents]
        is_picked = node.name in _PICKING and not any(varying) and parents[0].shape[:1] == (rows,)
        if not (is_picked or any(varying)):
            continue  # It is the same for all rows.
        batched[node] = replace(node, shape=(rows, *node.shape), parents=parents)
        if node.layer is None:
            _apply_to_rows(batched[node], node, is_picked, varying)
    if (last := batched.get(join.parents[0])) is not None:
        join.function, join.parents = torch.Tensor.reshape, [last]
        join.arguments = (last, (-1, *join.shape[1:])), {}


def _apply_to_rows(batched: Node, node: Node, is_picked: bool, varying: list[bool]) -> None:
    def one_row(*values: Tensor) -> Tensor:
        return run_operation(node, dict(zip(node.parents, values, strict=True)), dropout=True)

    def all_rows(first: Tensor, *others: Tensor) -> Tensor:
        # As a batch of its own, each row is the first one.
        axes = [is_picked or varying[0], *varying[1:]]
        apply = torch.vmap(one_row, tuple(0 if a else None for a in axes), randomness="different")
        return apply(first[:, None] if is_picked else first, *others)

    all_rows.__name__ = node.name
    batched.function, batched.arguments = all_rows, (tuple(batched.parents), {})
    batched.part, batched.in_place = None, False
