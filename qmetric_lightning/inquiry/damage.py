"""Looks for traces of damage in data on which classical models fall short.

Noisy targets and damaged data both give a low score that a model may well match. Noise is spread
evenly over the rows and the classes, and the usual slips in preparing data are not.
"""

import math
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.inquiry.rows import Rows
from qmetric_lightning.report.outcome import LEARNED_SHARE, Scores
from qmetric_lightning.task import Task, classical_reference

# Of the way to a perfect score. Above, nothing holds a model back.
_LIMITED = 0.85
# On a finer grid, a low score is more likely due to noisy targets than to the grid.
_FEW_LEVELS = 8
# Kuiper's statistic, which errors in a random order pass once in a thousand times.
_BUNCHED = 2.3
# A stretch's share of a perfect score, and of the others' variance; and a slip in rows.
_WORTHLESS, _AS_VARIED, _LONGEST_SLIP = 0.4, 0.5, 3
# The recalls of the other classes and of a catch-all.
_FOUND, _SCATTERED = 0.88, 0.6
# A catch-all's share of each other class's region, and how much of that its core keeps.
_FEWEST_STRAYS, _IN_CORE = 0.25, 0.7
# With fewer rows, rare classes that overlap a common one can look the same.
_TELLING_OTHERS = 60
_STILL_SHARE, _STILL_COLUMNS = 0.98, 0.25


def damage_clues(task: Task, training: Rows, scored: Rows, scores: Scores) -> dict[str, Any]:
    """By kind of damage, what was seen of it. Empty for a model that is nearly perfect."""
    if scores.share(scores.model, 1.0) > _LIMITED:
        return {}
    clues = {
        "stretch": _worthless_stretch(task, training, scored),
        "catch_all": _catch_all_class(task, training),
        "cut_targets": _cut_targets(task, training.targets),
        "distinct_rows": _distinct_rows(task, training),
        "still_columns": _still_columns(training.inputs),
    }
    return {kind: seen for kind, seen in clues.items() if seen is not None}


def _worthless_stretch(task: Task, training: Rows, scored: Rows) -> dict[str, float] | None:
    """Consecutive rows whose targets cannot be predicted, where those of the others can."""
    targets, truth = scored.targets, task.encode(scored.targets)
    test = None if scored is training else (scored.inputs, targets)
    known = training.inputs, training.targets
    _, _, estimates, reading = classical_reference(task, *known, test, trees=False)
    errors = ((reading - truth).square() / truth.var(0).clamp(min=1e-24)).mean(1).clamp(max=1)
    if task.kind == "classes":  # A hard class is no stretch, though the rows be sorted.
        errors = errors - truth @ (errors @ truth / truth.sum(0).clamp(min=1))
    climb = torch.cat([errors.new_zeros(1), errors - errors.mean()]).cumsum(0)
    lowest = climb.cummin(0)
    end = int((climb - lowest.values).argmax())
    start = int(lowest.indices[end])
    if not climb[end] - climb[start] > _BUNCHED * errors.std() * math.sqrt(len(errors)) > 0:
        return None
    places = torch.arange(len(errors))
    inside = (places >= start) & (places < end)
    if not estimates[inside].var(0).sum() > _AS_VARIED * estimates[~inside].var(0).sum():
        return None  # The rows are sorted, and these lie near a border.

    def score(chosen: Tensor, slip: int = 0) -> float:
        return task.score_reading(reading[chosen], targets.roll(-slip, 0)[chosen])

    within, outside, floor = score(inside), score(~inside), task.constant
    if within - floor > _WORTHLESS * (1 - floor) or outside - floor < LEARNED_SHARE * (1 - floor):
        return None
    slip = max(range(-_LONGEST_SLIP, _LONGEST_SLIP + 1), key=lambda rows: score(inside, rows))
    is_slipped = score(inside, slip) - floor > LEARNED_SHARE * (outside - floor)
    found = {"start": start, "end": end, "within": within, "outside": outside}
    return found | {"slip": slip * is_slipped}


def _catch_all_class(task: Task, rows: Rows) -> dict[str, float] | None:
    """The largest class, if its rows lie among all others, which are distinct from each other."""
    if task.kind != "classes" or task.width < 3:
        return None
    _, _, estimates, reading = classical_reference(task, rows.inputs, rows.targets, trees=False)
    table = task.encode(rows.targets).T @ reading  # (true class, predicted class)
    largest = int(table.sum(1).argmax())
    others = torch.arange(task.width) != largest
    recalls, strays = table.diagonal() / table.sum(1), table[largest] / table.sum(0)
    is_alone = recalls[largest] < _SCATTERED and recalls[others].mean() > _FOUND
    is_alone = is_alone and table[others].sum() >= _TELLING_OTHERS
    if not (is_alone and strays[others].min() > _FEWEST_STRAYS):
        return None
    # A middle class strays into the edges of its neighbours, and a catch-all into their cores too.
    sureness = (estimates * reading).sum(1)[elsewhere := reading[:, largest] == 0]
    is_stray = task.classes(rows.targets)[elsewhere] == largest
    in_core = is_stray[sureness > sureness.quantile(0.75)]
    if in_core.double().mean() < _IN_CORE * is_stray.double().mean():
        return None
    name = (task.values or range(task.width))[largest]
    return {"name": name, "strays": float(strays[others].mean())}


def _cut_targets(task: Task, targets: Tensor) -> list[int] | None:
    is_cut = task.kind == "regression" and _is_cast(targets)
    return targets.long().unique().tolist() if is_cut else None


def _is_cast(values: Tensor) -> bool:
    """Whether they are what a cast to integers leaves. Counts and codes are never negative."""
    levels = values.double().unique()
    is_whole = len(levels) <= _FEW_LEVELS and levels.equal(levels.round())
    return is_whole and bool(levels[0] < 0 < levels[-1] and (values == 0).double().mean() > 0.5)


def _distinct_rows(task: Task, rows: Rows) -> tuple[int, int] | None:
    """How many of how many rows differ, if they were cast or made bits, and most are repeats."""
    is_bits = (rows.inputs * (rows.inputs - math.pi)).abs().max() < 1e-4
    if not (is_bits or _is_cast(rows.inputs)):
        return None  # Categories and answers are coarse by nature.
    _, cells, sizes = rows.inputs.unique(dim=0, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(rows) / 2:
        return None
    if task.kind == "classes":
        # A grid mixes the classes only where their border runs, and noisy labels everywhere.
        truth = task.encode(rows.targets)
        odd = sizes - truth.new_zeros(len(sizes), task.width).index_add(0, cells, truth).amax(1)
        rate = odd.sum() / len(rows)
        chi_squared = ((odd - rate * sizes).square() / (sizes * rate * (1 - rate))).sum()
        if not chi_squared > len(sizes) + 3 * math.sqrt(2 * len(sizes)):
            return None
    return len(sizes), len(rows)


def _still_columns(inputs: Tensor) -> list[int] | None:
    """Those that nearly never change, if they are many of a few. Images have blank margins."""
    is_still = (inputs == inputs.mode(0).values).double().mean(0) >= _STILL_SHARE
    while len(is_still) > 1 and is_still[-1]:  # Columns are padded at the end.
        is_still = is_still[:-1]
    is_many = is_still.double().mean() >= _STILL_COLUMNS and len(is_still) <= 2 * _FEW_LEVELS
    return is_still.nonzero()[:, 0].tolist() if is_many else None
