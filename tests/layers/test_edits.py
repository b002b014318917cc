import numpy as np
import pytest
import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.layers import edits
from qmetric_lightning.layers.description import LayerCircuit

pytestmark = pytest.mark.slow
X = torch.tensor([[0.3, 1.1], [2.0, -0.4]], dtype=torch.float64)
W = torch.tensor([0.1, 0.7, -1.2, 0.4], dtype=torch.float64)
ENCODING, ANSATZ = zz_feature_map(2), real_amplitudes(2, reps=1)


def layer_of(encoding):
    circuit = encoding.compose(ANSATZ)
    circuit.measure_all()
    inputs, weights = list(encoding.parameters), list(ANSATZ.parameters)
    return LayerCircuit(circuit, inputs, weights, [SparsePauliOp("ZZ")])


LAYER = layer_of(ENCODING)


def run(layer, inputs=X, weights=W):
    return layer.compile_outputs(method="stages")(inputs, weights)


def state(x, weights=W, start=None):
    start = start or Statevector.from_label("00")
    encoded = start.evolve(ENCODING.assign_parameters(x.tolist()))
    return encoded.evolve(ANSATZ.assign_parameters(weights.tolist()))


def measure(found, label="ZZ"):
    return pytest.approx(found.expectation_value(SparsePauliOp(label)).real)


def test_scaled_inputs_are_the_circuit_on_scaled_rows():
    scale, shift = edits.rescaling(X, 0, 0.5)
    scaled = torch.tensor([[0, 0.5], [0.5, 0]]).double()
    assert torch.allclose(run(edits.with_scaled_inputs(LAYER, scale, shift)), run(LAYER, scaled))


def test_an_outlier_does_not_squeeze_the_other_rows():
    column = torch.cat([torch.linspace(0, 1, 99), torch.tensor([-9999.0])])[:, None]
    assert edits.rescaling(column, 0, 1)[0] == pytest.approx(1.1, abs=0.05)


def test_angle_encoding_keeps_the_ansatz():
    qubits = [np.array([np.cos(x / 2), np.sin(x / 2)]) for x in X[0].tolist()]
    expected = Statevector(np.kron(*qubits[::-1])).evolve(ANSATZ.assign_parameters(W.tolist()))
    assert run(edits.with_angle_encoding(LAYER))[0, 0] == measure(expected)


def test_amplitude_encoding_can_be_replaced_and_deepened():
    layer, rows = layer_of(raw_feature_vector(4)), torch.cat([X, X], dim=1)
    assert run(edits.with_angle_encoding(layer), rows).shape == (2, 1)
    deeper = edits.with_more_depth(layer)
    weights = torch.cat([W, torch.zeros(len(deeper.weight_params) - 4)])
    assert torch.allclose(run(deeper, rows, weights), run(layer, rows))


def test_each_upload_has_weights_of_its_own():
    twice = edits.with_reuploading(LAYER, 2)
    weights = edits.padded_weights(twice, W, torch.Generator().manual_seed(0))
    assert run(twice, X, weights)[0, 0] == measure(state(X[0], weights[4:], state(X[0])))


def test_local_readouts_come_by_basis_and_qubit():
    found = run(edits.with_local_readouts(LAYER, "XZ"))[0].tolist()
    assert found == [measure(state(X[0]), label) for label in ("IX", "XI", "IZ", "ZI")]


def test_the_encoding_alone_ignores_the_weights():
    alone = edits.encoding_only(LAYER)
    assert torch.allclose(run(alone), run(alone, X, 2 * W))
