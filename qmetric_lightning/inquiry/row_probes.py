"""Whether the traced step keeps its rows apart, and pairs each with its own target."""

from dataclasses import replace

import torch

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.subject import Subject

_GIVEN = "given predictions"
_SAME_LOSS, _SANE = 1e-4, 10
# Of a value's spread over the rows: far more than rounding.
_SAME_VALUE = 1e-2


def ignores_pairing(subject: Subject) -> bool:
    """Whether the loss stays the same when the rows of a batch exchange their predictions."""
    step, real = subject.step, subject.scored.predictions
    if not (step and step.prediction and real is not None):
        raise NotMeasurableError("The predictions were not traced.")
    # Beside predictions that have diverged, the targets would be lost in rounding.
    targets, sane = subject.scored.targets, real.clamp(-_SANE, _SANE)
    if subject.task and subject.task.kind == "regression" and targets.numel() == real.numel():
        sane = targets.reshape_as(real)
    # Smaller values stay in the loss's domain, and differ even if the real ones are all alike.
    varied = sane * (1 - torch.rand(real.shape) / 2)
    rows = replace(subject.scored, columns=subject.scored.columns | {_GIVEN: varied})
    variant = Variant(stand_ins={step.prediction: lambda rows: rows.columns[_GIVEN]})
    rerun = Rerun(replace(subject, training=rows), variant)
    batch = rows[torch.randint(len(rows), (rerun.rows,))]
    given = batch.columns[_GIVEN]
    own, exchanged, halved = (
        rerun.loss(replace(batch, columns=batch.columns | {_GIVEN: each}))
        for each in (given, given.roll(1, 0), given / 2)
    )
    is_mixed = len(batch.targets.unique(dim=0)) > 1
    return is_mixed and bool((own - exchanged).abs() < _SAME_LOSS * (own - halved).abs())


def stage_that_mixes_rows(subject: Subject) -> str | None:
    """Where a row's values first depend on the other rows of its batch, but for BatchNorm."""
    step, rows = subject.step, subject.training
    if not (step and step.prediction) or step.first("roll"):
        return None  # Mixup means to. Its random order is taken out below.
    if subject.circuits.keys() != {layer.layer for layer in step.layers} or not step.layers:
        return None  # A circuit that was not found fills its outputs where the trace cannot see.
    if any(node.name == "batch_norm" and node.arguments[0][1] is None for node in step.nodes):
        return None  # It has no running statistics to take the batch's place.
    rerun = Rerun(subject, Variant(noise=False, batch_statistics=False))
    chosen = torch.randint(len(rows), (2, rerun.rows))
    half = rerun.rows // 2
    chosen[1, :half] = chosen[0, :half]
    with torch.random.fork_rng(devices=[]):  # Both batches get the same draws.
        ours = rerun.values(rows[chosen[0]])
    theirs = rerun.values(rows[chosen[1]])
    ends = [("front", node) for layer in step.layers for node in layer.parents]
    for stage, node in (*ends, ("head", step.prediction)):
        if node in ours and ours[node].shape[:1] == (rerun.rows,) and half:
            one, other = ours[node].double(), theirs[node].double()
            rounding = 1e-5 * one.abs().max()
            if (one - other)[:half].abs().max() > _SAME_VALUE * one.std(0).max() + rounding:
                return stage
    return None
