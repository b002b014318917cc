"""The finding `barren_plateau`.

A gradient's size says little alone: it follows the loss's scale, and it also vanishes at a
minimum. So the rule asks whether the circuit's outputs respond to its weights at all, and
otherwise compares the gradient with the loss.
"""

import math
from statistics import fmean

from qmetric_lightning.report.curves import finite_curve, is_running, recent_fall
from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.findings.smallest_change import smallest_change
from qmetric_lightning.report.findings.verdict import has_learned
from qmetric_lightning.report.record import LayerRecord, Record

# Outputs of a trainable circuit move by 0.1 to 1 of their size per radian. A random circuit's
# parity moves by 2**(-n/2), which passes below this at 9 qubits.
FLAT_SENSITIVITY = 0.05
# A wide circuit this flat explains a failure, though Adam lifts its sensitivity on the way.
NEARLY_FLAT, WIDE_QUBITS = 0.08, 6
# To resolve a derivative this small takes 250,000 shots, whatever the rest of the model learns.
HOPELESS_SENSITIVITY = 0.002
# A whole radian then changes the loss in its fifth digit. Anything larger could be an energy
# with a big constant term.
VANISHED_GRADIENT = 1e-5
# A loss on probabilities has no such term. Healthy ones change by 1 to 10% a radian.
VANISHED_PROBABILITY_GRADIENT = 1e-3
# From here on, a single outcome's probability is about 1% or less.
MANY_PROBABILITIES = 64
# A fall of less than 2% is within the noise of shuffled batches.
STUCK_FALL = 0.02
# Adam can leave a plateau within a few epochs, so training is not stopped on fewer.
CONFIRMING_EPOCHS = 5
# On a plateau the gradient stays level. One that grows or shrinks this much has found a slope.
GRADIENT_CHANGE = 5.0
# A circuit that learns spreads its outputs out; a head that only fits its bias leaves them be.
SPREAD_GROWTH = 2.0

_FLAT_REMEDY = (
    "Measure a local observable (Z on one qubit, not on all), use fewer layers or qubits, or "
    "start the weights near zero. plateau_scan shows how the gradient decays with width."
)


