"""What every rule declares, and the list of all of them."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache, partial
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any, get_args

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.record import Evidence, Record, Stage

STAGES: tuple[Stage, ...] = get_args(Stage)


class Certainty(IntEnum):
    """How surely a finding is the cause of a failure. The surest comes first."""

    BROKEN = auto()
    """No model could learn with this."""
    SHOWN = auto()
    """An experiment, or a comparison of stages, points here."""
    LIKELY = auto()
    """It was seen directly, and often makes a run fail."""
    UNEXPLAINED = auto()
    """It is given only if there is no warning that is surer."""
    POSSIBLE = auto()
    """Some models learn in spite of it."""
    SYMPTOM = auto()
    """Many causes lead to it."""


@dataclass(frozen=True)
class Found:
    """What a check returns if a message is not enough. None is as the rule declares."""

    message: str
    warn: bool = True
    stage: Stage | None = None
    certainty: Certainty | None = None
    stands_alone: bool = False
    """Whether it has evidence that no other cause would explain."""


Check = Callable[..., Found | str | None]
"""Takes the `report` and, if it is about one quantum layer, that layer's name. Or it takes a
`failure`, and is skipped for a model that has learned."""


@dataclass(frozen=True)
class Rule:
    """One kind of finding. The check's name is its code, and its docstring says when it applies."""

    check: Check
    stage: Stage
    certainty: Certainty
    remedy: str
    """In a few words, for the manual. The message fits it to the case."""
    early: bool = False
    """Whether it is checked while the run goes on."""
    despite_learning: bool = False
    """Whether it stays a warning for a model that has learned."""
    lowers_reference: bool = False
    """Whether classical models suffer from it too, so that matching them is no success."""
    follows: tuple[str, ...] = ()
    """The codes of causes that it only repeats. Under one, it keeps just its first sentence."""

    @property
    def code(self) -> str:
        return self.check.__name__

    def apply(self, report: Record) -> Iterator[tuple[Found, str | None]]:
        """What the check finds, each with its layer."""
        takes = list(signature(self.check).parameters)
        given = Failure.of(report) if takes == ["failure"] else report
        for layer in [] if given is None else list(report.layers) if takes[1:] else [None]:
            if found := self.check(given, layer) if takes[1:] else self.check(given):
                yield Found(found) if isinstance(found, str) else found, layer


def rule(
    stage: Stage, certainty: Certainty, remedy: str, **options: Any
) -> Callable[[Check], Rule]:
    """Make a function in any file of this folder a rule. `options` are `Rule`'s other fields."""
    return partial(Rule, stage=stage, certainty=certainty, remedy=remedy, **options)


@cache
def all_rules() -> tuple[Rule, ...]:
    """By stage, from the data to the device, and then as they stand in their file."""
    files = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    values = (value for file in files for value in vars(import_module(file.name)).values())
    found = dict.fromkeys(value for value in values if isinstance(value, Rule))
    return tuple(sorted(found, key=lambda each: STAGES.index(each.stage)))


def latest_evidence(report: Record, layer: str) -> Evidence:
    """What was last read off a layer; empty if nothing was."""
    evidence = report.layers[layer].evidence
    return evidence[-1] if evidence else Evidence(epoch=0)
