"""A report as one HTML file that needs no network."""

import html
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.outlook import outlook_of
from qmetric_lightning.report.privacy import shareable
from qmetric_lightning.report.proof_charts import proof_name
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.storage import write_atomically
from qmetric_lightning.report.views import formatting
from qmetric_lightning.report.views.circuit_pieces import pieces_of
from qmetric_lightning.report.views.explanations import Explanation, explain_findings
from qmetric_lightning.report.views.marks import tone_of
from qmetric_lightning.report.views.metric_table import metric_columns, metric_rows
from qmetric_lightning.report.views.picture import Picture
from qmetric_lightning.report.views.scales import TERMS


def render_page(template: str, **context: Any) -> str:
    """Fill one of the templates. All that comes from `context` is escaped."""
    return _environment().get_template(template).render(context)


def render_html(report: Record, figures: Mapping[str, Picture] | None = None) -> str:
    """The report's page. `figures` is ``draw_figures(report)``, if it is at hand."""
    left = dict(draw_figures(report) if figures is None else figures)
    cards = _cards(report, left)
    return render_page(
        "report.html",
        report=report,
        shareable=shareable,  # the first release's records kept credentials
        title=formatting.title_of(report),
        summary=formatting.describe_run(report),
        outcome=formatting.OUTCOMES[report.verdict.outcome],
        tone=tone_of(report),
        cards=cards,
        no_cause=formatting.NO_CAUSE,
        scores=formatting.final_scores(report),
        caveat=formatting.score_caveat(report),
        columns=metric_columns(report),
        rows=metric_rows(report),
        terms=TERMS,
        skipped=formatting.skipped_by_reason(report),
        outlook=outlook_of(report),
        pictures=_by_layer(report, left),
        drawings=_drawings(report),
        split_intervals=re.compile(r"([\[(][-\d.e]+, [-\d.e]+[\])])").split,
    )


def _cards(
    report: Record, left: dict[str, Picture]
) -> list[tuple[Explanation, list[Picture], Picture | None]]:
    """Each finding, the figures that it takes out of `left`, and its proof if that stands above."""
    cards, every = [], dict(left)
    for each in explain_findings(report):
        names = [proof := proof_name(report, each.finding)]
        if each.finding is report.findings[0] and each.finding.severity == "warning":
            names = list(dict.fromkeys(["signal", proof, "trials", "loss"]))
        above = None if proof in left else every.get(proof or "")
        beside = [name for name in names if name and name in left][:2]
        cards.append((each, [left.pop(name) for name in beside], above))
    return cards


def _by_layer(report: Record, figures: Mapping[str, Picture]) -> dict[str, list[Picture]]:
    """The whole model's figures under "", and with several layers each one's under its name."""
    groups: dict[str, list[Picture]] = {name: [] for name in ("", *report.layers)}
    for name, picture in figures.items():
        groups.get(name.partition("/")[2], groups[""]).append(picture)
    return groups


def _drawings(report: Record) -> dict[str, list[str]]:
    """Each circuit's drawing once, with the layers that share it."""
    drawings: dict[str, list[str]] = {}
    for name, layer in report.layers.items():
        if layer.drawing:
            drawings.setdefault(layer.drawing, []).append(name)
    return drawings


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
    environment = Environment(
        loader=PackageLoader("qmetric_lightning.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["pieces"] = pieces_of
    return environment
