"""The parts of a record that say how well a model did, and how its variants did."""

from typing import Literal

from qmetric_lightning.report.parts import Number, Part

Outcome = Literal["learned", "partly", "not_learned", "unknown"]

# Of the way from the constant predictor to the best classical model. A small quantum model that
# works ends a little short of a forest; one with a fault, at two thirds or less.
LEARNED_SHARE, PARTLY_SHARE = 0.78, 0.25
# Beside a sign of a fault, only a clear success counts. It also gets so far to a perfect score,
# for a low reference may be a weak one.
CLEAR_SHARE, NEAR_PERFECT_SHARE = 0.92, 0.6
# The best of several models on targets that are pure noise is about 1.5 errors above the constant.
SIGNAL_ERRORS = 3.0
# On fewer, chance alone covers most of the scale.
TELLING_ROWS = 20
# In turns. Below, all states are nearly alike; above, the two ends of the data meet.
NARROW_ANGLES, WIDE_ANGLES = 0.08, 0.85
# The case study learns well at one turn. From two on, most inputs share their angle with
# others that are far away.
WRAPPING_TURNS = 2.0


class Scores(Part):
    """All in `metric`, where higher is better. A loss without targets is negated."""

    metric: str
    """One of "balanced accuracy", "R²" and "loss"."""
    source: Literal["validation", "training"]
    rows: int
    model: Number
    constant: Number
    """The best constant prediction's; without targets, that of untrained weights."""
    error: Number
    """The standard error of `model`."""
    chance_error: Number
    """That of a model which guesses."""
    reference: Number | None = None
    """The best classical model's, trained on the training rows."""
    reference_model: str | None = None
    training: Number | None = None
    """The model's own on the last training rows, if `source` is validation."""
    within_training: Number | None = None
    """The best classical model's, cross-validated on the training rows alone."""
    within_validation: Number | None = None
    best_trial: Number | None = None
    misread: Number | None = None
    """What the outputs score as the loss reads them, if the logged accuracy is far lower."""
    ruined: Number | None = None
    """What the final weights score, if they changed after the scored rows and then fail."""
    is_confirmed: bool = False
    """Whether a logged accuracy shows how the outputs are read."""
    objection: str | None = None
    """Why the model has learned only partly, though `model` reaches the mark."""
    open_question: str | None = None
    """Why it is unknown whether the model has learned, though `model` reaches the mark."""

    @property
    def ceiling(self) -> float:
        """The best score that is known to be possible."""
        within = self.within_validation
        known = self.reference, self.best_trial, None if within is None else within - self.error
        best = max((score for score in known if score is not None), default=self.constant)
        return best if self.is_signal(best) else max(best, self.within_training or best)

    @property
    def transfers(self) -> bool:
        """Whether what a classical model learns on the training rows holds on the scored ones."""
        if self.reference is None or not self.is_signal(self.ceiling) or self.best_trial:
            return True
        return self.share(self.reference + self.error) >= LEARNED_SHARE

    @property
    def outcome(self) -> Outcome:
        # Short of the mark, the training rows count too, and halve the benefit of the doubt.
        pooled = self.model if self.training is None else (self.model + self.training) / 2
        is_short = self.share(max(self.model, pooled + self.error / 2)) < LEARNED_SHARE
        if self.reaches(self.model) and not (is_short and self.training is not None):
            return "partly" if self.objection else "unknown" if self.open_question else "learned"
        if self.is_too_few:
            return "unknown"
        is_above = self.model > self.constant + 2 * self.chance_error
        return "partly" if is_above and self.share(self.model) > PARTLY_SHARE else "not_learned"

    @property
    def is_reference_low(self) -> bool:
        return self.metric != "loss" and self.share(self.ceiling, 1.0) < NEAR_PERFECT_SHARE

    @property
    def is_too_few(self) -> bool:
        """Whether the rows cannot show a failure. A few do, if far below the training rows."""
        is_far_below = self.training is not None and self.training - self.model > 2.5 * self.error
        return self.metric != "loss" and self.rows < TELLING_ROWS and not is_far_below

    def share(self, score: float, of: float | None = None) -> float:
        """How far `score` gets from the constant to the ceiling, or to the score `of`."""
        gap = (self.ceiling if of is None else of) - self.constant
        return (score - self.constant) / gap if gap > 0 else float(score > self.constant)

    def is_signal(self, score: float | None) -> bool:
        """Whether `score` beats the constant by more than chance."""
        return score is not None and score > self.constant + SIGNAL_ERRORS * self.chance_error

    def reaches(self, score: float) -> bool:
        """Whether a model with this score has learned."""
        if self.is_signal(self.ceiling) or self.is_signal(score):
            is_above = score > self.constant + 1.5 * self.chance_error
            return is_above and self.share(score + self.error) >= LEARNED_SHARE
        # On a few rows nothing is beyond chance, but a nearly perfect score is no failure.
        return self.metric != "loss" and self.share(score, 1.0) >= NEAR_PERFECT_SHARE

    def is_clear(self, score: float) -> bool:
        """Whether a model with this score has learned, whatever faults it has."""
        is_high = self.metric == "loss" or self.share(score, 1.0) >= NEAR_PERFECT_SHARE
        return is_high and self.share(score) >= CLEAR_SHARE

    def is_mended(self, score: float) -> bool:
        """Whether a variant with this score has learned, and clearly more than the model."""
        gain, lost = score - max(self.model, self.constant), self.ceiling - self.model
        if self.objection and not (self.is_clear(score + self.error) and gain > self.error):
            return False
        return self.reaches(score) and gain > 0.5 * min(lost, self.ceiling - self.constant)


class Trial(Part):
    """A variant of the model, trained briefly on the sampled rows."""

    score: Number
    """As `Scores.model`, on the same rows."""
    steps: int
    input_range: tuple[Number, Number] | None = None


class Updates(Part):
    """What became of the trainable weights of the front, the circuits or the head."""

    names: list[str]
    unoptimized: list[str] = []
    """Those in no optimizer."""
    gradient: Literal["none", "zero", "some"] = "none"
    """The most that a backward pass gave them, in the steps that were looked at."""
    without_gradient: list[str] = []
    backward_passes: int = 0
    """How many were looked at."""
    gradient_used: bool = False
    """Whether an optimizer stepped while they had one."""
    gradient_kept: bool = False
    """Whether the last step's gradient was still there at the next backward pass."""
    uphill: Number | None = None
    """The mean cosine between a step and the gradient; negative for descent."""
    step_size: Number | None = None
    """The RMS change of a weight in one step: the upper quartile over the steps looked at."""
    moved: Number | None = None
    """The RMS distance from the starting weights."""
    shrunk: Number | None = None
    """The final weights' norm over that of the starting ones."""
    jumps: int = 0
    """How often they changed without an optimizer step."""
    optimizer: str | None = None
    rates: tuple[Number, Number] | None = None
    """The first and the last learning rate."""
    rate_sum: Number | None = None
    """The learning rate, summed over all steps."""
    weight_decay: Number | None = None
