import copy

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.primitives import BackendEstimatorV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError, amplitude_damping_error, depolarizing_error
from qiskit_aer.primitives import EstimatorV2
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier
from qiskit_machine_learning.neural_networks import SamplerQNN
from scipy import optimize, stats
from sklearn.metrics import balanced_accuracy_score

from qmetric_lightning import accelerate, forecast
from qmetric_lightning.cli.main import main
from qmetric_lightning.cli.saved_run import load_run
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.quantities.noise.run_intervals import score_of_runs
from qmetric_lightning.task import Task
from tests.layers.noise_references import CASE, layer_of

pytestmark = pytest.mark.slow
ANGLES = torch.linspace(0.05, np.pi - 0.05, 200)[:, None]
SIDES = (ANGLES[:, 0] < np.pi / 2).long()


def one_qubit(**options):
    """Its output is cos(x), through a head that does nothing yet."""
    x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    circuit.ry(x + w - 0.3, 0)
    model = torch.nn.Sequential(layer_of((circuit, [x], [w]), **options), torch.nn.Linear(1, 1))
    torch.nn.init.ones_(model[1].weight)
    torch.nn.init.zeros_(model[1].bias)
    return model


def after_ry(error):
    model = NoiseModel()
    model.add_all_qubit_quantum_error(error, "ry")
    return model


DAMPING = after_ry(amplitude_damping_error(0.3))
DAMPED = ((0.7 * ANGLES[:, 0].cos() + 0.3 > 0) == SIDES).double().mean().item()


def accuracy(shots, shrink=1.0):
    above = stats.binom.sf(shots / 2, shots, (1 + shrink * ANGLES[:, 0].cos().numpy()) / 2)
    return np.where(SIDES, above, 1 - above).mean()


