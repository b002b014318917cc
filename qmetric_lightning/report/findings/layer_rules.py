"""The findings about one quantum layer. Each rule takes the report and the layer's name."""

import math

from qmetric_lightning.report.curves import has_learned, is_running
from qmetric_lightning.report.record import Evidence, Finding, Record
from qmetric_lightning.report.views.formatting import count_of, list_names

# The case study learns well at one turn. From two on, most inputs share their angle with
# others that are far away.
WRAPPING_TURNS = 2.0
# Common ansatzes lose their last layer of rotations, up to half of their weights, to the readout.
MANY_DEAD_SHARE = 0.5
# Below 1% of the outputs' size, 10,000 shots cannot tell two typical inputs apart.
COLLAPSED_SPREAD = 0.01
# Fewer rows may all be alike by chance.
SPREAD_ROWS = 4
# Shots are suggested that make the derivative this many times its noise.
WANTED_SIGNAL_TO_NOISE = 3.0
# Above the rounding error of an entropy in single precision.
NO_ENTANGLEMENT_BITS = 1e-4
# A fifth of the state is then lost; the case study loses a tenth under the default noise.
NOISE_SENSITIVE_FIDELITY = 0.8


def encoding_wraps(report: Record, name: str) -> Finding | None:
    """Input-dependent angles go round the circle several times on the real data."""
    evidence = _latest(report, name)
    if not (evidence.central_angle_span or 0.0) >= WRAPPING_TURNS:
        return None
    inputs = "The inputs"
    if evidence.input_range:
        inputs = "Inputs from {:.3g} to {:.3g}".format(*evidence.input_range)
    message = (
        f"{inputs} turn an encoding angle {evidence.angle_span or 0.0:.1f} times round the circle "
        f"({evidence.central_angle_span:.1f} without outliers), so distant inputs get the same "
        "state and close ones do not. "
    )
    if evidence.suggested_input_range is None:
        message += "Scale the inputs down until each angle stays within one turn."
    else:
        low, high = evidence.suggested_input_range
        message += f"Scale each input of the circuit to [{low:g}, {high:g}]: "
        if report.run and "input_range" in report.run.data_hyperparameters:
            # Quoted, because zsh takes bare brackets for a file pattern.
            message += f'add --data.input_range "[{low:g},{high:g}]" to the command.'
        else:
            message += (
                f"use MinMaxScaler(({low:g}, {high:g})) on the data, or {high:g} * "
                "torch.sigmoid(x) after a classical layer."
            )
    # Fitting high frequencies needs several turns, and the result shows whether that was meant.
    return _finding("encoding_wraps", name, message, warn=not has_learned(report))


def gradient_blocked(report: Record, name: str) -> Finding | None:
    """Trainable layers before the circuit get no gradient."""
    blocked = report.layers[name].blocked_parameters
    if not blocked:
        return None
    message = (
        f"The circuit passes no gradient to its input, which leaves "
        f"{count_of(len(blocked), 'trainable tensor')} before it untrained: {list_names(blocked)}. "
        "Build the QNN with input_gradients=True, or freeze them if that is meant."
    )
    return _finding("gradient_blocked", name, message)


def not_trained(report: Record, name: str) -> Finding | None:
    """Trainable quantum weights are in no optimizer."""
    missing = report.layers[name].unoptimized_parameters
    if not missing:
        return None
    message = (
        f"No optimizer holds {count_of(len(missing), 'trainable quantum tensor')}: "
        f"{list_names(missing)}. Give the optimizer self.parameters() in configure_optimizers, or "
        "call requires_grad_(False) on weights that are meant to stay fixed."
    )
    return _finding("not_trained", name, message)


def dead_parameters(report: Record, name: str) -> Finding | None:
    """Some weights cannot affect the layer's output."""
    evidence = _latest(report, name)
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
    return _finding("dead_parameters", name, message, warn=len(dead) > MANY_DEAD_SHARE * total)


