"""What can be told about a batch of unknown layout."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_TARGET_KEYS = ("y", "label", "labels", "target", "targets")


def batch_size(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 if it has none.

    Lightning's own function warns or raises on a batch that it finds ambiguous.

    >>> import torch
    >>> batch_size({"name": "a", "pair": (torch.zeros(5, 2), torch.zeros(5))}), batch_size(None)
    (5, 1)
    """
    return _first_length(batch) or 1


def _first_length(batch: Any) -> int:
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim else 0
    if not isinstance(batch, (list, tuple)):
        batch = batch.values() if isinstance(batch, Mapping) else ()
    for part in batch:
        if length := _first_length(part):
            return length
    return 0


def batch_targets(batch: Any, rows: int) -> Tensor | None:
    """The batch's targets as (rows,), if it has one real number for each row."""
    if isinstance(batch, Mapping):
        targets = next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    else:
        targets = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if isinstance(targets, Tensor) and targets.numel() == rows and not targets.is_complex():
        return targets.detach().flatten()
    return None
