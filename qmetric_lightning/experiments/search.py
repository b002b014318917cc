"""Looks for the smallest change that mends a module, and tells it from luck."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningModule

from qmetric_lightning.experiments.fitting import quietly
from qmetric_lightning.experiments.remedies import Change
from qmetric_lightning.experiments.workbench import Predictions, Workbench
from qmetric_lightning.layers.isolation import isolated_rng

SEEDS = 0, 1, 2
# A change is enough once it closes this share of the gap to the classical model, or to the best.
_ENOUGH = 0.85
_MOST_CHANGES, _WIDTH, _CONFIRMATIONS = 4, 10, 4


@dataclass(eq=False)
class RemedyTrial:
    """One training of a copy. More is better in each score; NaN means that it raised `error`."""

    changes: tuple[Change, ...]
    seed: int
    train: float = math.nan
    choice: float = math.nan
    """On the half of the validation rows that chooses among the trials."""
    check: float = math.nan
    """On the other half, which only confirms."""
    error: str | None = None
    merit: float = field(default=-math.inf, repr=False)
    row_scores: torch.Tensor | None = field(default=None, repr=False)
    model: LightningModule | None = field(default=None, repr=False)

    @property
    def validation(self) -> float:
        return (self.choice + self.check) / 2

    @property
    def kinds(self) -> list[tuple[str, str | None]]:
        return [(change.code, change.layer) for change in self.changes]

    @property
    def description(self) -> str:
        return "; ".join(change.action for change in self.changes) or "unchanged"


class Search:
    """Trials of one module. `changes` come in the order in which several of them are made."""

    def __init__(self, bench: Workbench, on_trial: Callable[[], object], max_trials: int) -> None:
        self.bench, self._on_trial, self._max_trials = bench, on_trial, max_trials
        self.changes: Sequence[Change] = ()
        self._trials: dict[tuple[frozenset[Change], int], RemedyTrial] = {}
        self._rejected: list[RemedyTrial] = []
        self._start = {split: bench.predict(bench.model, split) for split in bench.batches}
        self.choosing, self.checking = _halves(bench, self._start["val"])
        self.untrained = self._merit(*self._scores(bench.model)[:2])

    @property
    def trials(self) -> list[RemedyTrial]:
        return list(self._trials.values())

    @property
    def _floor(self) -> float:
        """What a remedy must beat: to rise to a constant prediction's score mends nothing."""
        return max(self.run().merit, self.bench.task.constant if self.bench.task else -math.inf)

    def record(self, changes: Iterable[Change], seed: int, model: LightningModule) -> RemedyTrial:
        """Score a trained model as the trial of these changes."""
        train, choice, check, rows = self._scores(model)
        merit = self._merit(train, choice)
        trial = RemedyTrial(
            self._ordered(changes), seed, train, choice, check, None, merit, rows, model
        )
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

    def mend(self, ranked: Sequence[Change], reference: float | None) -> list[RemedyTrial] | None:
        """The confirmed winner's trials, one for each seed.

        Args:
            ranked: The changes, with the likeliest and smallest first.
            reference: A classical model's score.
        """
        base = self._floor
        has_gap = reference is not None and reference > base + self.noise(base)
        goal = base + _ENOUGH * (reference - base) if reference and has_gap else math.inf
        # A winner that other seeds do not bear out is set aside, and the search goes on.
        for _ in range(_CONFIRMATIONS):
            singles = self._until(goal, ([change] for change in ranked))
            self._combine([t for t in singles if t not in self._rejected], ranked, goal)
            self._rebuild(ranked, goal)
            if (winner := self._winner(ranked, goal)) is None:
                break
            if self.beats_control(trials := [self.run(winner.changes, seed) for seed in SEEDS]):
                return trials
            self._rejected.append(winner)
        return None

    def beats_control(self, trials: Sequence[RemedyTrial]) -> bool:
        """Whether they do better than the unchanged module on rows that did not choose them."""
        control = [self.run((), trial.seed) for trial in trials]
        gains = [own.check - other.check for own, other in zip(trials, control, strict=True)]
        # Seed 0 chose the winner, so the others must gain by themselves.
        return self.is_gain(trials, control) and fmean(gains[1:]) > fmean(gains) / 3

    def is_gain(self, trials: Sequence[RemedyTrial], control: Sequence[RemedyTrial]) -> bool:
        """Whether the mean gain on the confirming rows is beyond chance, and worth a change."""
        if any(trial.error for trial in trials):
            return False
        gain = fmean(t.check for t in trials) - fmean(t.check for t in control)
        if self.bench.task is None:
            return gain > self.noise(fmean(t.check for t in trials))
        own, other = (torch.stack([t.row_scores for t in ts]).mean(0) for ts in (trials, control))  # type: ignore[misc]
        error = float((own - other).std() / math.sqrt(len(own)))
        score, constant = fmean(trial.check for trial in trials), self.bench.task.constant
        has_learned = score > constant + 2 * math.sqrt(2) * self.noise(constant)
        return has_learned and gain > 0.04 and float((own - other).mean()) > 2 * error

    def noise(self, score: float) -> float:
        """Differences in merit below this mean little."""
        task, targets = self.bench.task, self._start["val"].targets
        if task is None or targets is None:
            return 0.15 * abs(score - self.untrained) if math.isfinite(score) else 0.0
        return max(task.standard_error(score, targets), 0.015)

    def _until(self, goal: float, candidates: Iterable[Iterable[Change]]) -> list[RemedyTrial]:
        trials = []
        for changes in map(tuple, candidates):
            is_spent = sum(not seed for _, seed in self._trials) >= self._max_trials
            if self._reached(goal) or (is_spent and (frozenset(changes), 0) not in self._trials):
                break
            trials.append(self.run(changes))
        return trials

    def _reached(self, goal: float) -> bool:
        return any(self._attains(trial, goal) for trial in self._rivals())

    def _attains(self, trial: RemedyTrial, level: float) -> bool:
        """Mending just what was seen to be wrong may fall a little short of a larger change."""
        is_seen = all(change.sign for change in trial.changes) and math.isfinite(
            level - self._floor
        )
        return trial.merit >= (level - 0.07 * (level - self._floor) if is_seen else level)

    def _rivals(self) -> list[RemedyTrial]:
        return [t for t in self.trials if t.changes and not t.seed and t not in self._rejected]

    def _combine(self, singles: list[RemedyTrial], ranked: Sequence[Change], goal: float) -> None:
        """Add to the best so far whichever helps most, for as long as one does."""
        by_merit = [t.changes[0] for t in sorted(singles, key=lambda t: -t.merit) if not t.error]
        signed = [change for change in ranked if change.sign]
        best = self._winner(ranked, goal, prune=False)
        if len(together := _compatible(signed)) > 1:
            best = max([best or self.run(), *self._until(goal, [together])], key=lambda t: t.merit)
        # A change may do nothing by itself, so each kind gets a turn after the best few.
        kinds = {(change.code, change.layer): change for change in reversed(by_merit)}
        order = dict.fromkeys(
            [*signed, *by_merit[:4], *(c for c in by_merit if c in kinds.values())]
        )
        for width in (2 * _WIDTH, _WIDTH, _WIDTH):
            if best is None or len(best.changes) >= _MOST_CHANGES:
                return
            fitting = [c for c in order if not any(c.excludes(other) for other in best.changes)]
            wider = self._until(goal, ([*best.changes, c] for c in fitting[:width]))
            leader = max(wider, key=lambda trial: trial.merit, default=best)
            best = leader if leader.merit > best.merit + self.noise(leader.merit) else None

    def _rebuild(self, ranked: Sequence[Change], goal: float) -> None:
        """Several faults can hide each other's remedies, so make all usual choices at once."""
        parts = _compatible([change for change in ranked if change.last_resort])
        fixed = [change for change in parts if change.code not in ("weak_front", "no_front")]
        more = [c for c in ranked if c.code in ("few_frequencies", "input_range", "too_short")]
        more = list({change.code: change for change in reversed(more)}.values())
        for changes in (parts, [*fixed, *more], [*parts, *more]):
            if changes and not self._reached(goal):  # these few run even when `max_trials` is spent
                self.run(_compatible(changes))

    def _winner(
        self, ranked: Sequence[Change], goal: float, prune: bool = True
    ) -> RemedyTrial | None:
        """Of the trials that do about as well as the best, the smallest."""
        base = self._floor
        rivals = self._rivals()
        best = max((trial.merit for trial in rivals), default=-math.inf)
        if not best > base + self.noise(best):
            return None
        slack = self.noise(best) if math.isinf(base) else (1 - _ENOUGH) * (best - base)
        enough = min(best - slack, goal)
        good = [trial for trial in rivals if self._attains(trial, enough)]
        winner = min(good, key=lambda t: (len(t.changes), sum(map(ranked.index, t.changes))))
        # The same remedy at another setting is no larger a change.
        alike = max((t for t in good if t.kinds == winner.kinds), key=lambda t: t.merit)
        winner = alike if alike.merit > winner.merit + self.noise(alike.merit) else winner
        for change in sorted(winner.changes, key=ranked.index, reverse=True) if prune else ():
            if len(winner.changes) > 1:
                fewer = self.run(other for other in winner.changes if other is not change)
                winner = fewer if fewer.merit >= enough and fewer in self._rivals() else winner
        return winner

    def _ordered(self, changes: Iterable[Change]) -> tuple[Change, ...]:
        return tuple(sorted(changes, key=self.changes.index))

    def _scores(self, model: LightningModule) -> tuple[float, float, float, torch.Tensor | None]:
        bench, task = self.bench, self.bench.task
        # Another loss may take the targets in another form.
        train, val = (
            replace(bench.predict(model, split), targets=start.targets)
            for split, start in self._start.items()
        )
        rows = None
        if task and val.outputs is not None and val.targets is not None:
            # One wild prediction is one bad row.
            rows = val.row_scores(task, self.checking).nan_to_num(-1).clamp(min=-4)
        choice, check = (bench.score(val, half) for half in (self.choosing, self.checking))
        return bench.score(train), choice, check, rows

    def _merit(self, train: float, choice: float) -> float:
        """Training rows steady the choice, unless they were learned by heart."""
        return (choice + min(train, choice + 0.1)) / 2 if self.bench.task else choice


def _halves(bench: Workbench, val: Predictions) -> tuple[Any, Any]:
    """Alternate rows of each class, or of the targets' order."""
    if bench.task is None or val.targets is None:
        return slice(None), slice(None)
    keys = bench.task.classes(val.targets) if bench.task.kind == "classes" else val.targets[:, 0]
    order = keys.argsort(stable=True)
    return order[0::2], order[1::2]


def _compatible(changes: Iterable[Change]) -> list[Change]:
    chosen: list[Change] = []
    for change in changes:
        if not any(change.excludes(other) for other in chosen):
            chosen.append(change)
    return chosen
