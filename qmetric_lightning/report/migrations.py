"""Brings what an earlier release stored up to the present format, one version at a time.

Every stored record passes through here: a `qmetric.json`, a study's runs, and a checkpoint's.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from qmetric_lightning.report.record import FORMAT_VERSION

Content = dict[str, Any]

DEFAULTS_OF_VERSION_1 = {"max_samples": 128}
"""The settings whose default has changed since."""
_STAGES_OF_VERSION_1 = {
    "overfitting": "data",
    "gradient_blocked": "front",
    "encoding_wraps": "encoding",
    "barren_plateau": "circuit",
    "dead_parameters": "circuit",
    "no_entanglement": "circuit",
    "collapsed_features": "readout",
    "output_mismatch": "readout",
    "not_finite": "loss",
    "not_trained": "optimizer",
    "noise_sensitive": "device",
    "shot_noise": "device",
}


def upgrade(content: Content) -> Content:
    """A record's parsed JSON in the present format."""
    for version in range(content["format_version"], FORMAT_VERSION):
        content = _STEPS[version][0](content) | {"format_version": version + 1}
    return content


def upgrade_state(state: Content) -> Content:
    """A callback's state in the present format. The record in it is upgraded when it is read."""
    for version in range(state["version"], FORMAT_VERSION):
        state = _STEPS[version][1](state)
    return state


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
    findings = [
        finding | {"stage": _STAGES_OF_VERSION_1.get(finding.get("code"))}
        for finding in content.get("findings", ())
    ]
    return content | {"bounds": bounds, "findings": findings}


def _state_from_version_1(state: Content) -> Content:
    """Version 1 measured every quantity from the first validated epoch on, with no timetable."""
    watchers, record = dict(state["probes"]), json.loads(state["report"])
    if "layers" in watchers:
        done = ["layer_evidence", "drawing", "locality", "volume", "state_spread"]
        done += ["expressibility", "circuit_fidelity"]
        begun = [name for name, layer in record["layers"].items() if layer["qubits"]]
        timetable = {"measured": {name: dict.fromkeys(done, 1) for name in begun}}
        watchers["layers"] = watchers["layers"] | {"timetable": timetable, "last_epochs": {}}
    return state | {"watchers": watchers}


_Migration = Callable[[Content], Content]
_STEPS: dict[int, tuple[_Migration, _Migration]] = {1: (_from_version_1, _state_from_version_1)}
"""By version: what brings its record, and its callback state, to the next."""
