"""Faults in the loss."""

import math

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Record, Run, Stage
from qmetric_lightning.report.views.formatting import count_of

# A gradient scaler overflows a few times while it finds its scale, and then about once in 2,000
# steps. From 2**16, twenty halvings leave nothing to scale.
OVERFLOW_STEPS = 20
OVERFLOW_SHARE = 0.5
# The rarest class over an even share.
_IMBALANCE = 0.5
# A class's share in validation over that in training.
_UNDERSAMPLED = 4


@rule(
    "loss",
    Certainty.BROKEN,
    "Check the data, the loss and the learning rate",
    early=True,
    despite_learning=True,
)
def not_finite(report: Record) -> Found | str | None:
    """A loss or a quantum gradient is NaN or infinite, or a gradient scaler skips most steps."""
    run = report.run
    if run is None:
        return None
    seen = []
    if run.non_finite_loss_steps:
        seen.append(f"the training loss in {count_of(run.non_finite_loss_steps, 'step')}")
    for key in ("train_loss", "val_loss"):
        points = zip(report.epochs.get(key, []), report.history.get(key, []), strict=False)
        if epochs := [epoch for epoch, value in points if not math.isfinite(value)]:
            seen.append(f"{key} in {count_of(len(epochs), 'epoch')}, first in epoch {epochs[0]}")
    for name, layer in report.layers.items():
        steps = layer.non_finite_steps
        if layer.overflow_steps > max(OVERFLOW_STEPS, OVERFLOW_SHARE * run.steps):
            steps += layer.overflow_steps
        if steps:
            seen.append(f"the gradient of {name or 'the circuit'} in {count_of(steps, 'step')}")
    if not seen:
        return None
    origin = _origin(report, run) or Found(
        "Check the data for missing values and the loss for a log, root or division that can meet "
        "zero, and lower the learning rate. Trainer(detect_anomaly=True) names the operation."
    )
    message = f"NaN or infinity appeared in {'; '.join(seen)}. {origin.message}"
    return Found(message, stage=origin.stage)


def _origin(report: Record, run: Run) -> Found | None:
    """Where the values that are not finite begin, if that is not in the loss."""
    if (stage := run.get("non_finite")) == "data":
        return Found(
            "The inputs or targets already have such values: drop or impute those rows.",
            stage="data",
        )
    failure = Failure.of(report)
    if failure and failure.mends("usual_optimizer"):
        return Found(
            f"Lower the learning rate.{failure.proof('usual_optimizer')}", stage="optimizer"
        )
    if stage == "front" and "front" not in run.updates:
        remedy = "They begin before the circuit: look there for a root, log, arcsine or division."
        return Found(remedy, stage=failure.front_stage if failure else "front")
    if failure and "loss_alone" in run.trials and not failure.fails("loss_alone"):
        for stage, trial in (("front", "front_alone"), ("head", "head_alone")):
            if failure.fails(trial):
                return Found(f"Look in the {stage} for a root, log or division.", stage=stage)  # type: ignore[arg-type]
    return None


@rule(
    "loss",
    Certainty.SHOWN,
    "Match the shapes, the sign and the targets' coding; weight rare classes",
)
def loss_misleads(failure: Failure) -> Found | str | None:
    """The same model learns under a usual loss, or minimising yours spoils even predictions that
    are as good as a classical model's.
    """
    broadcasts, shapes = failure.traced("broadcasts"), failure.traced("shapes", [])
    if not failure.blames_loss:
        return None
    least = failure.run.get("target_range", [0])[0]
    stage: Stage | None = None
    if broadcasts:
        cause = (
            f"It broadcasts a column against a row (shapes {' and '.join(map(str, shapes))}), and "
            "so compares each prediction with every target. Use squeeze(-1) on the column."
        )
    elif failure.run.get("ignores_pairing"):
        cause = (
            "It stays the same when the rows exchange their predictions. Square each row's error "
            "before taking the mean."
        )
    elif failure.run.get("balance", 1) < _IMBALANCE and least >= 0:
        share, scored = map(failure.run.get, ("rarest_share", "rarest_scored_share"))
        cause = f"The rarest class has {share:.1%} of the training rows, and the loss gives it up. "
        if (scored or 0) > _UNDERSAMPLED * share:
            cause += (
                f"It has {scored:.1%} in validation: check the split and the sampler's weights."
            )
            stage = "data"
        else:
            cause += "Weight the classes (pos_weight or weight), or resample."
    elif failure.has_negative_classes:
        cause = f"Cross-entropy needs targets from 0, and they begin at {least:g}. Use (y + 1) / 2."
    else:
        cause = (
            "Check its sign, that errors are squared before they are averaged, the order of its "
            "arguments, its class weights and ignore_index, and the targets' coding: a hinge needs "
            "±1, and cross-entropy 0 and 1."
        )
    if failure.needs_other_loss:
        seen = f"The loss does not reward good predictions.{failure.proof('usual_loss')}"
        return Found(f"{seen} {cause}", stage=stage)
    if not failure.fails("loss_alone"):
        return f"The loss cannot be met. {cause}"
    score = failure.text(failure.run.trials["loss_alone"].score)
    return (
        f"Given the answers of a classical model with {failure.text(failure.scores.reference)}, a "
        f"linear layer trained on your loss reaches only {score}. {cause}"
    )


@rule("loss", Certainty.SHOWN, "Lower the penalty's coefficient")
def penalty_dominates(failure: Failure) -> str | None:
    """The model learns without the loss's term in the weights."""
    if not failure.mends("no_penalty"):
        return None
    return (
        f"The penalty on the weights outweighs the fit.{failure.proof('no_penalty')} Lower its "
        "coefficient a hundredfold."
    )
