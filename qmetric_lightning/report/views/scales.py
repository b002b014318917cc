"""What to read a metric against in this run: its range in numbers, and its reference."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.record import LayerRecord, Record
from qmetric_lightning.report.views.formatting import (
    BLIND_BINS,
    format_number,
    is_blind,
    target_of,
)

TERMS = {
    "Haar": "the value for states drawn entirely at random",
    "sampling floor": "what entirely random states score on this many samples",
}
FIXED = "fixed by construction"
_REFERENCE_NAMES = {
    "qce": "Haar",
    "entangling_capability": "Haar",
    "expressibility_kl": "sampling floor",
    "expressibility_kl_haar_bins": "sampling floor",
}
# What is left of a range whose top depends on something that the record does not hold.
_OPEN_RANGES = {
    **dict.fromkeys(("eee", "qmi"), "0 bits or more"),
    **dict.fromkeys(("expressibility_kl_haar_bins", "qlad", "qlad_across"), "0 or more"),
    "fmcr": "above 0",
    "edqfs": "1 or more",
}


def range_of(report: Record, key: str) -> str:
    """The values that a metric can take on this run's circuits, such as "0 to 0.109"."""
    base = key.partition("/")[0]
    if base not in _OPEN_RANGES:
        return CATALOG[base].range
    tops = [_top(report, base, layer) for layer in report.layers_of(key)]
    if not tops or not all(tops):
        return _OPEN_RANGES[base]
    if base == "edqfs" and max(tops) == 1:
        return "always 1"
    low = {"fmcr": "above 0, up", "edqfs": "1"}.get(base, "0")
    unit = (" bit" if max(tops) == 1 else " bits") if base in ("eee", "qmi") else ""
    top = f"{max(tops):,.0f}" if 1 <= max(tops) < 1e9 and max(tops) % 1 == 0 else None
    return f"{low} to {top or format_number(max(tops), 3)}{unit}"


def reference_of(report: Record, key: str) -> str:
    """What to compare the value with, or why it says less than it seems to."""
    base, layers = key.partition("/")[0], report.layers_of(key)
    if key == "tei":
        return _arrival(report)
    if is_blind(report, key):
        return f"blind at this width: {BLIND_BINS}"
    if base == "qcf":
        return _each_once(f"noise: {noise}" for each in layers if (noise := each.get("qcf_noise")))
    if layers and all(reasons := [_why_fixed(report, base, layer) for layer in layers]):
        return f"{FIXED}: {_each_once(reasons)}"
    if base == "qlad_across":
        return _spread(report)
    if key not in report.references:
        return ""
    return f"{_REFERENCE_NAMES.get(base, 'reference')} {format_number(report.references[key])}"


def _spread(report: Record) -> str:
    """What the rules read in place of QLAD-across, over all layers."""
    latest = (
        each.output_spread for layer in report.layers.values() for each in layer.evidence[-1:]
    )
    spreads = sorted(100 * each for each in latest if each is not None and math.isfinite(each))
    ends = (f"{each:.0f}%" if each >= 1 else f"{each:.2f}%" for each in spreads[:1] + spreads[-1:])
    span = " to ".join(dict.fromkeys(ends))
    return span and f"from input to input, the outputs vary by {span} of their size"


def _each_once(phrases: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(phrases))


def _probabilities(report: Record, layer: LayerRecord) -> float:
    """How many probabilities the features are; 0 if they are something else."""
    if layer.qubits and report.settings.get("features") == "probabilities":
        return 2.0 ** min(layer.qubits, 1000)
    return (layer.evidence[-1].probabilities or 0) if layer.evidence else 0


def _why_fixed(report: Record, base: str, layer: LayerRecord) -> str:
    if base in ("fmcr", "edqfs", "qlad") and len(layer.spectrum) == 1:
        return "one output is the only feature"
    if base in ("fmcr", "edqfs") and _probabilities(report, layer) == 2:
        return "two probabilities always lie on a line"
    return ""


def _top(report: Record, base: str, layer: LayerRecord) -> float:
    """The most that a metric can be on one layer; 0 if the record does not tell."""
    settings: dict[str, Any] = report.settings
    count, qubits = _probabilities(report, layer), layer.qubits or 0
    side = len(settings.get("subsystem") or range(qubits // 2))
    if base == "eee":
        return max(min(side, qubits - side), 0)
    if base == "qmi":
        return max(2 * min(side, len(settings.get("other") or range(qubits - side))), 0)
    if base == "expressibility_kl_haar_bins":
        return math.log(len(layer.get("haar_bin_counts") or [0]))
    if base == "edqfs":
        # A spectrum has no more components than rows, so only a shorter one counts the features.
        is_whole = layer.evidence and len(layer.spectrum) < layer.evidence[-1].rows
        return count or (len(layer.spectrum) if is_whole else 0)
    if base == "fmcr":
        return _input_width(report, layer)
    return (1 - 1 / count) / count if count else 0


def _input_width(report: Record, layer: LayerRecord) -> int:
    """FMCR is the width over the components that the features need, so their product gives it."""
    name = next(name for name, each in report.layers.items() if each is layer)
    ratio = report.metrics.get(report.layer_key("fmcr", name), math.nan)
    threshold: Any = report.settings.get("variance_threshold", math.nan)
    width = ratio * (1 + sum(share < threshold for share in accumulate(layer.spectrum)))
    is_known = layer.spectrum and math.isfinite(width + threshold)
    return round(width) if is_known and math.isclose(width, round(width)) else 0


def _arrival(report: Record) -> str:
    """What TEI counted, so that a wrong target shows."""
    run, efficiency = report.run, report.metrics["tei"]
    if run is None or run.score_key is None or run.score_threshold is None:
        return ""
    if not math.isfinite(efficiency):
        return f"never reached {target_of(run)}"
    epoch = round(efficiency * run.trainable_parameters)
    arrival = f"{target_of(run)} in epoch {epoch}"
    scores = finite_curve(report, run.score_key)
    fell = epoch == min(scores, default=None) and scores[max(scores)] < scores[epoch]
    if fell and run.score_mode == "max" and "acc" not in run.score_key.lower():
        return f'{arrival}, and it fell from there; if it should fall, set mode="min"'
    return arrival
