"""What the terminal and the HTML both say about a report, as plain text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qmetric_lightning.catalog import CATALOG, MetricInfo
from qmetric_lightning.report.record import Report

_REFERENCE_NAMES = {
    "qce": "Haar",
    "entangling_capability": "Haar",
    "expressibility_kl": "sampling floor",
    "expressibility_kl_haar_bins": "sampling floor",
}


@dataclass(frozen=True)
class MetricRow:
    """One line of the table of metrics."""

    info: MetricInfo
    layer: str
    """Empty for the whole model's value."""
    value: str
    uncertainty: str
    reference: str


def format_number(value: float, digits: int = 4) -> str:
    """`value` to `digits` significant digits.

    >>> format_number(21 / 33), format_number(math.inf), format_number(math.nan)
    ('0.6364', '∞', 'undefined')
    """
    if math.isnan(value):
        return "undefined"
    return f"{value + 0.0:.{digits}g}".replace("inf", "∞")


def count_of(number: int, noun: str) -> str:
    """A number with its noun, such as "1 epoch" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def list_names(names: Sequence[str], most: int = 8) -> str:
    """The first `most` names, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def metric_rows(report: Report) -> list[MetricRow]:
    """The report's metrics in the catalog's order, each followed by its layers' values."""
    rows = []
    for base, info in CATALOG.items():
        for key in sorted(key for key in report.metrics if key.partition("/")[0] == base):
            value = format_number(report.metrics[key])
            layer = key.partition("/")[2]
            rows.append(
                MetricRow(info, layer, value, _uncertainty(report, key), _reference(report, key))
            )
    return rows


def skipped_by_reason(report: Report) -> dict[str, list[str]]:
    """Each reason once, with the acronyms of the metrics that it explains."""
    groups: dict[str, list[str]] = {}
    for key, reason in report.skipped.items():
        base, _, layer = key.partition("/")
        name = CATALOG[base].acronym if base in CATALOG else base
        groups.setdefault(reason, []).append(f"{name} ({layer})" if layer else name)
    return groups


def title_of(report: Report) -> str:
    """The model's name, or "Circuit" for a report with no run."""
    return report.run.model if report.run else "Circuit"


def describe_run(report: Report) -> str:
    """How far the run got, in a few words."""
    run = report.run
    if run is None:
        return ""
    parts = [
        count_of(run.epochs, "epoch"),
        count_of(run.steps, "step"),
        count_of(run.trainable_parameters, "trainable parameter"),
    ]
    if run.status != "finished":
        parts.append("unfinished" if run.status == "running" else run.status)
    return ", ".join(parts)


def final_scores(report: Report) -> dict[str, str]:
    """The last training loss, validation loss and monitored score."""
    keys = ["train_loss", "val_loss", report.run.score_key if report.run else None]
    return {
        key: format_number(report.history[key][-1])
        for key in keys
        if key and report.history.get(key)
    }


def _uncertainty(report: Report, key: str) -> str:
    if key in report.intervals:
        return " to ".join(format_number(bound) for bound in report.intervals[key])
    if key in report.standard_errors:
        return f"± {format_number(report.standard_errors[key], 2)}"
    return ""


def _reference(report: Report, key: str) -> str:
    if key not in report.references:
        return ""
    name = _REFERENCE_NAMES.get(key.partition("/")[0], "reference")
    return f"{name} {format_number(report.references[key])}"
