"""Each of torch's transforms gives the right value or a refusal, never a constant."""

from copy import deepcopy

import pytest
import torch
from qiskit.quantum_info import SparsePauliOp
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx

from qmetric_lightning.simulator import compile_expectations
from tests.simulator.circuits import random_values


class Layer(torch.nn.Module):
    def __init__(self, program, weight):
        super().__init__()
        self.program, self.weight = program, torch.nn.Parameter(weight)

    def forward(self, x):
        return self.program(x, self.weight)


@pytest.fixture
def layer_and_rows(method, case_study):
    observables = [SparsePauliOp("ZZZ"), SparsePauliOp("XIZ")]
    x, w = random_values(0, 2, *case_study[1:])
    return Layer(compile_expectations(*case_study, observables=observables, method=method), w), x


def dual_input(layer, x):
    with torch.no_grad(), forward_ad.dual_level():
        layer(forward_ad.make_dual(x, torch.ones_like(x)))


def dual_gradient(layer, x):
    y = layer(x)
    with forward_ad.dual_level():
        y.backward(forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y)))


def mapped_backward(layer, x):
    y = layer(x)
    func.vmap(lambda v: torch.autograd.grad(y, layer.weight, v))(torch.ones(3, *y.shape))


def escaped_input(layer, x):
    kept = []
    func.grad(lambda x: kept.append(x) or x.sum())(x)
    layer(kept[0])


REFUSED = {
    "dual input": (dual_input, "forward-mode"),
    "dual gradient": (dual_gradient, "forward-mode"),
    "jit.trace": (torch.jit.trace, "traced"),
    "make_fx": (lambda f, x: make_fx(f)(x), "traced"),
    "make_fx before dispatch": (lambda f, x: make_fx(f, pre_dispatch=True)(x), "traced"),
    "export": (lambda f, x: torch.export.export(f, (x,), strict=False), "traced"),
    "functionalize": (lambda f, x: func.functionalize(f)(x), "torch.func"),
    "functionalize around": (
        lambda f, x: func.functionalize(lambda y: y + f(x))(x[:, :2]),
        "torch.func",
    ),
    "vmap": (lambda f, x: func.vmap(f)(x[None]), "torch.func"),
    "input that outlived grad": (escaped_input, "torch.func"),
    "vmap of backward": (mapped_backward, "torch.func"),
    "grad": (lambda f, x: func.grad(lambda x: f(x).sum())(x), "torch.func"),
    "jvp": (lambda f, x: func.jvp(f, (x,), (x,)), "torch.func"),
    "jacrev": (lambda f, x: func.jacrev(f)(x), "torch.func"),
    "jacfwd": (lambda f, x: func.jacfwd(f)(x), "torch.func"),
    "hessian": (lambda f, x: func.hessian(f)(x), "torch.func"),
    "vectorized jacobian": (lambda f, x: jacobian(f, x, vectorize=True), "torch.func"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_transform_and_leaves_the_layer_whole(layer_and_rows, name):
    (layer, x), (transform, reason) = layer_and_rows, REFUSED[name]
    expected = deepcopy(layer)(x)
    with pytest.raises(NotImplementedError, match=reason):
        transform(layer, x)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.slow
def test_torch_compile_runs_around_the_layer(layer_and_rows):
    layer, x = layer_and_rows
    compiled = torch.compile(lambda x: layer(2 * x).square(), backend="aot_eager")
    for rows in (x, x + 1):
        results = compiled(rows), layer(2 * rows).square()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in results))


def test_functional_call_and_jacobian(layer_and_rows):
    layer, x = layer_and_rows
    w, step = layer.weight.detach() + 1, 1e-6 * torch.eye(12, dtype=torch.float64)
    differences = [(layer.program(x, w + h) - layer.program(x, w - h)) / 2e-6 for h in step]
    slopes = jacobian(lambda w: func.functional_call(layer, {"weight": w}, x), w)
    torch.testing.assert_close(slopes, torch.stack(differences, -1))


def test_a_gradient_that_has_no_memory(layer_and_rows):
    layer, x = layer_and_rows
    assert not torch.autograd.grad(layer(x).sgn().sum(), layer.weight)[0].any()
