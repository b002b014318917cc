"""The table of metrics that the page and the terminal show: a row each, and a column a layer."""

from dataclasses import dataclass, replace

from qmetric_lightning.catalog import CATALOG, MetricInfo
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import format_metric, uncertainty_of
from qmetric_lightning.report.views.marks import Mark, findings_about, mark_of
from qmetric_lightning.report.views.scales import TERMS, range_of, reference_of

_MOST_LAYERS = 5


@dataclass(frozen=True)
class MetricCell:
    value: str
    note: str
    """Its uncertainty; in a column of extremes, its layer."""
    mark: Mark


@dataclass(frozen=True)
class MetricRow:
    info: MetricInfo
    cells: dict[str, MetricCell]
    """By column. A value that was skipped has none."""
    mark: Mark
    codes: list[str]
    """Of the findings that make it worth a look."""
    range: str
    reference: str

    @property
    def term(self) -> str | None:
        """The word in the reference that needs explaining."""
        return next((term for term in TERMS if self.reference.startswith(term)), None)


def metric_columns(report: Record) -> list[str]:
    """The whole model's heading, then each layer's; of many layers, only the extremes'."""
    if len(report.layers) < 2:
        return ["Value"]
    return ["Whole model", *(report.layers if not _is_long(report) else ("Lowest", "Highest"))]


def metric_rows(report: Record) -> list[MetricRow]:
    """The report's metrics, in the catalog's order."""
    return [row for info in CATALOG.values() if (row := _row(report, info))]


def _is_long(report: Record) -> bool:
    return len(report.layers) > _MOST_LAYERS


def _row(report: Record, info: MetricInfo) -> MetricRow | None:
    whole, *layers = metric_columns(report)
    keys = {whole: info.key} | {name: f"{info.key}/{name}" for name in report.layers if layers}
    if not (keys := {column: key for column, key in keys.items() if key in report.metrics}):
        return None
    cells = {
        column: MetricCell(
            format_metric(report, key), uncertainty_of(report, key), mark_of(report, key)
        )
        for column, key in keys.items()
    }
    marks = {cell.mark for cell in cells.values()}
    mark: Mark = "worth a look" if "worth a look" in marks else min(marks)
    if _is_long(report):
        ranked = sorted(keys.keys() - {whole}, key=lambda name: (report.metrics[keys[name]], name))
        for column, name in zip(layers, ranked[:1] + ranked[-1:], strict=False):
            cells[column] = replace(cells[name], note=name)
    codes = dict.fromkeys(finding.code for finding in findings_about(report, info.key))
    return MetricRow(
        info, cells, mark, list(codes), range_of(report, info.key), _reference(report, keys)
    )


def _reference(report: Record, keys: dict[str, str]) -> str:
    """The reference that all columns share, or else each one's."""
    references = {column: reference_of(report, key) for column, key in keys.items()}
    references = {column: text for column, text in references.items() if text}
    if len(references) > 1:
        references.pop(metric_columns(report)[0], None)
    is_shared = len(references) >= len(keys) - 1 and len(set(references.values())) == 1
    if is_shared:
        return next(iter(references.values()))
    listed = [f"{text} ({column})" for column, text in references.items()]
    return "; ".join(listed[:_MOST_LAYERS]) + "; …" * (len(listed) > _MOST_LAYERS)
