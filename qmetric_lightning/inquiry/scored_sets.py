"""Decides which predictions and targets a run is judged on, where it shows several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.data_clues import input_shift
from qmetric_lightning.inquiry.operation_trace import ancestry
from qmetric_lightning.inquiry.rows import Rows, field_key, labelled_rows, read_task
from qmetric_lightning.inquiry.scores import score_run
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.task import Task
from qmetric_lightning.task.scoring import as_table

_SAME = 1e-3


@dataclass(frozen=True)
class ScoredSets:
    """The rows as one head of the model meets them."""

    training: Rows | None
    validation: Rows | None
    step: TracedStep | None

    @property
    def both(self) -> list[Rows]:
        """Those that there are."""
        return [rows for rows in (self.training, self.validation) if rows]

    @property
    def has_circuit(self) -> bool:
        step = self.step
        return bool(step and step.prediction and {*step.layers} & {*ancestry([step.prediction])})

    def labelled(self) -> "ScoredSets":
        """Without the rows whose target is missing."""
        sets = (
            rows and labelled_rows(rows, self.step) for rows in (self.training, self.validation)
        )
        return ScoredSets(next(sets), next(sets), self.step)


def weakest_head(heads: Sequence[ScoredSets]) -> tuple[ScoredSets, int]:
    """The target that is learned least, by its best head, and the number of different targets."""
    by_target: dict[bytes, list[tuple[float, ScoredSets]]] = defaultdict(list)
    for head in heads if len(heads) > 1 and heads[0].both else ():
        with suppress(NotMeasurableError):
            each = head.labelled()
            task = read_task(each.both, each.step)
            scores = score_run(task, each.training, each.validation, None)
            share = scores.share(scores.model) + (scores.outcome == "learned")
            target = as_table(each.both[0].targets).numpy().tobytes()
            by_target[target].append((share, head))
    # A head that goes round the circuits says nothing of them.
    best = [max(found, key=lambda p: (p[1].has_circuit, p[0])) for found in by_target.values()]
    return min(best, key=lambda pair: pair[0], default=(0, heads[0]))[1], len(best) or 1


def as_validated(sets: ScoredSets, plain: Rows | None, logged: Mapping[str, Any]) -> ScoredSets:
    """With the `plain` outputs and targets in validation, if a logged error is of those.

    Otherwise validation is taken to recode and rescale them as the training step does.
    """
    rows = sets.validation
    if not (rows and plain and plain.predictions is not None and rows.predictions is not None):
        return sets
    if not plain.targets.numel() or plain.predictions.numel() != rows.predictions.numel():
        return sets
    if _is_logged(_errors(rows), logged) or not _is_logged(_errors(plain), logged):
        return sets
    return replace(sets, validation=replace(plain, inputs=rows.inputs))


def with_own_targets(sets: ScoredSets, logged: Mapping[str, Any]) -> tuple[ScoredSets, Any] | None:
    """Validation alone, if only it has targets, and how its inputs differ from training's.

    A known solution may check a physics-informed loss. A logged error must prove what is compared.
    """
    training, rows = sets.training, sets.validation
    if not (training and rows) or training.targets.numel() or rows.predictions is None:
        return None
    keys = [key for key in rows.columns if key.startswith(field_key(""))]
    extra = [key for key in keys if key not in training.columns]
    inputs = rows.joined([key for key in keys if key not in extra])
    if len(extra) != 1 or inputs is None:
        return None
    rows = replace(rows, inputs=inputs, targets=rows.columns[extra[0]])
    if Task.of(rows.targets, rows.predictions).kind != "regression" or not (
        errors := _errors(rows)
    ):
        return None
    squared, truth = errors[0], as_table(rows.targets)
    errors += [squared.sqrt(), (squared / truth.square().mean()).sqrt()]
    if not _is_logged([*errors, 1 - squared / truth.var(correction=0)], logged):
        return None
    return ScoredSets(None, rows, None), input_shift(training.inputs, inputs)


def _errors(rows: Rows) -> list[Tensor]:
    """The usual ones: the mean squared and absolute error, or the cross-entropy."""
    assert rows.predictions is not None
    outputs, truth = as_table(rows.predictions), as_table(rows.targets)
    if outputs.shape == truth.shape:
        return [F.mse_loss(outputs, truth), F.l1_loss(outputs, truth)]
    classes = truth[:, 0].long()
    is_index = truth.shape[1] == 1 and 0 <= classes.min() <= classes.max() < outputs.shape[1]
    return [F.cross_entropy(outputs, classes), F.nll_loss(outputs, classes)] if is_index else []


def _is_logged(errors: Sequence[Tensor], logged: Mapping[str, Any]) -> bool:
    values = [float(v) for v in logged.values() if isinstance(v, Tensor) and v.numel() == 1]
    return any(abs(value - each) < _SAME * abs(each) for value in values for each in errors)
