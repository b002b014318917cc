"""The width and the classes of a DataModule that is known only once it is read."""

from typing import Any

import torch

_MOST_CLASSES = 1000


def count_features(data: Any) -> int:
    """Its `n_features`, or else the width of its first training batch."""
    return data.n_features if hasattr(data, "n_features") else _batches(data, 1)[0][0].shape[1]


def count_classes(data: Any) -> int | None:
    """Its `n_classes` or `num_classes`, or else what its targets show. None in a regression."""
    for name in ("n_classes", "num_classes"):
        if hasattr(data, name):
            return getattr(data, name)
    targets = torch.cat([targets.flatten() for _, targets in _batches(data)])
    if targets.is_floating_point():
        return 2 if ((targets == 0) | (targets == 1)).all() else None
    if not 0 <= (low := int(targets.min())) < (high := int(targets.max())) < _MOST_CLASSES:
        raise ValueError(
            f"{type(data).__name__} gives whole-number targets from {low} to {int(targets.max())}. "
            "Number the classes from 0, or give floats for a regression."
        )
    return high + 1


def _batches(data: Any, most: int | None = None) -> list[Any]:
    data.prepare_data()
    data.setup("fit")
    batches = []
    for batch in data.train_dataloader():
        is_pair = isinstance(batch, list | tuple) and len(batch) == 2
        if not (is_pair and all(map(torch.is_tensor, batch)) and batch[0].ndim == 2):
            raise ValueError(
                f"{type(data).__name__} must give batches of two tensors: inputs (rows, features) "
                "and targets (rows,). For other batches, add QMetric() to a Trainer of your own."
            )
        # Past the first, only the targets are kept: the whole set may not fit in memory.
        batches.append(batch if most else (None, batch[1]))
        if len(batches) == most:
            break
    if not batches:
        raise ValueError(f"{type(data).__name__} gives no training batch.")
    return batches
