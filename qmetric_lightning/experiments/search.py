"""Looks for the smallest change that mends a module."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from qmetric_lightning.experiments.remedies import Change
from qmetric_lightning.experiments.trial_log import RemedyTrial, TrialLog
from qmetric_lightning.experiments.workbench import Workbench

# A change is enough once it closes this share of the gap to the classical model, or to the best.
_ENOUGH = 0.85
_MOST_CHANGES, _WIDTH, _CONFIRMATIONS = 4, 10, 4


class Search(TrialLog):
    """Chooses which trials to run."""

    def __init__(self, bench: Workbench, on_trial: Callable[[], object], max_trials: int) -> None:
        super().__init__(bench, on_trial)
        self._max_trials = max_trials
        self._rejected: list[RemedyTrial] = []

    @property
    def _floor(self) -> float:
        """What a remedy must beat: to rise to a constant prediction's score mends nothing."""
        return max(self.run().merit, self.bench.task.constant if self.bench.task else -math.inf)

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
            if self.beats_control(trials := self.on_all_seeds(winner.changes)):
                trials = self._needed(trials, ranked)
                return self._tuned(trials, ranked, reference) if reference else trials
            self._rejected.append(winner)
        return None

    def _needed(self, trials: list[RemedyTrial], ranked: Sequence[Change]) -> list[RemedyTrial]:
        """Without the changes that only the first seed needed, for they would pass as causes."""
        level = _mean_merit(trials)
        level -= min(self.noise(level), (1 - _ENOUGH) * (level - self._floor))
        for change in sorted(trials[0].changes, key=ranked.index, reverse=True):
            if others := [other for other in trials[0].changes if other is not change]:
                fewer = self.on_all_seeds(others)
                if _mean_merit(fewer) >= level and self.beats_control(fewer):
                    trials = fewer
        return trials

    def _tuned(
        self, trials: list[RemedyTrial], ranked: Sequence[Change], reference: float
    ) -> list[RemedyTrial]:
        """The first setting of a remedy that is enough may leave much to another one."""
        for own in trials[0].changes:
            level = _mean_merit(trials) + self.noise(reference)
            others = [change for change in trials[0].changes if change is not own]
            alike = [c for c in ranked if (c.code, c.layer) == (own.code, own.layer)]
            settings = [_compatible([*others, c]) for c in alike if c.excludes(own)]
            if level < reference and (tried := self._until(math.inf, settings)):
                best = self.on_all_seeds(max(tried, key=lambda trial: trial.merit).changes)
                trials = best if _mean_merit(best) > level and self.beats_control(best) else trials
        return trials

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
        margin = min(self.noise(alike.merit), slack / 2)
        winner = alike if alike.merit > winner.merit + margin else winner
        for change in sorted(winner.changes, key=ranked.index, reverse=True) if prune else ():
            if len(winner.changes) > 1:
                fewer = self.run(other for other in winner.changes if other is not change)
                winner = fewer if fewer.merit >= enough and fewer in self._rivals() else winner
        return winner


def _mean_merit(trials: Sequence[RemedyTrial]) -> float:
    return fmean(trial.merit for trial in trials)


def _compatible(changes: Iterable[Change]) -> list[Change]:
    chosen: list[Change] = []
    for change in changes:
        if not any(change.excludes(other) for other in chosen):
            chosen.append(change)
    return chosen
