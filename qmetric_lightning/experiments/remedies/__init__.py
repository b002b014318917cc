"""General remedies for each stage of a hybrid model, fitted to the one at hand."""

from qmetric_lightning.experiments.remedies import circuit, device, front, head, loss, optimizer
from qmetric_lightning.experiments.remedies.all_layers import across_layers
from qmetric_lightning.experiments.remedies.anatomy import Anatomy
from qmetric_lightning.experiments.remedies.change import Change

__all__ = ["Anatomy", "Change", "propose"]


def propose(anatomy: Anatomy, skipped: list[str] | None = None) -> list[Change]:
    """Every change that applies to the model, in the order in which several are made.

    A model of unforeseen shape loses only the remedies that do not fit it, which `skipped` names.
    """
    changes: list[Change] = []
    for stage in (circuit, front, head, loss, optimizer, device):
        try:
            changes.extend(stage.changes(anatomy))
        except Exception as error:
            if skipped is None:
                raise
            name = stage.__name__.rpartition(".")[2]
            skipped.append(f"Some remedies for the {name} do not fit this module: {error!r}.")
    return across_layers(anatomy, changes)
