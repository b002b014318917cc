"""Decides in which epochs each quantity is measured.

A costly quantity is measured in fewer epochs, and never in another way: all points of a curve come
from one estimator on the same rows.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from qmetric_lightning.quantities.quantity import Quantity, Schedule
from qmetric_lightning.quantities.snapshot import Snapshot

# In the long run, a quantity may take this share of the training's time.
_TRAINING_SHARE = 0.005
# In nanoseconds, as all costs. A curve changes most at first, so the gap between its points starts
# at one epoch, and grows by one whenever measuring every epoch would have taken this much more.
_SPACING_COST = 2**23
# A curve whose every point takes longer has none in the first epoch, since the run may be short.
_FIRST_COST = 2**27
# A step without its circuits, a row on a framework's own simulator, and a weight in one row.
_STEP_COST, _STOCK_ROW_COST, _WEIGHT_COST = 2**20, 2**20, 0.25
# A trained row, as a multiple of its outputs.
_TRAINING_FACTOR = 4


def cost_of(quantity: Quantity, snapshot: Snapshot) -> float:
    """The quantity's cost; 0 if it cannot be measured, since it then fails at once."""
    with suppress(Exception):
        return 0 if quantity in snapshot.shared else quantity.cost(snapshot)
    return 0


def training_cost(snapshots: Sequence[Snapshot], rows: int, steps: int, weights: int) -> float:
    """Of an epoch with so many rows and steps, on a model with so many weights."""
    row = _WEIGHT_COST * weights
    for each in snapshots:
        with suppress(Exception):
            row += _STOCK_ROW_COST * each.layer.is_stock
            row += _TRAINING_FACTOR * each.output_cost
    return rows * row + steps * _STEP_COST


@dataclass
class Timetable:
    """Its fields are plain values, which a checkpoint holds."""

    measured: dict[str, dict[str, int]] = field(default_factory=dict)
    """By layer and quantity: the epoch of the latest attempt."""
    costs: dict[str, float] = field(default_factory=dict)
    """By quantity with a curve: what one point takes, for all layers."""
    training: float = 0
    """What an epoch takes. 0 until it is planned."""

    def plan(
        self, quantities: Sequence[Quantity], snapshots: Sequence[Snapshot], training: float
    ) -> None:
        """Fix the gaps. The layers share them, so that their mean has all in every point."""
        self.training = max(training, _STEP_COST)
        for each in quantities:
            if each.schedule is Schedule.EPOCHS:
                self.costs[each.name] = sum(cost_of(each, snapshot) for snapshot in snapshots)

    def is_due(self, quantity: Quantity, snapshot: Snapshot, *, last: bool) -> bool:
        """Whether to measure on `snapshot`, which is known to be the run's `last` or not."""
        previous = self.measured.get(snapshot.layer.name, {}).get(quantity.name)
        if quantity.schedule is Schedule.ONCE:
            return previous is None
        if last or quantity.schedule is Schedule.LAST:
            return last
        if quantity.schedule is Schedule.FIRST_AND_LAST:
            return previous is None
        cost = self.costs.get(quantity.name, 0)
        longest = math.ceil(cost / (_TRAINING_SHARE * self.training))
        if previous is None and cost <= _FIRST_COST:
            return True
        gap = min(longest, 1 + (previous or 1) * cost // _SPACING_COST)
        return gap <= 1 or snapshot.epoch - (previous or 0) >= gap

    def note(self, quantity: Quantity, snapshot: Snapshot) -> None:
        self.measured.setdefault(snapshot.layer.name, {})[quantity.name] = snapshot.epoch
