"""The hyperparameters that a record holds: plain values that are safe to share."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from qmetric_lightning.report.privacy import shareable

# A longer list is data, not a setting.
_LONGEST_LIST = 64


def plain_items(values: Any) -> dict[str, Any]:
    """Those of a mapping's items that are plain, with no credentials and no home folder."""
    items = {}
    for key in values if isinstance(values, Mapping) else ():
        if isinstance(key, str) and not key.startswith("_"):
            # A circuit or a tensor is no plain value, and a lazy config may raise anything.
            with suppress(Exception):
                items[key] = _plain(values[key])
    return shareable(items)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        # A file name that is not UTF-8 could not be written as JSON.
        return str(value).encode(errors="replace").decode()
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return plain_items(value)
    if isinstance(value, Sequence) and len(value) <= _LONGEST_LIST:
        return [_plain(item) for item in value]
    raise TypeError(type(value).__name__)
