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

# What a quantity may cost for each epoch: a few milliseconds, and a share of simulating the
# epoch's training rows once.
_EPOCH_WORK, _TRAINING_SHARE = 2**22, 0.05
LONG_WORK = 2**31
"""About two seconds. A curve whose every point takes so long gets only its last."""


def cost_of(quantity: Quantity, snapshot: Snapshot) -> float:
    """The quantity's cost; 0 if it cannot be measured, since it then fails at once."""
    with suppress(Exception):
        return quantity.cost(snapshot)
    return 0


@dataclass
class Timetable:
    """Its fields are plain values, which a checkpoint holds."""

    measured: dict[str, dict[str, int]] = field(default_factory=dict)
    """By layer and quantity: the epoch of the latest attempt."""
    periods: dict[str, int | None] = field(default_factory=dict)
    """By quantity: the epochs from one measurement to the next. None is only the last epoch."""

    def plan(
        self,
        quantities: Sequence[Quantity],
        snapshots: Sequence[Snapshot],
        training_rows: int,
        followed: Collection[str],
    ) -> None:
        """Fix the periods. The layers share them, so that their mean has all in every point."""
        for quantity in quantities:
            if any(key.partition("/")[0] in quantity.keys for key in followed):
                self.periods[quantity.name] = 1
            elif quantity.schedule is Schedule.EPOCHS and quantity.name not in self.periods:
                costs = [(cost_of(quantity, snapshot), snapshot) for snapshot in snapshots]
                work, period = sum(cost for cost, _ in costs), None
                if work <= LONG_WORK:
                    training = training_rows * sum(each.row_work for cost, each in costs if cost)
                    period = math.ceil(work / (_EPOCH_WORK + _TRAINING_SHARE * training)) or 1
                self.periods[quantity.name] = period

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
        if period is None or previous is None:
            return period is not None
        return period == 1 or snapshot.epoch - previous >= period

    def note(self, quantity: Quantity, snapshot: Snapshot) -> None:
        self.measured.setdefault(snapshot.layer.name, {})[quantity.name] = snapshot.epoch
