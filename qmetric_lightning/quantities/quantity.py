"""What every measurement of a quantum layer declares, and the list of all of them."""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from importlib import import_module
from typing import Any

from qmetric_lightning import quantities
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.quantities.snapshot import Snapshot

EVIDENCE = "Evidence"
"""The group of what only the findings read. The other groups are the catalog's."""


class Schedule(Enum):
    """When, in a run, a quantity is measured."""

    ONCE = auto()
    """It depends on the circuit alone, so layers with one circuit share the result."""
    EPOCHS = auto()
    """In every epoch or, if it is costly, in fewer; always in the last."""
    FIRST_AND_LAST = auto()
    LAST = auto()


@dataclass(frozen=True)
class Measurement:
    """What a quantity found in one snapshot."""

    estimates: Mapping[str, Estimate | str] = field(default_factory=dict)
    """By the catalog's key: the value, or why there is none."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Results of any shape, by name, for the layer's record. The latest replace the others."""
    evidence: Mapping[str, Any] = field(default_factory=dict)
    """Likewise, but kept for each time that they are measured."""


@dataclass(frozen=True, eq=False)
class Quantity:
    """A measurement of a layer. `compute` raises `NotMeasurableError` where it does not apply."""

    compute: Callable[[Snapshot], Measurement]
    group: str
    schedule: Schedule
    keys: tuple[str, ...]
    cost: Callable[[Snapshot], float]
    """Roughly its nanoseconds. They are counted and not timed, so that a seeded run repeats."""

    @property
    def name(self) -> str:
        """Checkpoints store it."""
        return self.compute.__name__

    def measure(self, snapshot: Snapshot) -> Measurement:
        if self.schedule is Schedule.ONCE:
            return snapshot.once(self, partial(self.compute, snapshot))
        return self.compute(snapshot)


def _free(snapshot: Snapshot) -> float:
    return 0


def quantity(
    group: str, schedule: Schedule, *keys: str, cost: Callable[[Snapshot], float] = _free
) -> Callable[[Callable[[Snapshot], Measurement]], Quantity]:
    """Make a function in any file of this folder a quantity."""
    return partial(Quantity, group=group, schedule=schedule, keys=keys, cost=cost)


def quantities_of(groups: Collection[str]) -> list[Quantity]:
    """The groups' quantities, the evidence first."""
    files = pkgutil.iter_modules(quantities.__path__, f"{quantities.__name__}.")
    values = (value for file in files for value in vars(import_module(file.name)).values())
    found = dict.fromkeys(v for v in values if isinstance(v, Quantity) and v.group in groups)
    return sorted(found, key=lambda each: each.group != EVIDENCE)
