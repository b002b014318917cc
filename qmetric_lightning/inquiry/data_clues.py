"""Plain facts about the rows, the targets and the predictions, which the rules read."""

import math
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.inquiry.rows import STEP, Rows
from qmetric_lightning.inquiry.scores import reading_of
from qmetric_lightning.report.outcome import TELLING_ROWS
from qmetric_lightning.task import Task


def data_clues(task: Task, training: Rows | None, rows: Rows) -> dict[str, Any]:
    """What is odd about the data, and about the predictions on the scored `rows`."""
    # K classes need about log2(K) coordinates.
    needed = math.ceil(math.log2(task.width)) if task.kind == "classes" else task.width
    clues: dict[str, Any] = {"needed_outputs": needed}
    if task.kind == "classes":
        counts = task.encode(rows.targets).sum(0)
        names = task.values or range(task.width)
        trained = task.encode((training or rows).targets).sum(0)
        predicted = reading_of(task, rows).sum(0)
        for key, seen in (("untrained_classes", trained), ("unpredicted_classes", predicted)):
            clues[key] = [f"{names[i]:g}" for i in range(task.width) if counts[i] and not seen[i]]
        if counts.count_nonzero() == 1:
            clues["lone_class_share"] = float(trained[counts.argmax()] / trained.sum())
        clues["rarest_share"] = float(trained[trained > 0].min() / trained.sum())
        rarest = trained.where(trained > 0, math.inf).argmin()
        clues["rarest_scored_share"] = float(counts[rarest] / counts.sum())
        clues["balance"] = clues["rarest_share"] * task.width
    clues["batch_bias"] = _batch_bias(task, training or rows)
    assert rows.predictions is not None
    for key, values in (("target_range", rows.targets), ("prediction_range", rows.predictions)):
        clues[key] = [float(values.min()), float(values.max())]
    if training and training is not rows:
        clues["training_rows"] = len(training)
        clues["input_shift"] = input_shift(training.inputs, rows.inputs)
    return clues


def lone_target(rows: Rows) -> int | None:
    """The number of rows, if there are many and all have the same target."""
    is_lone = len(rows) >= TELLING_ROWS and rows.targets.numel() > 0
    is_lone = is_lone and bool((rows.targets == rows.targets[0]).all())
    return len(rows) if is_lone else None


def _batch_bias(task: Task, rows: Rows) -> float:
    """How much more alike neighbouring rows' targets are than any two: 0 if shuffled, at most 1."""
    truth = task.encode(rows.targets)
    if len(rows.columns[STEP].unique()) < 2 or not truth.var(0).sum() > 0:
        return 0.0
    return 1 - float(truth.diff(dim=0).square().mean(0).sum() / (2 * truth.var(0).sum()))


def input_shift(training: Tensor, validation: Tensor) -> dict[str, Any] | None:
    """The column whose quartiles differ most between the sets, if by more than their spread."""
    if training.shape[1] != validation.shape[1]:
        return None
    levels = training.new_tensor([0.1, 0.25, 0.5, 0.75, 0.9])
    ours, theirs = (each.nanquantile(levels, dim=0) for each in (training, validation))
    spread = torch.minimum(ours[-1] - ours[0], theirs[-1] - theirs[0])
    spread = spread.clamp(min=0.1 * float((ours[-1] - ours[0]).max()))
    distance = ((ours - theirs).abs().mean(0) / spread).nan_to_num()
    column = int(distance.argmax())
    if distance[column] < 0.3 + 2 / math.sqrt(min(len(training), len(validation))):
        return None
    ends = [each[[0, -1], column].tolist() for each in (ours, theirs)]
    return {"column": column, "training": ends[0], "validation": ends[1]}
