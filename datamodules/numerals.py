"""Turns cells of text into numbers, whether they are written as 1,234.5 or as 1.234,5."""

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_SPACES = "' \u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER_MARK.items()
}
_PLAIN = {
    mark: str.maketrans(f"{mark}−", ".-", other + _SPACES) for mark, other in _OTHER_MARK.items()
}


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_numeral(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return cell.lower() in _TRUTHS or any(form.fullmatch(cell) for form in _FORMS.values())


def place_of(cells: pd.DataFrame, wrong: Any) -> str:
    """The line, the column and the content of the first cell that the mask `wrong` marks."""
    row, column = np.argwhere(np.reshape(wrong, cells.shape))[0]
    name, cell = str(cells.columns[column])[:40], cells.iat[row, column][:40]
    where = f"line {cells.index[row]}, column {name if name.isdecimal() else repr(name)}"
    return f"{where} holds {cell!r}" if cell else f"{where} is empty"


def decimal_mark(cells: pd.DataFrame, *, trust_points: bool) -> str:
    """The mark that the numbers show. A cell such as 1,234 shows none.

    Args:
        trust_points: Whether 1.234 is a decimal where no cell says otherwise.
    """
    if trust_points and not any("," in "".join(column) for column in cells.to_numpy().T):
        return "."
    codes, distinct = pd.factorize(cells.to_numpy().ravel())
    point, comma = (
        np.array([form.fullmatch(cell) is not None for cell in distinct])
        for form in _FORMS.values()
    )
    points, commas = point & ~comma, comma & ~point
    if points.any() and commas.any():
        raise ValueError(
            f"{place_of(cells, points[codes])}, but {place_of(cells, commas[codes])}. Use one "
            "decimal mark throughout."
        )
    unclear = point & comma & np.array(["," in cell or "." in cell for cell in distinct])
    if unclear.any() and not (points.any() or commas.any()):
        raise ValueError(
            f"{place_of(cells, unclear[codes])}, whose mark may set off decimals or thousands. Set "
            'decimal to "." or ",".'
        )
    return "," if commas.any() else "."


def to_numbers(cells: pd.DataFrame, mark: str) -> np.ndarray:
    """The cells' values, with NaN for each that is no number."""
    return np.stack([_column_values(column, mark) for column in cells.to_numpy().T], axis=1)


def _column_values(cells: np.ndarray, mark: str) -> np.ndarray:
    # Python's own reading is much faster, but it takes 1_1 for 11.
    if mark == "." and "_" not in "".join(cells):
        with suppress(ValueError):
            return cells.astype(float)
    codes, distinct = pd.factorize(cells)
    is_number, plain = _FORMS[mark].fullmatch, _PLAIN[mark]
    values = [
        float(cell.translate(plain)) if is_number(cell) else _TRUTHS.get(cell.lower(), math.nan)
        for cell in distinct
    ]
    return np.array(values, dtype=float)[codes]


def require_numbers(cells: pd.DataFrame, mark: str, remedy: str) -> np.ndarray:
    """The cells' values. `remedy` says what to do about text."""
    values = to_numbers(cells, mark)
    if (wrong := ~np.isfinite(values)).any():
        if is_missing(cells.to_numpy()[wrong][0]):
            raise missing_value(cells, wrong)
        raise ValueError(f"{place_of(cells, wrong)}, which is no finite number. {remedy}")
    return values


def missing_value(cells: pd.DataFrame, wrong: Any) -> ValueError:
    return ValueError(f"{place_of(cells, wrong)}: a missing value. Fill it in, or delete the row.")
