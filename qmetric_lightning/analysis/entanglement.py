"""EEE and QMI of simulated states, or the reason why they have none."""

import math
from collections.abc import Sequence

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.errors import NotMeasurableError

SINGLE_QUBIT = "A single qubit has nothing to be entangled with."


def measure_entanglement(
    states: Tensor, subsystem: Sequence[int] | None = None, other: Sequence[int] | None = None
) -> dict[str, float]:
    """The values of "eee" and "qmi", averaged over states of shape (rows, 2**qubits).

    `subsystem` and `other` are as for `functional.qmi`. To check them before there are states,
    call `functional.entanglement.split_qubits`.
    """
    if states.shape[-1] == 2:
        raise NotMeasurableError(SINGLE_QUBIT)
    entropy, information = map(float, functional.eee_and_qmi(states, subsystem, other))
    if math.isnan(entropy):
        raise NotMeasurableError("The circuit's inputs or weights are missing or not finite.")
    return {"eee": entropy, "qmi": information}
