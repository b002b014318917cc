"""Holds an autoencoder against PCA, since ideal outputs under its own decoder share its faults."""

import math

import torch

from qmetric_lightning.inquiry.operation_trace import ancestry, descendants
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.signal import signal_rows
from qmetric_lightning.inquiry.step_roles import ERRORS
from qmetric_lightning.inquiry.subject import Subject
from qmetric_lightning.report.outcome import NEAR_PERFECT_SHARE
from qmetric_lightning.task.scoring import as_table

# With fewer rows for each, principal components fit noise.
_ROWS_FOR_EACH = 10


def rebuilding_clue(subject: Subject) -> dict[str, float] | None:
    """The shares of the inputs' variance that the model and PCA rebuild, if it falls far short."""
    step = subject.step
    assert step is not None
    after = descendants(step.layers, step.nodes)
    errors = (n.parents[:2] for n in step.nodes if ERRORS.fullmatch(n.name) and n.parents[1:])
    pairs = [(a, b) for pair in errors for a, b in (pair, pair[::-1]) if a.shape == b.shape]
    pairs = [(a, b) for a, b in pairs if a in after and b in step.fields and b in ancestry([a])]
    if not pairs or "logits" in "".join(step.loss_operations):
        return None
    rows = signal_rows(subject.training, subject.circuits)
    found = Rerun(subject, Variant(weights="final", batch_statistics=False)).gather(
        rows, [*pairs[0]]
    )
    rebuilt, inputs = (as_table(found[node]) for node in pairs[0])
    passed = (node for node in ancestry(pairs[0][:1]) if node.shape[:1] == (step.rows,))
    width = min(math.prod(node.shape[1:]) for node in passed if not node.is_parameter)
    variances = torch.linalg.svdvals(inputs - inputs.mean(0)).square()
    model = 1 - float((rebuilt - inputs).square().sum() / variances.sum())
    best = float(variances[:width].sum() / variances.sum())
    is_missed = len(rows) >= _ROWS_FOR_EACH * width and model < NEAR_PERFECT_SHARE * best
    return {"model": model, "pca": best, "width": width} if is_missed else None
