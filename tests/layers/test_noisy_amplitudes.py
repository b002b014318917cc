"""Noise after an amplitude encoding, against Aer and `default.mixed`."""

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import noise
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.neural_networks import SamplerQNN

from qmetric_lightning import accelerate
from qmetric_lightning.errors import UnsupportedCircuitError
from tests.layers.noise_references import (
    aer_state,
    assert_matches,
    depolarizing,
    layer_of,
)

pytestmark = pytest.mark.slow


def sparing_cx():
    model, relaxation = noise.NoiseModel(), noise.thermal_relaxation_error(50, 30, 3, 0.1)
    model.add_all_qubit_quantum_error(relaxation.expand(noise.depolarizing_error(0.1, 1)), "rxx")
    model.add_all_qubit_quantum_error(noise.depolarizing_error(0.05, 2), "cp")
    return model


def roles_and_ansatz(encoded):
    encoding, ansatz = raw_feature_vector(2 ** len(encoded)), QuantumCircuit(4)
    w = ParameterVector("w", 4)
    for qubit, angle in enumerate(w):
        ansatz.rxx(angle, qubit, (qubit + 1) % 4)
        ansatz.cp(angle + 0.3, qubit, (qubit + 2) % 4)
    circuit = QuantumCircuit(4).compose(encoding, encoded).compose(ansatz)
    return (circuit, list(encoding.parameters), list(w)), ansatz


@pytest.mark.parametrize("is_sampler", [False, True])
@pytest.mark.parametrize("encoded", [[2], [3, 0], [1, 3, 0, 2]])
def test_errors_on_the_later_gates(encoded, is_sampler):
    (roles, ansatz), model = roles_and_ansatz(encoded), sparing_cx()
    observable = SparsePauliOp(["ZZZZ", "YXIY", "IXZI"], [1, 0.5, -2])
    options = {"kind": SamplerQNN} if is_sampler else {"observables": observable}
    layer = accelerate(layer_of(roles, input_gradients=True, **options), noise=model)

    def reference(values):
        amplitudes, circuit = np.array([values[each] for each in roles[1]]), QuantumCircuit(4)
        circuit.prepare_state(amplitudes, encoded, normalize=True)
        circuit = circuit.decompose(reps=6).compose(ansatz)
        state = aer_state(circuit, values, model, range(4))
        return state.probabilities() if is_sampler else [state.expectation_value(observable)]

    x = torch.tensor(np.random.default_rng(0).normal(size=(5, len(roles[1]))), requires_grad=True)
    assert_matches(layer, roles, reference, x[0].detach())
    together, alone = layer(x), torch.stack([layer(row) for row in x])
    slopes = (torch.autograd.grad(y.square().sum(), [x, layer.weight]) for y in (together, alone))
    torch.testing.assert_close(*slopes)


def test_shots_scatter_around_the_exact_outputs():
    roles, model = roles_and_ansatz([0, 1])[0], sparing_cx()
    x = torch.tensor([[1.0, 0, -2, 0.5]])
    exact, drawn = (accelerate(layer_of(roles), model, shots=n, seed=0) for n in (None, 10**6))
    results = [
        (y := each(x), *torch.autograd.grad(y.sum(), each.weight)) for each in (exact, drawn)
    ]
    torch.testing.assert_close(*results, atol=0.01, rtol=0)
    assert results[0][0] != results[1][0]


def test_errors_on_the_preparation_are_not_left_out():
    roles, _ = roles_and_ansatz([0, 1])
    with pytest.raises(UnsupportedCircuitError, match="other gates for each row"):
        accelerate(layer_of(roles), noise=depolarizing())
    with pytest.raises(UnsupportedCircuitError, match="not trajectories"):
        accelerate(layer_of(roles), noise=sparing_cx(), trajectories=4)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("is_inserted", [False, True])
def test_pennylanes_channels(normalize, is_inserted):
    qml = pytest.importorskip("pennylane")

    @qml.qnode(qml.device("default.mixed", wires=3))
    def circuit(inputs, weights):
        qml.AmplitudeEmbedding(inputs, wires=[2, 0], normalize=normalize)
        qml.AmplitudeDamping(0.2, wires=2)
        qml.StronglyEntanglingLayers(weights, wires=range(3))
        return [qml.expval(qml.Z(0)), qml.expval(qml.X(1) @ qml.Y(2))]

    if is_inserted:
        circuit = qml.noise.insert(circuit, qml.DepolarizingChannel, 0.05)
    stock = qml.qnn.TorchLayer(circuit, {"weights": (1, 3, 3)}).double()
    x = torch.tensor([[0.5, -0.5, 0.1, 0.7], [0.6, 0, 0, 0.8]], dtype=torch.float64)
    real, ours = torch.stack([stock(row) for row in x]), accelerate(stock, method="density")(x)
    torch.testing.assert_close(ours, real, atol=1e-6, rtol=0)
    slopes = (torch.autograd.grad(y.square().sum(), stock.weights) for y in (ours, real))
    torch.testing.assert_close(*slopes, atol=1e-6, rtol=0)
