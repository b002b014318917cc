"""A record as users hold it: it prints, and displays in Jupyter."""

import os
from pathlib import Path

from qmetric_lightning.report.findings import judge
from qmetric_lightning.report.html import in_frame, render_html
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.report_files import ReportFiles
from qmetric_lightning.report.storage import find_report, parse_record
from qmetric_lightning.report.views.plain_text import as_text
from qmetric_lightning.report.views.terminal import print_report


class Report(Record):
    """The result of a monitored run, or of inspecting a circuit. `Record` has its fields."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `.html`, `.csv`, `.tex` or `.json`, by the suffix.

        Raises:
            FileExistsError: If `path` holds anything but an earlier report in that form.
        """
        return ReportFiles(self).save(path)

    def __str__(self) -> str:
        """The summary that ends a run."""
        return as_text(lambda console: print_report(self, console))

    def _repr_html_(self) -> str:
        """The HTML page, for Jupyter."""
        return in_frame(render_html(self))


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a report from a `qmetric.json` or from a run's folder.

    Raises:
        FileNotFoundError: If there is no report there.
        ValueError: If the file is damaged, is no report, or has a newer format.
    """
    file = find_report(path)
    report = parse_record(file.read_bytes(), Report, str(file))
    if "verdict" not in report.model_fields_set:  # as in version 1
        report.verdict = judge(report)
    return report
