"""The size of a batch of unknown layout."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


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
