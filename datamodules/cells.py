"""Reads a table's file into cells of text, each with its line and its column's name."""

import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from .numerals import is_missing, is_numeral

MOST_TABLE_BYTES = 64 * 2**20
MOST_COLUMNS = 5_000

# A comma or a space also occurs inside cells, so the others come first.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_SAMPLED_ROWS = 100


def read_cells(
    path: Path, separator: str | None = None, header: bool | None = None, known: str | None = None
) -> tuple[pd.DataFrame, str]:
    """The rows of data, indexed by their line, and the separator.

    With no header the columns are 1, 2, 3 and so on.
    Empty rows and columns, a title above the table and a column of row names are left out.

    Args:
        separator: The character between cells. By default the one that splits most rows.
        header: Whether the first row names the columns. By default its cells tell.
        known: A column's name, which marks the row that holds it as the header.
    """
    text = _read_text(path)
    try:
        separator = separator or _separator(text)
        if separator == " ":
            text = re.sub(r"(?m)^ +| +$", "", text)
        sample = _sample(text, separator)
        width = _usual_width(sample)
        title = _title_lines(sample, width)
        width = max(len(row) for line, row in sample.items() if line > title)
        if width > MOST_COLUMNS:
            raise ValueError(f"it has more than the limit of {MOST_COLUMNS:,} columns.")
        cells = pd.read_csv(
            io.StringIO(text.split("\n", title)[-1]),
            sep=separator,
            names=range(1, width + 1),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise ValueError(f"it is no regular table ({cause}). Check its quotes.") from error
    cells.index += title + 1
    values = np.frompyfunc(str.strip, 1, 1)(cells.to_numpy(object, na_value=""))
    filled = values != ""
    cells = pd.DataFrame(values, cells.index, cells.columns, dtype=object)[filled.any(axis=1)]
    _require_even_rows(cells, sample, _usual_width(sample))
    cells = cells.loc[:, filled.any(axis=0)]
    cells.columns = pd.RangeIndex(1, cells.shape[1] + 1)
    if _has_header(cells, known) if header is None else header:
        cells = _named(cells)
    if cells.empty:
        raise ValueError("it has no rows of data.")
    return cells, separator


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise ValueError("there is no such file.")
    if path.stat().st_size > MOST_TABLE_BYTES:
        raise ValueError(
            f"it is larger than the limit of {MOST_TABLE_BYTES // 2**20} MiB. Keep fewer rows, or "
            "give a DataModule of your own."
        )
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error}). Save it as CSV in UTF-8.") from error
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as CSV in UTF-8.")
    if not text.strip():
        raise ValueError("it is empty.")
    return unicodedata.normalize("NFC", text)


def _sample(text: str, separator: str) -> dict[int, list[str]]:
    """The first rows that hold anything, by the line on which each ends."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, row) for row in reader if "".join(row).strip())
    if not (sample := dict(islice(rows, _SAMPLED_ROWS))):
        raise ValueError("it has no rows of data.")
    return sample


def _usual_width(sample: dict[int, list[str]]) -> int:
    counts = Counter(map(len, sample.values()))
    return max(counts, key=lambda width: (counts[width], width))


def _separator(text: str) -> str:
    start = re.sub(r"(?m)^[ \t]+|[ \t]+$", "", text[: 2**20])
    return next((each for each in _SEPARATORS if _usual_width(_sample(start, each)) > 1), ",")


def _title_lines(sample: dict[int, list[str]], width: int) -> int:
    """The lines before the first row that holds a number, or fills most of the table's width."""
    for line, row in sample.items():
        filled = [cell.strip() for cell in row if cell.strip()]
        is_remark = filled[0].startswith("#") and len(row) != width
        if not is_remark and (2 * len(filled) > width or any(map(is_numeral, filled))):
            return line - 1 - "".join(row).count("\n")
    return 0


def _require_even_rows(cells: pd.DataFrame, sample: dict[int, list[str]], width: int) -> None:
    longer = cells.index[(cells.iloc[:, width:] != "").any(axis=1)]
    if len(longer):
        raise ValueError(
            f"line {longer[0]} has more cells than the {width} of the other lines. Put quotes "
            "around a cell that holds the separator."
        )
    # pandas fills a short row up at its end, which would put the names over the wrong columns.
    if (count := len(sample.get(cells.index[0], range(width)))) < width - 1 or (
        count < width and (cells.iloc[:, width - 1] != "").any()
    ):
        raise ValueError(f"line {cells.index[0]} has {count} cells, and the other lines {width}.")


def _has_header(cells: pd.DataFrame, known: str | None) -> bool:
    first, below = cells.iloc[0], cells.iloc[1:_SAMPLED_ROWS]
    if known and not is_numeral(known) and known in first.tolist():
        return True
    if below.empty:
        return not any(map(is_numeral, first))
    tops = first[below.map(is_numeral).mean() > 0.5]
    words = [column for column, top in tops.items() if not (is_numeral(top) or is_missing(top))]
    numerals = [top for top in tops if is_numeral(top)]
    counts_up = len(numerals) > 2 and numerals == [str(n) for n in range(len(numerals))]
    if counts_up or (words and numerals):
        doubt = f"column {words[0]} holds {first[words[0]][:40]!r}" if words else "it counts from 0"
        raise ValueError(
            f"line {cells.index[0]} may be a header or data: {doubt}. Set header to true or false."
        )
    return not numerals and (bool(words) or tops.empty)


def _named(cells: pd.DataFrame) -> pd.DataFrame:
    names, line = cells.iloc[0].tolist(), cells.index[0]
    names[0] = names[0].removeprefix("# ")  # as NumPy writes a header
    # pandas and R write the rows' own names first, under no heading.
    start = int(names[0] in ("", "Unnamed: 0"))
    for column, name in enumerate(names[start:], start + 1):
        if not name or names.index(name) < column - 1:
            fault = f"repeats the name {name[:40]!r}" if name else "has no name"
            raise ValueError(f"line {line}, column {column} {fault}. Give it one of its own.")
    return cells.iloc[1:, start:].set_axis(names[start:], axis="columns")
