"""Faults in the loss."""

import math

from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of

# A gradient scaler overflows a few times while it finds its scale, and then about once in 2,000
# steps. From 2**16, twenty halvings leave nothing to scale.
OVERFLOW_STEPS = 20
OVERFLOW_SHARE = 0.5


@rule(
    "loss",
    Certainty.BROKEN,
    "Check the data, the loss and the learning rate",
    early=True,
    despite_learning=True,
)
def not_finite(report: Record) -> Found | str | None:
    """A loss or a quantum gradient is NaN or infinite, or a gradient scaler skips most steps."""
    run = report.run
    if run is None:
        return None
    seen = []
    if run.non_finite_loss_steps:
        seen.append(f"the training loss in {count_of(run.non_finite_loss_steps, 'step')}")
    for key in ("train_loss", "val_loss"):
        points = zip(report.epochs.get(key, []), report.history.get(key, []), strict=False)
        if epochs := [epoch for epoch, value in points if not math.isfinite(value)]:
            seen.append(f"{key} in {count_of(len(epochs), 'epoch')}, first in epoch {epochs[0]}")
    for name, layer in report.layers.items():
        steps = layer.non_finite_steps
        if layer.overflow_steps > max(OVERFLOW_STEPS, OVERFLOW_SHARE * run.steps):
            steps += layer.overflow_steps
        if steps:
            seen.append(f"the gradient of {name or 'the circuit'} in {count_of(steps, 'step')}")
    if not seen:
        return None
    message = (
        f"NaN or infinity appeared in {'; '.join(seen)}. Check the data for missing values and "
        "the loss for a log, root or division that can meet zero, and lower the learning rate. "
        "Trainer(detect_anomaly=True) names the operation."
    )
    return message
