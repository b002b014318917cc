"""Finds the inputs and the targets in a batch of unknown layout."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from qmetric_lightning.errors import NotMeasurableError

TargetPointer = str | int | Callable[[Any], Tensor] | None
"""A key, attribute or index of the batch, or a function of it. None is to look for the targets."""

_TARGET_NAME = re.compile(r"(.*[._])?(ys?|labels?|targets?|class(es)?)([._].*)?", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(.*[._])?(ids?|idx|index|indices|weights?|mask)", re.IGNORECASE)


def batch_fields(batch: Any, path: str = "") -> dict[str, Tensor]:
    """The batch's real, dense tensors by their path, such as "0" or "image.pixels"."""
    if isinstance(batch, Tensor):
        is_plain = batch.ndim and batch.layout == torch.strided and not batch.is_complex()
        return {path: batch} if is_plain else {}
    if _is_uncollated(batch):
        return batch_fields(default_collate(batch), path)
    if isinstance(batch, Mapping):
        parts: Any = batch.items()
    elif isinstance(batch, list | tuple):
        parts = zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True)
    else:
        attributes = getattr(batch, "__dict__", {}).items()
        parts = (item for item in attributes if isinstance(item[1], Tensor))
    fields: dict[str, Tensor] = {}
    for key, part in parts:
        fields |= batch_fields(part, f"{path}.{key}" if path else str(key))
    return fields


def _is_uncollated(batch: Any) -> bool:
    """Whether it is a list of rows, as from `collate_fn=list`. Only a row holds a bare number."""
    if not (isinstance(batch, list) and batch and isinstance(batch[0], tuple)):
        return False
    shapes = {tuple(getattr(part, "shape", None) for part in row) for row in batch}
    return len(shapes) == 1 and None not in (first := shapes.pop()) and () in first


def target_path(fields: Mapping[str, Tensor]) -> str | None:
    """The field that is named as targets are, or else the narrowest one after the first."""
    if named := [path for path in fields if _TARGET_NAME.fullmatch(path)]:
        return min(named, key=len)
    paths = [path for path in fields if not _BOOKKEEPING.fullmatch(path)]
    if len(paths) < 2:
        return None
    first, second = fields[paths[0]], fields[paths[1]]
    if first.ndim == 1 and second.ndim > 1 and len(paths) == 2:
        return paths[0]
    return min(paths[1:], key=lambda path: fields[path].shape[1:].numel())


def find_targets(batch: Any, pointer: TargetPointer = None) -> Tensor | None:
    """The batch's targets as it holds them, or None if it seems to have none.

    >>> x, y = torch.zeros(2, 3), torch.tensor([0, 1])
    >>> find_targets((x, y)), find_targets({"label": y, "image": x}), find_targets([x])
    (tensor([0, 1]), tensor([0, 1]), None)

    Raises:
        NotMeasurableError: `pointer` points to no tensor.
    """
    if callable(pointer):
        return torch.as_tensor(pointer(batch))
    fields = batch_fields(batch)
    if pointer is None:
        path = target_path(fields)
        return None if path is None else fields[path]
    if isinstance(pointer, int) and isinstance(batch, list | tuple):
        fields |= {
            str(i - shift): part for i, part in enumerate(batch) for shift in (0, len(batch))
        }
    if not isinstance(found := fields.get(str(pointer)), Tensor):
        known = ", ".join(map(repr, batch_fields(batch))) or "none"
        raise NotMeasurableError(
            f"targets={pointer!r} names no tensor of the batch. Its tensors are: {known}."
        )
    return found
