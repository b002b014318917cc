"""Faults in how the inputs become a state."""

from qmetric_lightning.report.curves import is_running
from qmetric_lightning.report.findings.failure import SAME_MODEL, Failure
from qmetric_lightning.report.findings.plateau_rule import wide_flatness
from qmetric_lightning.report.findings.readout_rules import COLLAPSED_SPREAD
from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.findings.smallest_change import (
    ansatz_flaw,
    head_flaw,
    readout_flaw,
    smallest_change,
)
from qmetric_lightning.report.findings.verdict import has_learned
from qmetric_lightning.report.outcome import NARROW_ANGLES, WIDE_ANGLES, WRAPPING_TURNS
from qmetric_lightning.report.record import Record, Stage

_REMEDIES = {
    "input_range": "Scale each input to that range.",
    "angle_encoding": "Encode each input with one RY gate on a qubit of its own.",
    "reuploading": "Repeat the encoding between trainable layers: each time adds a frequency.",
}
_KEEPS_ENCODING = (*SAME_MODEL, "new_weights", "more_depth")
# Of a turn, or of the largest input.
_FAINT = 0.002
# Inputs whose whole range is so many times their central one are squeezed by outliers.
_OUTLYING = 10


def advised_range(report: Record, name: str) -> tuple[float, float] | None:
    """The range for a layer's inputs that a trial has confirmed, or that none contradicts."""
    failure = Failure.of(report)
    if failure and "input_range" in failure.run.trials:
        return (
            failure.run.trials["input_range"].input_range if failure.mends("input_range") else None
        )
    return latest_evidence(report, name).suggested_input_range


@rule("encoding", Certainty.LIKELY, "Scale the inputs to the range in the message", early=True)
def encoding_wraps(report: Record, name: str) -> Found | None:
    """An angle covers 2 turns on the central 90% of the inputs, or about one and a trial shows
    that less is better.
    """
    evidence, failure = latest_evidence(report, name), Failure.of(report)
    turns = evidence.central_angle_span or 0.0
    is_shown = bool(failure and failure.mends("input_range") and not _is_cleared(failure))
    if not turns >= (WIDE_ANGLES if is_shown else WRAPPING_TURNS):
        return None
    inputs = "The inputs"
    if evidence.input_range:
        inputs = "Inputs from {:.3g} to {:.3g}".format(*evidence.input_range)
    message = (
        f"{inputs} turn an encoding angle {evidence.angle_span or 0.0:.1f} times round the circle "
        f"({turns:.1f} without outliers), so distant inputs get the same state."
    )
    if failure and (_is_cleared(failure) or failure.fails("input_range")):
        message += " The trials show that scaling them is not what this model needs first."
        return Found(message, certainty=Certainty.POSSIBLE)
    if has_learned(report) and not is_running(report):
        return Found(f"{message} The model learned all the same, so that may be meant.")
    message += f"{failure.proof('input_range') if failure else ''} "
    message += _scaling(advised_range(report, name))
    if failure and not failure.run.trials:  # the signal's drop must show it, in a trial's place
        is_shown = bool(failure.loses("circuit_inputs", failure.run.signal.get("states")))
    return Found(message, certainty=Certainty.SHOWN if is_shown else None)


@rule("encoding", Certainty.SHOWN, "Scale the inputs up, after removing outliers")
def encoding_too_narrow(failure: Failure) -> Found | None:
    """The angles cover under 8% of a turn, and the circuit learns on wider ones; or the signal
    passes, but in inputs that differ too little to move the outputs.
    """
    spans = [layer.get("angle_spans", [1])[-1] for layer in failure.layers]
    if not (spans and min(spans) < NARROW_ANGLES and failure.mends("input_range")):
        return _faint_inputs(failure)
    message = (
        f"On the central 90% of the inputs no encoding angle covers more than {min(spans):.2g} of "
        f"a turn, so all states are nearly alike.{failure.proof('input_range')} Remove any "
        f"outliers. {_scaling(failure.run.trials['input_range'].input_range)}"
    )
    is_front = failure.mends("usual_optimizer") and "front" in failure.run.updates
    if "softmax" in failure.traced("front_operations", []):
        return Found(f"{message} Or remove the softmax that shrinks them.", stage="front")
    widest = max((e.angle_span or 0 for each in failure.layers for e in each.evidence), default=0)
    stage: Stage | None = "data" if widest > _OUTLYING * max(spans) else None
    return Found(message, stage=stage, certainty=Certainty.POSSIBLE if is_front else None)


