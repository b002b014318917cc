"""Angles that are huge, or have an infinite slope, leave all else as it is."""

import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning.simulator import compile_expectations

X, W = ParameterVector("x", 2), ParameterVector("w", 2)


def gradients(method, first, second, x, w):
    """Of cos(first) · cos(second), by the inputs and by the weights."""
    circuit = QuantumCircuit(1)
    circuit.ry(first, 0)
    circuit.rx(second, 0)
    program = compile_expectations(circuit, X, W, observables=[SparsePauliOp("Z")], method=method)
    values = [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (x, w)]
    return torch.autograd.grad(program(*values).sum(), values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("angle", "edge", "value"),
    [
        (lambda p: p.arccos(), 1.0, 0.0),
        (lambda p: p.arccos(), -1.0, torch.pi),
        (lambda p: p.arcsin() / 2, 1.0, torch.pi / 4),
        (lambda p: p**0.5 + 1, 0.0, 1.0),
        (lambda p: (1 - p * p) ** 0.5 + 1, 1.0, 1.0),
        (lambda p: p.log().arctan() / 2, 0.0, -torch.pi / 4),
    ],
)
def test_an_input_or_a_weight_at_the_edge_of_a_domain(method, angle, edge, value):
    slope = -torch.tensor([value]).cos().item() * torch.tensor(0.5 * 0.3).sin().item()
    by_x, by_w = gradients(method, angle(X[0]), X[1] * W[1], [[edge, 0.5]], [0.1, 0.3])
    assert [by_x[0, 1], *by_w] == pytest.approx([0.3 * slope, 0, 0.5 * slope], abs=1e-6)
    by_x, by_w = gradients(method, angle(W[0]), X[1] * W[1], [[0.1, 0.5]], [edge, 0.3])
    assert [*by_x[0], by_w[1]] == pytest.approx([0, 0.3 * slope, 0.5 * slope], abs=1e-6)


@pytest.mark.parametrize(
    ("angle", "edge"),
    [((X[0] * W[0]) ** 0.5, 0.0), (X[0] ** W[0], 0.0), ((1 - X[0] * W[0]).arccos(), 0.0)],
)
def test_a_row_in_which_a_weight_has_no_effect_adds_nothing(method, angle, edge):
    rows = [[0.4, 0.5], [edge, 0.0]]
    both, alone = (
        gradients(method, angle + 1, X[1] * W[1], x, [0.6, 0.3]) for x in (rows, rows[:1])
    )
    torch.testing.assert_close(both[1], alone[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_angle_of_any_size_is_still_a_rotation(method, dtype):
    circuit = QuantumCircuit(1)
    circuit.ry(X[0] * X[1], 0)
    observables = [SparsePauliOp("Z"), SparsePauliOp("X")]
    program = compile_expectations(circuit, X, observables=observables, method=method)
    sizes = torch.logspace(0, 38 if dtype == torch.float32 else 150, 200, dtype=dtype)
    x = torch.stack([sizes, sizes * (-1) ** torch.arange(200)], 1)
    outputs, angles = program(x).double(), x.double().prod(1)
    torch.testing.assert_close(outputs.norm(dim=1), torch.ones_like(angles), atol=1e-5, rtol=0)
    assert ((outputs[:, 0] - angles.cos()).abs() < 1e-5 + 1e-15 * angles.abs()).all()
    assert program(x[:1] * torch.inf).isnan().all()


def test_a_slope_that_is_infinite_is_not_passed_off_as_a_number(method):
    by_x, _ = gradients(method, X[0].arccos(), X[1] * W[1], [[1.0, 0.5], [0.2, 0.5]], [0.1, 0.3])
    assert by_x.isfinite().tolist() == [[False, True], [True, True]]
