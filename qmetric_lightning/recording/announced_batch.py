"""A batch as it was before it ran. Users recode labels in place, and often in training alone."""

from typing import Any

from torch import Tensor

from qmetric_lightning.task import batch_fields


class AnnouncedBatch:
    def __init__(self, batch: Any = None) -> None:
        self._batch = batch
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(self) -> None:
        """Call before the batch runs."""
        # Holding each field keeps its id taken.
        fields = batch_fields(self._batch).values()
        self._copies = {id(field): (field, field.detach().clone()) for field in fields}

    def take(self, field: Tensor) -> Tensor:
        """A copy of one of the batch's tensors: the early one, if there is one."""
        known = self._copies.pop(id(field), None)
        return known[1] if known else field.detach().clone()
