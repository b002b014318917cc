"""A report in the terminal."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.explanations import Explanation, explain_findings
from qmetric_lightning.report.views.formatting import (
    NO_CAUSE,
    describe_run,
    final_scores,
    finding_heading,
    score_caveat,
    skipped_by_reason,
    title_of,
    verdict_line,
)
from qmetric_lightning.report.views.marks import tone_of
from qmetric_lightning.report.views.metric_table import MetricRow, metric_columns, metric_rows
from qmetric_lightning.report.views.plain_text import console_text
from qmetric_lightning.report.views.scales import TERMS

_SEVERITY_STYLES = {"warning": "bold yellow", "info": "bold cyan"}
_TONE_STYLES = {"clear": "bold green", "warning": "bold yellow", "failed": "bold red"}
_MARKS: dict[str, tuple[str, str] | str] = {
    "fine": ("fine", "green"),
    "worth a look": ("look", "yellow"),
    "descriptive": "    ",
}


def print_report(
    report: Record, console: Console | None = None, shown: Iterable[Finding] = ()
) -> None:
    """Print the verdict, the metrics, what was skipped, and the findings, which so stay in view.

    Of the findings that were `shown` while the run went on, only what is new is printed.
    """
    console = console or Console()
    title = console_text(f"QMetric: {title_of(report)}", "bold", console)
    parts: list[RenderableType] = ["", title]
    if report.run:
        parts.append(console_text(verdict_line(report), _TONE_STYLES[tone_of(report)], console))
        scores = ", ".join(f"{key} {value}" for key, value in final_scores(report).items())
        lines = (describe_run(report), scores, score_caveat(report))
        parts += [console_text(line, "", console) for line in lines if line]
    if rows := metric_rows(report):
        columns = metric_columns(report)
        parts.append(_metric_table(rows, columns, console))
        parts.append(console_text(" ".join(_legend(rows, len(columns) == 1)), "dim", console))
    for reason, names in skipped_by_reason(report).items():
        parts.append(console_text(f"Skipped {', '.join(names)}: {reason}", "dim", console))
    if report.run and (forecast := report.run.get("forecast")):
        parts.append(console_text(forecast["summary"], "", console))
    elif report.run and (reason := report.run.get("no_forecast")):
        parts.append(console_text(f"Skipped the forecast for the device: {reason}", "dim", console))
    early = list(shown)
    for each in explain_findings(report, early):
        is_old = any(each.finding.code == finding.code for finding in early)
        parts += ["", _explanation(each, console, is_old)]
    if report.run and not report.findings:
        learned = report.verdict.outcome == "learned"
        parts.append(Text("No findings.") if learned else Text(NO_CAUSE, "yellow"))
    # At once, because Jupyter gives each print a block of its own.
    console.print(Group(*parts))


def print_findings(findings: list[Finding], console: Console) -> None:
    """Print findings while a run goes on."""
    for each in explain_findings(Record(findings=findings)):
        console.print(_explanation(each, console))


def _explanation(each: Explanation, console: Console, is_old: bool = False) -> RenderableType:
    finding = each.finding.model_copy(update={"layer": each.place})
    style = "yellow" if finding.cause else _SEVERITY_STYLES[finding.severity]
    title = f"{each.title}{', as printed above' * is_old}."
    if each.role == "Likeliest cause":
        title = f"{each.role}: {title[0].lower()}{title[1:]}"
    remedy = each.remedy and f"{each.remedy_label}: {each.remedy}"
    lines = [f"{title} {each.evidence}", remedy, each.trial]
    lines += [f"In {layer}: {words}" for layer, words in each.elsewhere.items()]
    body = Group(*(console_text(line.strip(), "", console) for line in lines if line))
    whole = Group(console_text(finding_heading(finding), style, console), _indented(body))
    return _indented(whole) if finding.cause else whole


def _indented(lines: RenderableType) -> RenderableType:
    return Padding(lines, (0, 0, 0, 2), expand=False)


def _metric_table(rows: list[MetricRow], columns: list[str], console: Console) -> Table:
    """One layer leaves room for each metric's name and notes. For several, the page has them."""
    is_one = len(columns) == 1
    table = Table(box=box.HORIZONTALS, show_header=not is_one, pad_edge=False)
    table.padding = (0, int(is_one), 0, 0)
    table.add_column(no_wrap=True)
    for column in columns:
        table.add_column(console_text(column, "", console), justify="right", overflow="fold")
    for _, group in groupby(rows, lambda row: row.info.group):
        for row in group:
            cells = [row.cells.get(column) for column in columns]
            texts = [console_text(cell.value if cell else "", "bold", console) for cell in cells]
            if is_one and cells[0]:
                texts.append(console_text(row.info.name, "", console))
                if notes := "; ".join(filter(None, [cells[0].note, row.reference])):
                    texts[-1].append(console_text(f" ({notes})", "dim", console))
            table.add_row(Text.assemble(_MARKS[row.mark], " ", row.info.acronym), *texts)
        table.add_section()
    table.columns[-1].overflow = "fold"
    return table


def _legend(rows: list[MetricRow], has_notes: bool) -> Iterator[str]:
    marks = {row.mark for row in rows}
    if "fine" in marks:
        yield "fine: it passed its checks."
    if "worth a look" in marks:
        yield "look: worth a look; see the verdict and the findings."
    if "descriptive" in marks:
        yield "Unmarked numbers are only descriptive."
    for term in dict.fromkeys(row.term for row in rows if row.term and has_notes):
        yield f"{term.capitalize()}: {TERMS[term]}."
    for row in rows:
        if row.reference and not (has_notes or row.term):
            yield f"{row.info.acronym}: {row.reference}."
