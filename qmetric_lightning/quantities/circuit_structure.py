"""QLR, QVC and the circuit's drawing, which need no simulation and so work at any width.

A transpiled circuit counts the gates that it really has, and the user's qubits only.
"""

from contextlib import suppress

from qiskit import QuantumCircuit

from qmetric_lightning import functional
from qmetric_lightning.errors import NO_PARAMETERS, NotMeasurableError
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.simulator import flatten

_NO_GATES = "The circuit has no gates."
# Qiskit's text drawer takes about a second for this many gates, and nobody reads more.
_MOST_DRAWN_GATES = 1000


# Not `ONCE`, since layers that share a circuit may name its parameters differently.
@quantity("Circuit", Schedule.FIRST_AND_LAST)
def drawing(snapshot: Snapshot) -> Measurement:
    circuit = snapshot.circuit.circuit
    names = tuple(parameter.name for parameter in circuit.parameters)
    text = snapshot.once(("drawing", names), lambda: _draw(circuit, snapshot))
    return Measurement(details={"qubits": snapshot.qubits, "drawing": text})


def _draw(circuit: QuantumCircuit, snapshot: Snapshot) -> str | None:
    # A transpiled circuit has a wire for every qubit of the device.
    idle_wires = circuit.num_qubits == snapshot.qubits
    with suppress(NotMeasurableError):
        flat = snapshot.flat
        circuit = flat if set(flat.parameters) <= set(circuit.parameters) else flatten(circuit)
    if circuit.size() > _MOST_DRAWN_GATES:
        return None
    return circuit.draw("text", fold=-1, idle_wires=idle_wires).single_string()


@quantity("Circuit", Schedule.ONCE, "qlr")
def locality(snapshot: Snapshot) -> Measurement:
    widths = [len(gate.qubits) for gate in snapshot.flat.data]
    return Measurement({"qlr": Estimate(float(functional.qlr(widths))) if widths else _NO_GATES})


# Twice, because fine-tuning freezes and thaws weights.
@quantity("Circuit", Schedule.FIRST_AND_LAST, "qvc")
def volume(snapshot: Snapshot) -> Measurement:
    depth = snapshot.flat.depth()
    if not depth or snapshot.trainable is None:
        return Measurement({"qvc": NO_PARAMETERS if depth else _NO_GATES})
    value = functional.qvc(snapshot.trainable, snapshot.qubits, depth)
    return Measurement({"qvc": Estimate(float(value))})
