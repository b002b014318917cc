"""A table of results, and its forms: terminal, CSV and LaTeX (HTML: templates/table.html).

Cells keep their numbers until they are written, so that CSV gets full precision. Text cells may
come from users, and every form keeps them text.
"""

import csv
import io
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import rich.box
import rich.table
from pylatexenc.latexencode import unicode_to_latex
from rich.console import Console
from rich.text import Text


@dataclass(frozen=True)
class Estimate:
    """A value with the ends of its interval."""

    value: float
    low: float
    high: float


Cell = str | int | float | Estimate | None
"""None and NaN stand for a value that does not exist."""


@dataclass(frozen=True)
class Table:
    """Rows of cells under column headings, with notes to print below them."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    def is_numeric(self, column: int) -> bool:
        """Whether the column holds no text, and so is aligned to the right."""
        return not any(isinstance(row[column], str) for row in self.rows)

    def text_rows(self) -> list[list[str]]:
        """The cells as people read them."""
        return [[format_cell(cell) for cell in row] for row in self.rows]

    def __str__(self) -> str:
        text = io.StringIO()
        print_table(self, Console(file=text, color_system=None, force_jupyter=False))
        return text.getvalue().rstrip()


def format_cell(cell: Cell) -> str:
    """A cell as people read it.

    >>> [format_cell(cell) for cell in (0.190476, Estimate(2.0, 0.5, math.inf), None)]
    ['0.1905', '2 [0.5, ∞]', '—']
    """
    if isinstance(cell, str):
        return _printable(cell)
    if isinstance(cell, Estimate):
        if cell.low == cell.high == cell.value:
            return format_cell(cell.value)
        return f"{format_cell(cell.value)} [{format_cell(cell.low)}, {format_cell(cell.high)}]"
    if cell is None or math.isnan(cell):
        return "—"
    return str(cell) if isinstance(cell, int) else f"{cell:.4g}".replace("inf", "∞")


def print_table(table: Table, console: Console | None = None) -> None:
    """Print the table and its notes."""
    console = console or Console()
    drawn = rich.table.Table(
        title=Text(_printable(table.title), style="bold"),
        title_justify="left",
        box=rich.box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        pad_edge=False,
    )
    for index, heading in enumerate(table.columns):
        # Folded, because an ellipsis would cut digits off in a narrow terminal.
        drawn.add_column(
            Text(_printable(heading)),
            justify="right" if table.is_numeric(index) else "left",
            overflow="fold",
        )
    for row in table.text_rows():
        drawn.add_row(*map(Text, row))
    console.print(drawn)
    for note in table.notes:
        console.print(Text(f"• {_printable(note)}"))


def write_csv(table: Table, path: str | os.PathLike[str]) -> None:
    """Write the rows at full precision. A column with intervals gains a `low` and a `high` one."""
    has_intervals = [
        any(isinstance(row[index], Estimate) for row in table.rows)
        for index in range(len(table.columns))
    ]
    headings = [
        heading + suffix
        for heading, split in zip(table.columns, has_intervals, strict=True)
        for suffix in (("", " low", " high") if split else ("",))
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_field, headings))
    for row in table.rows:
        fields: list[Cell] = []
        for cell, split in zip(row, has_intervals, strict=True):
            if isinstance(cell, Estimate):
                fields += [cell.value, cell.low, cell.high]
            else:
                fields += [cell, None, None] if split else [cell]
        writer.writerow(map(_csv_field, fields))
    # Without the byte-order mark, Excel reads UTF-8 as a legacy code page.
    _with_folder(path).write_text(text.getvalue(), encoding="utf-8-sig", newline="")


def write_latex(tables: Table | Sequence[Table], path: str | os.PathLike[str]) -> None:
    """Write one `table` environment for each table. They need booktabs, graphicx and T1."""
    parts = [
        "% Needs \\usepackage{booktabs,graphicx} and \\usepackage[T1]{fontenc}\n",
        *map(_latex_table, [tables] if isinstance(tables, Table) else tables),
    ]
    _with_folder(path).write_text("\n".join(parts), encoding="utf-8")


def _with_folder(path: str | os.PathLike[str]) -> Path:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _csv_field(cell: Cell) -> Cell:
    if isinstance(cell, str):
        text = _printable(cell)
        # A spreadsheet runs text that starts like a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _latex_table(table: Table) -> str:
    alignment = "".join("r" if table.is_numeric(i) else "l" for i in range(len(table.columns)))
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex_text(table.title)}}}",
            r"\small",
            # Shrunk only if it is wider than the text.
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
            r"\toprule",
            _latex_row(table.columns),
            r"\midrule",
            *map(_latex_row, table.text_rows()),
            r"\bottomrule",
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {_latex_text(note)}\par}}" for note in table.notes),
            r"\end{table}",
            "",
        ]
    )


def _latex_row(cells: Sequence[str]) -> str:
    row = " & ".join(map(_latex_text, cells))
    # At the start of a row, these would be read as options of the line break before it.
    guard = "{}" if row.lstrip().startswith(("[", "*")) else ""
    return rf"{guard}{row} \\"


def _latex_text(text: str) -> str:
    return unicode_to_latex(_printable(text), unknown_char_warning=False)
