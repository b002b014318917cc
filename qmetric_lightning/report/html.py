"""A report as one HTML file that needs no network."""

import html
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.outlook import outlook_of
from qmetric_lightning.report.privacy import shareable
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.storage import write_atomically
from qmetric_lightning.report.views import formatting
from qmetric_lightning.report.views.picture import Picture


def render_page(template: str, **context: Any) -> str:
    """Fill one of the templates. All that comes from `context` is escaped."""
    return _environment().get_template(template).render(context)


def render_html(report: Record, figures: Mapping[str, Picture] | None = None) -> str:
    """The report's page. `figures` is ``draw_figures(report)``, if it is at hand."""
    return render_page(
        "report.html",
        report=report,
        shareable=shareable,  # the first release's records kept credentials
        title=formatting.title_of(report),
        summary=formatting.describe_run(report),
        verdict=formatting.verdict_line(report),
        findings=formatting.folded_findings(report),
        no_cause=formatting.NO_CAUSE,
        scores=formatting.final_scores(report),
        rows=formatting.metric_rows(report),
        skipped=formatting.skipped_by_reason(report),
        outlook=outlook_of(report),
        pictures=(draw_figures(report) if figures is None else figures).values(),
    )


def write_html(
    report: Record, path: str | os.PathLike[str], figures: Mapping[str, Picture] | None = None
) -> Path:
    """Write the report's page to the file `path`, and return that."""
    return write_atomically(path, render_html(report, figures))


def in_frame(page: str) -> str:
    """A page in a frame, which keeps its styles and the notebook's apart."""
    return (
        f'<iframe title="QMetric report" sandbox="allow-downloads" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 44rem; border: 0; resize: vertical"></iframe>'
    )


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader("qmetric_lightning.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
