import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from qiskit.quantum_info import Statevector
from sklearn.decomposition import PCA

from qmetric_lightning import functional as F

shapes = st.tuples(st.integers(3, 40), st.integers(1, 40))
seeds = st.integers(0, 1000)


def random_features(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape) * np.geomspace(1, 0.05, shape[1]) + 3


def fmcr3(features, **options):
    return F.fmcr(features, 3, **options)


ALL = [F.edqfs, fmcr3, F.qlad, F.qlad_across]


@given(shapes, seeds)
def test_the_spectrum_and_its_metrics_match_scikit_learn(shape, seed):
    features = random_features(shape, seed)
    variances = PCA(svd_solver="full").fit(features).explained_variance_
    assert F.feature_spectrum(features).numpy() == pytest.approx(variances, abs=1e-10)
    assert float(F.edqfs(features)) == pytest.approx(variances.sum() ** 2 / (variances**2).sum())
    for threshold in (0.6, 0.95):
        needed = PCA(threshold, svd_solver="full").fit(features).n_components_
        assert float(F.fmcr(features, 5, threshold)) == 5 / needed


@given(shapes, seeds)
def test_the_variances_match_numpy(shape, seed):
    features = random_features(shape, seed)
    assert float(F.qlad(features)) == pytest.approx(features.var(1).mean())
    assert float(F.qlad_across(features)) == pytest.approx(features.var(0).mean())


@pytest.mark.parametrize("shape", [(20, 5), (5, 20)])
def test_the_projection_matches_scikit_learn_up_to_sign(shape):
    features = random_features(shape)
    expected, projection = PCA(2).fit_transform(features), F.feature_projection(features).numpy()
    assert projection * np.sign(projection[0] * expected[0]) == pytest.approx(expected)


def test_the_projection_of_one_column_and_of_bad_features():
    assert F.feature_projection([[0.0], [0.0], [3.0]]).tolist() == [[-1, 0], [-1, 0], [2, 0]]
    assert F.feature_projection([[0.0], [math.nan]]).isnan().all()
    assert F.feature_projection(torch.empty(0, 4)).shape == (0, 2)


def test_qlad_of_the_case_study(case_study):
    circuit, inputs, weights = case_study
    values = dict(zip(inputs + weights, [0.1, 0.2, 0.3, *np.arange(1, 13) / 10], strict=True))
    probabilities = Statevector(circuit.assign_parameters(values)).probabilities()
    assert float(F.qlad([probabilities])) == pytest.approx(0.0085805607, abs=1e-10)


def test_one_column_gives_the_papers_table():
    outputs = random_features((50, 1))
    assert [float(metric(outputs)) for metric in (fmcr3, F.edqfs, F.qlad)] == [3, 1, 0]


def test_qlad_is_blind_to_whether_samples_differ():
    same, different = torch.eye(4)[[0, 0, 0, 0]], torch.eye(4)
    assert F.qlad(same) == F.qlad(different) == 3 / 16
    assert (F.qlad_across(same), F.qlad_across(different)) == (0, 3 / 16)


def test_a_share_equal_to_the_threshold_reaches_it():
    assert F.fmcr_from_spectrum([1.0] * 20, 19) == 1
    plane = random_features((30, 2)) @ random_features((2, 9), seed=1)
    assert F.fmcr(torch.tensor(plane).float(), 2, threshold=1) == 1


@pytest.mark.parametrize("shape", [(4, 2**19), (2**19, 4)])
def test_the_larger_square_matrix_is_never_formed(shape):
    # It would take 2 TB.
    features = torch.eye(4).repeat(shape[0] // 4, shape[1] // 4)
    assert float(F.edqfs(features)) == pytest.approx(3)
    assert F.qlad(features) == F.qlad_across(features) == 3 / 16


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(50, 8), (8, 50)])
def test_features_constant_up_to_rounding_have_no_spectrum(dtype, shape):
    features = torch.full(shape, 0.1, dtype=dtype)
    features[::3, ::2] = features[::3, ::2].nextafter(torch.ones((), dtype=dtype))
    assert not F.feature_spectrum(features).any()
    assert F.edqfs(features).isnan()
    assert fmcr3(features).isnan()


def test_expectation_values_that_are_zero_up_to_rounding_are_constant_at_scale_one():
    noise = torch.tensor(random_features((30, 3)) - 3).float() * 1e-7
    assert F.edqfs(noise, scale=1).isnan()
    assert fmcr3(noise, scale=1).isnan()


@pytest.mark.parametrize(("factor", "offset"), [(1e-100, 0), (1e100, 0), (1, 1e8)])
def test_real_variation_survives_any_unit_and_offset(factor, offset):
    features = random_features((30, 4))
    assert float(F.edqfs(features * factor + offset)) == pytest.approx(float(F.edqfs(features)))


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize(
    "features",
    [
        [],
        torch.empty(0, 4),
        torch.empty(4, 0),
        [[0.1, math.nan], [0.2, 0.3]],
        [[0.1, 0.2, 0.3], [0.2, math.inf, 0.3]],
    ],
)
def test_empty_and_non_finite_features_give_nan(metric, features):
    assert metric(features).isnan()


@pytest.mark.parametrize("metric", [F.edqfs, fmcr3, F.qlad_across])
def test_one_sample_has_no_spread_to_measure(metric):
    assert metric([[0.2, 0.8]]).isnan()


@pytest.mark.parametrize("metric", [*ALL, F.feature_spectrum, F.feature_projection])
@pytest.mark.parametrize(
    ("features", "message"),
    [
        (torch.ones(4), "samples, columns"),
        (torch.ones(4, 2, 2), "samples, columns"),
        (torch.ones(4, 2, dtype=torch.complex64), "must be real"),
        ([[1.0], [1.0, 2.0]], "equal length"),
        ("features", "must be numbers"),
        (None, "must be numbers"),
    ],
)
def test_features_of_the_wrong_shape_or_kind_are_refused(metric, features, message):
    with pytest.raises(ValueError, match=message):
        metric(features)


def test_wrong_settings_are_named():
    with pytest.raises(ValueError, match="input_dim"):
        F.fmcr(torch.eye(3), 0)
    with pytest.raises(ValueError, match="threshold"):
        F.fmcr(torch.eye(3), 3, threshold=95)
    with pytest.raises(ValueError, match="scale"):
        F.edqfs(torch.eye(3), scale=-1)
    with pytest.raises(ValueError, match="variances"):
        F.edqfs_from_spectrum([1.0, -1.0])


@pytest.mark.parametrize("metric", ALL)
def test_any_container_device_or_autocast_gives_one_value_and_leaves_the_input(metric, device):
    counts = np.random.default_rng(0).integers(0, 50, (10, 4))
    tensor = torch.tensor(counts, dtype=torch.float64, device=device, requires_grad=True)
    with torch.autocast(device):
        results = [metric(x) for x in (counts[::-1], counts.tolist(), list(tensor), tensor.float())]
    assert [float(result) for result in results] == pytest.approx([float(metric(tensor))] * 4)
    assert tensor.tolist() == counts.tolist()
    assert results[-1].device.type == device


def test_sparse_features_give_what_dense_ones_give():
    assert F.qlad(torch.eye(2).to_sparse()) == 0.25
