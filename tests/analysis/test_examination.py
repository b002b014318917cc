import copy

import numpy as np
import pandas as pd
import pytest
import torch
from qiskit.primitives import StatevectorEstimator
from qiskit_machine_learning.algorithms import VQC, NeuralNetworkClassifier, NeuralNetworkRegressor
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.optimizers import COBYLA
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn

from qmetric_lightning import accelerate, examine
from tests.callbacks import runs
from tests.callbacks.runs import Classifier, data, network, only, reference_metrics

pytestmark = pytest.mark.slow


class Forbidden(StatevectorEstimator):
    def run(self, *args, **kwargs):
        raise AssertionError("a job was sent")


def test_it_measures_the_model_as_it_stands_and_leaves_it_alone():
    quantum = TorchConnector(network(estimator=Forbidden()))
    model = Classifier(quantum, before=nn.Sequential(nn.BatchNorm1d(2, eps=1e-12), nn.Dropout()))
    (inputs, targets), before = data(300), copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    report = examine(model, inputs, targets)

    expected = reference_metrics(quantum, inputs)
    assert only(report.metrics, expected) == pytest.approx(expected, rel=1e-3)
    assert "ideal circuit" in report.verdict.message
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())


def test_every_form_of_rows_gives_one_report():
    model, (inputs, targets) = Classifier(), data(40)
    expected = examine(model, inputs, targets)
    for rows in [
        (pd.DataFrame(inputs.double().numpy()), pd.Series(targets.numpy())),
        (runs.loader(40, batch_size=16),),
    ]:
        with torch.inference_mode():
            report = examine(model, *rows)
        assert report.metrics == pytest.approx(expected.metrics, rel=1e-4)
        assert report.verdict == expected.verdict


def test_a_fitted_vqc_with_text_labels():
    inputs, classes = (each.numpy() for each in data(40))
    labels = np.array(["no", "yes"])[classes.astype(int)]
    vqc = VQC(2, optimizer=COBYLA(maxiter=8), initial_point=np.linspace(0, 1, 8))
    vqc.fit(inputs[:12], labels[:12])
    report = examine(vqc, inputs, labels)
    (layer,) = report.layers.values()
    assert (report.run.model, layer.qubits) == ("VQC", 2)
    # The estimator's sampler may draw shots, which can turn a row at the boundary.
    expected = balanced_accuracy_score(labels, vqc.predict(inputs))
    assert report.run.scores.model == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("kind", [NeuralNetworkClassifier, NeuralNetworkRegressor])
def test_a_fitted_network_gets_the_score_of_its_own_predictions(kind):
    inputs, classes = (each.numpy() for each in data(40))
    is_regressor = kind is NeuralNetworkRegressor
    targets = inputs[:, 0] - 0.5 if is_regressor else 2 * classes - 1
    estimator = kind(network(), optimizer=COBYLA(maxiter=30), initial_point=np.ones(4))
    accelerate(estimator).fit(inputs, targets)
    score = r2_score if is_regressor else balanced_accuracy_score
    expected = max(score(targets, estimator.predict(inputs)), -1)
    report = examine(estimator, inputs, targets, trials=False)
    assert report.run.scores.model == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model", data()[0]), "torch module or a fitted Qiskit estimator"),
        ((nn.Linear(2, 1), data()[0], torch.zeros(3)), "equally many rows"),
        ((nn.Linear(2, 1), data()[0], ["a"] * 16), "text labels"),
        ((nn.Linear(2, 1), torch.zeros(0, 2)), "at least one row"),
        ((VQC(2), data()[0]), "fit"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        examine(*arguments)
