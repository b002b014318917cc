import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.primitives import StatevectorEstimator
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EffectiveDimension, EstimatorQNN, SamplerQNN
from torch import nn

from qmetric_lightning import accelerate, effective_dimension, functional
from qmetric_lightning.errors import MemoryBudgetError, NotMeasurableError

INPUTS = np.random.default_rng(0).normal(size=(5, 2))


def network(kind, **options):
    feature_map, ansatz = z_feature_map(2, reps=1), real_amplitudes(2, reps=1)
    return kind(
        circuit=feature_map.compose(ansatz),
        input_params=feature_map.parameters,
        weight_params=ansatz.parameters,
        **options,
    )


def spectrum_by_definition(model, inputs):
    """Σ p ∇ln p ∇ln pᵀ, one input and class at a time, at the model's own weights."""
    parameters, fisher = list(model.parameters()), 0
    for row in torch.as_tensor(inputs).to(parameters[0]):
        for log_p in model(row[None]).log_softmax(1)[0]:
            score = torch.cat(
                [g.flatten() for g in torch.autograd.grad(log_p, parameters, retain_graph=True)]
            )
            fisher += log_p.detach().exp() * score.outer(score) / len(inputs)
    return torch.linalg.eigvalsh(fisher.double()).flip(0)


def local_spectrum(model, inputs):
    weights = nn.utils.parameters_to_vector(model.parameters())
    return effective_dimension(model, inputs, 1000, outputs="logits", weights=weights).spectra[0]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "outputs"), [(SamplerQNN, None), (EstimatorQNN, "expectation")])
def test_it_matches_qiskit(kind, outputs):
    qnn, weights = network(kind), np.random.default_rng(1).random((4, 4))
    expected = EffectiveDimension(qnn, weights, INPUTS).get_effective_dimension([5000, 10**6])
    ours = effective_dimension(TorchConnector(qnn), INPUTS, 5000, weights=weights, outputs=outputs)
    assert [float(ours), ours.at(10**6).value] == pytest.approx(expected, rel=1e-5)
    assert ours.normalized == ours.value / 4


@pytest.mark.slow
@settings(max_examples=8)
@given(hidden=st.integers(1, 8), classes=st.integers(2, 4), rows=st.sampled_from([1, 4, 130]))
def test_a_classical_spectrum_follows_the_definition(hidden, classes, rows):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, hidden), nn.Tanh(), nn.Linear(hidden, classes)).double()
    inputs = torch.randn(rows, 2)
    torch.testing.assert_close(local_spectrum(model, inputs), spectrum_by_definition(model, inputs))


@pytest.mark.slow
def test_layers_before_a_connector_count_and_its_primitive_is_never_called():
    class Unused(StatevectorEstimator):
        def run(self, *args, **kwargs):
            raise AssertionError

    torch.manual_seed(0)
    before, after = nn.Linear(2, 2), nn.Linear(1, 2)
    blocked = TorchConnector(network(EstimatorQNN, estimator=Unused()), [0.1, 0.2, 0.3, 0.4])
    passing = TorchConnector(network(EstimatorQNN, input_gradients=True), [0.1, 0.2, 0.3, 0.4])
    expected = spectrum_by_definition(accelerate(nn.Sequential(before, passing, after)), INPUTS)
    ours = local_spectrum(nn.Sequential(before, blocked, after), INPUTS)
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0)
    assert "forward" not in vars(blocked)


@pytest.mark.slow
@pytest.mark.parametrize("device_name", ["default.qubit", "lightning.qubit"])
def test_a_pennylane_model_follows_the_definition(device_name):
    qml = pytest.importorskip("pennylane")

    @qml.qnode(qml.device(device_name, wires=2))
    def circuit(inputs, w):
        qml.AngleEmbedding(inputs, range(2))
        qml.BasicEntanglerLayers(w, range(2))
        return [qml.expval(qml.Z(0)), qml.expval(qml.Z(1))]

    model = nn.Sequential(nn.Linear(2, 2), qml.qnn.TorchLayer(circuit, {"w": (1, 2)})).double()
    torch.testing.assert_close(local_spectrum(model, INPUTS), spectrum_by_definition(model, INPUTS))
    sampled = qml.qnn.TorchLayer(qml.set_shots(circuit, 100), {"w": (1, 2)})
    with pytest.raises(NotMeasurableError, match="without shots"):
        effective_dimension(sampled, INPUTS, 1000)