def test_scores_shots_and_the_failing_level_follow_the_closed_form():
    result = forecast(one_qubit(), ANGLES, SIDES, after_ry(depolarizing_error(0.2, 1)), [5, 101])
    for shots in (5, 101):
        assert result.ideal[shots].value == pytest.approx(accuracy(shots), abs=0.012)
        assert result.noisy[shots].value == pytest.approx(accuracy(shots, 0.8), abs=0.012)
    assert accuracy(result.fewest_shots, 0.8) > 0.987 > accuracy(result.fewest_shots // 5, 0.8)
    assert accuracy(101, 0.8**result.failing_level) == pytest.approx(0.75, abs=0.03)
    assert sum(loss.score for loss in result.losses.values()) == pytest.approx(result.loss)


def test_the_loss_goes_to_its_source_and_fine_tuning_recovers_it():
    misreading = NoiseModel()
    misreading.add_all_qubit_readout_error(ReadoutError([[1, 0], [0.3, 0.7]]))
    for source, noise in (("gates", DAMPING), ("readout", misreading)):
        model = one_qubit().requires_grad_(source == "gates")  # as Lightning's freeze() leaves it
        before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        result = forecast(model, ANGLES, SIDES, noise)
        assert result.losses[source].score == pytest.approx(accuracy(1000) - DAMPED, abs=0.01)
        assert {name for name, loss in result.losses.items() if any(loss)} == {source, "shots"}
        assert result.fine_tuned.value > 0.95
        assert "it recovers 1" in result.lead()[-1]
        assert result.epoch.circuits == 3 * len(ANGLES)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        assert torch.equal(stream, torch.get_rng_state())


def test_noise_that_drowns_the_outputs_in_the_shots_takes_the_blame():
    noise = after_ry(depolarizing_error(0.97, 1))
    losses = forecast(one_qubit(), ANGLES, SIDES, noise, [1001], fine_tune=False).losses
    assert losses["shots"].score == pytest.approx(1 - accuracy(1001), abs=0.005)
    assert losses["gates"].score == pytest.approx(accuracy(1001) - accuracy(1001, 0.03), abs=0.02)


def test_no_level_of_noise_is_blamed_for_too_few_shots():
    close = np.pi / 2 + (ANGLES - np.pi / 2) / 50
    noise = after_ry(depolarizing_error(0.001, 1))
    result = forecast(one_qubit(), close, SIDES, noise, [100], fine_tune=False)
    assert (result.failing_level, result.by_noise_level) == (None, [])
    assert "shots alone" in " ".join(result.notes)


def test_a_model_that_was_trained_for_the_noise_has_a_failing_level_above_it():
    model = one_qubit()
    torch.nn.init.constant_(model[1].bias, -0.6)
    narrow = np.pi / 2 + (ANGLES - np.pi / 2) / 3
    noise = after_ry(amplitude_damping_error(0.6))
    result = forecast(model, narrow, SIDES, noise, [10**6])
    assert (result.ideal[0].value, result.noisy[0].value) == (0.5, 1)
    assert 1 < result.failing_level < 2


def test_a_gain_that_luck_explains_is_not_claimed():
    """The model is the best there is, with this noise as without."""
    generator = torch.Generator().manual_seed(4)
    x = torch.rand(60, 1, generator=generator) * np.pi
    y = (x[:, 0] + 0.4 * torch.randn(60, generator=generator) < np.pi / 2).long()
    noise = after_ry(depolarizing_error(0.5, 1))
    results = [forecast(one_qubit(), x, y, noise, [30], seed=seed) for seed in range(3, 6)]
    tuned = [each for each in results if each.fine_tuned]
    assert max(each.fine_tuned.value - each.score.value for each in tuned) > 0.005
    assert all("not surely better" in each.lead()[-1] for each in tuned)


def test_intervals_cover_the_true_score():
    generator, classes = torch.Generator().manual_seed(0), (torch.arange(1000) < 100).long()

    def covers(task, outputs, targets, truth):
        score = score_of_runs(task, outputs[None], targets)
        return score.low <= truth <= score.high

    numbers, rare = [], []
    for _ in range(600):
        y, error = torch.randn(2, 100, 1, generator=generator)
        numbers.append(covers(Task("regression", 1), y + error / 2, y, 0.75))
        found = classes * (torch.rand(1000, generator=generator) < 0.85)
        rare.append(covers(Task("classes", 2, (0, 1), 0.5), found[:, None], classes, 0.925))
    assert 0.925 < np.mean(numbers) < 0.975
    assert 0.925 < np.mean(rare) < 0.99


def test_the_own_noise_of_an_estimator_or_a_simulated_layer_counts():
    primitive = EstimatorV2(options={"backend_options": {"noise_model": DAMPING}})
    classifier = NeuralNetworkClassifier(
        one_qubit(estimator=primitive)[0].neural_network,
        optimizer=lambda **_: optimize.OptimizeResult(x=np.array([0.3])),
    ).fit(ANGLES.numpy(), labels := 2 * SIDES.numpy() - 1)
    (replica := Replica(one_qubit())).simulate()
    for model in (classifier, accelerate(replica.model, DAMPING)):
        result = forecast(model, ANGLES, labels, fine_tune=False)
        assert (result.ideal[0].value, result.noisy[0].value) == pytest.approx((1, DAMPED))


def test_a_sampler_that_misreads_its_circuit_is_named():
    x, circuit = Parameter("x"), QuantumCircuit(1, 1)
    circuit.ry(x + (w := Parameter("w")), 0)
    circuit.measure(0, 0)
    result = forecast(layer_of((circuit, [x], [w]), SamplerQNN), ANGLES, 1 - SIDES)
    assert "the batch's average" in " ".join(result.notes)


def test_a_model_may_change_its_inputs_in_place():
    model, halves = one_qubit(), ANGLES / 2
    model.register_forward_pre_hook(lambda module, given: given[0].mul_(2))
    assert forecast(model, halves, SIDES).ideal[0].value == 1
    assert torch.equal(halves, ANGLES / 2)


@pytest.mark.parametrize(
    ("input_gradients", "has_front", "trains"),
    [(True, False, True), (False, True, True), (True, True, False)],
)
def test_the_circuits_of_training_are_those_that_qiskit_runs(input_gradients, has_front, trains):
    backend, sent = AerSimulator(), []
    backend.run = lambda jobs, **given: sent.extend(jobs) or AerSimulator().run(jobs, **given)
    layer = layer_of(
        observables=[SparsePauliOp(["ZZI", "IIZ"]), SparsePauliOp(["XII", "ZII"])],
        estimator=BackendEstimatorV2(backend=backend, options={"default_precision": 0.5}),
        input_gradients=input_gradients,
    )
    model = torch.nn.Sequential(*[torch.nn.Linear(3, 3)] * has_front, layer.requires_grad_(trains))
    x = ANGLES[:12].reshape(4, 3)
    results = [forecast(each, x, x[:, :2]) for each in (model, accelerate(copy.deepcopy(model)))]
    assert not sent
    model(x[:1]).sum().backward()
    assert [each.epoch.circuits for each in results] == [4 * len(sent)] * 2


def on_aer(routed, roles, device, shots, seed=0):
    """The stock layer, which reads the parity of three qubits."""
    options = {"seed_simulator": seed}
    return layer_of(
        (routed, *roles),
        observables=SparsePauliOp("ZZZ").apply_layout(routed.layout),
        estimator=BackendEstimatorV2(backend=AerSimulator.from_backend(device), options=options),
        default_precision=shots**-0.5,
    )


def test_it_agrees_with_a_real_run_of_the_stock_layer_on_aer(tmp_path):
    device, x = FakeManilaV2(), torch.rand(80, 3, generator=torch.Generator().manual_seed(0))
    y = accelerate(layer_of())(x)[:, 0] > 0
    result = forecast(layer_of(), x, y, device, 16, fine_tune=False)
    routed = transpile(CASE[0], device, seed_transpiler=0)
    stock = on_aer(routed, CASE[1:], device, 16)
    assert result.score.low < balanced_accuracy_score(y, stock(x)[:, 0] > 0) < result.score.high < 1
    (cost,) = result.layers.values()
    assert (cost.depth, cost.two_qubit_gates) == (routed.depth(), routed.count_ops()["cx"])
    assert cost.routing_gates > 0
    assert result.epoch[:2] == (80 * 13, 80 * 13 * 16)
    assert "routing counts as gates" in " ".join(forecast(stock, x, y, fine_tune=False).notes)
    assert list(result.layers) == ["TorchConnector"]
    routed.measure_active()
    shot = device.default_rep_delay + routed.estimate_duration(device.target)
    assert result.prediction.seconds - 2 == pytest.approx(16 * shot, rel=0.01)
    assert "routing" in str(result)
    for name in ("f.csv", "f.tex", "f.html"):
        assert "Noisy" in result.save(tmp_path / name).read_text()


def test_without_noise_only_shots_count_and_no_primitive_is_called(monkeypatch):
    model = one_qubit()
    monkeypatch.setattr(type(model[0].neural_network.estimator), "run", None)
    result = forecast(model, ANGLES.numpy(), ANGLES.cos().numpy(), shots=10)
    expected = 1 - (ANGLES.sin() ** 2).mean() / 10 / ANGLES.cos().var(correction=0)
    assert (result.metric, result.noisy, list(result.losses)) == ("R²", {}, ["shots"])
    assert result.score.value == pytest.approx(expected.item(), abs=0.01)


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"shots": 0}, "shots must be"),
        ({"shots": []}, "shots must be"),
        ({"backend": "manila"}, "must be a qiskit_aer"),
        ({"backend": NoiseModel()}, "touches no gate"),
        ({"targets": SIDES[:5]}, "same number of rows"),
        ({"targets": 0 * SIDES}, "the same in all rows"),
        ({"inputs": ANGLES * torch.nan}, "not finite"),
        ({"model": torch.nn.Linear(1, 1)}, "no quantum layer"),
    ],
)
def test_bad_input_is_named(changed, words):
    with pytest.raises(ValueError, match=words):
        forecast(**{"model": one_qubit(), "inputs": ANGLES, "targets": SIDES} | changed)


