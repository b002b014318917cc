"""The verdict and the trials take the loss as the user's own step has it."""

import math
from dataclasses import replace

import pytest
import torch
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch import nn
from torch.nn import functional as F

from qmetric_lightning import accelerate
from tests.inquiry.recipes import Recipe, bare, quantum, squared

pytestmark = pytest.mark.slow
FIELDS = SparsePauliOp(["IZ", "ZI"])  # its lowest eigenvalue is -2
ISING = SparsePauliOp(["ZZ", "IX", "XI"], [1, 0.75, 0.75])


def energy(loss=torch.mean, **circuit):
    parts = bare(words="ry:x ry", readout=[FIELDS], **circuit)
    return Recipe(parts, loss=lambda out, y: loss(out), span=0, held_out=None, epochs=16)


@pytest.mark.parametrize(("batch", "accumulate"), [(16, 1), (8, 2)])
def test_a_summed_energy_is_given_over_the_users_own_rows(batch, accumulate):
    report = replace(energy(torch.sum), batch=batch, accumulate=accumulate).fit()
    assert (report.verdict.outcome, report.findings[0].code) == ("learned", "no_entanglement")
    assert report.run.scores.model == pytest.approx(2 * batch, rel=0.01)


def test_a_noisy_energy_is_the_one_that_the_run_reached():
    noise = NoiseModel(basis_gates=["ry"])
    noise.add_all_qubit_quantum_error(depolarizing_error(0.3, 1), "ry")
    report = energy(noise=noise).fit()
    assert report.run.scores.model == pytest.approx(2 * 0.7**2, rel=0.02)
    assert (report.verdict.outcome, report.findings[0].stage) == ("partly", "device")


def test_an_energy_that_trains_too_slowly_is_not_told_to_scale_its_inputs():
    assert replace(energy(), rate=1e-4).fit().findings[0].code == "optimizer_falls_short"


def test_a_trial_feels_a_penalty_on_the_circuits_weights():
    layers = []

    def parts():
        layers.append(quantum("ry:x ry", readout=["IZ"]))
        return layers

    def loss(out, y):
        return squared(out, y) + 20 * layers[0].weight.square().sum()

    report = Recipe(parts, lambda x: x[:, 0].sin(), loss).fit()
    assert report.findings[0].code == "penalty_dominates"


def test_a_column_that_the_loss_leaves_out_is_scored():
    def parts():
        return [quantum("ry:x ry", start=lambda n: torch.full((n,), 1.5)), nn.Linear(2, 2)]

    report = Recipe(parts, torch.sin, lambda out, y: F.mse_loss(out[:, :1], y[:, :1])).fit()
    assert report.verdict.has_failed
    assert report.findings[0].stage == "loss"


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: ((1 - out.softmax(1)) ** 2 * -out.log_softmax(1))[range(len(y)), y],
        lambda out, y: (-out.softmax(1).log()).gather(1, y[:, None]),
        lambda out, y: F.one_hot(y, 2) * ((out.softmax(1) - 1) * out.log_softmax(1)),
    ],
    ids=["indexed", "gathered", "masked"],
)
def test_a_table_of_each_classs_loss_is_not_taken_for_the_predictions(loss):
    recipe = Recipe(
        lambda: [quantum(), nn.Linear(2, 2)], loss=lambda *a: loss(a[0], a[1].long()).mean()
    )
    report = recipe.fit()
    assert (report.verdict.outcome, report.run.scores.model > 0.9) == ("learned", True)


@pytest.mark.parametrize("lowest", [-1, 0])
def test_a_hinge_is_read_by_the_outputs_sign(lowest):
    def hinge(out, y):
        return (1 - out[:, 0] * (lowest + (1 - lowest) * y)).relu().mean()

    report = Recipe(loss=hinge).fit()
    assert report.verdict.has_failed == (lowest == 0)


@pytest.mark.parametrize(
    ("loss", "words"),
    [(lambda e: -e.mean(), "drives it up"), (lambda e: e.square().mean(), "drives it to 0")],
)
def test_an_energy_that_is_driven_elsewhere_is_no_success(loss, words):
    recipe = replace(energy(loss), parts=bare(words="ry:x ry cx ry", readout=[ISING]))
    report = recipe.fit()
    assert (report.verdict.outcome, report.findings[0].code) == ("partly", "energy_not_minimised")
    assert words in report.findings[0].message
    assert report.run.get("goal")["energy"]["lowest"] == pytest.approx(-math.sqrt(1 + 4 * 0.75**2))


def test_a_cost_of_z_terms_may_be_maximised():
    assert energy(lambda e: -e.mean()).fit().verdict.outcome == "learned"


@pytest.mark.parametrize("takes_log", [True, False])
def test_a_distribution_is_held_against_the_one_in_the_loss(takes_log):
    wanted = torch.tensor([0.55, 0.0, 0.0, 0.45])

    def parts():
        circuit = real_amplitudes(2, reps=1)
        network = SamplerQNN(circuit=circuit, weight_params=circuit.parameters)
        return [lambda x: x[0, :0], accelerate(TorchConnector(network, [0.5, 1.0, 0.3, 0.2]))]

    def loss(out, y):
        return F.kl_div((out + 1e-9).log() if takes_log else out, wanted, reduction="sum")

    report = Recipe(parts, loss=loss, span=0, held_out=None, epochs=40).fit()
    warnings = [each.code for each in report.findings if each.severity == "warning"]
    assert warnings[:1] == ([] if takes_log else ["distribution_missed"])
    fidelity = report.run.get("goal")["distribution"]["fidelity"]
    assert fidelity == pytest.approx(1 if takes_log else 0.55, abs=0.05)


def test_errors_that_are_averaged_before_they_are_squared_blame_the_loss():
    recipe = Recipe(target=lambda x: x.sum(1), loss=lambda out, y: (out[:, 0] - y).mean() ** 2)
    cause = replace(recipe, batch=192).fit().findings[0]
    assert cause.code == "loss_misleads"
    assert "exchange their predictions" in cause.message
