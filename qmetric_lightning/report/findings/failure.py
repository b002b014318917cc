"""What the record says about a model that has not learned, in the terms that rules need."""

from dataclasses import dataclass
from typing import Any

from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.outcome import Scores, Updates
from qmetric_lightning.report.record import LayerRecord, Record, Run, Stage

# A stage that passes on less than this share of the signal has lost it.
KEPT_SHARE = 0.7
# A shorter trial that fails proves nothing.
_TELLING_STEPS = 60
# Of the way from the constant to the best score.
_CLEAR_GAIN = 0.12
_TINY_TARGETS = 0.01
# Rates that add up to this let Adam turn each angle nearly half way round.
_HIGHEST_RATE, _AMPLE_SUM = 0.2, 2.5

_LOGIT_LOSSES = {"cross_entropy", "binary_cross_entropy_with_logits"}
SHAPING = {"getitem", "flatten", "squeeze", "unsqueeze", "view", "reshape", "float", "double", "to"}
SHAPING |= {"cat", "stack", "pad", "measurement"}
_ARITHMETIC = {"mul", "rmul", "div", "truediv", "add", "radd", "sub", "rsub", "remainder", "mod"}
_ARITHMETIC |= {"asin", "acos", "atan", "arcsin", "arccos", "arctan", "sqrt", "log"}
QUANTISING = {"round", "floor", "trunc", "long", "int", "sign", "gt", "ge"}

# Trials that leave every layer as it is.
SAME_MODEL = (
    "usual_optimizer",
    "no_penalty",
    "no_noise",
    "no_augmentation",
    "no_dropout",
    "thawed",
)
WITH_USERS_HEAD = ("new_weights", "more_depth", "angle_encoding", "reuploading", "input_range")

_TRIAL_WORDS = {
    "usual_optimizer": "under Adam at a usual learning rate",
    "usual_loss": "under a usual loss with balanced classes",
    "no_penalty": "without the penalty",
    "no_noise": "without the noise",
    "no_augmentation": "without the random draws",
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

    @property
    def front_stage(self) -> Stage:
        """Steps that only pick columns and make angles of them belong to the encoding."""
        steps = set(self.traced("front_operations", []))
        plain = (SHAPING - {"view", "reshape"}) | _ARITHMETIC | QUANTISING
        return (
            "encoding" if steps and steps <= plain and not self.updates("front").names else "front"
        )

    def text(self, score: float | None) -> str:
        return score_text(self.scores, score)

    def signal_text(self, score: float | None) -> str:
        """A stage's score. One below a constant's is an artefact of cross-validation."""
        if score is not None and score <= self.scores.constant:
            return f"a constant's {self.text(self.scores.constant)}"
        return self.text(score)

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

    @property
    def is_mendable(self) -> bool:
        """Whether any variant of the whole model learned."""
        return self.mends(*_TRIAL_WORDS) is not None

    def fails(self, trial: str) -> bool:
        """Whether the trial had its chance, and did not learn what a classical model does."""
        result, scores = self.run.trials.get(trial), self.scores
        if result is None or result.steps < _TELLING_STEPS:
            return False
        if scores.within_training is not None and not scores.reaches(scores.within_training):
            return False
        return scores.is_signal(scores.reference) and not scores.reaches(result.score)

    @property
    def fits_training(self) -> bool:
        """Whether the model did learn its training rows."""
        return self.scores.training is not None and self.scores.is_mended(self.scores.training)

    @property
    def has_good_weights(self) -> bool:
        """Whether the final weights do well in the training step, exact and without dropout."""
        replayed = self.run.get("replayed")
        return replayed is not None and not self.scores.misread and self.scores.is_mended(replayed)

    @property
    def blames_loss(self) -> bool:
        """Whether the loss is miswritten, a usual one mends, or it spoilt good predictions."""
        if self.traced("broadcasts") or self.has_negative_classes:
            return not self.mends("usual_optimizer")
        if self.needs_other_loss or self.run.get("ignores_pairing"):
            return True
        is_spoilt = self.fails("loss_alone") and not self.has_tiny_targets
        return is_spoilt and not self.mends("head_alone", *WITH_USERS_HEAD)

    @property
    def has_tiny_targets(self) -> bool:
        least, most = self.run.get("target_range", (0, 0))
        return self.scores.metric == "R²" and 0 < most - least < _TINY_TARGETS

    @property
    def needs_other_loss(self) -> bool:
        """Whether the same model does clearly better under a usual loss than under its own."""
        trials, scores = self.run.trials, self.scores
        if not self.mends("usual_loss") or self.has_bounded_logits:
            return False
        # Two losses that are both sound differ a little, and so do two trainings.
        own, usual = (trials[name].score for name in ("usual_optimizer", "usual_loss"))
        is_sound = self.mends("loss_alone") and self.mends("head_alone")
        return scores.share(usual) - scores.share(own) > _CLEAR_GAIN * (2 if is_sound else 1)

    @property
    def is_drowned(self) -> bool:
        """Whether noise that torch adds to the circuit's outputs takes the signal."""
        is_lost = self.loses("outputs", self.run.signal.get("predictions"))
        is_lost = is_lost and self.traced("sampling") and self.fails("head_alone")
        return bool(is_lost or self.mends("no_noise"))

    @property
    def takes_logits(self) -> bool:
        return not _LOGIT_LOSSES.isdisjoint(self.traced("loss_operations", []))

    @property
    def has_bounded_logits(self) -> bool:
        """Whether the loss takes as logits what no linear layer has scaled."""
        low, high = self.run.get("prediction_range", (0, 0))
        return self.takes_logits and low >= -1 and high <= 1 and not self.ends_linearly

    @property
    def ends_linearly(self) -> bool:
        last = [name for name in self.traced("last_operations", []) if name not in SHAPING]
        return last[-1:] == ["linear"]

    @property
    def has_usual_optimizer(self) -> bool:
        """Whether Adam ran at a usual rate for long enough, so that a sound model would learn."""
        each = self.updates("circuit")
        if "Adam" not in (each.optimizer or "") or not each.rates:
            return False
        is_moving = (each.step_size or 0) > each.rates[0] / 20
        return is_moving and max(each.rates) <= _HIGHEST_RATE and (each.rate_sum or 0) >= _AMPLE_SUM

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

    def proof(self, trial: str | None, words: str = "") -> str:
        """A trial's result as a sentence with a space before it; nothing if it did not mend."""
        if trial is None or not self.mends(trial):
            return ""
        result = self.run.trials[trial]
        words = words or _TRIAL_WORDS[trial].format(*result.input_range or ())
        return (
            f" In a trial, this {'circuit' if self.layers else 'model'} {words} reaches "
            f"{self.text(result.score)}, where yours reached {self.text(self.scores.model)}."
        )

    @property
    def proof_of_training(self) -> str:
        """The proof of a fault that keeps weights from training, which no trial shares."""
        return self.proof("usual_optimizer", "with all its weights trained by Adam")

    def ruled_out(self) -> list[str]:
        """The variants that were tried in vain."""
        names = [name for name in self.run.trials if name in _TRIAL_WORDS and not self.mends(name)]
        trials = self.run.trials
        return [_TRIAL_WORDS[name].format(*trials[name].input_range or ()) for name in names]
