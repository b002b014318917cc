import math

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import efficient_su2, real_amplitudes

from qmetric_lightning import fisher_spectrum, functional
from qmetric_lightning.errors import MemoryBudgetError, NotMeasurableError


def test_the_matrix_matches_pennylanes():
    qml = pytest.importorskip("pennylane")

    @qml.qnode(qml.device("default.qubit", wires=3))
    def state(angles):
        for depth, (y, z) in enumerate(angles.reshape(2, 2, 3)):
            for pair in [[1, 2], [0, 1]] if depth else []:
                qml.CNOT(pair)
            for wire in range(3):
                qml.RY(y[wire], wire)
                qml.RZ(z[wire], wire)
        return qml.state()

    values = np.random.default_rng(0).uniform(0, math.tau, 12)
    expected = 4 * qml.adjoint_metric_tensor(state)(qml.numpy.array(values))
    ours = fisher_spectrum(efficient_su2(3, reps=1), values)
    np.testing.assert_allclose(ours.matrix, expected, atol=1e-8)
    np.testing.assert_allclose(ours.eigenvalues, np.linalg.eigvalsh(expected)[::-1], atol=1e-8)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_a_deep_circuits_rank_is_the_dimension_of_its_states(n):
    assert fisher_spectrum(efficient_su2(n, reps=9)).rank == 2 * 2**n - 2
    real = fisher_spectrum(real_amplitudes(n, reps=9))
    assert (real.rank, real.redundant) == (2**n - 1, 10 * n - 2**n + 1)


def test_shared_scaled_and_idle_parameters():
    a, b, c = map(Parameter, "abc")
    circuit = QuantumCircuit(1)
    circuit.rz(c, 0)
    circuit.ry(30 * a + b**2, 0)
    circuit.ry(a, 0)
    spectrum = fisher_spectrum(circuit, [0.1, 2.0, 0.3])
    slopes = np.array([31, 4, 0])
    np.testing.assert_allclose(spectrum.matrix, np.outer(slopes, slopes), rtol=1e-7, atol=1e-8)
    assert spectrum.redundant == 2
    assert fisher_spectrum(circuit, parameters=[c]).rank == 0
    assert fisher_spectrum(circuit, parameters=[c, a]).parameters == ["c", "a"]


def test_bad_arguments():
    circuit = real_amplitudes(2, reps=1)
    with pytest.raises(NotMeasurableError, match="no free parameters"):
        fisher_spectrum(QuantumCircuit(1))
    with pytest.raises(ValueError, match="4 parameters"):
        fisher_spectrum(circuit, [0.1])
    with pytest.raises(ValueError, match="parameters of the circuit"):
        fisher_spectrum(circuit, parameters=[Parameter("other")])
    with pytest.raises(NotMeasurableError, match="no derivative"):
        fisher_spectrum(circuit, [math.nan] * 4)
    with pytest.raises(MemoryBudgetError, match="30 qubits"):
        fisher_spectrum(real_amplitudes(30))
    with pytest.raises(ValueError, match="derivatives"):
        functional.quantum_fisher_information([1, 0], torch.zeros(3, 4))
