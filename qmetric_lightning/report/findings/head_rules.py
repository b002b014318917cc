"""Faults between the circuit and the loss."""

import math

from qmetric_lightning.report.findings.failure import SHAPING, WITH_USERS_HEAD, Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.findings.smallest_change import (
    head_flaw,
    smallest_change,
    starves_head,
)
from qmetric_lightning.report.outcome import CLEAR_SHARE
from qmetric_lightning.report.views.formatting import list_names, name_classes

_SQUASHING = ("sigmoid", "softmax", "tanh", "relu", "clamp", "abs")
# Predictions that miss this share of the targets' range cannot fit them.
_MISSED_RANGE = 0.3
# Of the farthest that Adam could have moved a weight.
_RACING = 0.6


@rule("head", Certainty.BROKEN, "Give the loss the outputs as they are")
def graph_cut(failure: Failure) -> Found | None:
    """No gradient comes back from the loss to the circuit: `detach`, a new tensor, `sign`,
    `round` or `argmax`. The stage is that of the cut.
    """
    updates = failure.updates("circuit" if failure.layers else "head")
    cuts = [cut for cut in failure.traced("cuts", []) if cut["stage"] != "front"]
    if not updates.names or updates.gradient == "some" or not updates.backward_passes:
        return None
    if cuts:
        message = (
            f"The outputs pass through {cuts[0]['operation']}(), which gives no gradient, so "
            f"{list_names(updates.names)} cannot train. Give the loss the continuous outputs, and "
            "use that operation only to report predictions."
        )
        return Found(message, stage=cuts[0]["stage"])
    if updates.gradient == "zero" or (failure.traced("reaches_circuit") and failure.layers):
        return None
    is_head = failure.updates("head").gradient != "none" or failure.traced("reads_targets")
    message = (
        f"The loss is not connected to {list_names(updates.names)}. Look for item(), NumPy, "
        "torch.no_grad() or a new tensor on the way, and for an output that is never used."
    )
    return Found(message, stage="head" if is_head else "loss")


@rule(
    "head",
    Certainty.SHOWN,
    "End the model in a linear layer, and standardise the targets",
    follows=("graph_cut", "optimizer_falls_short"),
)
def head_cannot_fit(failure: Failure) -> Found | str | None:
    """The head fails even on ideal circuit outputs, or the circuit learns under a linear one."""
    is_starved = starves_head(failure) and failure.mends("more_readouts")
    if failure.blames_loss or failure.is_drowned or failure.is_only_undertrained or is_starved:
        return None
    advice = f"{_flaw(failure)}{failure.proof('own_head')}"
    if failure.fails("head_alone") and not failure.mends(*WITH_USERS_HEAD):
        score = failure.text(failure.run.trials["head_alone"].score)
        return f"Even on ideal outputs of the circuit, your head reaches only {score}. {advice}"
    if smallest_change(failure) == "own_head" or (
        not failure.layers and failure.fails("usual_optimizer")
    ):
        seen = head_flaw(failure) or "The head cannot use what it gets."
        # A head that does well on good features may only have got poor ones.
        is_fed_badly = failure.loses("inputs", failure.run.signal.get("circuit_inputs"))
        is_sound = is_fed_badly and failure.mends("head_alone") and not head_flaw(failure)
        certainty = Certainty.POSSIBLE if is_sound else Certainty.LIKELY
        return Found(f"{seen} {advice}", certainty=certainty)
    last = [name for name in failure.traced("last_operations", []) if name not in SHAPING][-1:]
    if failure.has_bounded_logits and last in (["softmax"], ["sigmoid"]):
        return Found(
            f"The loss applies {last[0]}() a second time. {advice}", certainty=Certainty.LIKELY
        )
    if failure.takes_logits and last == ["relu"] and failure.run.get("unpredicted_classes"):
        seen = "A ReLU on the logits gives a class whose logit is below 0 no gradient."
        return Found(f"{seen} End in nn.Linear with no activation.", certainty=Certainty.LIKELY)
    if failure.scores.objection and _is_clipped(failure):
        return f"The targets lie beyond the outputs' range. {advice}"
    head = failure.updates("head")
    is_racing = (head.moved or 0) > _RACING * (head.rate_sum or math.inf)
    if failure.has_usual_optimizer and is_racing and failure.scores.metric == "R²":
        seen = "The head's weights grew at full speed throughout."
        return Found(f"{seen} {advice}", certainty=Certainty.POSSIBLE)
    return None


@rule("head", Certainty.SHOWN, "Read the outputs as the loss does")
def outputs_misread(failure: Failure) -> str | None:
    """The logged accuracy is far below that of the outputs as the loss reads them."""
    scores = failure.scores
    if scores.misread is None or not scores.reaches(scores.misread):
        return None
    return (
        f"As the loss reads them, the outputs reach {failure.text(scores.misread)}, but "
        f"{failure.run.score_key} is {failure.text(scores.model)}. Check its threshold (0 for "
        "logits, 0.5 for probabilities), its sign, the argmax's dimension and the shapes compared."
    )


@rule("head", Certainty.SYMPTOM, "Mend the cause above it")
def class_never_predicted(failure: Failure) -> str | None:
    """A class of the targets is predicted for no row."""
    if not (classes := failure.run.get("unpredicted_classes")):
        return None
    return f"In {failure.scores.rows:,} rows, the model never predicts {name_classes(classes)}."


def _is_clipped(failure: Failure) -> bool:
    """Whether the predictions stop at -1, 0 or 1, and targets with little noise go well beyond."""
    if (
        failure.scores.metric != "R²"
        or failure.ends_linearly
        or failure.scores.ceiling < CLEAR_SHARE
    ):
        return False
    (low, high), (least, most) = map(failure.run.get, ("prediction_range", "target_range"))
    ends = (low, low - least), (high, most - high)
    return any(
        min(abs(end), abs(abs(end) - 1)) < 0.05 and beyond > _MISSED_RANGE / 2 * (most - least)
        for end, beyond in ends
    )


def _flaw(failure: Failure) -> str:
    low, high = failure.run.get("prediction_range", (0, 0))
    least, most = failure.run.get("target_range", (0, 0))
    squashing = [name for name in failure.traced("last_operations", []) if name in _SQUASHING]
    last = f" after {squashing[-1]}()" if squashing else ""
    seen = f"Its predictions lie in [{low:.3g}, {high:.3g}]{last}"
    if low == high:
        seen = f"Its predictions are all {low:.3g}{last}"
        return f"{seen}. Look for a softmax over one value, or a dead or saturated activation."
    if failure.scores.metric == "R²":
        if min(high, most) - max(low, least) < (1 - _MISSED_RANGE) * (most - least):
            return (
                f"{seen}, and the targets in [{least:.3g}, {most:.3g}]. Standardise the targets, "
                "and end the model in nn.Linear with no activation."
            )
    elif failure.has_bounded_logits:
        return f"{seen}, but the loss takes them as logits. End in nn.Linear with no activation."
    return (
        f"{seen}. Look for an operation along the batch's dimension, and end the model in "
        "nn.Linear with no activation."
    )
