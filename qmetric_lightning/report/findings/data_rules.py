"""Faults in the data."""

from statistics import fmean, median

from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Record

# Medians of three epochs ignore a single bad one, and two such stretches must fit into the run.
SMOOTHING_EPOCHS = 3
# A validation loss of a hundred samples wanders by 10 to 20%.
OVERFIT_RISE = 0.25
# Near zero a loss doubles on one sample, so the rise must also count beside the first loss.
OVERFIT_RISE_OF_FIRST = 0.1
# With a level training loss, a rise is instability, not memorising.
OVERFIT_TRAINING_FALL = 0.1


@rule("data", Certainty.POSSIBLE, "Stop at the epoch in the message, or regularise")
def overfitting(report: Record) -> Found | str | None:
    """The validation loss ends 25% above its best, while the training loss fell 10%."""
    training, validation = finite_curve(report, "train_loss"), finite_curve(report, "val_loss")
    epochs = [epoch for epoch in validation if epoch in training]
    if len(epochs) < 2 * SMOOTHING_EPOCHS:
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
    return message
