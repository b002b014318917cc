"""The one-call measurements give a PennyLane circuit the values of the same one in Qiskit."""

import numpy as np
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning import (
    accelerate,
    entangling_capability,
    expressibility_kl,
    fisher_spectrum,
    inspect_circuit,
    plateau_scan,
)

qml = pytest.importorskip("pennylane")
pytestmark = pytest.mark.slow


def template(inputs, weights):
    wires = range(len(weights))
    for wire in wires:
        qml.RX(inputs[..., wire], wire)
        qml.RY(weights[wire], wire)
    for wire in wires[:-1]:
        qml.CNOT([wire, wire + 1])


def measured(inputs, weights):
    template(inputs, weights)
    return qml.expval(qml.Z(len(weights) - 1))


def in_qiskit(width):
    circuit = QuantumCircuit(width)
    inputs, weights = ParameterVector("inputs", width), ParameterVector("weights", width)
    for qubit in range(width):
        circuit.rx(inputs[qubit], qubit)
        circuit.ry(weights[qubit], qubit)
    for qubit in range(width - 1):
        circuit.cx(qubit, qubit + 1)
    return circuit


def qnode(width):
    return qml.QNode(measured, qml.device("default.qubit", wires=width))


FORMS = {
    "function": lambda: (template, ([0.0] * 3, np.zeros(3))),
    "qnode": lambda: (qnode(3), (torch.zeros(3, 3), qml.numpy.zeros(3))),
    "accelerated": lambda: (accelerate(qnode(3)), (torch.zeros(3), torch.zeros(3))),
    "torch layer": lambda: (qml.qnn.TorchLayer(qnode(3), {"weights": 3}), torch.zeros(3)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_measured_as_the_qiskit_circuit(form):
    (source, example), circuit, few = FORMS[form](), in_qiskit(3), {"pairs": 50, "draws": 20}
    theirs = inspect_circuit(circuit, **few).metrics
    assert inspect_circuit(source, example=example, **few).metrics == pytest.approx(theirs, 1e-4)
    for measure in (expressibility_kl, entangling_capability):
        assert measure(source, example=example).value == pytest.approx(measure(circuit).value, 1e-4)
    theirs = fisher_spectrum(circuit, parameters=circuit.parameters[3:]).matrix
    torch.testing.assert_close(fisher_spectrum(source, example=example).matrix, theirs)


def test_a_scan_takes_the_qnodes_own_observable():
    ours = plateau_scan(qnode, [2, 3], example=lambda n: (np.zeros(n), np.zeros(n)), draws=50)
    theirs = plateau_scan(in_qiskit, [2, 3], lambda n: SparsePauliOp("Z" + "I" * (n - 1)), draws=50)
    assert ours.variances == pytest.approx(theirs.variances, 1e-4)


@pytest.mark.parametrize("form", ["qnode", "torch layer"])
def test_a_missing_example_is_asked_for(form):
    with pytest.raises(TypeError, match="example="):
        inspect_circuit(FORMS[form]()[0])
