"""Faults in how the weights are updated."""

from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names


@rule("optimizer", Certainty.LIKELY, "Add them, or freeze them", early=True)
def not_trained(report: Record, name: str) -> Found | str | None:
    """Trainable quantum weights are in no optimizer."""
    missing = report.layers[name].unoptimized_parameters
    if not missing:
        return None
    message = (
        f"No optimizer holds {count_of(len(missing), 'trainable quantum tensor')}: "
        f"{list_names(missing)}. Give the optimizer self.parameters() in configure_optimizers, or "
        "call requires_grad_(False) on weights that are meant to stay fixed."
    )
    return message
