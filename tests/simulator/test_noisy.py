"""Circuits with channels, against Qiskit's density matrices."""

import numpy as np
import pytest
import torch
from qiskit.quantum_info import PTM, DensityMatrix, Kraus, random_quantum_channel

from qmetric_lightning.simulator import compile_expectations, compile_paulis, compile_probabilities
from qmetric_lightning.simulator.circuit.channel import (
    Channel,
    kraus_operators,
    pauli_strings,
    transfer_matrix,
)
from qmetric_lightning.simulator.noisy import density
from tests.simulator.circuits import random_circuit, random_observables, random_values

pytestmark = pytest.mark.slow


def noisy_circuit(seed, num_qubits, length=14):
    """Half the gates get a random channel. For odd seeds the inputs come first."""
    rng, (ideal, inputs, weights) = (
        np.random.default_rng(seed),
        random_circuit(seed, num_qubits, length),
    )
    circuit = ideal.copy_empty_like()
    if seed % 2:
        ideal = ideal.assign_parameters(dict(zip(inputs, weights, strict=False)), strict=False)
        for qubit in range(num_qubits):
            circuit.ry(inputs[qubit % 2], qubit)
    for gate in ideal.data:
        circuit.append(gate)
        if 0 < len(gate.qubits) < 4 and rng.random() < 0.5:
            error = PTM(random_quantum_channel(2 ** len(gate.qubits), rank=2, seed=rng)).data.real
            circuit.append(Channel(error).scaled(0.2), gate.qubits)
    return circuit, inputs, weights


def density_matrices(circuit, inputs, weights, x, w):
    for row in x.tolist():
        values = dict(zip(inputs + weights, row + w.tolist(), strict=True))
        state = DensityMatrix.from_int(0, 2**circuit.num_qubits)
        for gate in circuit.assign_parameters(values, strict=False).data:
            if qubits := [circuit.find_bit(qubit).index for qubit in gate.qubits]:
                step = gate.operation
                state = state.evolve(PTM(step.transfer) if gate.name == "channel" else step, qubits)
        yield state


@pytest.mark.parametrize("seed", range(15))
def test_outputs_and_gradients_on_random_circuits(seed):
    size = 1 + seed % 5
    roles, observables = noisy_circuit(seed, size, 14 + 6 * size), random_observables(seed, size)
    x, w = random_values(seed, 12, *roles[1:])
    states, read = list(density_matrices(*roles, x[:2], w)), [size - 1, 0][:size]
    expectations = compile_expectations(*roles, observables=observables)
    probabilities = compile_probabilities(*roles, qubits=read)
    strings = [[s.expectation_value(p, read) for p in pauli_strings(len(read))] for s in states]
    for program, expected in (
        (expectations, [[state.expectation_value(o) for o in observables] for state in states]),
        (probabilities, [state.probabilities(read) for state in states]),
        (compile_paulis(*roles, qubits=read), strings),
    ):
        for rows in (1, 12):
            ours = program(x[:rows], w)[:2]
            np.testing.assert_allclose(ours, np.real(expected)[:rows], atol=1e-10)
        np.testing.assert_allclose(program(x.float(), w.float())[:2], ours, atol=2e-5)
    for program in (expectations, probabilities):
        for by_x, by_w in ((True, True), (False, True), (True, False)):
            leaves = x.clone().requires_grad_(by_x), w.clone().requires_grad_(by_w)
            if program(*leaves).requires_grad:
                assert torch.autograd.gradcheck(program, leaves, fast_mode=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_passes_may_interleave_and_rows_may_be_divided_among_threads(threads, monkeypatch):
    roles = noisy_circuit(3, 4, 30)
    x, w = (each.requires_grad_() for each in random_values(0, 7, *roles[1:]))
    program = compile_expectations(*roles, observables=random_observables(3, 4))
    expected = [torch.autograd.grad(program(x, w * k).sum(), [x, w]) for k in (1, 2)]
    monkeypatch.setattr(density, "_VECTORS_WORTH_THREADS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    program = compile_expectations(*roles, observables=random_observables(3, 4))
    losses = [program(x.repeat(40, 1), w * k).sum() / 40 for k in (1, 2)]
    torch.testing.assert_close([torch.autograd.grad(loss, [x, w]) for loss in losses], expected)


@pytest.mark.parametrize("size", [2, 4])
def test_a_channel_and_its_kraus_operators_give_each_other(size):
    channel = random_quantum_channel(size, rank=3, seed=size)
    transfer = transfer_matrix(Kraus(channel).data)
    np.testing.assert_allclose(transfer, PTM(channel).data.real, atol=1e-10)
    shares, operators = kraus_operators(transfer)
    again = transfer_matrix(np.sqrt(shares)[:, None, None] * operators)
    np.testing.assert_allclose(again, transfer, atol=1e-10)