@rule("encoding", Certainty.SHOWN, "Shift the inputs to one side of zero, or encode with RY")
def model_is_even(failure: Failure) -> str | None:
    """The circuit gives x and −x the same outputs at any weights, and the targets differ."""
    needs_depth = ansatz_flaw(failure) and smallest_change(failure) == "more_depth"
    # Gates that all work, and that learn on shifted inputs, are not too weak.
    has_dead = any(e.dead_weights for layer in failure.layers for e in layer.evidence)
    if needs_depth and (has_dead or not failure.mends("input_range")):
        return None
    for layer in failure.layers if "front" not in failure.run.updates else ():
        if failure.loses("circuit_inputs", score := layer.get("score_if_even")):
            return (
                "At any weights the circuit gives x and −x the same outputs, and a classical model "
                f"with that symmetry reaches only {failure.signal_text(score)}. {_remedy(failure)}"
            )
    return None


@rule(
    "encoding",
    Certainty.SHOWN,
    "The encoding in the message, which a trial has confirmed",
    follows=("encoding_wraps", "encoding_too_narrow"),
)
def encoding_loses_signal(failure: Failure) -> Found | None:
    """The circuit's inputs predict the targets and no measurement of the states does, or only a
    change of the encoding mends the model.
    """
    signal = failure.run.signal
    if failure.mends(*_KEEPS_ENCODING, "more_readouts", "own_head"):
        return None
    needs_other_gates = failure.mends(*_REMEDIES) not in (None, "input_range")
    if failure.loses("circuit_inputs", signal.get("states")):
        message = (
            f"A classical model reaches {failure.text(signal['circuit_inputs'])} on the circuit's "
            "inputs, and the best measurement of the encoded states only "
            f"{failure.signal_text(signal['states'])}. The encoding merges inputs that the targets "
            f"tell apart, or lacks the frequencies that they need. {_remedy(failure)}"
        )
        return Found(message, stands_alone=needs_other_gates)
    if smallest_change(failure) in _REMEDIES:
        message = f"Of the changes tried, only one to the encoding helps. {_remedy(failure)}"
        # States that are more alike make up for a plateau, too.
        is_sure = failure.fails("more_depth") and not any(map(wide_flatness, failure.layers))
        certainty = Certainty.LIKELY if is_sure else Certainty.UNEXPLAINED
        return Found(message, certainty=certainty, stands_alone=needs_other_gates)
    return None


def _faint_inputs(failure: Failure) -> Found | None:
    """Classical models and the trials' linear head standardise, so they miss a tiny scale."""
    if "front" in failure.run.updates or failure.mends(*_KEEPS_ENCODING):
        return None
    for name, layer in failure.report.layers.items() if failure.mends("own_head") else ():
        evidence = latest_evidence(failure.report, name)
        spans, spread = layer.get("angle_spans"), evidence.input_spread
        is_collapsed = 0 < (evidence.output_spread or 0) < COLLAPSED_SPREAD
        size = max(map(abs, evidence.input_range or (0,)))
        if spans and spans[0] < _FAINT and failure.mends("input_range"):
            seen = f"one angle covers only {spans[0]:.2g} of a turn.{failure.proof('input_range')}"
        elif is_collapsed and spans and spans[-1] < _FAINT:
            seen = f"no angle covers more than {spans[-1]:.2g} of a turn."
        elif is_collapsed and not spans and spread and spread < _FAINT * size:
            seen = f"they reach {size:.3g}, and no column varies by more than {spread:.2g}."
        else:
            continue
        return Found(
            f"The signal in the inputs of layer {name!r} is too faint: {seen} Scale each column "
            "on its own, just before that layer."
        )
    return None


def _is_cleared(failure: Failure) -> bool:
    """Whether a smaller change than one to the encoding mends the model."""
    flaw = head_flaw(failure) or readout_flaw(failure)
    is_elsewhere = flaw and smallest_change(failure) in ("own_head", "more_readouts")
    return bool(is_elsewhere or failure.mends(*_KEEPS_ENCODING))


def _remedy(failure: Failure) -> str:
    if trial := failure.mends(*_REMEDIES):
        return f"{failure.proof(trial).strip()} {_REMEDIES[trial]}"
    return "Check that each input turns a qubit of its own (RZ on |0> does not) by under one turn."


def _scaling(ends: tuple[float, float] | None) -> str:
    if ends is None:
        return "Scale the inputs down until each angle stays within one turn."
    low, high = ends
    factor = "" if high == 1 else f"{high:g} * "
    return (
        f"Scale each input of the circuit to [{low:g}, {high:g}]: use MinMaxScaler(({low:g}, "
        f"{high:g})) on the data, or {factor}torch.sigmoid(x) after a classical layer."
    )
