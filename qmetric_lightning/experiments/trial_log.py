"""Trains and scores a module with changes, and tells a gain from luck."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.experiments.fitting import quietly
from qmetric_lightning.experiments.predictions import Chosen, Predictions
from qmetric_lightning.experiments.remedies import Change
from qmetric_lightning.experiments.workbench import Split, Workbench
from qmetric_lightning.layers.isolation import isolated_rng

SEEDS = 0, 1, 2
_LEAST_GAIN = 0.04


@dataclass(eq=False)
class RemedyTrial:
    """One training of a copy. More is better in each score; NaN means none, as after an `error`."""

    changes: tuple[Change, ...]
    seed: int
    train: float = math.nan
    choice: float = math.nan
    """On the half of the validation rows that chooses among the trials."""
    check: float = math.nan
    """On the other half, which only confirms."""
    validation: float = math.nan
    """On both halves."""
    error: str | None = None
    merit: float = field(default=-math.inf, repr=False)
    by_target: list[float] = field(default_factory=list, repr=False)
    """As `validation`, for each of the module's targets."""
    row_scores: dict[Split, Tensor] = field(default_factory=dict, repr=False)
    """Each row's part in `train` and in `check`."""
    model: LightningModule | None = field(default=None, repr=False)

    @property
    def kinds(self) -> list[tuple[str, str | None]]:
        return [(change.code, change.layer) for change in self.changes]

    @property
    def description(self) -> str:
        return "; ".join(change.action for change in self.changes) or "unchanged"


