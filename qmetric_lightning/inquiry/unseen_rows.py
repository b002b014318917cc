"""Validation rows that the model never met, because it has no `validation_step`."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.rows import STEP, Rows, field_key, input_key, output_key, read_rows
from qmetric_lightning.inquiry.signal import signal_rows
from qmetric_lightning.inquiry.subject import Subject


def validate_by_replay(subject: Subject, fields: Mapping[str, Tensor]) -> Rows:
    """The rows in a batch's `fields`, with what the traced step makes of them at the end."""
    step = subject.step
    if not (step and step.prediction and step.target):
        raise NotMeasurableError("The predictions were not traced.")
    if step.sampling or step.augmentation or any(map(step.runs_again, step.layers)):
        raise NotMeasurableError("The training step is no picture of an evaluation.")
    columns = {field_key(path): field for path, field in fields.items()}
    columns[STEP] = torch.zeros(len(next(iter(fields.values()))))
    rows = signal_rows(read_rows(columns, step.target_field, step), subject.circuits)
    rerun = Rerun(subject, Variant(weights="final", batch_statistics=False))
    ends = {input_key(str(n.layer)): n.parents[0] for n in step.layers}
    ends |= {output_key(str(n.layer)): n for n in step.layers}
    found = rerun.gather(rows, [step.prediction, step.target, *ends.values()])
    columns = rows.columns | {key: found[node] for key, node in ends.items()}
    return replace(
        rows, columns=columns, predictions=found[step.prediction], targets=found[step.target]
    )
