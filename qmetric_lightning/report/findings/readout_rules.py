"""Faults in what is measured."""

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.findings.smallest_change import readout_flaw, smallest_change
from qmetric_lightning.report.findings.verdict import score_text
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names

# Below 1% of the outputs' size, 10,000 shots cannot tell two typical inputs apart.
COLLAPSED_SPREAD = 0.01
# Fewer rows may all be alike by chance.
SPREAD_ROWS = 4
_UNUSED_SHARE = 0.95
_ROUNDING = 1e-12


@rule(
    "readout",
    Certainty.LIKELY,
    "Check the circuit's classical registers and layout",
    early=True,
    despite_learning=True,
)
def output_mismatch(report: Record, name: str) -> Found | str | None:
    """The real outputs are not the circuit's exact ones, or an observable ignores a transpiled
    circuit's layout. `info` with a noise model or on hardware.
    """
    if stray := latest_evidence(report, name).stray_qubits:
        return (
            f"An observable reads {count_of(len(stray), 'qubit')} of the device on which "
            f"transpilation put none of yours: {list_names(list(map(str, stray)))}. EstimatorQNN's "
            "default observable ignores the layout. Pass "
            "observables=observable.apply_layout(circuit.layout)."
        )
    for evidence in reversed(report.layers[name].evidence):
        error, explained = evidence.output_error, evidence.explained_error
        if not evidence.outputs_differ:
            continue
        message = (
            f"The layer's outputs differ from its circuit's exact ones by {error:.2g} (RMS), and "
            f"sampling and rounding explain {explained:.2g}. "
        )
        if evidence.device_noise:
            message += (
                f"The device's noise may be the cause ({evidence.device_noise}). The circuit and "
                "feature metrics describe the ideal circuit; QCF shows what the noise costs."
            )
        else:
            message += (
                "So the circuit and feature metrics may not describe the function that is "
                "trained. Give a SamplerQNN a circuit with no classical register of its own, or "
                "one made by measure_all() and not moved by a layout; in your own layer, check "
                "quantum_circuit()."
            )
        return Found(message, warn=not evidence.device_noise)
    return None


@rule(
    "readout", Certainty.SYMPTOM, "The message says whether the inputs or the circuit are at fault"
)
def collapsed_features(report: Record, name: str) -> Found | str | None:
    """The outputs vary across inputs by under 1% of their size."""
    evidence = latest_evidence(report, name)
    spread = evidence.output_spread
    if spread is None or evidence.rows < SPREAD_ROWS or not spread < COLLAPSED_SPREAD:
        return None
    varies = f"varies by only {spread:.2g} of its size" if spread > _ROUNDING else "does not vary"
    message = f"Across {evidence.rows} inputs the layer's output {varies}. "
    scores = report.run.scores if report.run else None
    if evidence.input_spread == 0 and scores and scores.metric == "loss":
        return None  # The inputs are all the same, as is usual when an energy is minimised.
    # An angle that covers a twentieth of a turn would move a responsive output well enough.
    if evidence.input_spread == 0 or (evidence.angle_span or 1.0) < 0.05:
        message += (
            "The inputs hardly vary themselves (standard deviation "
            f"{evidence.input_spread or 0:.2g}). Scale them up, and look for dead ReLUs or a "
            "saturated activation before the circuit."
        )
    else:
        message += (
            "The inputs do vary, so the circuit loses them. Check that the encoding acts on the "
            "state (RZ on |0> does not) and reaches a measured qubit; on a wide, deep circuit, "
            "measure a local observable."
        )
    return message


@rule("readout", Certainty.BROKEN, "The message names the part that loses the inputs")
def outputs_ignore_inputs(failure: Failure) -> Found | None:
    """At any weights, no output depends on any input. The stage is where the inputs are lost."""
    for name, layer in failure.report.layers.items():
        if layer.get("constant_outputs", 0) < layer.get("output_count", 1):
            continue
        seen = f"At any weights, the outputs of layer {name!r} are the same for all inputs."
        if failure.scores.metric == "loss":
            continue
        if layer.get("varies_jointly"):
            remedy = "Encode before entangling, or undo the entanglement before the readout."
            hidden = "The states differ, but each qubit alone is the same in all of them."
            return Found(f"{seen} {hidden} {remedy}", stage="circuit")
        if not layer.get("states_vary", True):
            remedy = "Encode with RY, or put a Hadamard before RZ: on |0>, RZ does nothing."
            return Found(
                f"{seen} So are the states.{failure.proof('angle_encoding')} {remedy}",
                stage="encoding",
            )
        if layer.get("reads_only_z") and layer.get("reads_inputs_qubits"):
            remedy = "The inputs stay in phases, which Z does not see. Put RY gates after them."
            return Found(f"{seen}{failure.proof('more_depth')} {remedy}", stage="circuit")
        return Found(
            f"{seen} The states do differ.{failure.proof('more_readouts')} Measure Z on the qubits "
            "that the inputs reach: the identity is always 1, and Y is 0 on a real state."
        )
    return None


@rule("readout", Certainty.LIKELY, "Measure each qubit, and add a linear head")
def readout_too_narrow(failure: Failure) -> Found | str | None:
    """The same circuit learns when more of its state is measured."""
    flaw = readout_flaw(failure)
    if smallest_change(failure) == "more_readouts":
        return (
            f"{flaw or 'The state holds signal that the readout misses.'}"
            f"{failure.proof('more_readouts')} Measure each qubit, and put nn.Linear after them."
        )
    if flaw and not failure.fails("more_readouts"):
        return Found(f"{flaw} Measure each qubit on its own.", certainty=Certainty.POSSIBLE)
    return None


@rule("readout", Certainty.POSSIBLE, "Remove the path around the circuit, or compare with `ablate`")
def circuit_unused(report: Record) -> Found | None:
    """The model does as well with the circuit's outputs replaced by their mean. Always `info`."""
    run = report.run
    if not (run and run.scores and (bypass := run.get("bypass"))):
        return None
    real, mean = bypass["with"], bypass["without"]
    if not run.scores.is_signal(real) or run.scores.share(mean, real) < _UNUSED_SHARE:
        return None
    message = (
        f"The model reaches {score_text(run.scores, real)}, and {score_text(run.scores, mean)} "
        "with the circuit's outputs replaced by their mean. The classical path does the work."
    )
    return Found(message, warn=False)
