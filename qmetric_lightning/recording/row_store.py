"""Keeps some of the batches of an epoch, evenly spread, however many there are."""

from collections.abc import Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.inquiry.rows import STEP, field_key

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 2048, 64, 2**23
_MOST_BATCHES = 256


class RowStore:
    """When it is full, it drops every other batch and from then on takes half as many."""

    def __init__(self, stride: int = 1) -> None:
        self._batches: list[tuple[int, int, dict[str, Tensor]]] = []
        self._offered = self._values = self.rows = 0
        self._stride = stride
        self.is_stale = False
        """Whether later epochs have passed it by."""

    def successor(self) -> "RowStore":
        """An empty store for the next epoch, which skips the batches that this one has dropped."""
        # With few rows left, the epochs have become shorter.
        is_filled = 4 * self.rows > _MOST_ROWS or 4 * len(self._batches) > _MOST_BATCHES
        return RowStore(self._stride if is_filled else 1)

    @property
    def offered_rows(self) -> int:
        """Of all batches: exact if none was dropped, and else as if they were like those kept."""
        return self.rows * self._offered // max(1, len(self._batches))

    def wants_next(self) -> bool:
        """Whether to keep the batch that is about to run. Ask once for each."""
        self._offered += 1
        return (self._offered - 1) % self._stride == 0

    def add(self, columns: dict[str, Tensor], rows: int, step: int) -> None:
        """Keep `columns`, which must be copies."""
        if rows > _MOST_ROWS:
            chosen = torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
            columns, rows = {key: part[chosen] for key, part in columns.items()}, _MOST_ROWS
        self._batches.append((step, rows, columns))
        self.rows += rows
        self._values += sum(map(Tensor.numel, columns.values()))
        is_full = self.rows > _MOST_ROWS or self._values > _MOST_VALUES
        is_full = is_full or len(self._batches) > _MOST_BATCHES
        if is_full and self.rows > 2 * _FEWEST_ROWS and len(self._batches) > 1:
            before, self._batches, self._stride = self.rows, self._batches[::2], 2 * self._stride
            self.rows = sum(count for _, count, _ in self._batches)
            self._values = self._values * self.rows // before

    def shapes(self, key: str) -> set[torch.Size]:
        """Those that a column's rows have."""
        return {batch[key].shape[1:] for _, _, batch in self._batches if key in batch}

    def columns(self, padded: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        """On the CPU, those that all batches have in one shape, and each row's step.

        Args:
            padded: The shapes to which the rows of some columns are filled with zeros.
        """
        # A plain loop may give targets in some steps only.
        fields = [sum(key.startswith(field_key("")) for key in each[2]) for each in self._batches]
        complete = compress(self._batches, (count == max(fields) for count in fields))
        steps, counts, batches = zip(*complete, strict=True)
        joined = {STEP: torch.tensor(steps).repeat_interleave(torch.tensor(counts))}
        for key in batches[-1]:
            parts = [batch[key] for batch in batches if key in batch]
            parts = [_filled(part, padded[key]) for part in parts] if key in padded else parts
            if len(parts) == len(batches) and len({p.shape[1:].numel() for p in parts}) == 1:
                column = torch.cat([part.reshape(-1, *parts[0].shape[1:]).cpu() for part in parts])
                is_half = column.is_floating_point() and column.element_size() < 4
                joined[key] = column.float() if is_half else column.clone()
        return joined


def widest_shapes(stores: Sequence[RowStore], keys: Sequence[str]) -> dict[str, list[int]]:
    """For the columns that each batch pads to a length of its own, the shape that holds all."""
    shapes = {key: set().union(*(store.shapes(key) for store in stores)) for key in keys}
    return {
        key: list(map(max, *each))
        for key, each in shapes.items()
        if len(each) > 1 and len(set(map(len, each))) == 1
    }


def _filled(part: Tensor, shape: Sequence[int]) -> Tensor:
    gaps = [wanted - size for wanted, size in zip(shape, part.shape[1:], strict=True)]
    return F.pad(part, [side for gap in reversed(gaps) for side in (0, gap)])
