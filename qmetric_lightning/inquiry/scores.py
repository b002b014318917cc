"""Scores the model, and classical models on the same rows."""

import math

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rows import STEP, Rows
from qmetric_lightning.report.outcome import TELLING_ROWS, Scores
from qmetric_lightning.task import Task, classical_reference
from qmetric_lightning.task.scoring import as_table

FEWEST_ROWS, FEWEST_TO_CROSS_VALIDATE = 4, 30
# A model this near to a perfect score has learned, whatever a forest would reach.
_NEARLY_PERFECT = 0.85
# More than a sample of the rows, or another way to average them, explains.
_OTHER_ACCURACY = 0.1
# A class or a target has failed below this share of what the reference gains on it.
_FAILED_PART = 0.45


def score_run(
    task: Task, training: Rows | None, validation: Rows | None, logged: float | None
) -> Scores:
    """Score the validation rows, or else the last training rows. `logged` is the user's accuracy.

    Raises:
        NotMeasurableError: There are too few rows, or no predictions that fit the targets.
    """
    recent = recent_rows(training) if training and training.predictions is not None else None
    is_validated = bool(validation and validation.predictions is not None)
    rows = validation if is_validated else recent
    if rows is None or rows.predictions is None:
        raise NotMeasurableError("No module was seen to return a prediction for each row.")
    if len(rows) < FEWEST_ROWS or len(rows.targets.unique(dim=0)) < 2:
        if is_validated and recent:
            return _heed_lone_class(score_run(task, training, None, None), task, rows)
        raise NotMeasurableError("There are too few rows, or too few different targets, to score.")
    constant, reading = task.constant_on(rows.targets), reading_of(task, rows)
    model = task.score_reading(reading, rows.targets)
    is_new = is_validated and not (training and _repeats(rows, training))
    scores = Scores(
        metric=task.metric,
        source="validation" if is_new else "training",
        rows=len(rows),
        model=model,
        constant=constant,
        error=task.standard_error(model, rows.targets),
        chance_error=task.standard_error(constant, rows.targets),
    )
    if is_validated and logged is not None and task.kind == "classes":
        _heed_logged(scores, task, rows, logged)
    if is_new and recent:
        scores.training = task.score_reading(reading_of(task, recent), recent.targets)
    trees = scores.model < constant + _NEARLY_PERFECT * (1 - constant)
    known = training or rows
    asked = rows if is_new else known
    test = None if asked is known else (rows.inputs, rows.targets)
    found = classical_reference(task, known.inputs, known.targets, test, trees=trees)
    scores.reference, scores.reference_model = found.score, found.model
    if is_new and training and trees:
        # Both sets alone: a fault in the data pulls the reference down with the model.
        if len(rows) >= FEWEST_TO_CROSS_VALIDATE:
            scores.within_validation = classical_reference(task, rows.inputs, rows.targets).score
        if scores.outcome != "learned" or not scores.is_signal(scores.reference):
            within = classical_reference(task, training.inputs, training.targets).score
            scores.within_training = within - task.constant_on(training.targets) + constant
    is_open = scores.is_too_few and not scores.is_clear(scores.model)
    if is_open and is_validated and recent and len(recent) >= TELLING_ROWS:
        return score_run(task, training, None, None)
    if scores.outcome == "learned" and task.width > 1:
        scores.objection = _failed_part(task, rows, known, (found.reading, asked.targets))
    return scores


def _repeats(validation: Rows, training: Rows) -> bool:
    """Whether most validation rows are training rows, in data whose rows otherwise differ."""
    new, known = (
        (each.inputs * torch.arange(each.inputs.shape[1]).double().cos()).sum(1)
        for each in (validation, training)
    )
    repeated = int(torch.isin(new, known).sum())
    return len(known.unique()) > 0.9 * len(known) and repeated > len(new) / 2


