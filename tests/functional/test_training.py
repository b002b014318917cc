import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qmetric_lightning import functional as F

NAN, INF = math.nan, math.inf


@given(st.lists(st.floats(-1e3, 1e3, width=32), min_size=2, max_size=20))
def test_gradient_metrics_match_numpy_however_the_parameters_are_split(components):
    flat = torch.tensor(components)
    squares = np.square(components)
    for gradients in (flat, components, [flat[:1], None, flat[1:, None]]):
        assert float(F.qgn(gradients)) == pytest.approx(math.sqrt(squares.sum()), rel=1e-6, abs=0)
        assert float(F.bpi(gradients)) == pytest.approx(squares.mean(), rel=1e-6, abs=0)
        assert float(F.bpi(gradients, per_component=False)) == pytest.approx(
            squares.sum(), rel=1e-6, abs=0
        )


def test_the_papers_table_is_per_component():
    gradient = torch.full((12,), 0.458 / 12**0.5)
    assert float(F.qgn(gradient)) == pytest.approx(0.458)
    assert float(F.bpi(gradient)) == pytest.approx(0.0175, abs=5e-5)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_extreme_float32_gradients_keep_their_size(size, device):
    gradient = torch.full((4,), size, device=device)
    assert float(F.qgn(gradient)) == pytest.approx(2 * size, rel=1e-6, abs=0)
    assert float(F.bpi(part for part in gradient)) == pytest.approx(size**2, rel=1e-6, abs=0)


@pytest.mark.parametrize("metric", [F.qgn, F.bpi])
def test_a_missing_gradient_is_not_zero(metric):
    assert all(metric(g).isnan() for g in (None, [], [None], torch.empty(0), [1.0, NAN]))
    assert metric(torch.zeros(3)) == 0
    assert metric([INF]) == INF
    with pytest.raises(ValueError, match="gradients must be numbers"):
        metric(torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("epochs", "tail", "used"), [(30, 0.1, 3), (31, 0.1, 4), (5, 0.1, 2), (100, 0.07, 7), (4, 1, 4)]
)
def test_tsi_uses_the_tail_rounded_up(epochs, tail, used):
    train, val = np.random.default_rng(0).random((2, epochs))
    assert float(F.tsi(train, val, tail)) == pytest.approx(val[-used:].std() / train[-used:].std())


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ([], []),
        ([0.5], [0.4]),
        ([0.9, 0.5, 0.5], [0.5, 0.4, 0.3]),
        ([0.0, 0.0], [0.4, 0.3]),
        ([0.6931472, 0.69314724], [0.4, 0.3]),
        ([0.5, NAN], [0.4, 0.3]),
        ([0.5, 0.4], [0.4, INF]),
    ],
)
def test_tsi_is_undefined_without_a_spread_to_divide_by(train, val):
    assert F.tsi(train, val).isnan()


def test_tsi_of_a_steady_validation_loss_and_of_tiny_losses():
    assert F.tsi([NAN, 0.5, 0.4], [NAN, 0.3, 0.3]) == 0
    assert float(F.tsi([2e-12, 1e-12], [3e-12, 1e-12])) == pytest.approx(2)


def test_tei_counts_epochs_from_one():
    assert F.tei([0.95, 0.5], 51) == 1 / 51
    assert F.tei([NAN, 0.5, 0.92, 0.5, 0.99], 14) == 3 / 14
    assert F.tei([0.5, 0.95], 10, epochs=[2, 4]) == 0.4
    assert F.tei([3.0, -0.5, -1.2], 10, threshold=-1, mode="min") == 0.3


def test_an_accuracy_of_exactly_ninety_percent_in_float32_reaches_the_target():
    accuracy = float(torch.tensor(90.0) / 100)
    assert accuracy < 0.9
    assert F.tei([accuracy], 1) == 1
    assert F.tei([0.89999], 1) == INF


def test_tei_is_undefined_without_scores_or_parameters():
    assert all(value.isnan() for value in (F.tei([], 5), F.tei([NAN], 5), F.tei([1.0], 0)))


def test_the_ratios():
    assert float(F.rqlsi(0.0025, 0.0144)) == pytest.approx(0.1736, abs=1e-4)
    assert F.rqlsi([1.0, 3.0], [2.0, 2.0]).tolist() == [0.5, 1.5]
    assert (F.rqtei(INF, 0.1), F.rqtei(0.1, INF), F.rqlsi(1, 0)) == (INF, 0, INF)
    assert all(value.isnan() for value in (F.rqtei(INF, INF), F.rqlsi(0, 0), F.rqlsi(NAN, 1)))


def test_the_structural_ratios():
    assert float(F.qlr([1] * 21 + [2] * 12)) == pytest.approx(0.6364, abs=5e-5)
    assert float(F.qvc(12, 3, 21)) == pytest.approx(0.1905, abs=5e-5)
    assert F.qlr([]).isnan()
    assert F.qvc(0, 3, 0).isnan()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.tsi([1, 2, 3], [1, 2]), "same epochs"),
        (lambda: F.tsi([[1, 2]], [[1, 2]]), "shape"),
        (lambda: F.tsi([1, 2], [1, 2], tail=10), "tail"),
        (lambda: F.tei(0.9, 3), "shape"),
        (lambda: F.tei([0.9], -1), "n_parameters"),
        (lambda: F.tei([0.9], 3, mode="up"), "mode"),
        (lambda: F.tei([0.9], 3, threshold=NAN), "threshold"),
        (lambda: F.tei([0.9], 3, epochs=[0]), "counted from 1"),
        (lambda: F.rqlsi(-1, 1), "negative"),
        (lambda: F.rqtei([1, 2], [1, 2, 3]), "same shape"),
        (lambda: F.rqtei(None, 1), "must be numbers"),
        (lambda: F.qlr([1, 0]), "number of qubits"),
        (lambda: F.qlr([NAN]), "number of qubits"),
        (lambda: F.qvc(12, 3, NAN), "depth"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
