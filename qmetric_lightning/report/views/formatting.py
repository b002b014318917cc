"""What the terminal and the HTML both say about a report, as plain text."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.record import Finding, Record, Run

BLIND_BINS = "nearly all Haar fidelities fall in the first bin, so 0 proves nothing. Use KL-Haar"
NO_CAUSE = "No check found a fault, which does not show that the model learned."
# Equal samples leave an error that is only rounding.
_ROUNDING = 1e-12
_MOST_SKIPPED = 4
OUTCOMES = {
    "learned": "The model learned",
    "partly": "The model learned only partly",
    "not_learned": "The model did not learn",
    "unknown": "It is not known whether the model learned",
}


def format_number(value: float, digits: int = 4) -> str:
    """`value` to `digits` significant digits.

    >>> format_number(21 / 33), format_number(math.inf), format_number(math.nan)
    ('0.6364', '∞', 'undefined')
    """
    if math.isnan(value):
        return "undefined"
    return f"{value + 0.0:.{digits}g}".replace("inf", "∞")


def round_to_error(value: float, error: float) -> str:
    """`value` with no digit beyond the second of `error`, and at most four.

    >>> round_to_error(0.0001425, 0.015), round_to_error(314.159, 21), round_to_error(0.12345, 1e-9)
    ('0.000', '314', '0.1235')
    """
    if not (_ROUNDING < error < math.inf and math.isfinite(value)):
        return format_number(value)
    decimals = 1 - math.floor(math.log10(error))
    if abs(value) >= 10.0 ** (4 - decimals):
        return format_number(value)
    rounded = round(value, decimals) + 0.0
    return f"{rounded:.{max(decimals, 0)}f}" if decimals <= 6 else format_number(rounded)


def format_bound(low: float, high: float) -> str:
    """What is known of a value between two ends.

    >>> format_bound(97.31, math.inf), format_bound(0, 0.0893), format_bound(0.0912, 0.1734)
    ('≥ 97.3', '≤ 0.0893', '0.091 to 0.17')
    """
    if high == math.inf:
        return f"≥ {format_number(low, 3)}"
    if low == 0:
        return f"≤ {format_number(high, 3)}"
    return f"{format_number(low, 2)} to {format_number(high, 2)}"


def format_metric(report: Record, key: str) -> str:
    """A final value, as precisely as it is known."""
    if key in report.bounds:
        return format_bound(*report.bounds[key])
    return round_to_error(report.metrics[key], _error(report, key))


def count_of(number: int, noun: str) -> str:
    """A number with its noun, such as "1 epoch" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def list_names(names: Sequence[str], most: int = 8) -> str:
    """The first `most` names, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def name_classes(classes: Sequence[str]) -> str:
    """Such as "class 3" or "classes 0, 2, 3"."""
    return f"class{'es' * (len(classes) > 1)} {list_names(classes)}"


def target_of(run: Run) -> str:
    """What the run had to reach for TEI, such as "val_acc ≥ 0.9"."""
    return f"{run.score_key} {'≥' if run.score_mode == 'max' else '≤'} {run.score_threshold}"


def bins_are_blind(qubits: int, bins: int = 75) -> bool:
    """Whether the first of the equal-width bins holds over 99% of the Haar fidelities.

    >>> bins_are_blind(8), bins_are_blind(9), bins_are_blind(9, bins=1000)
    (False, True, False)
    """
    # In logarithms, because 2**qubits can overflow a float.
    return qubits > math.log2(1 + math.log(0.01) / math.log(1 - 1 / bins))


def is_blind(report: Record, key: str) -> bool:
    """Whether `key` is an equal-width expressibility that rests on a circuit too wide for it."""
    widths = (layer.qubits or 0 for layer in report.layers_of(key))
    return key.partition("/")[0] == "expressibility_kl" and any(map(bins_are_blind, widths))


def skipped_by_reason(report: Record) -> dict[str, list[str]]:
    """Each reason once, with the acronyms of the metrics that it explains."""
    groups: dict[str, dict[str, list[str]]] = {}
    for key, reason in report.skipped.items():
        base, _, layer = key.partition("/")
        if {report.skipped.get(f"{base}/{each}") for each in report.layers} == {reason}:
            layer = ""
        names = groups.setdefault(reason, {}).setdefault(layer, [])
        if (name := CATALOG[base].acronym if base in CATALOG else base) not in names:
            names.append(name)
    return {
        reason: [_name_skipped(report, names, layer) for layer, names in layers.items()]
        for reason, layers in groups.items()
    }


def _name_skipped(report: Record, names: list[str], layer: str) -> str:
    if not report.layers and len(names) > _MOST_SKIPPED:
        return "the quantum metrics"
    return ", ".join(names) + f" ({layer})" * bool(layer)


def title_of(report: Record) -> str:
    """The model, its width and its start, such as "Net, 3 qubits, 2026-05-04 09:30 UTC"."""
    parts = [report.run.model if report.run else "Circuit"]
    widths = [layer.qubits for layer in report.layers.values() if layer.qubits]
    if len(set(widths)) > 1:
        parts.append(f"{len(widths)} circuits of {min(widths)} to {max(widths)} qubits")
    elif widths:
        circuits = f"{len(widths)} circuits of " if len(widths) > 1 else ""
        parts.append(circuits + count_of(widths[0], "qubit"))
    with suppress(ValueError):
        parts.append(f"{datetime.fromisoformat(report.started or ''):%Y-%m-%d %H:%M %Z}".strip())
    return ", ".join(parts)


def describe_run(report: Record) -> str:
    """How far the run got, in a few words."""
    run = report.run
    if run is None:
        return ""
    parts = [count_of(run.epochs, "epoch"), count_of(run.steps, "step")]
    if not (run.epochs or run.steps):
        parts = ["No training was watched"]
    parts.append(count_of(run.trainable_parameters, "trainable parameter"))
    if run.seed is not None:
        parts.append(f"seed {run.seed}")
    if run.status != "finished":
        parts.append("unfinished" if run.status == "running" else run.status)
    return ", ".join(parts)


def verdict_line(report: Record) -> str:
    """The outcome in words, and its reason."""
    return f"{OUTCOMES[report.verdict.outcome]}. {report.verdict.message}"


def finding_heading(finding: Finding) -> str:
    """Such as "warning: encoding_wraps in qnn (encoding)"."""
    kind = "symptom" if finding.cause else finding.severity
    layer = f" in {'layer ' * finding.layer.isdigit()}{finding.layer}" if finding.layer else ""
    return f"{kind}: {finding.code}{layer}" + (f" ({finding.stage})" if finding.stage else "")


def folded_findings(report: Record) -> list[Finding]:
    """The findings with the likeliest cause's symptoms right after it."""
    return report.findings[:1] + sorted(report.findings[1:], key=lambda each: not each.cause)


