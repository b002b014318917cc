"""Faults in how the inputs become a state."""

from qmetric_lightning.report.findings.rule import Certainty, Found, latest_evidence, rule
from qmetric_lightning.report.record import Record

# The case study learns well at one turn. From two on, most inputs share their angle with
# others that are far away.
WRAPPING_TURNS = 2.0


@rule("encoding", Certainty.LIKELY, "Scale the inputs to the range in the message", early=True)
def encoding_wraps(report: Record, name: str) -> Found | str | None:
    """An angle covers 2 turns or more on the central 90% of the inputs."""
    evidence = latest_evidence(report, name)
    if not (evidence.central_angle_span or 0.0) >= WRAPPING_TURNS:
        return None
    inputs = "The inputs"
    if evidence.input_range:
        inputs = "Inputs from {:.3g} to {:.3g}".format(*evidence.input_range)
    message = (
        f"{inputs} turn an encoding angle {evidence.angle_span or 0.0:.1f} times round the circle "
        f"({evidence.central_angle_span:.1f} without outliers), so distant inputs get the same "
        "state and close ones do not. "
    )
    if evidence.suggested_input_range is None:
        message += "Scale the inputs down until each angle stays within one turn."
    else:
        low, high = evidence.suggested_input_range
        message += (
            f"Scale each input of the circuit to [{low:g}, {high:g}]: use MinMaxScaler(({low:g}, "
            f"{high:g})) on the data, or {high:g} * torch.sigmoid(x) after a classical layer."
        )
    return message
