"""What sampling and noise do to the circuit."""

import math

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.readout_rules import COLLAPSED_SPREAD, SPREAD_ROWS
from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.outlook import outlook_of
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of

# Shots are suggested that make the derivative this many times its noise.
WANTED_SIGNAL_TO_NOISE = 3.0
# A fifth of the state is then lost; the case study loses a tenth under the default noise.
NOISE_SENSITIVE_FIDELITY = 0.8
NOISE_SENSITIVE_LOSS = 0.02
_NOTICEABLE_ERROR = 0.1
_MOST_SHOTS = 1e6


@rule("device", Certainty.LIKELY, "Use the number of shots in the message", early=True)
def shot_noise(report: Record, name: str) -> Found | str | None:
    """Sampling noise exceeds the circuit's derivatives, or what its inputs do to its outputs."""
    evidence = latest_evidence(report, name)
    evidence = evidence.model_copy(update=evidence.get("shots_left_out"))
    signal, noise = evidence.derivative, evidence.derivative_noise
    spread, scatter = evidence.output_spread or 0.0, evidence.output_noise or 0.0
    # Only Qiskit's estimators have a precision. A record does not name a layer's library.
    has_precision = not evidence.probabilities and "pennylane" not in report.versions
    if signal and noise and evidence.shots and signal < noise:
        shots = evidence.shots * (WANTED_SIGNAL_TO_NOISE * noise / signal) ** 2
        message = (
            f"An output's derivative by a weight is about {signal:.2g}, and sampling with "
            f"{count_of(evidence.shots, 'shot')} adds noise of {noise:.2g} to it. Use about "
            f"{float(f'{shots:.2g}'):,.0f} shots to make it {WANTED_SIGNAL_TO_NOISE:g} times the "
            f"noise, or train on an exact simulation."
        )
        if shots > _MOST_SHOTS:
            message = (
                f"{message.partition(' Use about')[0]} No practical number of shots makes up for "
                "that. If the gradients are finite differences, use the parameter-shift rule; "
                "else train on an exact simulation."
            )
        elif has_precision:
            message += (
                f" With an estimator, set its own default_precision to {shots**-0.5:.2g}: the "
                "network's does not reach the gradients."
            )
    elif evidence.rows >= SPREAD_ROWS and COLLAPSED_SPREAD <= spread < scatter:
        factor = WANTED_SIGNAL_TO_NOISE * scatter / spread
        finer = f" divide the network's default_precision by {factor:.2g}," * has_precision
        message = (
            f"Across {evidence.rows} inputs the layer's exact output varies by {spread:.2g} of its "
            f"size, and sampling adds noise of {scatter:.2g}. Use about "
            f"{factor**2:,.0f} times the shots,{finer} or train on an exact simulation."
        )
    else:
        return None
    if evidence.get("shots_left_out"):
        words = "This run was exact, but the layer's own primitive or device samples."
        return Found(f"{words} {message}", warn=False)
    return message


@rule("device", Certainty.POSSIBLE, "Train under the noise, or use fewer two-qubit gates")
def noise_sensitive(report: Record, name: str) -> Found | str | None:
    """`noise=` costs over 0.02 of the score; without it, QCF is below 0.8. Always `info`."""
    fidelity = report.metrics.get(report.layer_key("qcf", name), math.nan)
    if (outlook := outlook_of(report)) and outlook.noisy:
        is_noisiest = name == max(outlook.layers, key=lambda n: outlook.layers[n].two_qubit_gates)
        lost = outlook.ideal[outlook.shots].value - outlook.score.value
        if not is_noisiest or lost <= NOISE_SENSITIVE_LOSS:
            return None
        causes = outlook.losses.keys() - {"shots"}
        cause = max(sorted(causes), key=lambda cause: outlook.losses[cause])
        message = (
            f"{outlook.lead()[0]} Of the device's errors, those of {cause} cost the most. Train "
            "under them with accelerate(model, noise=..., shots=...); forecast() shows what a "
            "short fine-tuning recovers."
        )
        return Found(message, warn=False)
    if not fidelity < NOISE_SENSITIVE_FIDELITY:
        return None
    message = (
        f"Under noise the state keeps a fidelity (QCF) of {fidelity:.2f}, so noisy results will "
        "differ from the ideal circuit's. Use fewer repetitions, or linear in place of "
        "full entanglement, to save two-qubit gates."
    )
    return Found(message, warn=False)


@rule("device", Certainty.SHOWN, "More shots, fewer gates, or training on an exact simulation")
def noise_hides_signal(failure: Failure) -> str | None:
    """The layer runs under noise or with few shots, and the same model learns without. That
    includes noise which torch adds after the circuit.
    """
    signal = failure.run.signal
    if failure.is_drowned:
        return (
            f"Noise from {failure.traced('sampling')}() after the circuit hides its outputs."
            f"{failure.proof('no_noise')} Use more shots, or less noise."
        )
    is_lost = failure.has_good_weights or failure.loses("exact_outputs", signal.get("outputs"))
    if not (is_lost or failure.mends("usual_optimizer")):
        return None
    is_well_trained = failure.has_usual_optimizer and failure.scores.metric == "loss"
    for name in failure.report.layers:
        found = latest_evidence(failure.report, name)
        error, spread = found.output_error or 0.0, found.output_spread or 0.0
        is_rough = (found.derivative_noise or 0) > (found.derivative or math.inf)
        if found.device_noise and (is_lost or error > _NOTICEABLE_ERROR or is_well_trained):
            cause, remedy = found.device_noise, "Use fewer gates, or a device with less noise."
        elif found.output_noise and (is_lost or is_rough or found.output_noise > spread / 3):
            cause, remedy = "sampling", "Use many more shots, or a finer precision."
        else:
            continue
        exact = failure.run.trials.get("usual_optimizer")
        score = failure.text(exact.score if exact else signal.get("exact_outputs"))
        return (
            f"Noise ({cause}) moves the outputs of layer {name!r} by {error:.2g}. Simulated "
            f"exactly, the model reaches {score}, where yours reached "
            f"{failure.text(failure.scores.model)}. {remedy}"
        )
    return None