@pytest.mark.parametrize(("classes", "squash"), [(1, nn.Sigmoid()), (3, nn.Softmax(1))])
def test_logits_and_probabilities_are_told_apart_and_agree(classes, squash, device):
    linear = nn.Linear(2, classes, device=device)
    logits, shares = (
        effective_dimension(model, INPUTS, 1000, draws=10)
        for model in (linear, nn.Sequential(linear, squash))
    )
    assert (logits.outputs, shares.outputs) == ("logits", "probabilities")
    assert logits.value == pytest.approx(shares.value, rel=1e-4)
    # A softmax ignores what all its logits share.
    assert logits.at(10**8).value == pytest.approx(3 * max(1, classes - 1), rel=0.05)


@pytest.mark.slow
def test_the_interval_is_as_wide_as_the_seeds_spread():
    results = [
        effective_dimension(nn.Linear(2, 1), INPUTS, 1000, draws=30, seed=seed)
        for seed in range(12)
    ]
    half_width = np.mean([np.diff(result.interval) / 2 for result in results])
    assert 0.5 < half_width / (1.96 * np.std([result.value for result in results])) < 2


@pytest.mark.parametrize("inputs", [INPUTS, np.full((3, 2), math.nan)])
def test_the_model_is_left_as_it_was(inputs):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Linear(3, 2))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if np.isnan(inputs).any():
        with pytest.raises(NotMeasurableError, match="not finite"):
            effective_dimension(model, inputs, 1000, draws=3)
    else:
        with torch.inference_mode():
            assert effective_dimension(model, inputs, 1000, draws=3).parameters == 23
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert [module.training for module in model] == [True, True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset_size": 10}, ValueError, "at least 19"),
        ({"outputs": "scores"}, ValueError, "one of"),
        ({"outputs": "probabilities"}, ValueError, "do not fit"),
        ({"inputs": np.zeros((0, 2))}, ValueError, "inputs must have shape"),
        ({"weights": [1.0]}, ValueError, r"\(draws, 6\)"),
        ({"model": nn.ReLU()}, NotMeasurableError, "no trainable"),
        ({"model": nn.Sequential(nn.Linear(2, 1), nn.Tanh())}, ValueError, "may be logits"),
        ({"model": nn.Sequential(nn.Linear(2, 1), nn.Softmax(1))}, ValueError, "do not depend"),
        ({"memory_budget": 100}, MemoryBudgetError, "weights"),
    ],
)
def test_bad_arguments(arguments, error, message):
    usual = {"model": nn.Linear(2, 2), "inputs": INPUTS, "dataset_size": 1000, "draws": 3}
    with pytest.raises(error, match=message):
        effective_dimension(**usual | arguments)


def test_undefined_spectra():
    for spectra in ([], [[0.0, 0.0]], [[math.nan, 1.0]]):
        assert functional.effective_dimension(spectra, 100).isnan()
    with pytest.raises(ValueError, match="no negative"):
        functional.effective_dimension([[-1.0]], 100)


class OnMps(torch.Tensor):
    """Stands in for a tensor on Apple's GPU, which has no float64."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        assert getattr(result, "dtype", None) != torch.float64
        return result


@pytest.mark.slow
def test_a_device_without_double_precision():
    class ToMps(nn.Module):
        def forward(self, inputs):
            return inputs.as_subclass(OnMps)

    layers = nn.Linear(2, 2), TorchConnector(network(EstimatorQNN)), nn.Linear(1, 2)
    torch.testing.assert_close(
        local_spectrum(nn.Sequential(layers[0], ToMps(), *layers[1:], ToMps()), INPUTS),
        local_spectrum(nn.Sequential(*layers), INPUTS),
    )
