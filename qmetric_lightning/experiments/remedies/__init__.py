"""General remedies for each stage of a hybrid model, fitted to the one at hand."""

from qmetric_lightning.experiments.remedies import circuit, device, front, head, loss, optimizer
from qmetric_lightning.experiments.remedies.anatomy import Anatomy
from qmetric_lightning.experiments.remedies.change import Change

__all__ = ["Anatomy", "Change", "propose"]


def propose(anatomy: Anatomy) -> list[Change]:
    """Every change that applies to the model, in the order in which several are made."""
    return [
        change
        for stage in (circuit, device, front, head, loss, optimizer, device)
        for change in stage.changes(anatomy)
    ]
