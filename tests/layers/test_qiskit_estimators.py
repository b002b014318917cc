import numpy as np
import pytest
import torch
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit_machine_learning.algorithms import VQC, VQR, NeuralNetworkClassifier
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from qiskit_machine_learning.optimizers import COBYLA

from qmetric_lightning.layers.qiskit.fitted_estimator import FittedEstimator

X = np.random.default_rng(0).random((6, 2))
INDEX = np.array([0, 1, 1, 0, 1, 0])
START = np.linspace(0.2, 1.4, 4)


def parts():
    return {"feature_map": z_feature_map(2, reps=1), "ansatz": real_amplitudes(2, reps=1)}


def network(kind, **options):
    encoding, ansatz = parts().values()
    return kind(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        **options,
    )


def parity_network(**options):
    return network(SamplerQNN, interpret=lambda bits: bits % 2, output_shape=2, **options)


ESTIMATORS = {
    "text labels": (lambda **o: VQC(**parts(), **o), np.array(["b", "a"])[INDEX]),
    "one-hot labels": (lambda **o: VQC(**parts(), **o), np.eye(2)[INDEX]),
    "signs": (lambda **o: NeuralNetworkClassifier(network(EstimatorQNN), **o), 2 * INDEX - 1),
    "indices": (lambda **o: NeuralNetworkClassifier(parity_network(), **o), INDEX),
    "values": (lambda **o: VQR(**parts(), **o), X[:, 0] - 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ESTIMATORS)
def test_a_fitted_estimator_predicts_the_same_as_a_torch_module(case):
    make, targets = ESTIMATORS[case]
    estimator = make(optimizer=COBYLA(maxiter=6), initial_point=START)
    with pytest.raises(ValueError, match="fit"):
        FittedEstimator(estimator)
    module = FittedEstimator(estimator.fit(X, targets))
    decided = module.decide(module(torch.tensor(X)))
    torch.testing.assert_close(decided, module.encode(estimator.predict(X)))
    if module.classes:
        accuracy = (decided == module.encode(targets)).double().mean()
        assert accuracy == pytest.approx(estimator.score(X, targets))
