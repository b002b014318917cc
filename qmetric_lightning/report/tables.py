"""A table of results, and its forms: terminal, CSV and LaTeX (HTML: templates/result.html).

Cells keep their numbers until they are written, so that CSV gets full precision. Text cells may
come from users, and every form keeps them text.
"""

import csv
import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal, cast

import rich.box
import rich.table
from pylatexenc.latexencode import unicode_to_latex
from rich.console import Console

from qmetric_lightning.report.outputs import write_output
from qmetric_lightning.report.views.formatting import format_bound, format_number, round_to_error
from qmetric_lightning.report.views.plain_text import as_text, console_text, printable

# LaTeX does not break a table: rows past the page's foot would be lost.
_MOST_LATEX_LINES = 40
_LATEX_NOTE_WIDTH = 80
_LATEX_CELL_WIDTH = 36


@dataclass(frozen=True)
class IntervalCell:
    """A value with the ends of its 95% interval, or of the range of the runs.

    A bound has only the ends, and NaN for a value.
    """

    value: float
    low: float
    high: float
    kind: Literal["95%", "range", "bound"] = "95%"

    def round(self, number: float) -> str:
        """The value or an end, with no more digits than the interval allows."""
        error = (self.high - self.low) / 2
        if error == math.inf:
            error = abs(number)
        elif self.low > 0:
            # One digit stays: a wide interval must not round a positive ratio to 0.
            error = min(error, 10 * number)
        return round_to_error(number, error)

    def __str__(self) -> str:
        if self.kind == "bound":
            return format_bound(self.low, self.high)
        value, low, high = map(self.round, (self.value, self.low, self.high))
        if value == low == high:
            return value
        return f"{value} ({low} to {high})" if self.kind == "range" else f"{value} [{low}, {high}]"


Cell = str | int | float | IntervalCell | None
"""None and NaN stand for a value that does not exist."""


@dataclass(frozen=True)
class Table:
    """Rows of cells under column headings, with notes to print below them."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def numeric_columns(self) -> list[int]:
        """Those that hold no text, and so are aligned to the right."""
        places = range(len(self.columns))
        return [at for at in places if not any(isinstance(row[at], str) for row in self.rows)]

    def least_width(self) -> int:
        """In characters, if lines break between words but not within an interval."""
        columns = zip(self.columns, *self.text_rows(), strict=True)
        words = (re.findall(r"[\[(][-\d∞].*|\S+", "\n".join(column)) for column in columns)
        return sum(1 + max(map(len, own), default=0) for own in words)

    @staticmethod
    def split_interval(text: str) -> tuple[str, str]:
        """A numeric cell's value, and the interval that follows it, if any."""
        value, *interval = re.split(r" (?=[\[(])", text)
        return value, "".join(interval)

    def text_rows(self) -> list[list[str]]:
        """The cells as people read them."""
        return [[format_cell(cell) for cell in row] for row in self.rows]

    def __str__(self) -> str:
        return as_text(lambda console: print_table(self, console)).rstrip()


def with_error(
    value: float, ends: tuple[float, float] | None, standard_error: float | None
) -> float | IntervalCell:
    """A measured value with its 95% sampling interval, if it has one or a standard error."""
    if ends:
        return IntervalCell(value, *ends)
    # Equal samples leave an error that is only rounding.
    if standard_error and standard_error > 1e-12:
        return IntervalCell(value, value - 1.96 * standard_error, value + 1.96 * standard_error)
    return value


def format_cell(cell: Cell) -> str:
    """A cell as people read it.

    >>> [format_cell(cell) for cell in (0.190476, IntervalCell(2.0, 0.5, math.inf), None)]
    ['0.1905', '2.0 [0.50, ∞]', '—']
    """
    if isinstance(cell, str):
        return printable(cell)
    if isinstance(cell, IntervalCell):
        return str(cell)
    if cell is None or math.isnan(cell):
        return "—"
    if isinstance(cell, int):
        return f"{cell:,}" if abs(cell) >= 10_000 else str(cell)
    return format_number(cell)


