"""A loss without targets that is met, though the run has missed its goal."""

from typing import Any

from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.views.formatting import count_of

# Of the width of a spectrum.
_NEAR_END = 0.05
_AT_LOWEST = 0.97
# Of the first epoch's loss.
_VANISHED = 0.02


@rule("loss", Certainty.BROKEN, "Use the energy itself as the loss", lowers_reference=True)
def energy_not_minimised(failure: Failure) -> str | None:
    """The loss is met where a Hamiltonian with X or Y terms is at its highest value, or at 0."""
    energy, scores = _goal(failure, "energy"), failure.scores
    if not (energy and scores.reaches(scores.model)):
        return None
    final, lowest, highest = energy["final"], energy["lowest"], energy["highest"]
    near = _NEAR_END * (highest - lowest)
    if lowest > -2 * near:
        return None  # An observable that is never negative is a score or a distance.
    seen = f"The energy ends at {final:.3g}, in a spectrum from {lowest:.3g} to {highest:.3g}."
    if final > highest - 2 * near:
        return (
            f"{seen} The loss drives it up. Remove the minus sign, or negate the observable in its "
            "place if the highest value is meant."
        )
    if abs(final) < near and abs(scores.model) < near:
        return f"{seen} The loss drives it to 0. Minimise the energy, not its square or its size."
    return None


@rule("loss", Certainty.BROKEN, "Give `kl_div` log-probabilities", lowers_reference=True)
def distribution_missed(failure: Failure) -> Found | str | None:
    """The loss is at its lowest, and the circuit's distribution is far from the one in the loss."""
    seen, scores = _goal(failure, "distribution"), failure.scores
    if not (seen and seen["is_missed"] and scores.share(scores.model) > _AT_LOWEST):
        return None
    message = (
        "The loss is as low as it can be, yet the circuit's distribution has a fidelity of only "
        f"{seen['fidelity']:.2f} with the target."
    )
    if "softmax" in failure.traced("loss_operations", []):
        return Found(f"{message} It needs no softmax, which flattens it.", stage="head")
    return (
        f"{message} Check the loss's sign and its arguments: kl_div and nll_loss take "
        "log-probabilities, and cross_entropy logits. Narrow an MMD's kernel."
    )


@rule("loss", Certainty.BROKEN, "Check each term of the loss", lowers_reference=True)
def loss_met_in_vain(failure: Failure) -> Found | str | None:
    """The loss is met, and the logged fidelity is under 0.5, or targets that only validation has
    are missed.
    """
    scores = failure.scores
    if (low := _goal(failure, "low_fidelity")) and scores.share(scores.model) > _AT_LOWEST:
        return (
            f"The loss is as low as it can be, yet {low[0]} is {low[1]:.2g}. Check the loss's "
            "sign, and that it takes in every qubit that the fidelity does."
        )
    if not _goal(failure, "validation_only") or scores.is_clear(scores.model):
        return None
    if any(cut["operation"] == "grad" for cut in failure.traced("cuts", [])):
        return "The derivative in the loss passes no gradient. Call grad(..., create_graph=True)."
    losses = list(finite_curve(failure.report, "train_loss").values())
    if not (losses and 0 <= losses[-1] < _VANISHED * losses[0]):
        return None
    seen = f"The training loss fell to {losses[-1]:.2g}, yet the validation targets are missed."
    if shift := failure.run.get("input_shift"):
        ours, theirs = ("[{:.3g}, {:.3g}]".format(*shift[k]) for k in ("training", "validation"))
        where = f"Input {shift['column']} mostly lies in {ours} in training, and {theirs} there."
        return Found(f"{seen} {where} Train on points from the whole domain.", stage="data")
    return f"{seen} So the loss has other solutions: check its boundary terms and its factors."


@rule("head", Certainty.BROKEN, "End the decoder in a linear layer", lowers_reference=True)
def inputs_not_rebuilt(failure: Failure) -> str | None:
    """An autoencoder is as good as its decoder allows, and gets under 60% of what PCA does."""
    seen, scores = _goal(failure, "rebuilding"), failure.scores
    if not (seen and scores.reaches(scores.model)):
        return None
    return (
        f"The model rebuilds {max(seen['model'], 0):.0%} of its inputs' variance, and PCA with "
        f"{count_of(seen['width'], 'component')} {seen['pca']:.0%}. Ideal outputs of the circuit "
        "would do little better. End the decoder in nn.Linear, or scale the inputs to its range."
    )


def _goal(failure: Failure, kind: str) -> Any:
    return failure.run.get("goal", {}).get(kind)