def _failed_part(
    task: Task, rows: Rows, known: Rows, reference: tuple[Tensor, Tensor]
) -> str | None:
    """A class, label or number that the model misses, which the mean of many would hide."""
    cells, parts = task.cell_scores(reading_of(task, rows), rows.targets)
    best_cells, best_parts = task.cell_scores(*reference)
    possible = dict(zip(best_parts.tolist(), best_cells.mean(0).tolist(), strict=True))
    truth, floor = task.encode(rows.targets), 0.5 * (task.kind == "labels")
    for part, score in zip(parts.tolist(), cells.mean(0).tolist(), strict=True):
        is_untrained = task.kind == "classes" and not task.encode(known.targets)[:, part].any()
        best, count = 1 if is_untrained else possible.get(part, floor), float(truth[:, part].sum())
        count = len(rows) if task.kind == "regression" else min(count, len(rows) - count)
        is_sure = (best - score) / (1 - floor) > 0.2 + 1.5 / math.sqrt(max(count, 1))
        if is_sure and best > floor + 0.2 and score - floor < _FAILED_PART * (best - floor):
            if task.kind == "classes":
                name = (task.values or range(task.width))[part]
                return f"But it finds {score:.0%} of the rows of class {name:g}."
            return f"But on target {part} its {task.metric} is only {score:.2f}, of {best:.2f}."
    return None


def require_final_outputs(task: Task | None, rows: Rows, scores: Scores) -> None:
    """Without a trace, outputs that a line would mend may be rescaled where we cannot see it."""
    if task is None or task.kind != "regression" or rows.predictions is None:
        return
    outputs, targets = as_table(rows.predictions), as_table(rows.targets)
    if outputs.shape == targets.shape:
        pairs = (torch.stack(pair) for pair in zip(outputs.T, targets.T, strict=True))
        if scores.reaches(min(float(pair.corrcoef()[0, 1]) ** 2 for pair in pairs)):
            raise NotMeasurableError(
                "The model's outputs follow the targets, but on another scale. If the loop "
                "rescales either, do that inside the model; if not, standardise the targets."
            )


def reading_of(task: Task, rows: Rows) -> Tensor:
    assert rows.predictions is not None
    predictions = as_table(rows.predictions)
    if task.kind == "regression" and task.width == 1 and predictions.shape[1] > 1:
        # A mean beside its variance, or quantiles.
        predictions = max(predictions.T, key=lambda column: task.score(column, rows.targets))
    return task.read(predictions, rows.targets)


def recent_rows(rows: Rows) -> Rows:
    """The rows of the last fifth of the steps, or the last 64: earlier weights were others."""
    steps = rows.columns[STEP]
    return rows[steps >= min(0.8 * steps.max(), steps.sort().values[-64:][0])]


def _heed_lone_class(scores: Scores, task: Task, validation: Rows) -> Scores:
    """Validation rows of one class cannot show a success, but they can show a failure."""
    if task.kind != "classes" or len(validation) < TELLING_ROWS:
        return scores
    hits = float((task.encode(validation.targets) * reading_of(task, validation)).sum(1).mean())
    if scores.outcome != "learned" or scores.reaches(hits):
        return scores
    found = {"source": "validation", "rows": len(validation), "model": hits}
    return scores.model_copy(update=found | {"training": scores.model})


def _heed_logged(scores: Scores, task: Task, rows: Rows, logged: float) -> None:
    """The user's own accuracy shows how the outputs are read, which the loss may not."""
    truth, reading, scores.is_confirmed = task.encode(rows.targets), reading_of(task, rows), True
    plain, majority = float((truth * reading).sum(1).mean()), float(truth.mean(0).max())
    margin = _OTHER_ACCURACY + scores.error
    if logged < min(plain, scores.model) - margin:
        scores.misread, scores.model = scores.model, logged
    elif logged > max(plain, scores.model, majority) + margin:
        claimed = scores.constant + (logged - majority) / (1 - majority) * (1 - scores.constant)
        # An accuracy that no reading of the outputs could give is miscounted.
        assert rows.predictions is not None
        held = classical_reference(task, rows.predictions, rows.targets, trees=False).score
        scores.model = claimed if claimed < held + margin else scores.model