class TrialLog:
    """Trials of one module. `changes` come in the order in which several of them are made."""

    def __init__(self, bench: Workbench, on_trial: Callable[[], object]) -> None:
        self.bench, self._on_trial = bench, on_trial
        self.changes: Sequence[Change] = ()
        self._trials: dict[tuple[frozenset[Change], int], RemedyTrial] = {}
        self._start = {split: bench.predict(bench.model, split) for split in bench.batches}
        self._halves = _halves(bench, self._start["val"])
        self._confirming: dict[Split, Chosen] = {"train": slice(None), "val": self._halves[1]}
        if bench.task and self._start["train"].targets is None:  # such as a physics-informed loss
            del self._start["train"], self._confirming["train"]
        self.shortfall = math.inf
        """Without targets: how far the unchanged module ends from the lowest loss, if known."""
        self.untrained = self._scored((), 0, bench.model).merit

    @property
    def trials(self) -> list[RemedyTrial]:
        return list(self._trials.values())

    def record(self, changes: Iterable[Change], seed: int, model: LightningModule) -> RemedyTrial:
        """Score a trained model as the trial of these changes."""
        trial = self._scored(self._ordered(changes), seed, model)
        self._trials[frozenset(trial.changes), seed] = trial
        self._on_trial()
        return trial

    def run(self, changes: Iterable[Change] = (), seed: int = 0) -> RemedyTrial:
        """The trial of these changes, which is made once."""
        changes = self._ordered(changes)
        if (key := (frozenset(changes), seed)) not in self._trials:
            model, options = self.bench.start(seed).model, dict[str, Any]()
            try:
                with isolated_rng(seed + len(SEEDS)), quietly():
                    for edit in (edit for change in changes for edit in change.edits):
                        options |= edit.options
                        if edit.apply:
                            edit.apply(model)
                self.record(changes, seed, self.bench.fit(model, seed, **options))
            except Exception as error:  # a change need not fit the user's code
                self._trials[key] = RemedyTrial(
                    changes, seed, error=f"{type(error).__name__}: {error}"
                )
        return self._trials[key]

    def on_all_seeds(self, changes: Iterable[Change] = ()) -> list[RemedyTrial]:
        changes = tuple(changes)
        return [self.run(changes, seed) for seed in SEEDS]

    def beats_control(self, trials: Sequence[RemedyTrial]) -> bool:
        """Whether they do better than the unchanged module on rows that did not choose them."""
        control = [self.run((), trial.seed) for trial in trials]
        gains = [own.check - other.check for own, other in zip(trials, control, strict=True)]
        # Seed 0 chose the winner, so the others must gain by themselves.
        if not fmean(gains[1:]) > fmean(gains) / 3:
            return False
        return self.is_gain(trials, control) or self._gains_on_few_rows(trials, control)

    def is_gain(
        self, trials: Sequence[RemedyTrial], control: Sequence[RemedyTrial], errors: float = 2
    ) -> bool:
        """Whether the mean gain on the confirming rows is beyond chance, and worth a change."""
        if any(trial.error for trial in (*trials, *control)):
            return False
        score = fmean(trial.check for trial in trials)
        gain, task = score - fmean(trial.check for trial in control), self.bench.task
        if task is None:
            return gain > self.noise(score)
        has_learned = score > task.constant + errors * math.sqrt(2) * self.noise(task.constant)
        return has_learned and gain > _LEAST_GAIN and self._errors(trials, control, "val") > errors

    def _gains_on_few_rows(
        self, trials: Sequence[RemedyTrial], control: Sequence[RemedyTrial]
    ) -> bool:
        """A dozen rows prove little. Training rows back them up, unless learned by heart."""
        task = self.bench.task
        has_both = self.bench.has_validation and "train" in self._start
        if not (task and has_both and self.is_gain(trials, control, 0.5)):
            return False
        train, val = fmean(t.train for t in trials), fmean(t.validation for t in trials)
        least = max(train - 2 * self.noise(val), task.constant + 2 * self.noise(task.constant))
        together = sum(self._errors(trials, control, split) for split in self._start) / math.sqrt(2)
        return val > least and together > 2.5

    def _errors(
        self, trials: Sequence[RemedyTrial], control: Sequence[RemedyTrial], split: Split
    ) -> float:
        """The gain on the same rows, in standard errors."""
        own, other = (
            torch.stack([trial.row_scores[split] for trial in each]).mean(0)
            for each in (trials, control)
        )
        gains, task = own - other, self.bench.task
        squares = float((gains - gains.mean()).square().sum())
        if task and task.kind == "classes":
            # Balanced accuracy does not vary with the classes' sizes. Half a row that changes
            # sides is added to each class, since a few rows may all agree by chance.
            classes = task.classes(self._start[split].compared(self._confirming[split])[1])
            parts = [gains[classes == each] for each in classes.unique()]
            unit = len(gains) / len(parts)
            squares = sum(float((part - part.mean()).square().sum()) for part in parts)
            squares += sum((unit / len(part)) ** 2 / 2 for part in parts)
        return float(gains.sum() / squares**0.5)

    def noise(self, score: float) -> float:
        """Differences in merit below this mean little."""
        task, targets = self.bench.task, self._start["val"].targets
        if task is None or targets is None:
            fall = abs(score - self.untrained) if math.isfinite(score) else 0.0
            return min(0.15 * fall, max(0.25 * self.shortfall, 0.02 * fall))
        return max(task.standard_error(score, targets), 0.015)

    def _ordered(self, changes: Iterable[Change]) -> tuple[Change, ...]:
        return tuple(sorted(changes, key=self.changes.index))

    def _scored(
        self, changes: tuple[Change, ...], seed: int, model: LightningModule
    ) -> RemedyTrial:
        bench, task = self.bench, self.bench.task
        # Another loss may take the targets in another form.
        every = {split: bench.predict_all(model, split) for split in self._start}
        found = {
            split: replace(bench.scored(every[split]), targets=start.targets)
            for split, start in self._start.items()
        }
        # One wild prediction is one bad row.
        rows = {
            split: found[split].row_scores(task, chosen).nan_to_num(-1).clamp(min=-4)
            for split, chosen in self._confirming.items()
            if task
        }
        train = bench.score(found["train"]) if "train" in found else math.nan
        choice, check, both = (bench.score(found["val"], r) for r in (*self._halves, slice(None)))
        if any(change.for_validation for change in changes):  # training rows never meet it
            plain = self.run((change for change in changes if not change.for_validation), seed)
            train, rows = plain.train, plain.row_scores | {"val": rows["val"]}
        # Training rows steady the choice, unless they were learned by heart.
        merit = (choice + min(train, choice + 0.1)) / 2 if task and "train" in found else choice
        each = [one.score(its) for one, its in zip(every["val"], bench.tasks, strict=False)]
        if changes and len(each) > 1:  # One target is not mended at another's cost.
            drops = (a - b for a, b in zip(self.run().by_target, each, strict=True))
            merit -= sum(max(drop - _LEAST_GAIN, 0) for drop in drops)
        scores = train, choice, check, both
        return RemedyTrial(changes, seed, *scores, None, merit, each, rows, model)


def _halves(bench: Workbench, val: Predictions) -> tuple[Any, Any]:
    """Alternate rows of each class, or of the targets' order."""
    if bench.task is None or val.targets is None:
        return slice(None), slice(None)
    keys = bench.task.classes(val.targets) if bench.task.kind == "classes" else val.targets[:, 0]
    order = keys.argsort(stable=True)
    return order[0::2], order[1::2]
