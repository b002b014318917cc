"""Faults in the classical layers before the circuit."""

from qmetric_lightning.report.findings.failure import (
    QUANTISING,
    SAME_MODEL,
    WITH_USERS_HEAD,
    Failure,
)
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.outcome import WRAPPING_TURNS
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names

_STILL_INPUTS = 1e-3
_SATURATING = {"sigmoid", "tanh"}
# In turns. Layers at their usual starting weights spread the angles further.
_FADED_ANGLES = 0.015
# Twice what Kaiming's initialisation, the largest in common use, gives.
_LARGE_GAIN = 3


@rule(
    "front",
    Certainty.LIKELY,
    "Build the QNN with `input_gradients=True`",
    early=True,
    despite_learning=True,
)
def gradient_blocked(report: Record, name: str) -> Found | None:
    """The circuit passes no gradient to the trainable parameters before it."""
    blocked = report.layers[name].blocked_parameters
    if not blocked:
        return None
    failure = Failure.of(report)
    proof = failure.proof_of_training if failure else ""
    message = (
        f"The circuit passes no gradient to its input, which leaves "
        f"{count_of(len(blocked), 'trainable tensor')} before it untrained: {list_names(blocked)}."
        f"{proof} Build the QNN with input_gradients=True, or freeze them if that is meant."
    )
    return Found(message, certainty=Certainty.SHOWN if proof else None)


@rule("front", Certainty.SHOWN, "Use `dim=-1`, and `permute` in place of `reshape`")
def rows_mixed(failure: Failure) -> Found | None:
    """A row's values depend on the other rows of its batch, by more than BatchNorm. The stage is
    where that begins.
    """
    if not (stage := failure.run.get("mixes_rows")):
        return None
    what = "inputs to the circuit" if stage == "front" else "predictions"
    message = (
        f"A row's {what} change with the other rows of its batch. Look for a softmax, a mean or a "
        "recurrent layer along dimension 0 (set batch_first=True), and for a reshape that should "
        "be a transpose."
    )
    # Standardising each batch mixes its rows too, and is mostly harmless.
    is_harmless = not {"std", "var"}.isdisjoint(failure.traced("front_operations", []))
    return Found(message, stage=stage, certainty=Certainty.POSSIBLE if is_harmless else None)


@rule("front", Certainty.SHOWN, "Keep the tensor in torch all the way to the circuit")
def front_cut_off(failure: Failure) -> str | None:
    """The graph is cut between trainable layers and the circuit that they feed."""
    front, circuit = failure.updates("front"), failure.updates("circuit")
    cuts = [cut["operation"] for cut in failure.traced("cuts", []) if cut["stage"] == "front"]
    if any(layer.blocked_parameters for layer in failure.layers) or circuit.gradient == "none":
        return None
    silent = front.names if front.gradient == "none" or (cuts and front.gradient == "zero") else []
    if not (silent := silent or (circuit.without_gradient if len(failure.layers) > 1 else [])):
        return None
    return (
        f"No gradient reaches {list_names(silent)}, though a later circuit gets one. The graph is "
        f"cut on the way by {cuts[0] + '()' if cuts else 'NumPy, a list or a new tensor'}. Pass "
        "the tensor on as it is, and join parts with torch.stack or torch.cat."
    )


@rule("front", Certainty.SHOWN, "Make each layer an attribute, in `__init__`")
def unregistered_weights(failure: Failure) -> Found | None:
    """The step uses weights that neither the model nor an optimizer holds. The stage is theirs,
    or the optimizer if the model keeps them as a plain tensor or list.
    """
    if unlisted := failure.run.get("unlisted"):
        message = (
            f"The weights in {list_names(unlisted)} get gradients, but are not among the model's "
            "parameters(), so they never train. Use nn.Parameter for a tensor, and nn.ModuleList "
            "or nn.ParameterList for a list."
        )
        return Found(message, stage="optimizer")
    if not (stage := failure.traced("stray")):
        return None
    # With no quantum layer in sight, the missing ones may be those.
    weights = f"Weights of the {stage}" if failure.layers else "Some weights"
    message = (
        f"{weights} are not among the model's parameters(), so they never train. "
        "Make each layer an attribute of the model, in __init__ and not in forward."
    )
    return Found(message, stage=stage if failure.layers else "optimizer")


@rule("front", Certainty.SHOWN, "Keep torch's own initialisation")
def front_starts_too_large(failure: Failure) -> str | None:
    """A layer before the circuit scales its inputs by 3 or more from the start, and the angles
    wrap or an activation saturates.
    """
    gain = failure.traced("front_gain") or 0
    turns = max((layer.get("angle_spans", [0])[-1] for layer in failure.layers), default=0)
    if gain < _LARGE_GAIN or not (turns > WRAPPING_TURNS or _is_saturated(failure)):
        return None
    effect = f"an angle covers {turns:.1f} turns" if turns > WRAPPING_TURNS else "it saturates"
    return (
        f"A layer before the circuit starts with weights that scale its inputs by {gain:.2g}, and "
        f"{effect}.{failure.proof('input_range')} Keep torch's own initialisation, which scales "
        "them by 0.6."
    )


