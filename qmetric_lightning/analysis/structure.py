"""QLR and QVC, which need no simulation and so work at any width."""

from qiskit import QuantumCircuit

from qmetric_lightning import functional
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.simulator import flatten, logical_qubits


def measure_structure(circuit: QuantumCircuit, n_trainable: int) -> dict[str, float]:
    """The values of "qlr" and "qvc", on the circuit flattened to standard gates.

    A transpiled circuit counts the gates that it really has, and the user's qubits only.
    """
    flat = flatten(circuit)
    widths = [len(gate.qubits) for gate in flat.data]
    if not widths:
        raise NotMeasurableError("The circuit has no gates.")
    return {
        "qlr": float(functional.qlr(widths)),
        "qvc": float(functional.qvc(n_trainable, len(logical_qubits(circuit)), flat.depth())),
    }
