"""Faults in how the weights are updated."""

from qmetric_lightning.report.curves import finite_curve, recent_fall
from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.outcome import Updates
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names

# In radians. The outputs repeat after 2π, so such a step lands anywhere.
LARGE_STEP = 0.5
# Adam moves a weight by at most its rate a step, and an angle needs about a radian.
SHORT_REACH = 0.5
# SGD's steps are shorter by the gradient, about a quarter.
_SGD_STEP = 0.25
_UPHILL, _SHRUNK, _DECAYED = 0.2, 0.3, 0.02
# Of the loss's whole fall: what the later half of a run that has converged does not add.
_STILL_FALLING = 0.1


def hardly_steps(updates: Updates) -> bool:
    """Whether the learning rate, over all steps, could not take the weights far."""
    factor = _SGD_STEP if updates.optimizer == "SGD" else 1
    is_known = updates.rate_sum is not None and updates.optimizer != "LBFGS"
    return is_known and factor * (updates.rate_sum or 0) < SHORT_REACH


@rule("optimizer", Certainty.BROKEN, "Call `zero_grad`, `backward` and `step` in this order")
def steps_do_nothing(failure: Failure) -> str | None:
    """No step uses the gradient, or the steps go up the loss."""
    every = [each for each in failure.run.updates.values() if each.optimizer]
    order = "Call zero_grad(), backward() and step(), in this order, in every training step."
    order = f"{failure.proof_of_training} {order}"
    if not every or not failure.run.epochs:
        return None
    if not any(each.backward_passes or each.moved for each in every):
        return f"No backward pass ran, and no weight changed.{order}"
    if any(e.gradient == "some" for e in every) and not any(e.gradient_used for e in every):
        return f"The weights got gradients, but no optimizer stepped while they had them.{order}"
    cosines = [each.uphill for each in every if each.uphill is not None]
    if cosines and min(cosines) > _UPHILL:
        return (
            f"The steps go up the gradient.{failure.proof_of_training} Remove maximize=True, or "
            "make the learning rate positive."
        )
    return None


@rule("optimizer", Certainty.BROKEN, "Go back to a checkpoint, and clip the gradients")
def ruined_at_the_end(failure: Failure) -> str | None:
    """The model had learned, and its weights then jumped to values that fail."""
    if (final := failure.scores.ruined) is None:
        return None
    return (
        f"The model reached {failure.text(failure.scores.model)}, but the weights that it ends "
        f"with reach {failure.text(final)}. Load an earlier checkpoint. Look for last steps that "
        "are too long, and for a loss or a hook that changes near the end."
    )


@rule("optimizer", Certainty.LIKELY, "Add them, or freeze them", early=True)
def not_trained(report: Record, name: str) -> Found | None:
    """Trainable quantum weights are in no optimizer."""
    if not (missing := report.layers[name].unoptimized_parameters):
        return None
    failure = Failure.of(report)
    proof = failure.proof_of_training if failure else ""
    message = (
        f"No optimizer holds {count_of(len(missing), 'trainable quantum tensor')}: "
        f"{list_names(missing)}.{proof} Give the optimizer all of the model's parameters(), or "
        "call requires_grad_(False) on weights that are meant to stay fixed."
    )
    return Found(message, certainty=Certainty.SHOWN if proof else None)


@rule(
    "optimizer",
    Certainty.SHOWN,
    "Adam with a rate near 0.05, and enough steps",
    follows=(
        "gradient_blocked",
        "not_trained",
        "steps_do_nothing",
        "weights_reset",
        "noise_hides_signal",
    ),
)
def optimizer_falls_short(failure: Failure) -> Found | None:
    """The same model learns under a usual optimizer; or its steps are radians long, add up to
    under half a radian, or are undone by weight decay.
    """
    is_mended = "own_head" if failure.is_only_undertrained else failure.mends("usual_optimizer")
    proof = failure.proof(is_mended)
    if flaw := _flaw(failure):
        # Poor settings do not explain a model that fails under good ones as well.
        is_cleared = failure.fails("usual_optimizer")
        certainty = Certainty.LIKELY if is_cleared else None
        return Found(flaw + proof, certainty=certainty, stands_alone=True)
    if not is_mended or failure.fits_training or failure.has_good_weights:
        return None
    losses = list(finite_curve(failure.report, "train_loss").values())
    advice = "Try Adam with a rate of 0.05, more steps, and no tight gradient clipping."
    if len(losses) > 3 and recent_fall(losses, 4) > _STILL_FALLING * abs(losses[0] - losses[-1]):
        advice = "The loss was still falling at the end: train for longer, or raise the rate."
    steps = count_of(failure.run.steps, "step") if failure.run.steps else "its training"
    # Longer training makes up for many faults. Under usual settings, any that was seen comes first.
    certainty = Certainty.POSSIBLE if failure.has_usual_optimizer else Certainty.LIKELY
    message = f"The model can learn, but did not in {steps}.{proof} {advice}"
    return Found(message, certainty=certainty)


def _flaw(failure: Failure) -> str | None:
    updates = failure.run.updates
    for stage, each in updates.items():
        if each.unoptimized and stage != "circuit":
            return f"No optimizer holds {list_names(each.unoptimized)}. Give it self.parameters()."
    for stage, each in sorted(updates.items(), key=lambda item: item[0] != "circuit"):
        if not each.rates:
            continue
        first, last = each.rates
        rate = f"{each.optimizer} at a rate of {first:.2g}"
        # Once its first steps have saturated the model, the later ones are short.
        is_rash = (
            first >= LARGE_STEP and each.optimizer != "SGD" and failure.mends("usual_optimizer")
        )
        longest = LARGE_STEP / 4 if is_rash else LARGE_STEP
        if not (each.step_size or 0) < longest and each.optimizer != "LBFGS":
            return (
                f"Under {rate}, a step moves each weight of the {stage} by about "
                f"{each.step_size:.2g}. Lower the rate to 0.05 or less."
            )
        if each.weight_decay and (each.weight_decay >= 1 or (each.shrunk or 1) < _SHRUNK):
            return (
                f"A weight decay of {each.weight_decay:g} pulls the {stage}'s weights to zero. "
                "Lower it to 0.001 or less."
            )
        if each.gradient_kept:
            return "The steps' gradients add up. Call zero_grad() before backward()."
        if last < _DECAYED * first and (each.rate_sum or 0) < 0.3 * first * failure.run.steps:
            return (
                f"The learning rate fell from {first:.2g} to {last:.2g}, most of it early in the "
                "run. Step the scheduler less often, such as once an epoch."
            )
        # A wide classical layer learns in small steps.
        if hardly_steps(each) and (stage != "front" or (each.rate_sum or 0) < SHORT_REACH / 20):
            return (
                f"{count_of(failure.run.steps, 'step')} of {rate} moved the {stage}'s weights by "
                f"only {each.moved or 0:.2g}. Raise the rate to about 0.05, or take more steps."
            )
    return None
