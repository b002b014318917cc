import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qmetric_lightning import functional as F


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@given(st.integers(1, 16), st.integers(0, 1000))
def test_a_linear_map_gives_its_frobenius_norm_even_on_equal_inputs(width, seed):
    matrix = normal(width, 3, seed=seed)
    value = F.qos(lambda x: x @ matrix, torch.zeros(2, width).double(), seed=seed)
    assert float(value) == pytest.approx(float(matrix.square().sum()) / width)


@pytest.mark.parametrize(("width", "directions"), [(3, 1), (40, 16)])
def test_with_fewer_directions_than_inputs_it_converges_to_that(width, directions):
    matrix = normal(width, 2)
    value = F.qos(lambda x: x @ matrix, normal(16000 // directions, width), directions=directions)
    assert float(value) == pytest.approx(float(matrix.square().sum()) / width, rel=0.03)


def test_a_nonlinear_map_matches_plain_sampling():
    def fn(x):
        return torch.sin(3 * x[:, 0] * x[:, 1]) + x[:, 0].abs()

    inputs, steps = normal(20000, 2), 0.5 * normal(20000, 2, seed=1)
    expected = ((fn(inputs + steps) - fn(inputs)).square() / steps.square().sum(1)).mean()
    assert float(F.qos(fn, inputs, epsilon=0.5)) == pytest.approx(float(expected), rel=0.05)


@pytest.mark.parametrize("directions", [1, 3])
def test_the_perturbations_are_gaussian_with_the_given_deviation(directions):
    calls = []
    inputs = torch.arange(9000.0).double().reshape(-1, 3)
    F.qos(lambda x: calls.append(x) or x, inputs, epsilon=0.2, directions=directions)
    assert len(calls) == 1 + directions
    for moved in calls[1:]:
        steps = ((moved - inputs) / 0.2).numpy()
        assert min(stats.kstest(column, "norm").pvalue for column in steps.T) > 1e-3
        assert np.corrcoef(steps.T) == pytest.approx(np.eye(3), abs=0.06)


def test_the_seed_alone_decides(device):
    inputs, state = normal(20, 3).to(device), torch.get_rng_state()
    value = float(F.qos(torch.sin, inputs, seed=1))
    assert float(F.qos(torch.sin, inputs.flip(0), seed=1)) == pytest.approx(value, rel=1e-12)
    assert float(F.qos(torch.sin, inputs, seed=2)) != pytest.approx(value, rel=1e-9)
    assert torch.equal(torch.get_rng_state(), state)


def test_images_and_functions_that_work_in_place():
    images = normal(5, 1, 2, 3)
    before = images.clone()
    assert float(F.qos(lambda x: x.mul_(2), images)) == pytest.approx(4)
    assert torch.equal(images, before)


def test_rounding_of_large_inputs_does_not_bias_it():
    inputs = normal(2000, 1).float() + 30000
    assert float(F.qos(lambda x: x, inputs)) == pytest.approx(1)
    assert F.qos(lambda x: x, inputs + 1e9).isnan()


def test_autocast_does_not_swamp_it():
    matrix = normal(3, 3).float()
    with torch.autocast("cpu"):
        value = F.qos(lambda x: x @ matrix, normal(8, 3).float())
    assert float(value) == pytest.approx(float(matrix.square().sum()) / 3, rel=1e-3)


def test_constant_empty_and_non_finite_cases():
    assert F.qos(torch.ones_like, normal(4, 2)) == 0
    assert F.qos(torch.sin, torch.empty(0, 2)).isnan()
    assert F.qos(torch.sin, torch.empty(2, 0)).isnan()
    assert F.qos(torch.ones_like, [[math.nan], [1.0]]).isnan()
    assert F.qos(torch.log, [[-1.0], [1.0]]).isnan()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.sum, torch.ones(4, 2)), "one row for each"),
        ((lambda x: {"y": x}, torch.ones(4, 2)), "output of fn"),
        ((torch.ones(4, 2), torch.sin), "fn must be a function"),
        ((torch.sin, 1.0), "shape"),
        ((torch.sin, torch.ones(4, 2).bfloat16()), "float32"),
        ((torch.Tensor.half, torch.ones(4, 2)), "float32"),
        ((torch.sin, torch.ones(4, 2), 0), "epsilon"),
        ((torch.sin, torch.ones(4, 2), 0.1, None), "seed"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        F.qos(*arguments)
