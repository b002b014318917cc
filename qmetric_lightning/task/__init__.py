"""What a model is meant to predict, how to score it, and what a classical model makes of it."""

from qmetric_lightning.task.classical_reference import Reference, classical_reference
from qmetric_lightning.task.scoring import Task
from qmetric_lightning.task.targets import TargetPointer, batch_fields, find_targets

__all__ = [
    "Reference",
    "TargetPointer",
    "Task",
    "batch_fields",
    "classical_reference",
    "find_targets",
]
