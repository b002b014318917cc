"""The findings about a run as a whole."""

import math
from statistics import fmean, median

from qmetric_lightning.report.curves import finite_curve, is_running
from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.formatting import count_of

# A gradient scaler overflows a few times while it finds its scale, and then about once in 2,000
# steps. From 2**16, twenty halvings leave nothing to scale.
OVERFLOW_STEPS = 20
OVERFLOW_SHARE = 0.5

# Medians of three epochs ignore a single bad one, and two such stretches must fit into the run.
SMOOTHING_EPOCHS = 3
# A validation loss of a hundred samples wanders by 10 to 20%.
OVERFIT_RISE = 0.25
# Near zero a loss doubles on one sample, so the rise must also count beside the first loss.
OVERFIT_RISE_OF_FIRST = 0.1
# With a level training loss, a rise is instability, not memorising.
OVERFIT_TRAINING_FALL = 0.1


def not_finite(report: Record) -> Finding | None:
    """A loss or a quantum gradient was NaN or infinite."""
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
    return Finding(code="not_finite", severity="warning", message=message)


def overfitting(report: Record) -> Finding | None:
    """The validation loss rose from its best while the training loss went on falling."""
    training, validation = finite_curve(report, "train_loss"), finite_curve(report, "val_loss")
    epochs = [epoch for epoch in validation if epoch in training]
    if is_running(report) or len(epochs) < 2 * SMOOTHING_EPOCHS:
        return None
    stretches = [
        epochs[i : i + SMOOTHING_EPOCHS] for i in range(len(epochs) - SMOOTHING_EPOCHS + 1)
    ]
    best = min(stretches, key=lambda stretch: fmean(validation[epoch] for epoch in stretch))
    (val_best, val_last), (train_best, train_last) = (
        [median(curve[epoch] for epoch in stretch) for stretch in (best, stretches[-1])]
        for curve in (validation, training)
    )
    least_rise = max(
        OVERFIT_RISE * abs(val_best), OVERFIT_RISE_OF_FIRST * abs(validation[epochs[0]])
    )
    if val_last - val_best <= least_rise:
        return None
    if train_best - train_last <= OVERFIT_TRAINING_FALL * abs(train_best):
        return None
    best_epoch = min(best, key=validation.__getitem__)
    message = (
        f"The validation loss rose from {val_best:.3g} around epoch {best_epoch} to "
        f"{val_last:.3g}, while the training loss fell from {train_best:.3g} to {train_last:.3g}. "
        f"Stop near epoch {best_epoch} with EarlyStopping, or use more data, weight decay or "
        "fewer parameters."
    )
    return Finding(code="overfitting", severity="warning", message=message)
