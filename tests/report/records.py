"""Small records for the tests of the rules and the views."""

from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.record import Evidence, LayerRecord, Run
from qmetric_lightning.report.report import Report

FALLING = [0.7, 0.5, 0.3, 0.2, 0.1, 0.06, 0.05, 0.05]
STUCK = [0.9, 0.72, 0.694, 0.693, 0.694, 0.693, 0.693, 0.693]
HEALTHY_EVIDENCE = {
    "rows": 100,
    "input_range": (0.0, 0.5),
    "input_spread": 0.1,
    "angle_span": 0.7,
    "central_angle_span": 0.5,
    "output_spread": 0.3,
    "sensitivity": 0.3,
    "typical_sensitivity": 0.3,
    "weight_count": 4,
    "derivative": 0.3,
    "derivative_noise": 0.0,
    "output_error": 1e-7,
    "explained_error": 2.5e-3,
}


def record(
    losses=STUCK,
    gradients=0.05,
    *,
    scale=1.0,
    status="finished",
    name="quantum",
    curves=None,
    layer=None,
    **evidence,
):
    """A run of one healthy layer, but for what the arguments change."""
    epochs = list(range(1, len(losses) + 1))
    gradients = gradients if isinstance(gradients, list) else [gradients] * len(losses)
    history = {"train_loss": losses, "qgn": gradients} | (curves or {})
    history = {
        key: [value * (1 if key == "val_acc" else scale) for value in values]
        for key, values in history.items()
    }
    fields = {
        "weight_names": ["a", "b", "c", "d"],
        "gradient_epochs": epochs,
        "gradient_rms": [[gradient] * 4 for gradient in history["qgn"]],
        "evidence": [Evidence(epoch=1, **HEALTHY_EVIDENCE | evidence)],
    }
    return Report(
        run=Run(
            model="Net",
            status=status,
            epochs=len(epochs),
            steps=10 * len(epochs),
            score_key="val_acc",
            score_threshold=0.9,
        ),
        history=history,
        epochs=dict.fromkeys(history, epochs),
        layers={name: LayerRecord(**fields | (layer or {}))},
    )


def verdicts(report):
    """Each finding's severity, by its code."""
    return {finding.code: finding.severity for finding in diagnose(report)}
