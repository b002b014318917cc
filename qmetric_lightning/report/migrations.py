"""Brings what an earlier release stored up to the present format, one version at a time.

Every stored record passes through here: a `qmetric.json`, a study's runs, and a checkpoint's.
"""

import math
from collections.abc import Callable
from typing import Any

from qmetric_lightning.report.record import FORMAT_VERSION

Content = dict[str, Any]


def upgrade(content: Content) -> Content:
    """A record's parsed JSON in the present format."""
    for version in range(content["format_version"], FORMAT_VERSION):
        content = _STEPS[version](content) | {"format_version": version + 1}
    return content


def _from_version_1(content: Content) -> Content:
    """Version 1 gave EDQFS and FMCR as plain values even where too few rows had capped them."""
    metrics, layers, bounds = content.get("metrics", {}), content.get("layers", {}), {}
    most_rows = content.get("settings", {}).get("max_samples")
    for name, layer in layers.items():
        suffix = f"/{name}" if len(layers) > 1 else ""
        rows = len(layer.get("projection", ()))
        was_cut = rows == most_rows or any(
            e.get("rows", 0) > rows for e in layer.get("evidence", ())
        )
        # A sample of n rows makes EDQFS too low by about the share EDQFS / n.
        if rows and was_cut and metrics.get(f"edqfs{suffix}", 0) > rows / 10:
            bounds[f"edqfs{suffix}"] = [metrics[f"edqfs{suffix}"], math.inf]
            bounds[f"fmcr{suffix}"] = [0, metrics[f"fmcr{suffix}"]]
    return content | {"bounds": bounds}


_STEPS: dict[int, Callable[[Content], Content]] = {1: _from_version_1}
