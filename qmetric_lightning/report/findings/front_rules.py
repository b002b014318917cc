"""Faults in the classical layers before the circuit."""

from qmetric_lightning.report.findings.rule import Certainty, Found, rule
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import count_of, list_names


@rule(
    "front",
    Certainty.LIKELY,
    "Build the QNN with `input_gradients=True`",
    early=True,
    despite_learning=True,
)
def gradient_blocked(report: Record, name: str) -> Found | str | None:
    """The circuit passes no gradient to the trainable parameters before it."""
    blocked = report.layers[name].blocked_parameters
    if not blocked:
        return None
    message = (
        f"The circuit passes no gradient to its input, which leaves "
        f"{count_of(len(blocked), 'trainable tensor')} before it untrained: {list_names(blocked)}. "
        "Build the QNN with input_gradients=True, or freeze them if that is meant."
    )
    return message
