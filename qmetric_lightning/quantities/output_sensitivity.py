"""QOS: how far a layer's outputs move when its real inputs are nudged."""

import math

import torch
from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.errors import NO_INPUTS
from qmetric_lightning.functional.sensitivity import DEFAULT_DIRECTIONS, perturbed, squared_ratios
from qmetric_lightning.quantities.estimate import means_over_rows
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot

_WORK = 2**33
_COST_OF_A_STEP = 100  # of drawing one input's perturbation
_FEWEST_PERTURBATIONS = 64
_MOST_ROWS = 2048
_VALUES_AT_ONCE = 2**20


def _plan(snapshot: Snapshot) -> tuple[int, int]:
    """How many rows to perturb, and in how many directions each."""
    perturbations = max(_WORK // snapshot.output_work, _FEWEST_PERTURBATIONS)
    rows = snapshot.affordable_rows(min(perturbations, _MOST_ROWS))
    return rows, min(max(perturbations // rows, 1), snapshot.inputs.shape[1], DEFAULT_DIRECTIONS)


def _cost(snapshot: Snapshot) -> float:
    if not snapshot.is_opaque:
        _ = snapshot.program  # what cannot be compiled is not worth waiting for
    rows, directions = _plan(snapshot)
    drawing = _COST_OF_A_STEP * snapshot.inputs.shape[1]
    return rows * (directions + 1) * (snapshot.output_cost + drawing)


@quantity("Feature space", Schedule.EPOCHS, "qos", cost=_cost)
def output_sensitivity(snapshot: Snapshot) -> Measurement:
    (rows, directions), settings = _plan(snapshot), snapshot.settings
    if not directions:
        return Measurement({"qos": NO_INPUTS})

    ratios = None if snapshot.is_opaque else _ratios(snapshot, rows, directions)

    def measure(part: slice) -> list[Tensor]:
        if ratios is not None:
            return [torch.div(*ratios[:, part].sum(1))]
        arguments = snapshot.inputs[part], settings.epsilon, settings.seed
        return [functional.qos(snapshot.function, *arguments, directions=directions)]

    # With fewer directions than inputs, even all rows are only a sample.
    population = snapshot.population if directions == snapshot.inputs.shape[1] else math.inf
    return Measurement({"qos": means_over_rows(measure, rows, population)[0]})


def _ratios(snapshot: Snapshot, rows: int, directions: int) -> Tensor:
    """(2, rows): each row's sum of ratios, and their number. All directions share a simulation."""
    width = max(snapshot.inputs.shape[1], snapshot.sample.outputs.shape[1])
    at_once, sums = max(_VALUES_AT_ONCE // (width * (directions + 1)), 1), []
    for part in snapshot.inputs[:rows].split(at_once):
        points = _with_perturbed(snapshot, part, directions)
        outputs = snapshot.function(points.flatten(0, 1)).double().unflatten(0, (-1, len(part)))
        ratios, did_move = squared_ratios(outputs[1:] - outputs[0], points[1:] - part)
        sums.append(torch.stack([ratios.sum(0), did_move.sum(0)]))
    return torch.cat(sums, dim=1)


def _with_perturbed(snapshot: Snapshot, rows: Tensor, directions: int) -> Tensor:
    """(1 + directions, rows, inputs). With no classical layer in front, each epoch's are equal."""
    latest: list[Tensor] = snapshot.once(("perturbed", directions, rows.dtype), list)
    if not (latest and torch.equal(latest[0][0], rows)):
        settings = snapshot.settings
        moved = perturbed(rows, settings.epsilon, settings.seed, directions)
        latest[:] = [torch.stack([rows, *moved])]
    return latest[0]
