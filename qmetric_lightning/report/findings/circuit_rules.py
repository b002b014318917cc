"""Faults in the trainable part of the circuit."""

import math

from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names

# Common ansatzes lose their last layer of rotations, up to half of their weights, to the readout.
MANY_DEAD_SHARE = 0.5
# Above the rounding error of an entropy in single precision.
NO_ENTANGLEMENT_BITS = 1e-4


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
