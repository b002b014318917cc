"""What every result shares: it prints, displays in Jupyter, and saves as HTML, CSV and LaTeX."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import ClassVar, Literal

from rich.console import Console
from rich.text import Text

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.html import in_frame, render_page
from qmetric_lightning.report.outputs import Form, write_output
from qmetric_lightning.report.tables import Table, as_text, csv_text, latex_text, print_table
from qmetric_lightning.report.views.picture import COLORS, Picture

View = Form | Literal["terminal"]
_FORMS: dict[str, Form] = {".csv": "csv", ".tex": "latex", ".html": "html"}


class Result(ABC):
    """A subclass gives `title` and `tables`, and may give `lead`, `pictures` and `legend`."""

    title: ClassVar[str]
    """The same for all results of the class: it also marks the files that `save` may replace."""

    @abstractmethod
    def tables(self, view: View) -> Sequence[Table]:
        """The tables, the main one first. A CSV file holds only that one."""

    def lead(self) -> Sequence[str]:
        """The sentences to read first. In LaTeX they are notes of the main table."""
        return ()

    def listing(self) -> str:
        """Source code to show after the lead, as it is."""
        return ""

    def pictures(self) -> Mapping[str, Sequence[Picture]]:
        """The page's charts, by the heading under which they stand."""
        return {}

    def legend(self) -> Sequence[str]:
        """What each of `COLORS` stands for, if the charts share them."""
        return ()

    def show(self, console: Console | None = None) -> None:
        """Print the lead and the tables."""
        print_table(Table("", [], [], self.lead()), console)
        if listing := self.listing():  # unwrapped, so that it can be pasted
            (console or Console()).print(Text(f"\n{listing}"), soft_wrap=True)
        for table in self.tables("terminal"):
            print_table(table, console)

    def save(self, path: str | os.PathLike[str], form: Form | None = None) -> Path:
        """Write `.csv`, `.tex` or `.html`, by the suffix unless `form` is given.

        Raises:
            FileExistsError: If `path` holds anything but an earlier result like this one.
        """
        if not (form := form or _FORMS.get(Path(path).suffix.lower())):
            raise ValueError(f"The name must end in .csv, .tex or .html, not {str(path)!r}.")
        return write_output(self.title, form, path, self.render(form))

    def render(self, form: Form) -> str:
        """The text of the file that `save` writes."""
        main, *others = tables = self.tables(form)
        if form == "csv":
            return csv_text(main)
        if form == "latex":
            main = replace(main, notes=[*self.lead(), *main.notes])
            return latex_text([main, *others], self.title)
        named = {name for t in tables for name in (*t.columns, *(row[0] for row in t.rows))}
        return render_page(
            "result.html",
            result=self,
            tables=tables,
            legend=list(zip(self.legend(), cycle(COLORS))),
            glossary=[info for info in CATALOG.values() if info.acronym in named],
        )

    def __str__(self) -> str:
        return as_text(self.show)

    def _repr_html_(self) -> str:
        """The HTML page, for Jupyter."""
        return in_frame(self.render("html"))