def collapsed_features(report: Record, name: str) -> Finding | None:
    """The layer's output hardly depends on its input."""
    evidence = _latest(report, name)
    spread = evidence.output_spread
    if is_running(report) or spread is None or evidence.rows < SPREAD_ROWS:
        return None
    if not spread < COLLAPSED_SPREAD:
        return None
    message = (
        f"Across {evidence.rows} inputs the layer's output varies by {spread:.2g} of its size, so "
        "the layers after it see almost a constant. "
    )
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
    # A model that had a responsive layer and has learned may be seeing a sample of one class.
    first = report.layers[name].evidence[0].output_spread or 0.0
    harmless = first >= COLLAPSED_SPREAD and has_learned(report)
    return _finding("collapsed_features", name, message, warn=not harmless)


def shot_noise(report: Record, name: str) -> Finding | None:
    """Sampling noise exceeds the circuit's derivatives, or what its inputs do to its outputs."""
    evidence = _latest(report, name)
    signal, noise = evidence.derivative, evidence.derivative_noise
    spread, scatter = evidence.output_spread or 0.0, evidence.output_noise or 0.0
    if signal and noise and evidence.shots and signal < noise:
        shots = evidence.shots * (WANTED_SIGNAL_TO_NOISE * noise / signal) ** 2
        message = (
            f"An output's derivative by a weight is about {signal:.2g}, and sampling with "
            f"{count_of(evidence.shots, 'shot')} adds noise of {noise:.2g} to it. Use about "
            f"{float(f'{shots:.2g}'):,.0f} shots to make it {WANTED_SIGNAL_TO_NOISE:g} times the "
            f"noise, or train on an exact simulation. With an estimator, set its own "
            f"default_precision to {shots**-0.5:.2g}: the network's does not reach the gradients."
        )
    elif evidence.rows >= SPREAD_ROWS and COLLAPSED_SPREAD <= spread < scatter:
        message = (
            f"Across {evidence.rows} inputs the layer's exact output varies by {spread:.2g} of its "
            f"size, and sampling adds noise of {scatter:.2g}. Use about "
            f"{(WANTED_SIGNAL_TO_NOISE * scatter / spread) ** 2:,.0f} times the shots, divide the "
            f"network's default_precision by {WANTED_SIGNAL_TO_NOISE * scatter / spread:.2g}, or "
            "train on an exact simulation."
        )
    else:
        return None
    # Large batches and many steps can average the noise away.
    return _finding("shot_noise", name, message, warn=not has_learned(report))


def output_mismatch(report: Record, name: str) -> Finding | None:
    """The real layer's outputs are not those of its circuit."""
    if stray := _latest(report, name).stray_qubits:
        message = (
            f"An observable reads {count_of(len(stray), 'qubit')} of the device on which "
            f"transpilation put none of yours: {list_names(list(map(str, stray)))}. EstimatorQNN's "
            "default observable ignores the layout. Pass "
            "observables=observable.apply_layout(circuit.layout)."
        )
        return _finding("output_mismatch", name, message)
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
        return _finding("output_mismatch", name, message, warn=not evidence.device_noise)
    return None


def no_entanglement(report: Record, name: str) -> Finding | None:
    """The layer's states are product states."""
    layer = report.layers[name]
    entropy = report.metrics.get(report.layer_key("eee", name), math.nan)
    if is_running(report) or len(layer.pairwise_qmi) < 2:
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
    return _finding("no_entanglement", name, message, warn=False)


def noise_sensitive(report: Record, name: str) -> Finding | None:
    """Gate noise destroys much of the layer's state."""
    fidelity = report.metrics.get(report.layer_key("qcf", name), math.nan)
    if is_running(report) or not fidelity < NOISE_SENSITIVE_FIDELITY:
        return None
    message = (
        f"Under noise the state keeps a fidelity (QCF) of {fidelity:.2f}, so noisy results will "
        "differ from the ideal circuit's. Use fewer repetitions, or linear in place of "
        "full entanglement, to save two-qubit gates."
    )
    return _finding("noise_sensitive", name, message, warn=False)


def _latest(report: Record, name: str) -> Evidence:
    evidence = report.layers[name].evidence
    return evidence[-1] if evidence else Evidence(epoch=0)


def _finding(code: str, layer: str, message: str, *, warn: bool = True) -> Finding:
    return Finding(code=code, severity="warning" if warn else "info", message=message, layer=layer)