def print_table(table: Table, console: Console | None = None) -> None:
    """Print the table and its notes."""
    console = console or Console()
    drawn = rich.table.Table(
        title=console_text(table.title, "bold", console),
        title_justify="left",
        box=rich.box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    numeric = table.numeric_columns()
    for index, heading in enumerate(table.columns):
        # Folded, because an ellipsis would cut digits off in a narrow terminal.
        drawn.add_column(
            console_text(heading, "", console),
            justify="right" if index in numeric else "left",
            overflow="fold",
        )
    for row in table.text_rows():
        drawn.add_row(*(console_text(cell, "", console) for cell in row))
    if table.columns:
        console.line()
        console.print(drawn)
    for note in table.notes:
        console.print(console_text(f"• {note}", "", console))


def csv_text(table: Table) -> str:
    """The rows at full precision.

    A column with intervals gains a `low` and a `high` one. If any of them is no 95% interval, an
    `interval` column says what each is.
    """
    extras = []
    for index in range(len(table.columns)):
        kinds = {cell.kind for row in table.rows if isinstance(cell := row[index], IntervalCell)}
        extras.append(3 if kinds - {"95%"} else 2 if kinds else 0)
    headings = [
        heading + suffix
        for heading, count in zip(table.columns, extras, strict=True)
        for suffix in ("", " low", " high", " interval")[: 1 + count]
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_field, headings))
    for row in table.rows:
        fields: list[Cell] = []
        for cell, count in zip(row, extras, strict=True):
            parts = astuple(cell) if isinstance(cell, IntervalCell) else (cell, None, None, None)
            fields += parts[: 1 + count]
        writer.writerow(map(_csv_field, fields))
    # Without the byte-order mark, Excel reads UTF-8 as a legacy code page.
    return "\ufeff" + text.getvalue()


def latex_text(tables: Sequence[Table], kind: str) -> str:
    """One `table` environment for each table. They need booktabs, graphicx and T1."""
    needs = "% Needs \\usepackage{booktabs,graphicx} and \\usepackage[T1]{fontenc}"
    parts = (part for table in tables for part in _page_sized(table))
    return "\n".join([needs, f"% QMetric: {kind}\n", *map(_latex_table, parts)])


def write_latex(tables: Table | Sequence[Table], path: str | os.PathLike[str]) -> None:
    """Write a comparison's tables to a new file, or over an earlier comparison's."""
    text = latex_text([tables] if isinstance(tables, Table) else tables, "Comparison")
    write_output("Comparison", "latex", path, text)


def _csv_field(cell: Cell) -> Cell:
    if isinstance(cell, str):
        text = printable(cell)
        # A spreadsheet runs text that starts like a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _page_sized(table: Table) -> list[Table]:
    """The table in parts that each fit a page."""
    parts, lines = [replace(table, rows=[], notes=[])], 0
    for item in (*table.rows, *table.notes):
        is_note = isinstance(item, str)
        longest = len(item) if is_note else max(len(format_cell(cell)) for cell in item)
        lines += (height := 1 + longest // (_LATEX_NOTE_WIDTH if is_note else _LATEX_CELL_WIDTH))
        if lines > max(height, _MOST_LATEX_LINES):
            parts.append(Table(f"{table.title}, continued", table.columns, [], []))
            lines = height
        cast(list, parts[-1].notes if is_note else parts[-1].rows).append(item)
    return parts


def _latex_table(table: Table) -> str:
    numeric = table.numeric_columns()
    rows, alignment = table.text_rows(), ""
    for at in range(len(table.columns)):
        # Long text is wrapped, or it would shrink the whole table.
        is_long = any(len(row[at]) > _LATEX_CELL_WIDTH for row in rows)
        alignment += "r" if at in numeric else r"p{0.5\linewidth}" if is_long else "l"
        for row in rows if at in numeric else ():
            row[at] = re.sub("(?<!e)-", "−", row[at])
    tabular = [
        # Shrunk only if it is wider than the text.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule",
        _latex_row(table.columns),
        r"\midrule",
        *map(_latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    notes = [rf"\par\smallskip{{\footnotesize\raggedright {_escaped(n)}\par}}" for n in table.notes]
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{_escaped(table.title)}}}"]
    body = [r"\small\smallskip", *(tabular if table.rows else ()), *notes]
    return "\n".join([*opening, *body, r"\end{table}", ""])


def _latex_row(cells: Sequence[str]) -> str:
    row = " & ".join(map(_escaped, cells))
    # At the start of a row, these would be read as options of the line break before it.
    guard = "{}" if row.lstrip().startswith(("[", "*")) else ""
    return rf"{guard}{row} \\"


def _escaped(text: str) -> str:
    quoted = re.sub(r'(?<![^ (])"(?=\S)', "“", printable(text))
    return unicode_to_latex(quoted, unknown_char_warning=False)
