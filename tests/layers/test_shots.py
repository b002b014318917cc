"""`accelerate(shots=...)`, against the real primitives."""

import copy
import io

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BackendEstimatorV2, StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_machine_learning.neural_networks import SamplerQNN
from scipy import stats

from qmetric_lightning import accelerate
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.replica import Replica
from tests.layers.noise_references import X, depolarizing, layer_of

pytestmark = pytest.mark.slow


def small():
    x, a, b = map(Parameter, "xab")
    circuit = QuantumCircuit(2)
    circuit.ry(x, 0)
    circuit.ry(2 * a, 0)
    circuit.cry(b, 0, 1)
    return circuit, [x], [a, b]


def stock_layer(kind):
    rng = np.random.default_rng(0)
    observables = [SparsePauliOp(["IZ", "ZI", "XX"], [1, -2, 0.5]), SparsePauliOp("ZZ")]
    if kind == "sampler":
        sampler = StatevectorSampler(default_shots=64, seed=rng)
        return layer_of(small(), SamplerQNN, sampler=sampler, input_gradients=True)
    estimator = StatevectorEstimator(default_precision=0.125, seed=rng)
    if kind == "estimator":
        estimator = BackendEstimatorV2(backend=AerSimulator(), options={"default_precision": 0.125})
    options = {"default_precision": 0.125, "input_gradients": True}
    return layer_of(small(), observables=observables, estimator=estimator, **options)


@pytest.mark.parametrize("kind", ["estimator", "sampler", "precision"])
def test_outputs_and_gradients_scatter_as_the_real_primitives(kind):
    stock = stock_layer(kind)
    layer = accelerate(stock, shots="own" if kind == "precision" else 64, seed=0)
    rows = np.full((120, 1), 0.2)
    real = stock.neural_network.forward(rows, stock.weight.detach())
    mix = np.linspace(1, -0.5, real.shape[1])
    by_input, by_weight = stock.neural_network.backward(rows, stock.weight.detach())
    real = np.hstack([real, mix @ by_input, mix @ by_weight])
    ours = []
    for _ in range(400):
        x = torch.tensor([0.2], requires_grad=True)
        outputs = layer(x)
        gradients = torch.autograd.grad(outputs @ torch.tensor(mix).float(), [x, layer.weight])
        ours.append(torch.cat([outputs.detach(), *gradients]).numpy())
    np.testing.assert_allclose(np.std(ours, 0), real.std(0), rtol=0.35, atol=1e-6)
    assert (abs(np.mean(ours, 0) - real.mean(0)) <= 0.55 * real.std(0) + 1e-6).all()


def test_few_shots_follow_the_binomial_distribution():
    mean = accelerate(layer_of(), noise=depolarizing())(X[1]).item()
    outputs = accelerate(layer_of(), depolarizing(), 4, seed=0)(X[1].expand(4000, -1))
    counts = [(outputs == value).sum().item() for value in (-1, -0.5, 0, 0.5, 1)]
    assert (
        stats.chisquare(counts, 4000 * stats.binom.pmf(range(5), 4, (1 + mean) / 2)).pvalue > 0.01
    )


def test_draws_are_our_own_and_resume_from_a_checkpoint_that_the_stock_model_loads():
    stock, file = torch.nn.Sequential(layer_of()), io.BytesIO()
    model, other = (accelerate(copy.deepcopy(stock), shots=100, seed=seed) for seed in (1, 2))
    before = torch.get_rng_state(), np.random.get_state()[1].tolist()
    assert not torch.equal(model(X), other(X))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == np.random.get_state()[1].tolist()
    torch.save(model.state_dict(), file)
    twin, expected = copy.deepcopy(model), model(X)
    twin.eval()(X)  # validating does not change training
    assert torch.equal(twin.train()(X), expected)
    for each in (stock, other):
        each.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(other(X), expected)


def test_layers_that_are_accelerated_one_by_one_scatter_independently():
    def scatter(weight):
        stock = stock_layer("precision")
        torch.nn.init.constant_(stock.weight, weight)
        model = accelerate(torch.nn.Sequential(stock, torch.nn.LazyLinear(1)), shots="own")
        return model[0](torch.zeros(400, 1))[:, 0].detach()

    assert abs(np.corrcoef(scatter(0.1), scatter(0.2))[0, 1]) < 0.25
    assert torch.equal(scatter(0.1), scatter(0.1))


def test_a_layer_tells_what_it_simulates_and_what_the_user_configured():
    (exact,) = find_quantum_layers(accelerate(stock_layer("sampler")))
    (sampled,) = find_quantum_layers(accelerate(stock_layer("sampler"), shots=7))
    assert (exact.noise().shots, exact.configured_noise().shots) == (None, 64)
    assert (sampled.noise().shots, sampled.configured_noise().shots) == (7, 64)


def test_a_replica_gets_its_layers_noise_back():
    original = accelerate(layer_of(), depolarizing(0.02, 0.2), 10**8)
    replica = Replica(original)
    replica.simulate()
    torch.testing.assert_close(replica.model(X), accelerate(layer_of())(X))
    assert replica.restore_noise() == {}
    twin = copy.deepcopy(replica.model)
    assert torch.equal(twin(X), replica.model(X))
    assert 0 < (twin(X) - original(X)).abs().max() < 1e-3


def test_empty_batches_and_rows_that_are_not_finite():
    layer = accelerate(layer_of(), depolarizing(), 10)
    assert layer(X[:0]).shape == (0, 1)
    assert layer(X * torch.tensor([[1], [torch.nan]])).isnan().tolist() == [[False], [True]]


def test_half_precision_keeps_its_type():
    layer = accelerate(layer_of(), depolarizing(), 10).bfloat16()
    outputs = layer(X.bfloat16())
    outputs.sum().backward()
    assert outputs.dtype == layer.weight.grad.dtype == torch.bfloat16


def test_adding_shots_keeps_the_noise_that_was_chosen():
    noisy = accelerate(layer_of(), depolarizing(two=0.3))
    torch.testing.assert_close(accelerate(noisy, shots=10**8)(X), noisy(X), atol=1e-3, rtol=0)
    ideal = accelerate(noisy, shots=10**8, ignore_noise=True)
    torch.testing.assert_close(ideal(X), accelerate(layer_of())(X), atol=1e-3, rtol=0)
