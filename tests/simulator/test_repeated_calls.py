"""A program prepares each kind of call once and reuses its memory. No call may see another's."""

import pickle
from itertools import product

import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning.simulator import compile_expectations, compile_states


def circuit_and_roles():
    circuit, x, w = QuantumCircuit(2), ParameterVector("x", 2), ParameterVector("w", 2)
    circuit.ry(x[0] * w[0], 0)
    circuit.rx(x[1] + w[1], 1)
    circuit.ry(w[0] * w[1], 1)
    return circuit, x, w


def closed_form(x, w):
    return ((x[:, 0] * w[0]).cos() * (x[:, 1] + w[1]).cos() * (w[0] * w[1]).cos())[:, None]


@pytest.fixture
def program(method):
    return compile_expectations(
        *circuit_and_roles(), observables=[SparsePauliOp("ZZ")], method=method
    )


LAYOUTS = {
    "plain": lambda values: values,
    "strided": lambda values: torch.stack([values, -values], -1)[..., 0],
    "negated": lambda values: (-1j * values).conj().imag,
}


@pytest.mark.slow
def test_calls_of_every_kind_wait_together_for_their_backward_pass(program):
    rng, calls = torch.Generator().manual_seed(0), []
    kinds = product((1, 5), (torch.float32, torch.float64), LAYOUTS.values(), ([0], [1], [0, 1]))
    for rows, dtype, layout, varied in 2 * list(kinds):
        values = [torch.rand(shape, generator=rng, dtype=dtype) for shape in ((rows, 2), (2,))]
        leaves = [values[at].requires_grad_() for at in varied]
        with torch.no_grad():
            assert not program(*map(layout, values)).requires_grad
        calls.append((program(*map(layout, values)), closed_form(*values), leaves, layout))
    for found, expected, leaves, layout in calls + calls[::-1]:
        torch.testing.assert_close(found, expected)
        mix = layout(torch.rand(found.shape, generator=rng, dtype=found.dtype))
        slopes = (torch.autograd.grad(y, leaves, mix, retain_graph=True) for y in (found, expected))
        torch.testing.assert_close(*slopes)


def test_a_call_like_the_last_is_still_checked(program):
    x, w = torch.full((3, 2), 0.4), torch.tensor([0.3, 0.8], requires_grad=True)
    (expected,) = torch.autograd.grad(closed_form(x, w).sum(), w)
    with torch.inference_mode():
        made_there = x.clone()
        program(x, w)
    for rows in (x, made_there, x):
        torch.testing.assert_close(torch.autograd.grad(program(rows, w).sum(), w)[0], expected)
    with pytest.raises(ValueError, match="weights of shape"):
        program(x, w[:1])
    torch.testing.assert_close(pickle.loads(pickle.dumps(program))(x, w), closed_form(x, w))


def test_a_gradient_that_is_a_conjugate_view():
    x, w = torch.full((3, 2), 0.4), torch.tensor([0.3, 0.8], requires_grad=True)
    states = compile_states(*circuit_and_roles(), method="kernel")
    mix = torch.full((3, 4), 1 + 2j).conj()
    slopes = (torch.autograd.grad(states(x, w), w, each) for each in (mix, mix.resolve_conj()))
    torch.testing.assert_close(*slopes)
