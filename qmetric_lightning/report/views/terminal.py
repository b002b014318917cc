"""A report in the terminal."""

import io
from itertools import groupby

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.formatting import (
    NO_CAUSE,
    describe_run,
    final_scores,
    finding_heading,
    folded_findings,
    metric_rows,
    skipped_by_reason,
    title_of,
    verdict_line,
)

_SEVERITY_STYLES = {"warning": "bold yellow", "info": "bold cyan"}
_OUTCOME_STYLES = {"learned": "bold green", "not_learned": "bold red"}
_CONTROL_CHARACTERS = dict.fromkeys([*range(32), *range(127, 160)], " ")


def print_report(report: Record, console: Console | None = None) -> None:
    """Print the verdict, the metrics, what was skipped, and the findings, which so stay in view."""
    console = console or Console()
    parts: list[RenderableType] = ["", _text(f"QMetric: {title_of(report)}", "bold", console)]
    if report.run:
        style = _OUTCOME_STYLES.get(report.verdict.outcome, "bold yellow")
        parts.append(_text(verdict_line(report), style, console))
        scores = ", ".join(f"{key} {value}" for key, value in final_scores(report).items())
        parts += [_text(line, "", console) for line in (describe_run(report), scores) if line]
    if report.metrics:
        parts.append(_metric_table(report, console))
    for reason, names in skipped_by_reason(report).items():
        parts.append(_text(f"Skipped {', '.join(names)}: {reason}", "dim", console))
    if report.run and (forecast := report.run.get("forecast")):
        parts.append(_text(forecast["summary"], "", console))
    elif report.run and (reason := report.run.get("no_forecast")):
        parts.append(_text(f"Skipped the forecast for the device: {reason}", "dim", console))
    parts += [_finding(finding, console) for finding in folded_findings(report)]
    if report.run and not report.findings:
        learned = report.verdict.outcome == "learned"
        parts.append(Text("No findings.", "green") if learned else Text(NO_CAUSE, "yellow"))
    # At once, because Jupyter gives each print a block of its own.
    console.print(Group(*parts))


def report_text(report: Record) -> str:
    """What `print_report` shows, as plain text."""
    text = io.StringIO()
    print_report(report, Console(file=text, color_system=None, force_jupyter=False))
    return text.getvalue().strip("\n")


def print_finding(finding: Finding, console: Console | None = None) -> None:
    """Print one finding: its severity, code and layer, and the message below."""
    console = console or Console()
    console.print(_finding(finding, console))


def _finding(finding: Finding, console: Console) -> RenderableType:
    style = "yellow" if finding.cause else _SEVERITY_STYLES[finding.severity]
    lines = Group(
        _text(finding_heading(finding), style, console),
        Padding(_text(finding.message, "", console), (0, 0, 0, 2), expand=False),
    )
    return Padding(lines, (0, 0, 0, 2), expand=False) if finding.cause else lines


def _metric_table(report: Record, console: Console) -> Table:
    table = Table(box=box.HORIZONTALS, show_header=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for _, rows in groupby(metric_rows(report), lambda row: row.info.group):
        for row in rows:
            name = _text(f"in {row.layer}" if row.layer else row.info.name, "", console)
            if notes := "; ".join(filter(None, [row.uncertainty, row.reference])):
                name.append(_text(f" ({notes})", "dim", console))
            table.add_row(row.info.acronym, _text(row.value, "bold", console), name)
        table.add_section()
    return table


def _text(words: str, style: str, console: Console) -> Text:
    """Users' words as text: no markup, no escape codes, nothing that the stream cannot encode."""
    printable = words.translate(_CONTROL_CHARACTERS).encode(console.encoding, "backslashreplace")
    return Text(printable.decode(console.encoding), style)
