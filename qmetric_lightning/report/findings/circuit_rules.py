"""Faults in the trainable part of the circuit."""

import math

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.optimizer_rules import hardly_steps
from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.findings.smallest_change import ansatz_flaw, smallest_change
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names

# Common ansatzes lose their last layer of rotations, up to half of their weights, to the readout.
MANY_DEAD_SHARE = 0.5
# Above the rounding error of an entropy in single precision.
NO_ENTANGLEMENT_BITS = 1e-4
# Of the sensitivity at random weights, and in radians moved.
_STATIONARY = 0.01


@rule(
    "circuit",
    Certainty.POSSIBLE,
    "Remove the gates, or measure more qubits or another basis",
    early=True,
)
def dead_parameters(report: Record, name: str) -> Found | str | None:
    """Weights change no output, now or at random values. `info` for up to half of them."""
    evidence = latest_evidence(report, name)
    dead, total = evidence.dead_weights, evidence.weight_count
    if not dead or not total:
        return None
    message = (
        f"{len(dead)} of {count_of(total, 'weight')} cannot change the output, at the present "
        f"values or at random ones: {list_names(dead, 12)}. Such gates commute with the "
        "measurement or never reach a measured qubit. Remove them, or measure more qubits or "
        "another basis."
    )
    if len(dead) == total:
        message += " A transpiled circuit needs observable.apply_layout(circuit.layout)."
    return Found(message, warn=len(dead) > MANY_DEAD_SHARE * total)


@rule("circuit", Certainty.POSSIBLE, "Add two-qubit gates, if entanglement is meant")
def no_entanglement(report: Record, name: str) -> Found | str | None:
    """VEE is below 0.0001 bits, or EEE and every pair's QMI are. Always `info`."""
    eee, vee = (report.metrics.get(report.layer_key(k, name), math.nan) for k in ("eee", "vee"))
    # One cut misses entanglement within its sides, and pairs miss what only many qubits share.
    pairs = [value for i, row in enumerate(report.layers[name].pairwise_qmi) for value in row[:i]]
    is_product = pairs and all(bits < NO_ENTANGLEMENT_BITS for bits in (eee, *pairs))
    if not (is_product or vee < NO_ENTANGLEMENT_BITS):
        return None
    unseen = f" EEE is {eee:.2g}, but from gates that change no output."
    message = (
        f"The readout sees less than {NO_ENTANGLEMENT_BITS:g} bits of entanglement, so a classical "
        f"model of one qubit at a time does the same.{unseen * (eee >= NO_ENTANGLEMENT_BITS)} If "
        "entanglement is meant, put two-qubit gates between the rotations."
    )
    return Found(message, warn=False)


@rule("circuit", Certainty.BROKEN, "Set the weights once, in `__init__`")
def weights_reset(failure: Failure) -> str | None:
    """The circuit's weights jump, with no optimizer step."""
    if (jumps := failure.updates("circuit").jumps) < 2:
        return None
    return (
        f"The circuit's weights changed {count_of(jumps, 'time')} outside the optimizer's steps, "
        f"which undoes the training.{failure.proof_of_training} Initialise them once, in __init__."
    )


@rule("circuit", Certainty.SHOWN, "Call `requires_grad_(True)`")
def frozen_weights(failure: Failure) -> Found | None:
    """The model learns once its frozen weights train. The stage is theirs."""
    if not failure.mends("thawed"):
        return None
    stage = "circuit" if failure.layers and "circuit" not in failure.run.updates else None
    stage = stage or failure.traced("frozen") or "circuit"
    message = f"Weights of the {stage} are frozen.{failure.proof('thawed')}"
    return Found(f"{message} Call requires_grad_(True) on them.", stage=stage)  # type: ignore[arg-type]


@rule("circuit", Certainty.SHOWN, "Start from small random weights")
def bad_start(failure: Failure) -> Found | str | None:
    """The weights start on a stationary point, or the same circuit learns from others."""
    remedy = f"{failure.proof('new_weights')} Start from small random weights, such as N(0, 0.3²)."
    for layer in failure.layers if "circuit" in failure.run.updates else ():
        first = layer.evidence[0] if layer.evidence else None
        typical = first and first.typical_sensitivity
        is_still = first and typical and (first.sensitivity or 0) < _STATIONARY * typical
        moved = failure.updates("circuit").moved
        is_stuck = moved is not None and moved < _STATIONARY
        is_stuck = is_stuck and not hardly_steps(failure.updates("circuit"))
        if is_still or (layer.get("equal_start") and (is_stuck or failure.mends("new_weights"))):
            message = f"The weights start on a saddle, where their gradients vanish.{remedy}"
            is_sure = is_still or failure.mends("new_weights", "usual_optimizer")
            return Found(message, certainty=None if is_sure else Certainty.POSSIBLE)
    if smallest_change(failure) == "new_weights":
        message = f"From its starting weights the circuit ends in a poor minimum.{remedy}"
        return Found(message, certainty=Certainty.LIKELY)
    return None


@rule("circuit", Certainty.LIKELY, "Add rotations and entangling gates")
def ansatz_too_weak(failure: Failure) -> Found | str | None:
    """The states carry the signal, and a deeper circuit brings it to the same readout."""
    flaw = ansatz_flaw(failure)
    if smallest_change(failure) == "more_depth":
        return (
            f"{flaw or 'The trainable gates cannot bring the signal to the readout.'}"
            f"{failure.proof('more_depth')} Add layers of RY and RZ, each gate with a weight of "
            "its own, with two-qubit gates between them."
        )
    if flaw and not failure.mends("usual_optimizer") and not failure.fails("more_depth"):
        return Found(f"{flaw} Add trainable and entangling gates.", certainty=Certainty.POSSIBLE)
    return None
