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
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from qmetric_lightning import accelerate, forecast
from qmetric_lightning.cli.main import main
from tests.layers.noise_references import CASE, layer_of

pytestmark = pytest.mark.slow
ANGLES = torch.linspace(0.05, np.pi - 0.05, 200)[:, None]
SIDES = (ANGLES[:, 0] < np.pi / 2).long()


def one_qubit():
    """Its output is cos(x), through a head that does nothing yet."""
    x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    circuit.ry(x + w - 0.3, 0)
    model = torch.nn.Sequential(layer_of((circuit, [x], [w])), torch.nn.Linear(1, 1))
    torch.nn.init.ones_(model[1].weight)
    torch.nn.init.zeros_(model[1].bias)
    return model


def after_ry(error):
    model = NoiseModel()
    model.add_all_qubit_quantum_error(error, "ry")
    return model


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
    for source, noise in (
        ("gates", after_ry(amplitude_damping_error(0.3))),
        ("readout", misreading),
    ):
        model = one_qubit()
        before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        result = forecast(model, ANGLES, SIDES, noise)
        lost = ((0.7 * ANGLES[:, 0].cos() + 0.3 > 0) != SIDES).double().mean().item()
        assert result.losses[source].score == pytest.approx(lost)
        assert sum(abs(loss.score) for loss in result.losses.values()) < lost + 0.01
        assert result.fine_tuned.value > 1 - lost / 3
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        assert torch.equal(stream, torch.get_rng_state())


def test_it_agrees_with_a_real_run_of_the_stock_layer_on_aer(tmp_path):
    device, x = FakeManilaV2(), torch.rand(80, 3, generator=torch.Generator().manual_seed(0))
    y = accelerate(layer_of())(x)[:, 0] > 0
    result = forecast(layer_of(), x, y, device, 16, fine_tune=False)
    routed = transpile(CASE[0], device, seed_transpiler=0)
    stock = layer_of(
        (routed, *CASE[1:]),
        observables=SparsePauliOp("ZZZ").apply_layout(routed.layout),
        estimator=BackendEstimatorV2(
            backend=AerSimulator.from_backend(device), options={"seed_simulator": 0}
        ),
        default_precision=0.25,
    )
    assert result.score.low < balanced_accuracy_score(y, stock(x)[:, 0] > 0) < result.score.high < 1
    (cost,) = result.layers.values()
    assert (cost.depth, cost.two_qubit_gates) == (routed.depth(), routed.count_ops()["cx"])
    assert cost.routing_gates > 0
    assert result.epoch[:2] == (80 * 13, 80 * 13 * 16)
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


def test_the_command_reads_a_saved_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["train", "--trainer.max_epochs=1"])
    run = str(next(tmp_path.rglob("qmetric.json")).parent)
    main(["forecast", run, "--backend", "FakeManilaV2", "--shots", "8", "64", "--csv", "f.csv"])
    assert "64 shots under the backend fake_manila" in capsys.readouterr().out
    assert len((tmp_path / "f.csv").read_text().splitlines()) == 4
    with pytest.raises(SystemExit):
        main(["forecast", run, "--backend", "manilla"])
    assert "nearest names are manila" in capsys.readouterr().err
