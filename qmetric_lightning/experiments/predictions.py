"""What a module predicts for many batches, with the targets."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments.observed_step import ObservedStep, same
from qmetric_lightning.inquiry.rows import STEP, Rows, are_samples, labelled_rows, read_task
from qmetric_lightning.inquiry.scored_sets import ScoredSets, weakest_head
from qmetric_lightning.inquiry.scores import reading_of, score_run
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.task import Task

Chosen = slice | Tensor


@dataclass(frozen=True)
class Predictions:
    """One head's outputs and targets, `(rows, ...)` or None if there are none, and the loss."""

    outputs: Tensor | None
    targets: Tensor | None
    loss: float
    inputs: Tensor | None = None
    """(rows, columns)"""
    threshold: float | None = None
    """Where the loss takes a single output to change class."""
    has_gaps: bool = False
    """Whether rows were left out, because their target is missing."""
    head: int = 0
    traced: TracedStep | None = None

    @classmethod
    def of(cls, steps: Sequence[Sequence[ObservedStep]], sizes: Sequence[int]) -> list[Self]:
        """For each target, those of its best head. `steps` has the heads of each batch."""
        losses = [(s[0].loss, rows) for s, rows in zip(steps, sizes, strict=True)]
        parts = [(float(loss.mean()) * rows, rows) for loss, rows in losses if loss is not None]
        loss = sum(p[0] for p in parts) / sum(p[1] for p in parts) if parts else math.nan
        heads = []
        for head, first in enumerate(steps[0]):
            tables = [
                table
                for each, rows in zip(steps, sizes, strict=True)
                if head < len(each) and (table := _table(each[head], rows))
            ]
            with suppress(NotMeasurableError):
                heads.append(cls._of_head(tables, first, head, loss))
        heads.sort(key=lambda p: (not ScoredSets(None, None, p[1].traced).has_circuit, -p[0]))
        best: list[Self] = []
        for _, found in heads:
            if not any(same(found.targets, other.targets) for other in best):
                best.append(found)
        return sorted(best, key=lambda found: found.head) or [cls(None, None, loss)]

    @classmethod
    def _of_head(
        cls, tables: list[list[Tensor]], step: ObservedStep, head: int, loss: float
    ) -> tuple[float, Self]:
        # A short last batch may be read otherwise.
        tables = [t for t in tables if all(t[i].shape[1] == tables[0][i].shape[1] for i in (1, 2))]
        if not tables:
            raise NotMeasurableError("No batch has predictions for its targets.")
        if len({table[0].shape[1] for table in tables}) > 1:  # such as padded sequences
            tables = [[inputs[:, :0], *others] for inputs, *others in tables]
        inputs, outputs, targets = (torch.cat(parts) for parts in zip(*tables, strict=True))
        rows = labelled_rows(Rows({}, inputs, targets, outputs), step.traced)
        if not rows.targets.isfinite().all():
            raise NotMeasurableError("No row has all its targets.")
        task = read_task([rows], step.traced)
        if step.comparison == "mse_loss" and task.outputs == "direct":
            task = replace(task, threshold=sum(task.values or (0, 1)) / 2)
        reading = reading_of(task, rows)
        is_number = task.kind == "regression" and task.width == 1 < outputs.shape[1]
        found = cls(
            reading if is_number else rows.predictions,
            rows.targets,
            loss,
            rows.inputs,
            task.threshold,
            len(rows) < len(targets),
            head,
            step.traced,
        )
        return task.score_reading(reading, rows.targets), found

    @property
    def rows(self) -> Rows:
        """As the verdict takes them."""
        outputs, targets = self.compared()
        assert self.inputs is not None
        return Rows({STEP: torch.zeros(len(targets))}, self.inputs.double(), targets, outputs)

    def row_scores(self, task: Task, rows: Chosen = slice(None)) -> Tensor:
        """Each of these rows' part in their score."""
        outputs, targets = self.compared(rows)
        return task.row_scores(self.as_read(task).read(outputs, targets), targets)

    def score(self, task: Task, rows: Chosen = slice(None)) -> float:
        return self.as_read(task).score(*self.compared(rows))

    def compared(self, rows: Chosen = slice(None)) -> tuple[Tensor, Tensor]:
        """The outputs and the targets of these rows."""
        if self.outputs is None or self.targets is None:
            raise NotMeasurableError("The module's loss no longer compares it with the targets.")
        return self.outputs[rows], self.targets[rows]

    def as_read(self, task: Task) -> Task:
        return replace(task, threshold=self.threshold)


def task_of(train: Predictions | None, val: Predictions | None) -> Task | None:
    """None if the validation rows have no targets that the outputs can be read as predicting."""
    if val is None or val.targets is None:
        return None
    sets = [each for each in (val, train) if each and each.targets is not None]
    last, step = sets[-1].rows, sets[-1].traced
    if step and step.ends_in_circuit and are_samples(last, step):
        return None
    with suppress(NotMeasurableError):
        task = replace(read_task([each.rows for each in sets], step), threshold=None)
        for each in sets:
            each.score(task)
        return task
    return None


def weakest(train: Sequence[Predictions], val: Sequence[Predictions]) -> tuple[int, bool]:
    """Which target is learned least, and whether even that one is learned."""
    heads = [ScoredSets(t.rows, v.rows, t.traced) for t, v in zip(train, val, strict=False)]
    head = weakest_head(heads)[0]
    index = [each is head for each in heads].index(True)
    with suppress(NotMeasurableError):
        scores = score_run(read_task(head.both, head.step), head.training, head.validation, None)
        return index, scores.outcome == "learned"
    return index, False


def _table(step: ObservedStep, rows: int) -> list[Tensor] | None:
    """The inputs, outputs and targets, each as (rows, columns)."""
    if step.outputs is None or step.targets is None:
        return None
    if step.outputs.numel() % rows or step.targets.numel() % rows:
        return None
    inputs = [torch.zeros(rows, 0), *(part.reshape(rows, -1).float() for part in step.inputs)]
    ends = (part.to_dense().reshape(rows, -1) for part in (step.outputs, step.targets))
    return [torch.cat(inputs, 1), *ends]
