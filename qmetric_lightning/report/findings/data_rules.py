"""Faults in the data."""

from statistics import fmean, median

from qmetric_lightning.report.curves import finite_curve
from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.outcome import PARTLY_SHARE
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import name_classes

# Medians of three epochs ignore a single bad one, and two such stretches must fit into the run.
SMOOTHING_EPOCHS = 3
# A validation loss of a hundred samples wanders by 10 to 20%.
OVERFIT_RISE = 0.25
# Near zero a loss doubles on one sample, so the rise must also count beside the first loss.
OVERFIT_RISE_OF_FIRST = 0.1
# With a level training loss, a rise is instability, not memorising.
OVERFIT_TRAINING_FALL = 0.1
FEW_ROWS = 50
_SORTED = 0.7
# Of the way to the best score. Sparse columns differ between any two sets.
_SMALL_GAP = 0.1


@rule("data", Certainty.POSSIBLE, "Stop at the epoch in the message, or regularise")
def overfitting(report: Record) -> Found | str | None:
    """The model learns only its training rows, or the validation loss ends 25% above its best
    while the training loss fell 10%.
    """
    failure = Failure.of(report)
    if failure and failure.fits_training and not failure.has_good_weights:
        message = (
            f"The model reaches {failure.text(failure.scores.training)} on the training rows and "
            f"{failure.text(failure.scores.model)} in validation. Use more data, weight decay or "
            "fewer parameters."
        )
        is_starved = failure.run.get("training_rows", FEW_ROWS) < FEW_ROWS
        return Found(message, certainty=Certainty.SHOWN if is_starved else Certainty.UNEXPLAINED)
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
    return (
        f"The validation loss rose from {val_best:.3g} around epoch {best_epoch} to "
        f"{val_last:.3g}, while the training loss fell from {train_best:.3g} to {train_last:.3g}. "
        f"Stop near epoch {best_epoch} with EarlyStopping, or use more data, weight decay or "
        "fewer parameters."
    )


@rule("data", Certainty.BROKEN, "Check the dataset and the split", despite_learning=True)
def one_class_only(report: Record) -> str | None:
    """A cross-entropy meets the same target in every training row."""
    if not (report.run and (rows := report.run.get("lone_target"))):
        return None
    operations = report.run.get("traced", {}).get("loss_operations", [])
    if not any("cross_entropy" in name or name == "nll_loss" for name in operations):
        return None  # A fidelity or a residual has one right value.
    return (
        f"All {rows:,} sampled training rows have the same target, so there is nothing to tell "
        "apart. Look for a __getitem__ that ignores its index, labels that were cast to integers, "
        "and a subset of sorted rows."
    )


@rule("data", Certainty.BROKEN, "Shuffle before splitting, or stratify")
def class_not_trained(failure: Failure) -> str | None:
    """A class of the validation set has no training row, or the set has only one class."""
    if (share := failure.run.get("lone_class_share")) and failure.scores.source == "validation":
        return (
            f"All validation rows are of one class, which has {share:.0%} of the training rows. "
            "Shuffle the rows before splitting them, or stratify."
        )
    if not (classes := failure.run.get("untrained_classes")):
        return None
    return (
        f"The validation rows have {name_classes(classes)}, and no sampled training row does. "
        "Shuffle the rows before splitting them, or stratify, and number both sets' classes alike."
    )


@rule("data", Certainty.BROKEN, "Prepare both sets with one fitted pipeline")
def sets_differ(failure: Failure) -> str | None:
    """What holds on the training rows fails on the validation rows, for classical models too."""
    scores, shift = failure.scores, failure.run.get("input_shift")
    if scores.source != "validation" or scores.reference is None:
        return None
    training = scores.model if scores.training is None else scores.training
    gap = scores.share(training - scores.error) - scores.share(scores.model)
    fits = scores.reaches(training) and gap > _SMALL_GAP
    rows = failure.run.get("training_rows", FEW_ROWS)
    is_starved = rows < FEW_ROWS and scores.reference < scores.ceiling - scores.error
    if scores.transfers and not (shift and fits) and not is_starved:
        return None
    reference = failure.text(scores.reference)
    seen = f"A classical model trained on the training rows reaches {reference} in validation."
    for name in ("training", "validation"):
        if (within := getattr(scores, f"within_{name}")) is not None:
            seen += f" Cross-validated within the {name} rows, it reaches {failure.text(within)}."
    if rows < FEW_ROWS:
        return f"{seen} Use more training rows than {rows}."
    if shift:
        ours, theirs = (
            "[{:.3g}, {:.3g}]".format(*shift[key]) for key in ("training", "validation")
        )
        return (
            f"Input {shift['column']} mostly lies in {ours} in training, and in {theirs} in "
            f"validation. {seen} Fit the scaler on the training set and apply it to both, and look "
            "for a column that gives the target away in training only."
        )
    if not scores.is_signal(scores.within_training):
        return (
            f"{seen} So the training targets do not belong to their rows. Look for inputs and "
            "targets that were shuffled or sorted apart."
        )
    return (
        f"{seen} Check that both sets have the same columns in the same order, the same scaling, "
        "and the same numbering of the targets."
    )


