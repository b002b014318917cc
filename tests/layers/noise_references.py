"""Noise models, layers, and what Aer gives for them."""

import numpy as np
import torch
from qiskit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import Kraus, random_quantum_channel
from qiskit_aer import AerSimulator, noise
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN

ENCODING, ANSATZ = zz_feature_map(3, reps=1), real_amplitudes(3, reps=1)
CASE = ENCODING.compose(ANSATZ), list(ENCODING.parameters), list(ANSATZ.parameters)
X = torch.tensor([[0.1, 0.7, 0.4], [2.0, 0.3, 1.1]])


def layer_of(roles=CASE, kind=EstimatorQNN, **options):
    circuit, inputs, weights = roles
    network = kind(circuit=circuit, input_params=inputs, weight_params=weights, **options)
    return TorchConnector(network, np.linspace(0.3, 2.5, len(weights)))


def depolarizing(one=0.001, two=0.01):
    model = noise.NoiseModel()
    model.add_all_qubit_quantum_error(noise.depolarizing_error(one, 1), ["h", "p", "ry", "rz"])
    model.add_all_qubit_quantum_error(noise.depolarizing_error(two, 2), "cx")
    return model


def random_model(seed, names):
    """Pauli, Kraus, coherent, reset and thermal errors, some on particular qubits."""
    rng, model = np.random.default_rng(seed), noise.NoiseModel()

    def error(width):
        channel = Kraus(random_quantum_channel(2**width, rank=2, seed=rng)).data
        kraus = noise.kraus_error([0.9**0.5 * np.eye(2**width), *(0.1**0.5 * k for k in channel)])
        if width > 1:
            return [kraus, noise.depolarizing_error(0.1, width), error(1).expand(error(width - 1))][
                rng.integers(3)
            ]
        turn = np.array([[np.cos(0.1), -np.sin(0.1)], [np.sin(0.1), np.cos(0.1)]])
        return [
            kraus,
            noise.pauli_error([("X", 0.03), ("Y", 0.05), ("I", 0.92)]),
            noise.thermal_relaxation_error(50, rng.choice([30, 80]), 3, 0.1),
            noise.coherent_unitary_error(turn).compose(noise.reset_error(0.02, 0.01)),
        ][rng.integers(4)]

    for name, width in names.items():
        model.add_all_qubit_quantum_error(error(width), name, warnings=False)
        model.add_quantum_error(
            error(width), name, rng.permutation(3)[:width].tolist(), warnings=False
        )
    return model


def aer_state(circuit: QuantumCircuit, values, model, qubits):
    job = circuit.assign_parameters(values, strict=False)
    job.save_density_matrix(qubits)
    result = AerSimulator(method="density_matrix", noise_model=model).run(job).result()
    return result.data()["density_matrix"]


def assert_matches(layer, roles, reference, x):
    """Outputs, and gradients along a random direction, against `reference(values)`."""
    x, size = x.double().requires_grad_(), len(roles[1])
    outputs = layer.double()(x)
    point = torch.cat([x, layer.weight]).detach().numpy()
    direction = np.random.default_rng(0).normal(size=len(point))

    def at(step):
        return np.real(
            reference(dict(zip(roles[1] + roles[2], point + step * direction, strict=True)))
        )

    np.testing.assert_allclose(outputs.detach(), at(0), atol=1e-7)
    mix = np.linspace(1, 2, len(outputs))
    by_x, by_w = torch.autograd.grad(
        outputs @ torch.tensor(mix), [x, layer.weight], materialize_grads=True
    )
    ours = by_x.numpy() @ direction[:size] + by_w.numpy() @ direction[size:]
    np.testing.assert_allclose(ours, (at(1e-5) - at(-1e-5)) @ mix / 2e-5, atol=1e-6)
