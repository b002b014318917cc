"""The DataModule of a user's own table."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from qmetric_lightning.functional.arguments import require_choice

from .cells import read_cells
from .numerals import decimal_mark
from .projection import AffineMap
from .splits import SplitDataModule, without_home
from .table_layout import Column, TableLayout, TaskChoice

MOST_FEATURES_KEPT = 10
"""By default a wider table is reduced to this many components: each takes a qubit."""

_PREDICTED_AT_ONCE = 512


class _Examples(NamedTuple):
    features: np.ndarray
    targets: np.ndarray


class _Fitted(NamedTuple):
    layout: TableLayout
    projection: AffineMap
    target_mean: float
    target_deviation: float
    checksum: str


class TableDataModule(SplitDataModule):
    """A CSV file of numeric features and one target. Scaling and PCA see the training rows only.

    Args:
        path: The table, of up to 64 MiB. Its rows are split into training and validation.
        target: The column to predict: its name, or its number from 1. By default the last.
        test_path: A table of the same columns, to test on after training.
        task: "auto" takes text, or up to 20 whole numbers, as classes, and else is a regression.
        ignore: The columns that are no features, such as an identifier.
        n_components: The model's width. PCA reduces more features to it. By default up to 10.
        input_range: The range to scale each input to, or None (null) for standard scores.
        val_fraction: The share of the rows that is kept for validation.
        batch_size: The size of a training batch.
        seed: Decides the split and the order of the batches. By default the seed given to
            `seed_everything`, or 0.
        separator: The character between cells. By default it is read from the file.
        decimal: The decimal mark. By default it is read from the file.
        header: Whether the first row names the columns. By default it is read from the file.
    """

    split_options = (*SplitDataModule.split_options, "target", "task", "ignore")

    def __init__(
        self,
        path: str | Path,
        target: Column = -1,
        test_path: str | Path | None = None,
        task: TaskChoice = "auto",
        ignore: Sequence[Column] = (),
        n_components: int | None = None,
        input_range: tuple[float, float] | None = (-1.0, 1.0),
        val_fraction: float = 0.2,
        batch_size: int = 32,
        seed: int | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
    ) -> None:
        super().__init__(input_range, val_fraction, batch_size, seed)
        self.path = Path(path).expanduser()
        self.test_path = None if test_path is None else Path(test_path).expanduser()
        self.target, self.task, self.n_components = target, task, n_components
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.separator = "\t" if separator == r"\t" else separator
        self.decimal, self.header = decimal, header
        require_choice(task, "task", get_args(TaskChoice))
        require_choice(decimal, "decimal", (None, ".", ","))
        if self.separator is not None and len(self.separator) != 1:
            raise ValueError(f"separator must be one character, not {separator!r}.")
        files = {"path": without_home(self.path), "test_path": without_home(self.test_path)}
        form = {"separator": separator, "decimal": decimal, "header": header}
        self.save_hyperparameters(self._split_values() | files | form | {"batch_size": batch_size})
        self._restored: _Fitted | None = None

    @property
    def labels(self) -> list[str] | None:
        """The classes' names, in the order of the model's outputs. None in a regression."""
        return self._fitted.layout.labels

    @property
    def n_classes(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    @property
    def n_features(self) -> int:
        """The width of the model's inputs."""
        return len(self._fitted.projection.offset)

    @property
    def has_test_set(self) -> bool:
        return self.test_path is not None

    def checksum(self) -> str:
        """Tells one table's values from another's, wherever the file lies."""
        _, rows = self._table
        return hashlib.sha256(rows.features.tobytes() + rows.targets.tobytes()).hexdigest()[:16]

    def describe(self) -> str:
        """One line on how the table was read, by which a user can tell a misreading."""
        layout, (train, val) = self._fitted.layout, self._splits
        reduced = f", reduced to {self.n_features}" * (self.n_features < len(layout.features))
        task = f"{self.n_classes} classes" if self.n_classes else "a regression"
        return (
            f"{self.path.name!r}: {len(train.targets)} training and {len(val.targets)} validation "
            f"rows, {len(layout.features)} features{reduced}. Column {layout.target!r} is the "
            f"target: {task}."
        )

    def inputs(self, rows: str | Path | pd.DataFrame | np.ndarray | Tensor) -> Tensor:
        """New raw rows as the model's inputs: a file, a DataFrame, or an array of the features."""
        if isinstance(rows, str | Path):
            with self._reading(Path(rows).expanduser()) as (cells, mark):
                return self._fitted.projection(self._fitted.layout.feature_values(cells, mark))
        frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(np.atleast_2d(rows))
        try:
            values = self._fitted.layout.feature_values(frame.astype(object).map(str), ".")
        except ValueError as error:
            raise ValueError(f"The rows do not fit: {error}") from error
        return self._fitted.projection(values)

    def predict(self, model: nn.Module, rows: Any) -> list[str] | list[float]:
        """Each raw row's label, or its value in the target's own units. See `inputs`."""
        like = next(model.parameters())
        with torch.no_grad():
            batches = self.inputs(rows).to(like).split(_PREDICTED_AT_ONCE)
            outputs = torch.cat([model(batch) for batch in batches]).cpu().double()
        if self.labels is None:
            fitted = self._fitted
            return (outputs[:, 0] * fitted.target_deviation + fitted.target_mean).tolist()
        classes = outputs[:, 0] > 0.5 if outputs.shape[1] == 1 else outputs.argmax(1)
        return [self.labels[position] for position in classes.tolist()]

    def setup(self, stage: str | None = None) -> None:
        if self._fitted.checksum != self.checksum():
            raise ValueError(
                f"{self.path} is not the table that the checkpoint was trained on, so its "
                "validation rows may have been trained on. Restore the table, or start a new run."
            )

    def train_dataloader(self) -> DataLoader:
        return self._training_loader(*self._tensors(self._splits[0]))

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader(*self._tensors(self._splits[1]))

    def test_dataloader(self) -> DataLoader:
        return self._evaluation_loader(*self._tensors(self._test_rows))

    def state_dict(self) -> dict[str, Any]:
        layout, projection = self._fitted.layout._asdict(), self._fitted.projection._asdict()
        return self._state(**self._fitted._asdict() | {"layout": layout, "projection": projection})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_same_split(state_dict)
        layout, projection, *others = (state_dict[name] for name in _Fitted._fields)
        self._restored = _Fitted(TableLayout(**layout), AffineMap(**projection), *others)

    @property
    def _fitted(self) -> _Fitted:
        return self._restored or self._newly_fitted

    @cached_property
    def _newly_fitted(self) -> _Fitted:
        (layout, _), (train, _) = self._table, self._splits
        rows, columns = train.features.shape
        # More components than the rows can span would be rounding errors, scaled up.
        most = columns if columns < rows else rows - 1
        width = min(most, MOST_FEATURES_KEPT) if self.n_components is None else self.n_components
        if not 1 <= width <= most:
            raise ValueError(f"n_components must be from 1 to {most} for this table, not {width}.")
        projection = AffineMap.fit(train.features, width, self.input_range, standardize=True)
        mean, deviation = float(train.targets.mean()), float(train.targets.std()) or 1.0
        return _Fitted(layout, projection, mean, deviation, self.checksum())

    @cached_property
    def _table(self) -> tuple[TableLayout, _Examples]:
        with self._reading(self.path) as (cells, mark):
            layout = TableLayout.of(cells, mark, self.target, self.ignore, self.task)
            rows = _Examples(layout.feature_values(cells, mark), layout.target_values(cells, mark))
        for column in np.flatnonzero((np.diff(rows.features, axis=0) == 1).all(axis=0)):
            logging.getLogger("qmetric_lightning").warning(
                "Column %r only counts the rows, which gives the target away in a sorted table. "
                "Leave it out with ignore.",
                layout.features[column],
            )
        return layout, rows

    @cached_property
    def _test_rows(self) -> _Examples:
        if self.test_path is None:
            raise ValueError("The table has no test set. Set test_path to a file of one.")
        layout = self._fitted.layout
        with self._reading(self.test_path) as (cells, mark):
            return _Examples(layout.feature_values(cells, mark), layout.target_values(cells, mark))

    @cached_property
    def _splits(self) -> tuple[_Examples, _Examples]:
        layout, (features, targets) = self._table
        held = math.ceil(self.val_fraction * len(targets))
        if min(held, len(targets) - held) < (least := len(layout.labels or "..")):
            raise ValueError(
                f"{self.path}: {len(targets) - held} training and {held} validation rows are too "
                f"few, since each part needs {least}. Add rows, or change val_fraction."
            )
        train, val = self._split(targets, held, stratify=bool(layout.labels))
        return _Examples(features[train], targets[train]), _Examples(features[val], targets[val])

    def _tensors(self, rows: _Examples) -> tuple[Tensor, Tensor]:
        fitted, targets = self._fitted, torch.tensor(rows.targets)
        inputs = fitted.projection(rows.features)
        if self.labels is None:
            targets = ((targets - fitted.target_mean) / fitted.target_deviation).to(inputs.dtype)
        return inputs, targets

    @contextmanager
    def _reading(self, path: Path) -> Iterator[tuple[pd.DataFrame, str]]:
        """The file's cells and its decimal mark. An error in the block gets the file's name."""
        try:
            cells, separator = read_cells(path, self.separator, self.header, str(self.target))
            read = cells.drop(columns=self.ignore, errors="ignore")
            # Semicolons are the sign of a locale in which 1.234 is over a thousand.
            yield cells, self.decimal or decimal_mark(read, trust_points=separator != ";")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
