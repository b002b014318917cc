"""Scores with their 95% intervals, from the outputs `(runs, rows, ...)` of repeated runs."""

from math import exp, sqrt

import torch
from torch import Tensor

from qmetric_lightning.report.outlook import Score
from qmetric_lightning.task import Task

_Z = 1.96


def score_of_runs(task: Task, runs: Tensor, targets: Tensor) -> Score:
    """The mean score, and the interval of one run on as many rows."""
    cells, truth = _cells(task, runs, targets), task.encode(targets)
    mean, parts = min(float(cells.mean()), 1), cells.mean((0, 1))
    if task.kind == "regression":
        # 1 - R² is the ratio of two means, which both vary with the rows.
        of_constant = task.cell_scores(truth.mean(0).expand_as(truth), targets)[0]
        influence = (1 - cells - (1 - parts) * (1 - of_constant)).mean(2)
        error = _Z * float(influence.std()) / sqrt(len(targets))
        factor = exp(error / (1 - mean)) if mean < 1 else 1
        return Score(mean, 1 - (1 - mean) * factor, 1 - (1 - mean) / factor)
    # Wilson's interval, for as many rows as these are worth once the classes are balanced.
    spread = _Z**2 * task.standard_error(0.75, targets) ** 2 / 0.1875
    if task.kind == "classes" and 0 < mean < 1:  # they are worth less if the rare class fails
        counts = truth.sum(0)[truth.any(0).bool()]
        variance = float((parts * (1 - parts) / counts).sum()) / len(counts) ** 2
        spread = max(spread, _Z**2 * variance / (mean * (1 - mean)))
    error = sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    low, high = ((mean + spread / 2 + sign * error) / (1 + spread) for sign in (-1, 1))
    # That holds the true score but leans to ½, so near 1 it would leave out likely runs.
    scatter = sqrt(spread * mean * (1 - mean))
    return Score(mean, max(min(low, mean - scatter), 0), min(max(high, mean + scatter), 1))


def gain_of_runs(task: Task, runs: Tensor, earlier: Tensor, targets: Tensor) -> Score:
    """How much higher the mean score is than that of `earlier` runs, row by row."""
    new, old = (_cells(task, each, targets).mean((0, 2)) for each in (runs, earlier))
    gain, error = float((new - old).mean()), _Z * float((new - old).std()) / sqrt(len(targets))
    return Score(gain, gain - error, gain + error)


def _cells(task: Task, runs: Tensor, targets: Tensor) -> Tensor:
    """`(runs, rows, parts)`, whose mean is the score."""
    repeated = torch.cat([targets] * len(runs))
    reading = task.read(runs.flatten(0, 1), repeated)
    return task.cell_scores(reading, repeated)[0].unflatten(0, (len(runs), -1))
