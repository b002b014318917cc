"""What the record says about a model that has not learned, in the terms that rules need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from qmetric_lightning.report.findings.rule import Found
from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.outcome import Scores, Updates
from qmetric_lightning.report.record import LayerRecord, Record, Run

# A stage that passes on less than this share of the signal has lost it.
KEPT_SHARE = 0.7
# A shorter trial that fails proves nothing.
_TELLING_STEPS = 60

WITH_USERS_HEAD = ("new_weights", "more_depth", "angle_encoding", "reuploading", "input_range")

_TRIAL_WORDS = {
    "usual_optimizer": "under Adam at a usual learning rate",
    "no_penalty": "without the penalty",
    "no_dropout": "without dropout",
    "thawed": "with the frozen weights trained",
    "new_weights": "from small random weights",
    "more_readouts": "with X, Y and Z of each qubit under a linear head",
    "more_depth": "with two more entangling layers",
    "angle_encoding": "with one RY gate for each input as its encoding",
    "reuploading": "repeated three times, encoding included",
    "input_range": "with its inputs scaled to [{:g}, {:g}]",
    "own_head": "under a linear head with a usual loss",
}


@dataclass(frozen=True)
class Failure:
    """A scored run that has not learned, or only partly."""

    report: Record
    run: Run
    scores: Scores

    @classmethod
    def of(cls, report: Record) -> "Failure | None":
        run = report.run
        if run is None or run.scores is None or run.scores.outcome in ("learned", "unknown"):
            return None
        return cls(report, run, run.scores)

    @property
    def layers(self) -> list[LayerRecord]:
        return list(self.report.layers.values())

    def text(self, score: float | None) -> str:
        return score_text(self.scores, score)

    def traced(self, name: str, default: Any = None) -> Any:
        """A fact about the traced training step."""
        return self.run.get("traced", {}).get(name, default)

    def updates(self, stage: str) -> Updates:
        return self.run.updates.get(stage, Updates(names=[]))

    def mends(self, *trials: str) -> str | None:
        """The first of these trials that learned."""
        results = self.run.trials
        mended = (n for n in trials if n in results and self.scores.is_mended(results[n].score))
        return next(mended, None)

    def fails(self, trial: str) -> bool:
        """Whether the trial had its chance, and did not learn what a classical model does."""
        result, scores = self.run.trials.get(trial), self.scores
        if result is None or result.steps < _TELLING_STEPS:
            return False
        if scores.within_training is not None and not scores.reaches(scores.within_training):
            return False
        return scores.is_signal(scores.reference) and not scores.reaches(result.score)

    @property
    def blames_loss(self) -> bool:
        """Whether the loss is miswritten, or spoilt good predictions and mended no trial."""
        if self.traced("broadcasts") or self.has_negative_classes:
            return not self.mends("usual_optimizer")
        return self.fails("loss_alone") and not self.mends("head_alone", *WITH_USERS_HEAD)

    @property
    def has_negative_classes(self) -> bool:
        """Whether a cross-entropy gets targets below 0."""
        is_entropy = any("cross_entropy" in name for name in self.traced("loss_operations", []))
        return is_entropy and -1 <= self.run.get("target_range", [0])[0] < 0

    @property
    def is_only_undertrained(self) -> bool:
        """Whether, with no trace of the user's head, the circuit can learn but has not."""
        if "usual_optimizer" in self.run.trials or not self.mends("own_head"):
            return False
        return not self.scores.reaches(self.run.signal.get("outputs", self.scores.ceiling))

    def loses(self, before: str, after: float | None) -> bool:
        """Whether a score of `after` is much less than the signal at the stage `before`."""
        signal, scores = self.run.signal.get(before), self.scores
        if signal is None or after is None or not scores.is_signal(signal):
            return False
        return scores.share(after + scores.error / 2, signal) < KEPT_SHARE

    def proof(self, trial: str | None) -> str:
        """A trial's result as a sentence with a space before it; nothing if it did not mend."""
        if trial is None or not self.mends(trial):
            return ""
        result = self.run.trials[trial]
        words = _TRIAL_WORDS[trial].format(*result.input_range or ())
        return (
            f" In a trial, this {'circuit' if self.layers else 'model'} {words} reaches "
            f"{self.text(result.score)}, where yours reached {self.text(self.scores.model)}."
        )

    def ruled_out(self) -> list[str]:
        """The variants that were tried in vain."""
        names = [name for name in self.run.trials if name in _TRIAL_WORDS and not self.mends(name)]
        trials = self.run.trials
        return [_TRIAL_WORDS[name].format(*trials[name].input_range or ()) for name in names]


def after_failure(
    check: Callable[[Failure], Found | str | None],
) -> Callable[[Record], Found | str | None]:
    """Turn a check of a `Failure` into one of a record, which passes if the model has learned."""

    @wraps(check)
    def checked(report: Record) -> Found | str | None:
        return check(failure) if (failure := Failure.of(report)) else None

    return checked
