from functools import partial

import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector
from torch.autograd import grad, gradgradcheck
from torch.autograd.functional import hessian, hvp

from qmetric_lightning.simulator import compile_expectations, compile_probabilities, compile_states
from tests.simulator.circuits import random_circuit, random_observables, random_values

X, W = ParameterVector("x", 2), ParameterVector("w", 2)


def cosines(method, angles):
    """A program, and its closed form, for `angles(x0, x1, w0, w1)`."""
    circuit = QuantumCircuit(2)
    for qubit, angle in enumerate(angles(*X, *W)):
        circuit.rx(angle, qubit)
    program = compile_expectations(circuit, X, W, observables=[SparsePauliOp("ZZ")], method=method)

    def closed_form(x, w):
        first, second = angles(*x.T, *w)
        return (first.cos() * second.cos())[:, None]

    return program, closed_form


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["kernel", "stages", "probabilities", "states"])
def test_random_circuits(kind, seed):
    circuit = random_circuit(seed, 3, 25)
    expectations = partial(compile_expectations, observables=random_observables(7, 3), method=kind)
    compiler = {"states": compile_states, "probabilities": compile_probabilities}
    x, w = random_values(seed, 3, *circuit[1:])
    values = x.requires_grad_(seed != 1), w.requires_grad_(seed != 2)
    program = compiler.get(kind, expectations)(*circuit)
    assert gradgradcheck(program, values, fast_mode=True, atol=1e-7, rtol=1e-6)


@pytest.mark.slow
def test_amplitude_encoding():
    encoding, ansatz = raw_feature_vector(4), efficient_su2(2, reps=1)
    parameters = encoding.parameters, ansatz.parameters
    values = [v.requires_grad_() for v in random_values(0, 2, *parameters)]
    program = compile_probabilities(encoding.compose(ansatz), *parameters)
    assert gradgradcheck(program, values, fast_mode=True, atol=1e-7, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1, 1000])
@pytest.mark.parametrize(("order", "tolerance"), [(1, 1e-10), (2, 1e-9), (3, 1e-7), (4, 1e-6)])
def test_a_physics_informed_loss_of_any_order(order, tolerance, scale):
    x, w = random_values(0, 5, X, W)
    x, w = (x / scale).requires_grad_(), w.requires_grad_()

    def gradients(function):
        field = function(x, w)[:, 0]
        for _ in range(order):
            field = grad(field.sum(), x, create_graph=True)[0][:, 0] / scale
        return grad(field.square().mean(), w)[0]

    pair = cosines("stages", lambda a, b, u, v: (scale * a + u, scale * (a * v + b)))
    found, expected = map(gradients, pair)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hessians_and_their_products(method, dtype):
    x, w = (v.to(dtype) for v in random_values(1, 4, X, W))
    pair = cosines(method, lambda a, b, u, v: (a + 2 * u, b * v + u))
    losses = [lambda x, w, f=f: f(x, w).square().sum() for f in pair]
    torch.testing.assert_close(*(hessian(loss, (x, w)) for loss in losses))
    torch.testing.assert_close(*(hvp(loss, (x, w), (x, 1e-20 * w))[1] for loss in losses))


@pytest.mark.slow
def test_a_factor_of_zero_keeps_the_mixed_derivative():
    x, w = torch.tensor([[0.0, 0.3]]).double(), torch.tensor([0.0, 0.5]).double()
    pair = cosines("stages", lambda a, b, u, v: (a * u + v, b.arccos()))
    found, expected = (hessian(lambda x, w, f=f: f(x, w).sum(), (x, w)) for f in pair)
    assert expected[0][1][0, 0, 0].abs() > 0.1
    torch.testing.assert_close(found, expected)
