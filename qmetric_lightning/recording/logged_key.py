"""Finds and follows one of the values that the user's module logs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

_FIRST_LOADER = "/dataloader_idx_0"
_TRAINING, _VALIDATION = "(train|training)", "(val|valid|validation|eval|dev)"


def _usual(stage: str, quantity: str) -> str:
    return f"{stage}[_/. -]?{quantity}|{quantity}[_/. -]?{stage}"


TRAIN_LOSS = _usual(_TRAINING, "loss")
VAL_LOSS = _usual(_VALIDATION, "loss")
VAL_ACCURACY = _usual(_VALIDATION, "(acc|accuracy|binaryaccuracy|multiclassaccuracy)")


class LoggedKey:
    """A key of `trainer.callback_metrics`, named by the user or matched by a usual pattern.

    With several validation loaders, a key without a loader's suffix means the first loader.
    """

    def __init__(self, name: str | None, usual: str) -> None:
        self.name = name
        self.named_by_user = name is not None
        self.seen = False
        self._usual = re.compile(usual, re.IGNORECASE)
        self._searched = 0
        self._last: Tensor | None = None

    @property
    def is_usual(self) -> bool:
        return self.name is not None and self._usual.fullmatch(self.name) is not None

    def fresh(self, metrics: Mapping[str, Any]) -> Tensor | None:
        """The value, unless it is the one last returned: Lightning keeps stale values around."""
        if self.name is None and len(metrics) != self._searched:
            self._searched = len(metrics)
            names = (key.removesuffix(_FIRST_LOADER) for key in metrics)
            self.name = next(filter(self._usual.fullmatch, names), None)
        if self.name is None:
            return None
        value = metrics.get(self.name, metrics.get(self.name + _FIRST_LOADER))
        if not isinstance(value, Tensor) or value.numel() != 1:
            return None
        # Each look gives a new view of the value. Holding the last keeps its address taken.
        if self._last is not None and value.data_ptr() == self._last.data_ptr():
            return None
        self._last, self.seen = value, True
        return value

    def why_missing(self, what: str, argument: str, keys: Iterable[str]) -> str:
        """Say that the key never came, which keys did, and how to name the right one."""
        logged = ", ".join(key for key in keys if not key.startswith("qmetric")) or "nothing"
        cause = f"{self.name!r} was never logged" if self.name else f"No {what} was logged"
        return f"{cause}. The module logs: {logged}. Name the key with {argument}"