def final_scores(report: Record) -> dict[str, str]:
    """The last training loss, validation loss and monitored score."""
    keys = ["train_loss", "val_loss", report.run.score_key if report.run else None]
    return {
        key: format_number(report.history[key][-1]).replace("undefined", "NaN")
        for key in keys
        if key and report.history.get(key)
    }


def score_caveat(report: Record) -> str:
    """A warning where the logged score meets its target, in a model that has not learned."""
    run = report.run
    if not (run and run.scores and report.verdict.has_failed):
        return ""
    if not (values := report.history.get(run.score_key or "")) or run.score_threshold is None:
        return ""
    sign = 1 if run.score_mode == "max" else -1
    if not sign * values[-1] >= sign * run.score_threshold:
        return ""
    return f"{target_of(run)} is no success here: the verdict goes by {run.scores.metric}."


def _error(report: Record, key: str) -> float:
    low, high = report.intervals.get(key, (0, 0))
    return report.standard_errors.get(key, (high - low) / 4)


def uncertainty_of(report: Record, key: str) -> str:
    """A value's 95% interval or standard error; empty if it is exact."""
    if key in report.bounds:
        rows = (
            f"{count_of(report.rows[key], 'row')} give" if key in report.rows else "the rows give"
        )
        return f"{rows} only a bound"
    error = _error(report, key)
    if is_blind(report, key) or error <= _ROUNDING:
        return ""
    if key in report.intervals:
        return " to ".join(round_to_error(end, error) for end in report.intervals[key])
    return f"± {format_number(error, 2)}"
