import itertools

import numpy as np
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import (
    efficient_su2,
    pauli_feature_map,
    real_amplitudes,
    z_feature_map,
    zz_feature_map,
)
from qiskit.quantum_info import Operator, SparsePauliOp

from qmetric_lightning import LayerCircuit
from qmetric_lightning.experiments.ablation.classical_layers import (
    fourier_surrogate,
    matched_network,
)
from qmetric_lightning.layers.edits import without_entanglement
from qmetric_lightning.quantities.frequencies import AllowedFrequencies


def layer_of(encoding, ansatz, readout=None):
    readout = readout or [SparsePauliOp("Z" * encoding.num_qubits)]
    return LayerCircuit(encoding.compose(ansatz), encoding.parameters, ansatz.parameters, readout)


def assert_same_gate(circuit, expected):
    names = sorted({p.name for each in (circuit, expected) for p in each.parameters})
    values = dict(zip(names, np.random.default_rng(0).normal(size=len(names)), strict=True))
    first, second = (
        Operator(each.assign_parameters({p: values[p.name] for p in each.parameters}))
        for each in (circuit, expected)
    )
    assert first.equiv(second)


@pytest.mark.parametrize("paulis", [["z", "zz"], ["z", "zz", "zzz"], ["z", "xy"]])
@pytest.mark.parametrize(("ansatz", "qubits"), [(real_amplitudes, 3), (efficient_su2, 3)])
def test_a_feature_maps_products_go_with_its_entangling_gates(paulis, ansatz, qubits):
    layer = layer_of(pauli_feature_map(qubits, paulis=paulis), ansatz(qubits))
    expected = z_feature_map(qubits).compose(ansatz(qubits, entanglement=[]))
    assert_same_gate(without_entanglement(layer).circuit, expected)


def test_trained_gates_on_two_qubits_go_and_a_swap_stays():
    w, circuit, expected = ParameterVector("w", 5), QuantumCircuit(3), QuantumCircuit(3)
    circuit.rzz(w[0], 0, 1)
    circuit.cry(w[1], 1, 2)
    circuit.ccx(0, 1, 2)
    circuit.cx(0, 1)
    for each in (circuit, expected):
        each.ry(w[2], 0)
        each.rz(w[3], 1)
    circuit.cx(0, 1)
    for each in (circuit, expected):
        each.swap(0, 2)
    assert_same_gate(without_entanglement(LayerCircuit(circuit, [], w[:4], [])).circuit, expected)


@pytest.mark.parametrize(
    ("width", "columns", "reps", "size"),
    [(3, 1, 3, 11), (4, 4, 1, 8), (10, 10, 1, 20), (4, 2, 9, 37)],
)
def test_the_classical_layer_matches_the_circuit_and_uses_every_input(width, columns, reps, size):
    projector = SparsePauliOp(["I" * width, "Z" * width], [0.5, 0.5])
    layer = layer_of(z_feature_map(width), real_amplitudes(width, reps=reps), [projector] * columns)
    torch.manual_seed(0)
    inputs = (100 + 50 * torch.randn(64, width)).requires_grad_()
    network, weights = matched_network(
        layer, inputs.detach(), torch.Size([columns]), len(layer.weight_params)
    )
    outputs = network(inputs, weights.requires_grad_())
    outputs.sum().backward()
    assert (len(weights), outputs.shape) == (size, (64, columns))
    assert weights.grad.all() & inputs.grad.any(0).all() & (outputs.std(0) > 0).all()
    extremes = network(inputs, 100 * weights)
    assert 0 < extremes.min() <= extremes.max() < 1


@pytest.mark.slow
def test_the_surrogate_can_be_the_circuit_itself():
    layer = layer_of(zz_feature_map(2, reps=1), real_amplitudes(2))
    torch.manual_seed(0)
    inputs, angles = 3 * torch.rand(300, 2).double(), torch.randn(8).double()
    surrogate, start, is_sampled = fourier_surrogate(
        layer, AllowedFrequencies(layer, angles), torch.Size([1]), 0
    )
    waves = torch.func.jacfwd(lambda weights: surrogate(inputs, weights)[:, 0])(0 * start.double())
    exact = layer.compile_outputs()(inputs, angles)
    fitted = torch.linalg.lstsq(waves[:200], exact[:200], driver="gelsd").solution[:, 0]
    assert not is_sampled
    torch.testing.assert_close(surrogate(inputs, fitted), exact, atol=1e-5, rtol=0)


def test_the_lowest_frequencies_of_a_wide_circuit_are_each_input_and_each_pair():
    layer = layer_of(z_feature_map(12, reps=1), QuantumCircuit(12))
    lowest = AllowedFrequencies(layer, []).lowest_vectors(144)
    unit = 2 * torch.eye(12).double()
    pairs = [a + sign * b for a, b in itertools.combinations(unit, 2) for sign in (1, -1)]
    assert sorted(lowest.tolist()) == sorted(torch.stack([*unit, *pairs]).tolist())
