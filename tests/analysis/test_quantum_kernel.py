from functools import partial

import numpy as np
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_machine_learning.kernels import (
    FidelityStatevectorKernel,
    TrainableFidelityStatevectorKernel,
)
from scipy.linalg import sqrtm
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from qmetric_lightning import quantum_kernel
from qmetric_lightning.errors import MemoryBudgetError

ROWS = np.random.default_rng(0).uniform(0, 2, (140, 3))
ZZ = zz_feature_map(3)


def product_encoding(n):
    circuit = QuantumCircuit(n)
    for qubit, angle in enumerate(ParameterVector("θ", n)):
        circuit.ry(angle, qubit)
    return circuit


@pytest.mark.slow
def test_it_is_qiskits_kernel():
    peer = FidelityStatevectorKernel(feature_map=ZZ)
    np.testing.assert_allclose(quantum_kernel(ZZ, ROWS), peer.evaluate(ROWS), atol=1e-12)
    for x, y in ((ROWS[:2], ROWS[5:9]), (ROWS[0], ROWS[5:9])):
        np.testing.assert_allclose(quantum_kernel(peer, x, y), peer.evaluate(x, y), atol=1e-12)


@pytest.mark.slow
def test_a_trainable_kernel_is_taken_at_its_weights():
    ansatz, weights = real_amplitudes(3, reps=1), np.arange(6.0)
    circuit, trained = ansatz.compose(ZZ), list(ansatz.parameters)
    peer = TrainableFidelityStatevectorKernel(feature_map=circuit, training_parameters=trained)
    with pytest.raises(ValueError, match="weights="):
        quantum_kernel(peer, ROWS[:4])
    peer.assign_training_parameters(weights)
    for ours in (
        quantum_kernel(peer, ROWS[:4]),
        quantum_kernel(circuit, ROWS[:4], weights=weights),
    ):
        np.testing.assert_allclose(ours, peer.evaluate(ROWS[:4]), atol=1e-12)


def test_the_reference_alignments():
    kernel = quantum_kernel(product_encoding(1), [0, 1, 2, 3])
    assert kernel.alignment([1, 1, -1, -1]) == pytest.approx(0.388041, abs=1e-6)
    assert kernel.alignment(["a", "a", "a", "b"]) == pytest.approx(0.491906, abs=1e-6)
    assert kernel.alignment([1, 1, 1, 0], balanced=True) == pytest.approx(0.274610, abs=1e-6)
    with pytest.raises(ValueError, match="classes"):
        kernel.alignment([0.1, 0.2, 0.3, 0.4])


def test_a_product_encoding_concentrates_as_theory_says():
    rows = np.random.default_rng(0).uniform(0, 2 * np.pi, (600, 4))
    expected = 2**-4, (3 / 8) ** 4 - 4**-4
    assert quantum_kernel(product_encoding(4), rows).concentration == pytest.approx(expected, 0.02)


def test_the_geometric_difference():
    kernel, classical = quantum_kernel(ZZ, ROWS[:12]), rbf_kernel(ROWS[:12], gamma=1)
    root = sqrtm(np.asarray(kernel))
    expected = np.linalg.norm(root @ np.linalg.inv(classical) @ root, 2) ** 0.5
    assert kernel.geometric_difference(classical) == pytest.approx(expected)
    assert kernel.geometric_difference(ROWS[:12] @ ROWS[:12].T) == np.inf
    singular = quantum_kernel(product_encoding(1), ROWS[:12, :1])
    assert singular.geometric_difference(singular) == pytest.approx(1)


@pytest.mark.slow
def test_it_is_a_matrix_to_numpy_torch_and_scikit_learn():
    rows, labels = ROWS[:30], ROWS[:30, 0] > 1
    kernel = quantum_kernel(ZZ, rows)
    assert {type(kernel @ kernel), type(2 * kernel), type(kernel[:2])} == {np.ndarray}
    assert kernel.max() == pytest.approx(torch.as_tensor(kernel)[0, 0].item())
    assert str(kernel.diagonal()).startswith("[1.")
    expected = cross_val_score(SVC(kernel="precomputed"), np.array(kernel), labels, cv=2)
    for model, x in (
        (SVC(kernel="precomputed"), kernel),
        (SVC(kernel=partial(quantum_kernel, ZZ)), rows),
    ):
        np.testing.assert_allclose(cross_val_score(model, x, labels, cv=2), expected)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="rows of 3 values"):
        quantum_kernel(ZZ, ROWS[:, :2])
    with pytest.raises(ValueError, match="1 not finite"):
        quantum_kernel(ZZ, [[0, 1, np.nan]])
    with pytest.raises(MemoryBudgetError):
        quantum_kernel(product_encoding(40), np.zeros((2, 40)))
