import numpy as np
import pytest
import torch
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.algorithms import VQC, VQR, NeuralNetworkClassifier
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from qiskit_machine_learning.optimizers import COBYLA, SLSQP

from qmetric_lightning import accelerate, watch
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


class Refusing:
    def run(self, *args, **kwargs):
        raise AssertionError("The primitive got a job.")


@pytest.mark.slow
@pytest.mark.parametrize("case", ESTIMATORS)
def test_an_accelerated_estimator_trains_as_the_stock_one(case, tmp_path):
    make, targets = ESTIMATORS[case]
    stock, fast = (make(optimizer=SLSQP(maxiter=2), initial_point=START) for _ in range(2))
    assert accelerate(fast) is fast
    primitive = "sampler" if isinstance(fast.neural_network, SamplerQNN) else "estimator"
    getattr(fast.neural_network, primitive).run = Refusing().run
    np.testing.assert_allclose(fast.fit(X, targets).weights, stock.fit(X, targets).weights, 1e-6)
    fast.to_dill(tmp_path / "model")
    for twin in (fast, type(fast).from_dill(tmp_path / "model")):
        assert twin.score(X, targets) == pytest.approx(stock.score(X, targets))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 1, 2)])
@pytest.mark.parametrize("input_gradients", [False, True])
def test_a_bare_network_gives_the_stock_outputs_and_jacobians(shape, input_gradients):
    inputs, options = X.flat[: np.prod(shape)].reshape(shape), {"input_gradients": input_gradients}
    for stock in (
        network(EstimatorQNN, observables=[SparsePauliOp("XZ"), SparsePauliOp("IZ")], **options),
        network(SamplerQNN, interpret=lambda b: (b % 2, b // 2), output_shape=(2, 2), **options),
    ):
        fast = accelerate(stock)
        assert isinstance(fast, type(stock))
        ours, theirs = (
            [n.forward(inputs, START), *n.backward(inputs, START)] for n in (fast, stock)
        )
        torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=0)


@pytest.mark.slow
def test_the_gradient_norm_of_a_vqc_is_that_of_parameter_shift():
    make, targets = ESTIMATORS["one-hot labels"]
    stock = make(optimizer=COBYLA(maxiter=6), initial_point=START).fit(X, targets)
    module = FittedEstimator(stock)
    optimizer = torch.optim.SGD(module.parameters(), lr=0)
    with watch(module, optimizer, verbose=False, html=False) as run:
        loss = module(torch.tensor(X))[:, 0].mean()
        loss.backward()
        optimizer.step()
        run.step(loss)
    slopes = stock.neural_network.backward(X, stock.weights)[1][:, 0].mean(0)
    assert run.report.metrics["qgn"] == pytest.approx(np.linalg.norm(slopes))
