"""Rebuilds the batches of a plain loop from its forward passes and the targets that it gave."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.recording.plain.held_calls import ForwardPass


def as_batch(passes: Sequence[ForwardPass], targets: Tensor | None) -> dict[str, Tensor]:
    inputs = _inputs_of(passes, None if targets is None else targets.shape[0])
    batch = {f"x{position}": each for position, each in enumerate(inputs)}
    return batch if targets is None else {"targets": targets} | batch


def pair_with_targets(
    passes: Sequence[ForwardPass], targets: Tensor | None
) -> list[tuple[Sequence[ForwardPass], Tensor | None]]:
    """The last passes whose rows add up to the targets', each with its own; else all as one."""
    if targets is not None and len({each.module for each in passes}) == 1:
        sizes: list[int] = []
        with suppress(IndexError):
            while sum(sizes) < len(targets):
                sizes.insert(0, batch_size(passes[-1 - len(sizes)].inputs))
        is_by_row = len(passes) == len(targets) and all(x.ndim < 2 for x in passes[0].inputs)
        if sum(sizes) == len(targets) and not is_by_row:
            parts = ([each] for each in passes[-len(sizes) :])
            return list(zip(parts, targets.split(sizes), strict=True))
    return [(passes, targets)]


def sorted_inputs(passes: Sequence[ForwardPass]) -> list[Tensor]:
    """The same for two batches of the same rows, in whatever order."""
    dense = (each.detach().to_dense().real for each in _inputs_of(passes))
    return [each.flatten().float().sort().values for each in dense]


def _inputs_of(passes: Sequence[ForwardPass], rows: int | None = None) -> list[Tensor]:
    """What the loop gave the model. Passes over parts of a batch, or its `rows`, are joined."""
    parts = [each.inputs for each in passes if each.module is passes[0].module]
    if len(parts) < 2:
        return parts[0] if parts else []
    parts = [[each.detach() for each in part] for part in parts]
    with suppress(RuntimeError, ValueError):  # parts that do not fit together
        joined = [torch.stack(each) for each in zip(*parts, strict=True)]
        if len(parts) == rows and all(each.shape[1:2] != (1,) for each in joined):
            return joined
    with suppress(RuntimeError, ValueError):
        return [torch.cat(each) for each in zip(*parts, strict=True)]
    return []
