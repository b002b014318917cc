"""Tells classes from regression, and scores a model's outputs as their user would read them."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.errors import NotMeasurableError

# Whole numbers with more values than this are counts, unless there is an output for each.
_MOST_CLASSES = 20
_VOTERS = 3


def as_table(values: Tensor) -> Tensor:
    """(rows, columns) in double precision on the CPU."""
    return values.detach().cpu().double().reshape(len(values), -1)


@dataclass(frozen=True)
class Task:
    """What is predicted. Every method takes targets as the batches hold them.

    >>> targets, logits = torch.tensor([0, 0, 0, 1]), torch.tensor([-2.0, -1.0, 1.0, 3.0])
    >>> task = Task.of(targets)
    >>> task.metric, task.constant, round(task.score(logits, targets), 3)
    ('balanced accuracy', 0.5, 0.833)
    """

    kind: Literal["classes", "labels", "regression"]
    """One class for each row; several labels that are each on or off; or numbers."""
    width: int
    """The number of classes, labels or numbers."""
    values: tuple[float, ...] = ()
    """What stands for each class, or for off and on. Empty for one-hot targets."""
    threshold: float | None = None
    """Where a single output changes class. By default the better of 0 and the values' middle."""
    outputs: Literal["direct", "distance", "embedding", "rank", "log_rate"] = "direct"
    """Others are the distance within a pair, a place or an order among rows, or a count's log."""

    @classmethod
    def of(cls, targets: Tensor, outputs: Tensor | None = None) -> Self:
        """The task of all `targets`. A model's `outputs` tell classes from whole numbers."""
        table = as_table(targets)
        table, width = table[table.isfinite().all(1)], table.shape[1]
        values = tuple(table.unique().tolist())
        if width > 1:
            if table.min() >= 0 and (table.sum(1) - 1).abs().max() < 1e-4:
                return cls("classes", width)
            if len(values) == 2 and ((table == values[1]).sum(1) == 1).all():
                return cls("classes", width)
            return cls("labels", width, values) if len(values) == 2 else cls("regression", width)
        columns = None if outputs is None else outputs.shape[1:].numel()
        is_whole = bool((table == table.round()).all())
        if columns and columns > 1 and is_whole and 0 <= values[0] <= values[-1] < columns:
            return cls("classes", columns, tuple(map(float, range(columns))))
        is_few = columns is None and is_whole and len(values) <= min(_MOST_CLASSES, len(table) / 2)
        if len(values) == 2 or (len(values) > 2 and (is_few or len(values) == columns)):
            return cls("classes", len(values), values)
        return cls("regression", 1)

    @property
    def metric(self) -> str:
        return "R²" if self.kind == "regression" else "balanced accuracy"

    @property
    def constant(self) -> float:
        """The score of the best constant prediction, on rows of every class."""
        return {"classes": 1 / self.width, "labels": 0.5, "regression": 0.0}[self.kind]

    def constant_on(self, targets: Tensor) -> float:
        """`constant` on these rows, which may lack a class."""
        return 1 / len(self.classes(targets).unique()) if self.kind == "classes" else self.constant

    def classes(self, targets: Tensor) -> Tensor:
        """Each row's class, from 0."""
        table = as_table(targets)
        if not self.values:
            return table.argmax(1)
        return (table - table.new_tensor(self.values)).abs().argmin(1)

    def encode(self, targets: Tensor) -> Tensor:
        """(rows, width): one-hot classes, labels as 0 and 1, or the numbers."""
        if self.kind == "classes":
            return F.one_hot(self.classes(targets), self.width).double()
        table = as_table(targets)
        return table if self.kind == "regression" else (table == self.values[1]).double()

    def read(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What a model's outputs predict, in the form of `encode`. NaN predicts no class.

        Raises:
            NotMeasurableError: The outputs' shape does not fit the task.
        """
        table = as_table(outputs)
        columns, is_number = table.shape[1], ~table.isnan().any(1, keepdim=True)
        if self.outputs == "embedding":  # The nearest other rows vote.
            distances = torch.cdist(table, table).nan_to_num(math.inf).fill_diagonal_(math.inf)
            nearest = distances.topk(min(_VOTERS, len(table) - 1), largest=False).indices
            votes = self.encode(targets)[nearest].sum(1)
            return F.one_hot(votes.argmax(1), self.width).double() * is_number
        if self.kind == "regression" and columns == self.width:
            if self.outputs == "rank":  # The best rising line gives it the targets' units.
                truth, centred = as_table(targets), table - table.mean(0)
                slope = (centred * truth).sum(0) / centred.square().sum(0)
                return truth.mean(0) + slope.nan_to_num().clamp(min=0) * centred
            if self.outputs == "log_rate":  # A trial's own head gives the rate itself.
                return max(table, table.exp(), key=lambda each: self.score_reading(each, targets))
            return table
        if self.kind == "classes" and columns == self.width:
            return F.one_hot(table.argmax(1), self.width).double() * is_number
        if self.kind == "classes" and columns == 1 and self.width > 2 and self.values:
            return self.encode(table) * is_number
        if columns != (self.width if self.kind == "labels" else 1) or self.kind == "regression":
            raise NotMeasurableError(
                f"The model's {columns} outputs a row do not fit targets with {self.width} "
                f"{'numbers' if self.kind == 'regression' else self.kind}."
            )
        cuts = [0.0, sum(self.values or (0, 1)) / 2] if self.threshold is None else [self.threshold]
        readings = [(table > cut).double() for cut in cuts]
        if self.outputs == "distance":  # Either class may stand for "alike".
            middle = sum(table[self.classes(targets) == k].median() for k in (0, 1)) / 2
            readings = [(table > middle).double(), (table < middle).double()]
        if self.kind == "classes":
            readings = [torch.cat([1 - on, on], dim=1) * is_number for on in readings]
        return max(readings, key=lambda reading: self.score_reading(reading, targets))

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        """Balanced accuracy (the mean of the classes' recalls), or R², which stops at -1."""
        return self.score_reading(self.read(outputs, targets), targets)

    def score_reading(self, reading: Tensor, targets: Tensor) -> float:
        """The score of predictions in the form of `encode`."""
        score = float(self.row_scores(reading, targets).mean())
        return max(score, -1.0) if math.isfinite(score) else -1.0

    def row_scores(self, reading: Tensor, targets: Tensor) -> Tensor:
        """Each row's part in the score, which is their mean."""
        return self.cell_scores(reading, targets)[0].mean(1)

    def cell_scores(self, reading: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, parts), and which classes, labels or numbers these rows can score as parts.

        A column's mean is that part's recall, balanced accuracy or R².
        """
        truth = self.encode(targets)
        unit = truth.var(0, correction=0) if self.kind == "regression" else truth.mean(0)
        if self.kind == "labels":
            return (reading == truth) * self._balance(truth), torch.arange(self.width)
        cells = reading * truth if self.kind == "classes" else unit - (reading - truth).square()
        return (cells / unit)[:, unit > 0], (unit > 0).nonzero()[:, 0]

    def standard_error(self, score: float, targets: Tensor) -> float:
        """How far the score of a model of this quality varies between such sets of rows."""
        truth = self.encode(targets)
        if self.kind == "regression":
            explained = min(max(score, 0.2), 0.95)
            return 2 * math.sqrt(explained / len(truth)) * (1 - explained)
        share = min(max(score, self.constant), 0.95)
        return math.sqrt(share * (1 - share) * self._balance(truth).square().mean() / len(truth))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A usual loss for `width` outputs a row: logits, balanced over the classes, or numbers."""
        truth = self.encode(targets).to(outputs)
        if self.kind == "regression":
            return F.mse_loss(outputs, truth)
        if self.kind == "labels":
            return F.binary_cross_entropy_with_logits(outputs, truth, self._balance(truth))
        return -(outputs.log_softmax(1) * truth * self._balance(truth)).sum(1).mean()

    def _balance(self, truth: Tensor) -> Tensor:
        """Weights, 1 on average, that make all classes, or a label's on and off, count alike."""
        shares = truth.mean(0)
        if self.kind == "labels":
            weights = 1 / torch.where(truth > 0, shares, 1 - shares)
        else:
            weights = 1 / (truth @ shares)[:, None]
        return weights / weights.mean(0)
