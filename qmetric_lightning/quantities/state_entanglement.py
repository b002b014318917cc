"""EEE and QMI: how entangled the layer's states are."""

from collections.abc import Sequence

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.quantities.estimate import means_over_rows
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot

_KEYS = ("eee", "qmi")
_WORK = 2**30
_MOST_ROWS = 512
# The amplitudes to decompose for all pairs of qubits together, and the fewest rows.
_PAIRWISE_AMPLITUDES, _FEWEST_PAIRWISE_ROWS = 2**20, 4


def _row_work(snapshot: Snapshot) -> int:
    # The reduced state's product and eigenvalues, and LAPACK's own time for a matrix.
    return snapshot.row_work + 2 ** (snapshot.qubits + snapshot.qubits // 2) + 2**11


def _rows(snapshot: Snapshot) -> int:
    return snapshot.affordable_states(min(_WORK // _row_work(snapshot), _MOST_ROWS))


def _cost(snapshot: Snapshot) -> float:
    side = 2 ** (snapshot.qubits // 2)
    return _rows(snapshot) * (snapshot.state_cost + side * (0.6 * 2**snapshot.qubits + 1000))


@quantity("Circuit", Schedule.EPOCHS, *_KEYS, cost=_cost)
def entanglement(snapshot: Snapshot) -> Measurement:
    if snapshot.qubits == 1:
        return Measurement(dict.fromkeys(_KEYS, "A single qubit has nothing to be entangled with."))
    states = snapshot.states(_rows(snapshot))

    def measure(part: slice) -> Sequence[Tensor]:
        return functional.eee_and_qmi(states[part], snapshot.settings.subsystem, snapshot.other)

    estimates = means_over_rows(measure, len(states), snapshot.population)
    return Measurement(dict(zip(_KEYS, estimates, strict=True)))


def _pairwise_rows(snapshot: Snapshot) -> int:
    rows = (_PAIRWISE_AMPLITUDES // snapshot.qubits**2) >> snapshot.qubits
    return min(_rows(snapshot), max(rows, _FEWEST_PAIRWISE_ROWS))


def _pairwise_cost(snapshot: Snapshot) -> float:
    return _pairwise_rows(snapshot) * (
        snapshot.state_cost + 2**snapshot.qubits * snapshot.qubits**2
    )


@quantity("Circuit", Schedule.LAST, cost=_pairwise_cost)
def pairwise_qmi(snapshot: Snapshot) -> Measurement:
    matrix = functional.pairwise_qmi(snapshot.states(_pairwise_rows(snapshot)))
    is_defined = snapshot.qubits > 1 and matrix.isfinite().all()
    return Measurement(details={"pairwise_qmi": matrix.tolist() if is_defined else []})
