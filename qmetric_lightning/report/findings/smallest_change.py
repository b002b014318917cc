"""Several changes to a circuit often mend it. This picks the one that the evidence points to."""

import math
from itertools import takewhile

from qmetric_lightning.report.findings.failure import SAME_MODEL, SHAPING, Failure
from qmetric_lightning.report.views.formatting import count_of, list_names

# From the smallest change to the largest.
_EDITS = (
    "new_weights",
    "more_depth",
    "own_head",
    "more_readouts",
    "input_range",
    "angle_encoding",
    "reuploading",
)
_GLOBAL_QUBITS = 4
_SMALL_READOUT = 0.11
_PICKED_FROM = 4
_FOLDING = ("square", "pow", "abs", "relu", "clamp", "clip", "cos", "max", "min", "norm")


def smallest_change(failure: Failure) -> str | None:
    """The trial whose change to recommend, if the model does not learn as it is."""
    if failure.mends(*SAME_MODEL) or failure.needs_other_loss:
        return None
    is_lost = failure.loses("outputs", failure.run.signal.get("predictions"))
    if (is_lost or head_flaw(failure)) and failure.mends("own_head") and not starves_head(failure):
        return "own_head"
    is_inert = failure.updates("circuit").gradient == "zero" and _has_only_dead_weights(failure)
    is_late = any(layer.get("weights_after_encoding") == 0 for layer in failure.layers)
    if (is_inert or (is_late and "circuit" in failure.run.updates)) and failure.mends("more_depth"):
        return "more_depth"
    if readout_flaw(failure) and failure.mends("more_readouts"):
        return "more_readouts"
    if ansatz_flaw(failure) and failure.mends("more_depth"):
        return "more_depth"
    # An edit that just passes the mark may owe that to the trial's longer training.
    trials, error = failure.run.trials, failure.scores.error
    unchanged = trials["usual_optimizer"].score if "usual_optimizer" in trials else -math.inf
    telling = [
        name for name in _EDITS if name in trials and trials[name].score > unchanged + 2 * error
    ]
    return failure.mends(*telling) or failure.mends(*_EDITS)


def head_flaw(failure: Failure) -> str | None:
    """An operation after the last linear layer that gives different values the same result."""
    last = takewhile(lambda name: name != "linear", reversed(failure.traced("last_operations", [])))
    folding = next((name for name in last if name in _FOLDING), None)
    return folding and f"{folding}() gives different outputs of the circuit the same prediction."


def starves_head(failure: Failure) -> str | None:
    """That the circuits give too few or too small values for any head, as a sentence."""
    for layer in failure.layers:
        if 0 < (size := layer.get("readout_size", 1)) < _SMALL_READOUT:
            return (
                f"The observables' coefficients keep the outputs within ±{size:.2g}: make them 1."
            )
    count = sum(layer.get("output_count", 0) for layer in failure.layers)
    needed = failure.run.get("needed_outputs", 1)
    last = failure.traced("last_operations", [])
    used = math.prod(next(iter(failure.traced("shapes", [])), [count])[1:])
    if "getitem" in last and SHAPING.issuperset(last) and count >= _PICKED_FROM * used:
        return f"The model uses only {used} of the circuit's {count:,} outputs."
    if 0 < count < needed:
        return f"The circuit gives {count_of(count, 'output')} where the task calls for {needed}."
    return None


def readout_flaw(failure: Failure) -> str | None:
    """What is amiss with what is measured, as a sentence."""
    for layer in failure.layers:
        count, constant = layer.get("output_count", 0), layer.get("constant_outputs", 0)
        if 0 < constant < count:
            return f"The circuit's inputs have no effect on {constant} of its {count} outputs."
        if layer.get("distinct_outputs", count) < count:
            return f"Some of the circuit's {count} outputs are always equal to each other."
        if layer.get("lopsided"):
            return "One output collects few of the outcomes, so its probability stays small."
        if (qubits := layer.get("readout_qubits", 0)) >= _GLOBAL_QUBITS:
            return f"An observable acts on {qubits} qubits at once."
        is_blind = failure.loses("circuit_inputs", layer.get("score_without_ignored"))
        if is_blind and (layer.get("entanglers") or count == 1 == layer.get("readout_qubits")):
            ignored = list_names(list(map(str, layer.get("ignored_inputs"))))
            return (
                f"No output depends on input {ignored}, which the targets need. (In Qiskit, "
                "qubit 0 is a Pauli string's last letter.)"
            )
    return starves_head(failure)


def ansatz_flaw(failure: Failure) -> str | None:
    """What is amiss with the trainable gates, as a sentence."""
    for layer in failure.layers:
        total = (layer.evidence[-1].weight_count or 0) if layer.evidence else None
        if layer.get("weights_after_encoding") == 0:
            return "No trainable gate follows the encoding."
        if layer.get("entanglers") == 0 and (layer.qubits or 0) > 1:
            return "No gate joins two qubits, so no output can combine their inputs."
        if total and (live := total - len(layer.evidence[-1].dead_weights)) < max(
            layer.qubits or 0, total / 2
        ):
            few = f"Only {live} of {count_of(total, 'weight')}" if live else "No weight"
            return f"{few} can change the outputs."
    return None


def _has_only_dead_weights(failure: Failure) -> bool:
    latest = [layer.evidence[-1] for layer in failure.layers if layer.evidence]
    return all(len(each.dead_weights) == each.weight_count for each in latest)
