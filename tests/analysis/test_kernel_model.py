from functools import partial

import numpy as np
import pytest
from qiskit.circuit.library import z_feature_map, zz_feature_map
from qiskit_machine_learning.algorithms import QSVC
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from sklearn.svm import SVC, SVR

from qmetric_lightning import examine, quantum_kernel

pytestmark = pytest.mark.slow
ROWS = np.random.default_rng(0).uniform(0, np.pi, (200, 7))
LABELS = np.where(ROWS[:, 0] > np.pi / 2, "high", "low")
TRAIN, TEST = slice(100), slice(100, None)


def fitted(feature_map, scale=1, kind=SVC, targets=LABELS):
    model = kind(kernel=partial(quantum_kernel, feature_map))
    return model.fit(scale * ROWS[TRAIN], targets[TRAIN])


def message(report):
    return next((f.message for f in report.findings if f.code == "kernel_concentration"), None)


def test_a_qsvc_that_only_memorizes_is_named_and_its_kernel_is_not_called():
    kernel = FidelityStatevectorKernel(feature_map=zz_feature_map(7, reps=1))
    model = QSVC(quantum_kernel=kernel).fit(ROWS[TRAIN], LABELS[TRAIN])
    scores = [model.score(ROWS[part], LABELS[part]) for part in (TEST, TRAIN)]
    kernel._get_statevector = None
    report = examine(model, ROWS[TEST], LABELS[TEST])
    assert (report.findings[0].code, report.findings[0].severity) == (
        "kernel_concentration",
        "warning",
    )
    assert "{:.2f} on new rows, and {:.2f} in training".format(*scores) in message(report)
    assert report.verdict.outcome != "learned"


@pytest.mark.parametrize("given", [(ROWS[TEST],), (ROWS[TRAIN], LABELS[TRAIN])])
def test_it_is_named_without_new_labelled_rows(given):
    assert "is not known" in message(examine(fitted(zz_feature_map(7)), *given))


def test_a_regressor_and_a_kernel_of_ones():
    model = fitted(zz_feature_map(7), kind=SVR, targets=ROWS[:, 0])
    score = model.score(ROWS[TEST], ROWS[TEST, 0])
    assert f"scores {score:.2f}" in message(examine(model, ROWS[TEST], ROWS[TEST, 0]))
    model = fitted(z_feature_map(7, reps=1), 0.001)
    report = examine(model, 0.001 * ROWS[TEST], LABELS[TEST])
    assert "Scale the inputs up" in message(report)
    assert report.run.get("kernel")["training_score"] == model.score(
        0.001 * ROWS[TRAIN], LABELS[TRAIN]
    )


@pytest.mark.parametrize("scale", [0.1, 0.5])
def test_a_kernel_that_works_is_not_named(scale):
    model = fitted(z_feature_map(7, reps=1), scale)
    assert model.score(scale * ROWS[TEST], LABELS[TEST]) > 0.8
    assert not message(examine(model, scale * ROWS[TEST], LABELS[TEST]))


def test_a_kernel_that_cannot_be_read_is_refused():
    with pytest.raises(TypeError, match="partial"):
        examine(SVC().fit(ROWS, LABELS), ROWS, LABELS)
