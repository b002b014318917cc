"""Noisy circuits that are multiplied along their qubits, against Aer's density matrices."""

from math import inf

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.neural_networks import SamplerQNN

from qmetric_lightning import accelerate
from qmetric_lightning.simulator.noisy import density, network
from tests.layers.noise_references import aer_state, assert_matches, layer_of, random_model

pytestmark = pytest.mark.slow
WIDTHS = {"rx": 1, "ry": 1, "p": 1, "cx": 2, "cp": 2, "rxx": 2, "ccx": 3}


def random_roles(rng, size):
    """Gates on any qubits, with inputs anywhere. A short one leaves parts that no gate joins."""
    circuit, x, w = QuantumCircuit(size), ParameterVector("x", 2), ParameterVector("w", size)
    for qubit in range(size):
        circuit.ry(x[qubit % 2] + w[qubit], qubit)
    for name in rng.choice(list(WIDTHS), rng.choice([3, 15, 30])):
        angles = [] if "cx" in name else [[*x, *w][rng.integers(2 + size)] * rng.normal()]
        getattr(circuit, name)(*angles, *rng.permutation(size)[: WIDTHS[name]].tolist())
    return circuit, list(x), list(w)


@pytest.mark.parametrize("seed", range(12))
def test_random_circuits_in_any_order(seed, monkeypatch):
    found = []

    def at_any_cost(blocks, terms, rows, work, room):
        found.append(network.cheaper_network(blocks, terms, rows, inf, room))
        return found[-1]

    monkeypatch.setattr(density, "cheaper_network", at_any_cost)
    monkeypatch.setattr(network, "_MOST_TRIES", 1)
    rng, size = np.random.default_rng(seed), 4 + seed % 3
    roles, model = random_roles(rng, size), random_model(seed, WIDTHS)
    strings = [["".join(rng.choice(list("IZ"), size)) for _ in range(n)] for n in (1, 4)]
    observables = [SparsePauliOp(each, rng.normal(size=len(each))) for each in strings]
    options = {"observables": observables} if seed % 2 else {"kind": SamplerQNN}
    layer = accelerate(layer_of(roles, input_gradients=True, **options), noise=model)

    def reference(values):
        state = aer_state(roles[0], values, model, range(size))
        return [*map(state.expectation_value, observables)] if seed % 2 else state.probabilities()

    x = torch.tensor(rng.normal(size=(5, 2)), requires_grad=True)
    assert_matches(layer, roles, reference, x[0].detach())
    assert any(found)
    together, alone = layer(x), torch.stack([layer(row) for row in x])
    torch.testing.assert_close(together, alone)
    mix, leaves = torch.tensor(rng.normal(size=alone.shape)), [x, layer.weight]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, mix) for y in (together, alone)))
    torch.testing.assert_close(layer.float()(x.float()), together.float())


def test_a_shallow_circuit_trains_without_room_for_a_density_matrix_at_each_gate():
    circuit, x, w = QuantumCircuit(8), ParameterVector("x", 8), ParameterVector("w", 16)
    for qubit, angle in enumerate(x):
        circuit.ry(angle, qubit)
    for at, angle in enumerate(w):
        circuit.rxx(angle, at % 8, (at + 1) % 8)
        circuit.rx(angle, at % 8)
        circuit.p(0.4, at % 8)
    roles, model = (circuit, list(x), list(w)), random_model(0, WIDTHS)
    layer = layer_of(roles, input_gradients=True)
    layer = accelerate(layer, noise=model, memory_budget=8 * 8 * 4**8)

    def reference(values):
        state = aer_state(roles[0], values, model, range(8))
        return [state.expectation_value(SparsePauliOp("Z" * 8))]

    assert_matches(layer, roles, reference, torch.linspace(0, 1, 8))