@rule("data", Certainty.SHOWN, "Use `DataLoader(shuffle=True)`")
def rows_sorted(failure: Failure) -> str | None:
    """The training rows come in the order of their targets, and the model learns on mixed ones."""
    if failure.run.get("batch_bias", 0) < _SORTED or not failure.mends("usual_optimizer"):
        return None
    return (
        "The training rows come in the order of their targets, so each batch undoes the earlier "
        f"ones.{failure.proof('usual_optimizer')} That trial mixed them: use shuffle=True."
    )


@rule("data", Certainty.SHOWN, "Weaken it, and keep each row's target true")
def augmentation_harms(failure: Failure) -> str | None:
    """The model learns without the random draws that the step makes before the circuit."""
    if not failure.mends("no_augmentation"):
        return None
    return (
        f"The step changes its rows with {failure.traced('augmentation')}() before the circuit."
        f"{failure.proof('no_augmentation')} Weaken that, and check that it leaves each row's "
        "target true."
    )


@rule("data", Certainty.SHOWN, "Let both steps call the same code")
def validation_differs(failure: Failure) -> Found | None:
    """The trained weights do well on the validation rows when the training step runs them. With
    batch normalisation or dropout in the model, the stage is that layer's.
    """
    is_noisy = any(e.device_noise or e.output_noise for x in failure.layers for e in x.evidence)
    if not failure.has_good_weights or (is_noisy and not failure.traced("batch_norm")):
        return None
    if failure.run.get("mixes_rows"):
        return None  # The replay's batches have another size.
    if failure.scores.source == "training":
        message = (
            f"Only training rows were scored, under dropout(). Without it, they reach "
            f"{failure.text(failure.run.get('replayed'))}. All is well if evaluation turns it off: "
            "use nn.Dropout, or pass training=self.training and validate."
        )
        return Found(message, stage=failure.traced("dropout"))
    seen = (
        f"Run as in training, the final weights reach {failure.text(failure.run.get('replayed'))} "
        f"on the validation rows, and in your validation {failure.text(failure.scores.model)}."
    )
    if stage := failure.traced("batch_norm"):
        remedy = "Raise BatchNorm's momentum, train for longer, or standardise the data instead."
        return Found(f"{seen} The running statistics lag behind. {remedy}", stage=stage)
    if stage := failure.traced("dropout"):
        remedy = "Dropout may still be on: use nn.Dropout, or pass training=self.training."
        return Found(f"{seen} {remedy}", stage=stage)
    return Found(f"{seen} Look for a scaling or a layer that only one of the two steps applies.")


@rule("data", Certainty.SHOWN, "Check that rows and targets match, and the choice of columns")
def no_signal(failure: Failure) -> Found | str | None:
    """No classical model and no trial predicts the targets well from the inputs."""
    scores = failure.scores
    best, certainty = scores.ceiling, None
    if scores.metric == "loss":
        return None
    if scores.objection:
        if scores.share(max(best, scores.model), 1.0) > PARTLY_SHARE:
            return None
    elif scores.is_reference_low and scores.model > best - 2 * scores.error:
        pass  # There is little signal, and the model has most of it.
    elif scores.is_signal(best):
        # The best of several models on one split can be luck, if nothing else repeats it.
        if scores.within_training is None or scores.within_validation is None:
            return None
        best, certainty = max(scores.within_training, scores.within_validation), Certainty.LIKELY
        trials = (trial.score for trial in failure.run.trials.values())
        if any(map(scores.is_signal, (best, scores.model, *trials))):
            return None
    message = (
        "No classical model predicts the targets well from these inputs either: the best reaches "
        f"{failure.text(best)}{' in cross-validation' if certainty else ''}, and a constant "
        f"{failure.text(scores.constant)}. Check that inputs and targets were shuffled and "
        "reshaped together, and that the columns which you kept say something about the target."
    )
    return Found(message, certainty=certainty)


@rule("data", Certainty.SHOWN, "Standardise the targets")
def targets_too_small(failure: Failure) -> str | None:
    """The targets span under 0.01, and the model's head misses them even on ideal outputs."""
    if not (failure.has_tiny_targets and failure.fails("head_alone")):
        return None
    if failure.blames_loss or failure.mends("usual_optimizer"):
        return None
    least, most = failure.run.get("target_range")
    return (
        f"The targets lie in [{least:.3g}, {most:.3g}], which is finer than the steps of a usual "
        "optimizer. Standardise them, and scale the predictions back afterwards."
    )