@rule(
    "front",
    Certainty.SHOWN,
    "Standardise the inputs; widen or simplify the layers",
    follows=("front_starts_too_large",),
)
def front_loses_signal(failure: Failure) -> Found | str | None:
    """The model's inputs predict the targets, and the circuit's inputs do not, or do so less
    after a saturated sigmoid or tanh.
    """
    signal = failure.run.signal
    drop = signal.get("inputs", 0) - signal.get("circuit_inputs", 1)
    is_alone = failure.mends("loss_alone") and not failure.mends(*WITH_USERS_HEAD, "own_head")
    is_weak = drop > 2 * failure.scores.error or (drop > 0 and is_alone)
    is_weak = is_weak and failure.fails("front_alone")
    is_saturated = drop > failure.scores.error and _is_saturated(failure)
    if not (is_weak or is_saturated or failure.loses("inputs", signal.get("circuit_inputs"))):
        return None
    front = failure.updates("front")
    # A front that got no useful gradient has had no chance.
    is_able = "front_alone" in failure.run.trials and not failure.fails("front_alone")
    is_able = (is_able and not is_saturated) or bool(failure.mends(*SAME_MODEL))
    spread = min((e.input_spread or 0 for each in failure.layers for e in each.evidence), default=1)
    cause = "Look for a layer that is too narrow, or a normalisation across too few features."
    # If the circuit's gradient is zero as well, it is lost later on.
    is_later = failure.updates("circuit").gradient == "zero" and spread >= _STILL_INPUTS
    is_dead = front.gradient == "zero" and not is_later
    if spread < _STILL_INPUTS or is_dead or failure.run.get("saturated"):
        cause = (
            "They are constant or saturated: standardise the model's inputs, and look for dead "
            "ReLUs and for weights that start at zero or too large."
        )
        is_able = is_able and not is_dead
    stage = failure.front_stage
    if not front.names and (steps := QUANTISING & set(failure.traced("front_operations", []))):
        stage, cause = "encoding", f"Encode the values as angles, without {min(steps)}()."
    elif stage == "encoding":
        cause = (
            "Check that every column is encoded, and that different values get different angles."
        )
    message = (
        f"A classical model reaches {failure.text(signal['inputs'])} on the model's inputs, and "
        f"only {failure.signal_text(signal['circuit_inputs'])} on what reaches the circuit. {cause}"
    )
    lesser = Certainty.POSSIBLE if failure.has_usual_optimizer else Certainty.SYMPTOM
    return Found(message, stage=stage, certainty=lesser if is_able else None)


@rule("front", Certainty.LIKELY, "Use fewer squashing layers, or normalise their outputs")
def front_fades(failure: Failure) -> Found | None:
    """Trainable or saturated layers before the circuit turn its angles by under 1.5% of a turn."""
    spans = [layer.get("angle_spans", [1])[-1] for layer in failure.layers]
    is_fixed = not failure.updates("front").names and _is_saturated(failure)
    is_trained = failure.updates("front").gradient == "some"
    if not (spans and (is_trained or is_fixed) and max(spans) < _FADED_ANGLES):
        return None
    if failure.run.get("saturated") and failure.mends("usual_optimizer"):
        return None  # Training drove them there.
    message = (
        f"The layers before the circuit give nearly the same values for all rows: no angle covers "
        f"more than {max(spans):.2g} of a turn. Standardise the inputs, use fewer sigmoid or tanh "
        "layers in a row, or put BatchNorm before the circuit."
    )
    return Found(message, certainty=Certainty.SHOWN if is_fixed else None)


@rule("front", Certainty.SHOWN, "Lower the rate, or move the dropout away from the circuit")
def dropout_too_strong(failure: Failure) -> Found | None:
    """The model learns without its dropout. The stage is that of the dropout."""
    if not failure.mends("no_dropout"):
        return None
    message = (
        "Dropout hides too much of the few values around the circuit."
        f"{failure.proof('no_dropout')} Its argument is the share to drop: lower it, or remove it."
    )
    return Found(message, stage=failure.traced("dropout"))


def _is_saturated(failure: Failure) -> bool:
    """Whether an activation saturates, unless a faulty loss may have driven it there."""
    is_squashed = not _SATURATING.isdisjoint(failure.traced("front_operations", []))
    return is_squashed and bool(failure.run.get("saturated")) and not failure.blames_loss
