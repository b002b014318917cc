"""What a table's columns mean: which are the features, and what the target's values stand for."""

import difflib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from .numerals import is_missing, missing_value, place_of, require_numbers, to_numbers

TaskChoice = Literal["auto", "classification", "regression"]
Column = str | int

# A target of more whole numbers than this is a count or a measure.
_MOST_NUMBERED_CLASSES = 20


class TableLayout(NamedTuple):
    """Taken from the training file, and then applied to any other. Its values are all plain."""

    columns: list[Column]
    features: list[Column]
    target: Column
    labels: list[str] | None
    """The classes' names, in the order of the model's outputs. None in a regression."""

    @classmethod
    def of(
        cls,
        cells: pd.DataFrame,
        mark: str,
        target: Column,
        ignore: Sequence[Column],
        task: TaskChoice,
    ) -> Self:
        columns = cells.columns.tolist()
        target = _column(columns, target)
        left_out = {target, *(_column(columns, name) for name in ignore)}
        if not (features := [name for name in columns if name not in left_out]):
            raise ValueError("it has no column besides the target. Check its separator.")
        return cls(columns, features, target, _labels(cells[[target]], mark, task))

    def feature_values(self, cells: pd.DataFrame, mark: str) -> np.ndarray:
        """The features (N, F), from a table with or without the other columns."""
        remedy = "Correct it, or name the column as the target or in ignore."
        return require_numbers(self._select(cells, self.features), mark, remedy)

    def target_values(self, cells: pd.DataFrame, mark: str) -> np.ndarray:
        """Each row's number, or its class's position in `labels`."""
        column = self._select(cells, [self.target])
        if self.labels is None:
            return require_numbers(column, mark, "A regression needs numbers.")[:, 0]
        classes = pd.Index(self.labels).get_indexer(_label_of_each(column, mark))
        if (classes < 0).any():
            raise ValueError(f"{place_of(column, classes < 0)}, a class that training never saw.")
        return classes

    def _select(self, cells: pd.DataFrame, wanted: list[Column]) -> pd.DataFrame:
        if isinstance(cells.columns[0], str) and isinstance(self.target, str):
            if absent := [name for name in wanted if name not in cells.columns]:
                raise ValueError(f"it lacks the training file's column {absent[0]!r}.")
            return cells[wanted]
        unlabelled = [name for name in self.columns if name != self.target]
        for names in (self.columns, unlabelled, self.features):
            if len(names) == cells.shape[1] and set(wanted) <= set(names):
                return cells.iloc[:, [names.index(name) for name in wanted]]
        raise ValueError(
            f"it has {cells.shape[1]} columns, but the training file has {len(self.columns)}, of "
            f"which {len(self.features)} are features."
        )


def _column(columns: list[Column], wanted: Column) -> Column:
    """By name; or else by number, from 1 at the left or from -1 at the right."""
    if (name := str(wanted)) in columns:
        return name
    if name.removeprefix("-").isdecimal() and 0 < abs(number := int(name)) <= len(columns):
        return columns[number - (number > 0)]
    if isinstance(columns[0], int):
        raise ValueError(
            f"it has no header, so no column {name!r}. Give a number from 1 to {len(columns)}."
        )
    names = {str(each).lower(): each for each in columns}
    closest = difflib.get_close_matches(name.lower(), names, 1)
    listed = ", ".join(str(each)[:40] for each in columns[:12]) + ", ..." * (len(columns) > 12)
    hint = f"Did you mean {names[closest[0]]!r}?" if closest else f"It has: {listed}."
    raise ValueError(f"it has no column {name!r}. {hint}")


def _label_of_each(column: pd.DataFrame, mark: str) -> list[str]:
    """Numbers get one spelling, so that 1, 1.0 and 1e0 are one class."""
    cells = column.iloc[:, 0].tolist()
    if any(missing := [is_missing(cell) for cell in cells]):
        raise missing_value(column, missing)
    return [
        cell if np.isnan(value) else cell.lower() if cell.isalpha() else f"{value + 0:.15g}"
        for cell, value in zip(cells, to_numbers(column, mark)[:, 0].tolist(), strict=True)
    ]


def _labels(column: pd.DataFrame, mark: str, task: TaskChoice) -> list[str] | None:
    each = pd.Series(_label_of_each(column, mark), dtype=object)
    counts, values = each.value_counts(), to_numbers(column, mark)[:, 0]
    if len(counts) < 2:
        raise ValueError(f"its target is {each[0][:40]!r} in every row. Set target to another.")
    numbers = values[~np.isnan(values)]
    many = len(counts) > _MOST_NUMBERED_CLASSES or (len(counts) > 2 and (numbers % 1).any())
    if task == "regression" or (task == "auto" and many and 2 * len(numbers) > len(values)):
        return None
    respelled = each != each.groupby(each.str.casefold()).transform("first")
    if respelled.any():
        raise ValueError(
            f"{place_of(column, respelled)}, which an earlier row has in other capitals. Use one "
            "spelling for a class."
        )
    if (alone := each.map(counts) < 2).any():
        raise ValueError(
            f"{place_of(column, alone)}, the only row of that class. Correct or delete it, or set "
            "target to another column, or task to regression."
        )
    order = np.argsort(values if len(numbers) == len(values) else each.to_numpy(), kind="stable")
    return list(dict.fromkeys(each[order]))
