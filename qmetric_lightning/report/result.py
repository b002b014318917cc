"""What every result shares: it prints, displays in Jupyter, and saves as HTML, CSV and LaTeX."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Literal
from urllib.parse import quote

from rich.console import Console

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.html import in_frame, render_page
from qmetric_lightning.report.outputs import FileForm, write_output
from qmetric_lightning.report.tables import Table, csv_text, latex_text, print_table
from qmetric_lightning.report.views.picture import Picture, data_url
from qmetric_lightning.report.views.plain_text import as_text, console_text

View = FileForm | Literal["terminal"]
_OFFERED: dict[FileForm, tuple[str, str, str]] = {
    "csv": ("CSV", ".csv", "text/csv"),
    "latex": ("LaTeX", ".tex", "text/x-tex"),
}
MOST_VALUES_IN_A_PAGE = 10_000


class Result(ABC):
    """A subclass gives `title` and `tables`, and may give `lead`, `pictures` and `drawings`."""

    title: ClassVar[str]
    """The same for all results of the class: it also marks the files that `save` may replace."""
    suffixes: ClassVar[dict[str, FileForm]] = {".csv": "csv", ".tex": "latex", ".html": "html"}

    @abstractmethod
    def tables(self, view: View) -> Sequence[Table]:
        """The tables, the main one first. A CSV file holds only that one."""

    def lead(self) -> Sequence[str]:
        """The answer, then what else to read first. In LaTeX they are notes of the main table."""
        return ()

    def listing(self) -> str:
        """Source code to show after the lead, as it is."""
        return ""

    def pictures(self) -> Mapping[str, Sequence[Picture]]:
        """The page's charts, by the heading under which they stand."""
        return {}

    def drawings(self) -> Mapping[str, str]:
        """Circuits as text, by the heading of `pictures` under which they stand."""
        return {}

    def has_large_csv(self) -> bool:
        """Whether the CSV form has over `MOST_VALUES_IN_A_PAGE`, so that no page holds a copy."""
        return False

    def show(self, console: Console | None = None) -> None:
        """Print the lead and the tables."""
        console = console or Console()
        print_table(Table("", [], [], self.lead()), console)
        if listing := self.listing():  # unwrapped, so that it can be pasted
            for line in ["", *listing.split("\n")]:
                console.print(console_text(line, "", console), soft_wrap=True)
        for table in self.tables("terminal"):
            print_table(table, console)

    def save(self, path: str | os.PathLike[str], form: FileForm | None = None) -> Path:
        """Write `.csv`, `.tex` or `.html`, by the suffix unless `form` is given.

        Raises:
            FileExistsError: If `path` holds anything but an earlier result like this one.
        """
        if not (form := form or self.suffixes.get(Path(path).suffix.lower())):
            *others, last = self.suffixes
            raise ValueError(
                f"The name must end in {', '.join(others)} or {last}, not {str(path)!r}."
            )
        return write_output(self.title, form, path, self.render(form))

    def save_all(self, paths: Mapping[FileForm, Path]) -> None:
        """Write several forms. The page links to those that lie in its folder."""
        for form, path in paths.items():
            if form != "html":
                self.save(path, form)
        if page := paths.get("html"):
            self.save_page(page, paths)

    def save_page(self, path: Path, written: Mapping[FileForm, Path]) -> None:
        """Write the page, with links to those of the `written` files that lie in its folder."""
        folder = path.resolve().parent
        links = {
            form: quote(file.resolve().relative_to(folder).as_posix())
            for form, file in written.items()
            if file.resolve().is_relative_to(folder)
        }
        write_output(self.title, "html", path, self._page(links))

    def render(self, form: FileForm) -> str:
        """The text of the file that `save` writes."""
        if form == "html":
            return self._page({})
        main, *others = self.tables(form)
        if form == "csv":
            return csv_text(main)
        return latex_text([replace(main, notes=[*self.lead(), *main.notes]), *others], self.title)

    def _page(self, links: Mapping[FileForm, str]) -> str:
        """The page holds a copy of each form to which it has no link."""
        files = []
        for form, (label, suffix, media_type) in _OFFERED.items():
            if form in links:
                files.append((label, "", links[form]))
            elif not (form == "csv" and self.has_large_csv()):
                copy = data_url(media_type, self.render(form).encode())
                files.append((label, self.title.lower().replace(" ", "-") + suffix, copy))
        tables = [table for table in self.tables("html") if table.rows]
        named = {name for t in tables for name in (*t.columns, *(row[0] for row in t.rows))}
        return render_page(
            "result.html",
            result=self,
            files=files,
            tables=tables,
            drawings=self.drawings(),
            glossary={info.acronym: info for info in CATALOG.values() if info.acronym in named},
        )

    def __str__(self) -> str:
        return as_text(self.show).rstrip()

    def _repr_html_(self) -> str:
        """The HTML page, for Jupyter."""
        return in_frame(self.render("html"))
