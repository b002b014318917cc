import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, r2_score

from qmetric_lightning.task import Task, classical_reference, find_targets


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=10, deadline=None)
@given(st.integers(0, 999))
def test_the_scores_are_scikit_learns(seed):
    outputs, noise = drawn(seed, 60, 3), drawn(seed + 1, 60, 3)
    classes, numbers = (outputs + noise).argmax(1), outputs + 0.5 * noise
    expected = pytest.approx(balanced_accuracy_score(classes, outputs.argmax(1)))
    for targets in (classes, classes + 7, torch.eye(3)[classes]):
        assert Task.of(targets, outputs).score(outputs, targets) == expected
    assert Task.of(numbers).score(outputs, numbers) == pytest.approx(r2_score(numbers, outputs))


def test_outputs_of_the_wrong_sign_score_nothing():
    signs = drawn(0, 40).sign()
    assert Task.of(signs).score(-signs, signs) == 0


def test_targets_are_found_or_pointed_to():
    x, y = torch.zeros(4, 3), torch.ones(4)
    assert find_targets({"id": y + 1, "x": x, "outcome": y}) is y
    assert find_targets((x, y + 1, y), -1) is y


@pytest.mark.slow
def test_the_reference_learns_xor_and_not_noise():
    x = drawn(0, 300, 2)
    for y, low, high in ((x.prod(1) > 0, 0.9, 1), (drawn(1, 300) > 0, 0.4, 0.6)):
        assert low < classical_reference(Task.of(y), x, y).score <= high
