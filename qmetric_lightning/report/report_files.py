"""A report as a `Result`, so that it saves as the others do."""

import math
from dataclasses import dataclass
from typing import ClassVar

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.html import render_html
from qmetric_lightning.report.outputs import FileForm
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.storage import record_text
from qmetric_lightning.report.tables import Cell, IntervalCell, Table, with_error
from qmetric_lightning.report.views import formatting


@dataclass
class ReportFiles(Result):
    """The page and the JSON are the run's own. CSV and LaTeX have the final values."""

    title = "Report"
    suffixes: ClassVar[dict[str, FileForm]] = {**Result.suffixes, ".json": "json"}

    report: Record

    def lead(self) -> list[str]:
        found = [f"{formatting.finding_heading(f)}. {f.message}" for f in self.report.findings]
        return [formatting.verdict_line(self.report), *found] if self.report.run else found

    def tables(self, view: View) -> list[Table]:
        report = self.report
        score = report.run.score_key if report.run else None
        curves = dict.fromkeys([score, "train_loss", "val_loss"])
        rows: list[list[Cell]] = [
            [key, "", report.history[key][-1]] for key in curves if key and report.history.get(key)
        ]
        notes = [formatting.score_caveat(report)] if report.run else []
        for key, value in report.metrics.items():
            base, _, layer = key.partition("/")
            name = CATALOG[base].acronym if base in CATALOG else base
            cell = with_error(value, report.intervals.get(key), report.standard_errors.get(key))
            if key in report.bounds:
                cell = IntervalCell(math.nan, *report.bounds[key], kind="bound")
            if formatting.is_blind(report, key):
                name += " (too wide for its bins)"
            rows.append([name, layer, cell])
        for reason, names in formatting.skipped_by_reason(report).items():
            notes.append(f"Skipped {', '.join(names)}: {reason}")
        columns = ["Quantity", "Layer", "Value"]
        return [Table(formatting.title_of(report), columns, rows, list(filter(None, notes)))]

    def render(self, form: FileForm) -> str:
        if form == "json":
            return record_text(self.report)
        return render_html(self.report) if form == "html" else super().render(form)