@rule(
    "circuit",
    Certainty.POSSIBLE,
    "A local observable, fewer layers or qubits, weights near zero",
    early=True,
    despite_learning=True,
)
def barren_plateau(report: Record, name: str) -> Found | None:
    """The layer's gradients vanish, and have from the start, while the loss is stuck."""
    layer = report.layers[name]
    if (typical := wide_flatness(layer)) and (failure := Failure.of(report)):
        message = (
            f"At random weights, turning a weight by one radian moves the outputs of these "
            f"{layer.qubits} qubits by only {typical:.2g} of their size, where a trainable circuit "
            "has 0.1 to 1."
        )
        is_symptom = smallest_change(failure) == "more_readouts"
        return Found(
            f"{message} {_FLAT_REMEDY}", certainty=None if is_symptom else Certainty.LIKELY
        )
    gradients = _gradient_by_epoch(layer)
    losses = list(finite_curve(report, "train_loss").values())
    running = is_running(report)
    if min(len(gradients), len(losses)) < (CONFIRMING_EPOCHS if running else 2):
        return None
    if _all_weights_dead(layer) or _found_a_slope(layer, gradients, running):
        return None

    sensitivity = _largest_sensitivity(layer)
    flat = sensitivity is not None and sensitivity < FLAT_SENSITIVITY
    probabilities = max((each.probabilities or 0 for each in layer.evidence), default=0)
    least = VANISHED_PROBABILITY_GRADIENT if probabilities else VANISHED_GRADIENT
    vanished = max(gradients) <= least * abs(losses[0])
    if not flat and not vanished:
        return None

    # An expectation value used as the loss sits near 0 on a plateau, so its own size is no unit.
    unit = max(abs(losses[-1]), gradients[0] / sensitivity if sensitivity else 0.0)
    stuck = recent_fall(losses, CONFIRMING_EPOCHS) <= STUCK_FALL * unit and not has_learned(report)
    if running and not stuck:
        return None
    stuck = stuck or _stood_still(report, layer)
    seen = (
        f"The quantum gradient never exceeded {max(gradients):.2g} (RMS per weight), and the "
        f"training loss went from {losses[0]:.4g} to {losses[-1]:.4g} in {len(losses)} epochs."
    )
    if sensitivity is not None and flat:
        cause = (
            f"Turning a weight by one radian moves the circuit's outputs by only {sensitivity:.2g} "
            "of their size, where a trainable circuit has 0.1 to 1."
        )
        if stuck or vanished or sensitivity < HOPELESS_SENSITIVITY:
            hidden = "" if stuck else " The circuit has little part in any progress."
            return Found(f"{seen} {cause}{hidden} {_FLAT_REMEDY}")
        outlook = "The loss still fell, but more qubits or shot noise would stop it."
        return Found(f"{seen} {cause} {outlook} {_FLAT_REMEDY}", warn=False)
    if sensitivity is None:
        return Found(f"{seen} {_FLAT_REMEDY}", warn=stuck)
    if all((evidence.sensitivity or 0.0) < HOPELESS_SENSITIVITY for evidence in layer.evidence):
        cause = (
            "The circuit responds at other weights, so these began at a stationary point. Unless "
            "they were already trained, start from small random weights."
        )
        return Found(f"{seen} {cause}", warn=False)
    cause = (
        f"The circuit itself responds to its weights ({sensitivity:.2g} of its outputs' size per "
        "radian), so the gradient is lost after it. Look for a saturated activation, dead ReLUs "
        "or a tiny factor between the circuit and the loss."
    )
    if probabilities >= MANY_PROBABILITIES:
        cause += (
            f" A loss on a few of the {probabilities:,} probabilities is such a factor: use single "
            "qubits' probabilities instead."
        )
    return Found(f"{seen} {cause}", warn=stuck)


def wide_flatness(layer: LayerRecord) -> float | None:
    """The sensitivity at random weights, if the circuit is wide and nearly flat there."""
    typical = max((each.typical_sensitivity or math.inf for each in layer.evidence), default=1)
    return typical if typical < NEARLY_FLAT and (layer.qubits or 0) >= WIDE_QUBITS else None


def _gradient_by_epoch(layer: LayerRecord) -> list[float]:
    rows = ([value for value in row if math.isfinite(value)] for row in layer.gradient_rms)
    return [math.hypot(*row) / math.sqrt(len(row)) for row in rows if row]


def _all_weights_dead(layer: LayerRecord) -> bool:
    return any(len(each.dead_weights) == each.weight_count for each in layer.evidence[-1:])


def _found_a_slope(layer: LayerRecord, gradients: list[float], running: bool) -> bool:
    """Whether the gradients show an escape that the evidence cannot."""
    first, recent = gradients[0], fmean(gradients[-2:])
    if any(evidence.rows == 0 for evidence in layer.evidence):
        # With no inputs, the outputs are as still at the minimum as they were on the plateau.
        return max(gradients) > GRADIENT_CHANGE * min(first, recent)
    return running and recent > GRADIENT_CHANGE * first


def _stood_still(report: Record, layer: LayerRecord) -> bool:
    """Whether the layer tells its inputs apart no better than at first, in a model that failed."""
    spreads = [each.output_spread for each in layer.evidence if each.rows and each.output_spread]
    return bool(spreads) and spreads[-1] < SPREAD_GROWTH * spreads[0] and not has_learned(report)


def _largest_sensitivity(layer: LayerRecord) -> float | None:
    values = [
        value
        for evidence in layer.evidence
        for value in (evidence.sensitivity, evidence.typical_sensitivity)
        if value is not None
    ]
    return max(values, default=None)
