"""QOS: how far a layer's outputs move when its real inputs are nudged."""

import math

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.errors import NO_INPUTS
from qmetric_lightning.functional.sensitivity import DEFAULT_DIRECTIONS
from qmetric_lightning.quantities.estimate import means_over_rows
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot

# Outputs take about a quarter of the time that states do.
_OUTPUT_SHARE = 1 / 4
_WORK = 2**31
_FEWEST_PERTURBATIONS = 64
_MOST_ROWS = 2048


def _plan(snapshot: Snapshot) -> tuple[int, int]:
    """How many rows to perturb, and in how many directions each."""
    perturbations = max(int(_WORK / _OUTPUT_SHARE) // snapshot.row_work, _FEWEST_PERTURBATIONS)
    rows = snapshot.affordable_rows(min(perturbations, _MOST_ROWS))
    return rows, min(max(perturbations // rows, 1), snapshot.inputs.shape[1], DEFAULT_DIRECTIONS)


def _cost(snapshot: Snapshot) -> float:
    if not snapshot.is_opaque:
        _ = snapshot.program  # what cannot be compiled is not worth waiting for
    rows, directions = _plan(snapshot)
    return rows * (directions + 1) * snapshot.row_work * _OUTPUT_SHARE


@quantity("Feature space", Schedule.EPOCHS, "qos", cost=_cost)
def output_sensitivity(snapshot: Snapshot) -> Measurement:
    (rows, directions), settings = _plan(snapshot), snapshot.settings
    if not directions:
        return Measurement({"qos": NO_INPUTS})

    def measure(part: slice) -> list[Tensor]:
        arguments = snapshot.inputs[part], settings.epsilon, settings.seed
        return [functional.qos(snapshot.function, *arguments, directions=directions)]

    # With fewer directions than inputs, even all rows are only a sample.
    population = snapshot.population if directions == snapshot.inputs.shape[1] else math.inf
    return Measurement({"qos": means_over_rows(measure, rows, population)[0]})