@pytest.fixture(scope="module")
def case_study_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("case_study")
    main(["train", "--model=hybrid", f"--trainer.default_root_dir={folder}"])
    return next(folder.rglob("qmetric.json")).parent


def test_the_trained_case_study_scores_on_aer_as_forecast(case_study_run):
    (model, data), device = load_run(case_study_run), FakeManilaV2()
    x, y = map(torch.cat, zip(*data.val_dataloader(), strict=True))
    result = forecast(model, x, y, device, [4, 1024])
    network, weights = model.quantum.neural_network, model.quantum.weight
    routed = transpile(network.circuit, device, seed_transpiler=0)

    @torch.no_grad()
    def score(shots, seed):
        roles = network.input_params, network.weight_params
        model.quantum = on_aer(routed, roles, device, shots, seed * 10**6)
        model.quantum.weight.copy_(weights)
        return balanced_accuracy_score(y, model(x).flatten() > 0.5)

    assert 0.9 < result.score.low <= score(1024, 0) <= result.score.high
    # With few shots the noise shows, and the mean of six runs tells it from the ideal circuit.
    mean = np.mean([score(4, seed) for seed in range(6)])
    assert abs(mean - result.noisy[4].value) < 0.045 < result.ideal[4].value - mean


def test_the_command_reads_a_saved_run(case_study_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = str(case_study_run)
    main(["forecast", run, "--backend", "FakeManilaV2", "--shots", "8", "64", "--csv", "f.csv"])
    assert "64 shots under the backend fake_manila" in capsys.readouterr().out
    assert len((tmp_path / "f.csv").read_text().splitlines()) == 4
    with pytest.raises(SystemExit):
        main(["forecast", run, "--backend", "manilla"])
    assert "nearest names are manila" in capsys.readouterr().err
