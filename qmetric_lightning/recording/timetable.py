"""Decides in which epochs each quantity is measured.

A costly quantity is measured in fewer epochs, and never in another way: all points of a curve come
from one estimator on the same rows.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from qmetric_lightning.quantities.quantity import Quantity, Schedule
from qmetric_lightning.quantities.snapshot import Snapshot

# In nanoseconds, as all costs. A quantity that takes a few milliseconds is measured in every epoch.
_SLIGHT_COST = 2**22
# Any other may add a millisecond to the mean epoch, and a share of the training's time.
_EPOCH_COST, _TRAINING_SHARE = 2**20, 0.01
# A training step without its circuits, and a trained row as a multiple of its outputs.
_STEP_COST, _TRAINING_FACTOR = 2**20, 4
# A curve whose every point takes longer has none in the first epoch, since the run may be short.
_FIRST_COST = 2**27


def cost_of(quantity: Quantity, snapshot: Snapshot) -> float:
    """The quantity's cost; 0 if it cannot be measured, since it then fails at once."""
    with suppress(Exception):
        return 0 if quantity in snapshot.shared else quantity.cost(snapshot)
    return 0


@dataclass
class Timetable:
    """Its fields are plain values, which a checkpoint holds."""

    measured: dict[str, dict[str, int]] = field(default_factory=dict)
    """By layer and quantity: the epoch of the latest attempt."""
    periods: dict[str, int | None] = field(default_factory=dict)
    """By quantity: the epochs from one measurement to the next. None is only the last epoch."""
    starts: dict[str, int] = field(default_factory=dict)
    """By quantity: its first epoch, unless that is the run's first."""

    def plan(
        self,
        quantities: Sequence[Quantity],
        snapshots: Sequence[Snapshot],
        training_rows: int,
        training_steps: int,
        followed: Collection[str],
    ) -> None:
        """Fix the periods. The layers share them, so that their mean has all in every point."""
        for quantity in quantities:
            if any(key.partition("/")[0] in quantity.keys for key in followed):
                self.periods[quantity.name] = 1
            elif quantity.schedule is Schedule.EPOCHS and quantity.name not in self.periods:
                costs = [(cost_of(quantity, snapshot), snapshot) for snapshot in snapshots]
                total, period = sum(cost for cost, _ in costs), 1
                if total > _SLIGHT_COST:
                    row = _TRAINING_FACTOR * sum(each.output_cost for cost, each in costs if cost)
                    training = training_rows * row + training_steps * _STEP_COST
                    period = math.ceil(total / (_EPOCH_COST + _TRAINING_SHARE * training))
                self.periods[quantity.name] = period
                if total > _FIRST_COST:
                    self.starts[quantity.name] = period

    def is_due(self, quantity: Quantity, snapshot: Snapshot, *, last: bool) -> bool:
        """Whether to measure on `snapshot`, which is known to be the run's `last` or not."""
        previous = self.measured.get(snapshot.layer.name, {}).get(quantity.name)
        if quantity.schedule is Schedule.ONCE:
            return previous is None
        if last or quantity.schedule is Schedule.LAST:
            return last
        if quantity.schedule is Schedule.FIRST_AND_LAST:
            return previous is None
        period = self.periods.get(quantity.name)
        if period is None or period == 1:
            return period == 1
        if previous is None:
            return snapshot.epoch >= self.starts.get(quantity.name, 0)
        return snapshot.epoch - previous >= period

    def note(self, quantity: Quantity, snapshot: Snapshot) -> None:
        self.measured.setdefault(snapshot.layer.name, {})[quantity.name] = snapshot.epoch
