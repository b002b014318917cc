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
    """EEE and every pair's mutual information are below 0.0001 bits. Always `info`."""
    layer = report.layers[name]
    entropy = report.metrics.get(report.layer_key("eee", name), math.nan)
    if len(layer.pairwise_qmi) < 2:
        return None
    # One cut misses entanglement within its sides, and pairs miss what only many qubits share.
    pairs = max(value for i, row in enumerate(layer.pairwise_qmi) for value in row[:i])
    if not (entropy < NO_ENTANGLEMENT_BITS and pairs < NO_ENTANGLEMENT_BITS):
        return None
    message = (
        f"EEE and the mutual information of every pair of the {len(layer.pairwise_qmi)} qubits "
        f"are below {NO_ENTANGLEMENT_BITS:g} bits, so a classical model of one qubit at a time "
        "does the same. If entanglement is meant, put two-qubit gates between the rotations."
    )
    return Found(message, warn=False)
