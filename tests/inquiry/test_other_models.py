"""Models that are no plain chain from a table of inputs to its targets."""

from dataclasses import replace

import pytest
import torch
from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from sklearn.decomposition import PCA
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate
from tests.inquiry.recipes import Recipe, Trained, fit, quantum, sines, squared, warnings_of

pytestmark = pytest.mark.slow


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.cell, self.head = nn.Linear(3, 2), quantum("ry:x ry"), nn.Linear(2, 1)

    def forward(self, x):
        state = x.new_zeros(len(x), 2)
        for step in x.split(1, dim=1):
            state = self.cell(self.mix(torch.cat([step, state], 1)))
        return self.head(state)


def test_the_signal_is_followed_through_every_call_of_a_recurrent_cell():
    report = Recipe(lambda: [Recurrent(), torch.sigmoid], lambda x: x[:, 1], squared).fit()
    assert report.run.signal["circuit_inputs"] > 0.9
    assert warnings_of(report)[0] == ("head_cannot_fit", "head")


class Pair(nn.Module):
    def __init__(self, measure):
        super().__init__()
        self.tower, self.measure = nn.Sequential(nn.Linear(1, 2), quantum("ry:x ry")), measure

    def forward(self, x):
        return self.measure(self.tower(x[:, :1]), self.tower(x[:, 1:]))


@pytest.mark.parametrize(
    "measure", [F.pairwise_distance, lambda a, b: ((a - b).square().sum(1) + 1e-6).sqrt()]
)
def test_a_contrastive_loss_is_read_by_its_distances(measure):
    def loss(distance, alike):
        return (alike * distance**2 + (1 - alike) * F.relu(1 - distance) ** 2).mean()

    recipe = Recipe(lambda: [Pair(measure)], lambda x: x.prod(1) > 0, loss)
    report = replace(recipe, prepare=lambda x: x.sign() + 0.2 * x).fit()
    assert (report.verdict.outcome, report.run.scores.model) == ("learned", 1)


def test_a_batch_may_be_a_list_of_rows():
    listed, stacked = (Recipe(collate=how, held_out=None).fit() for how in (list, None))
    assert listed.verdict.outcome == "learned"
    assert listed.run.scores.model == stacked.run.scores.model


def test_training_rows_are_scored_without_the_dropout_that_evaluation_turns_off():
    circuit, head = sines(1)()
    recipe = Recipe(lambda: [circuit, nn.Dropout(0.7), head], held_out=None, epochs=12)
    report = recipe.fit()
    torch.manual_seed(0)
    x = (2 * torch.rand(320, 2) - 1)[:192]
    expected = balanced_accuracy_score(recipe.target(x), head(circuit(x))[:, 0] > 0)
    assert (report.verdict.outcome, warnings_of(report)) == ("learned", [])
    assert report.run.scores.model == pytest.approx(expected)


def test_scoring_without_dropout_does_not_take_the_shots_away():
    def parts():
        return [quantum("ry:x ry", shots=1), nn.Dropout(0.05), nn.Linear(2, 1)]

    assert Recipe(parts, held_out=None, span=0.4).fit().verdict.has_failed


def test_a_dropout_that_may_stay_on_is_named():
    circuit, head = sines(1)()
    recipe = Recipe(lambda: [circuit, lambda z: F.dropout(z, 0.8), head], held_out=None, epochs=12)
    assert warnings_of(recipe.fit())[0] == ("validation_differs", "head")


class Solver(Trained):
    """Solves u' = cos(t) with u(0) = 2. Only validation knows the solution."""

    def __init__(self, anchor=1.0, graph=True, shift=0.0):
        super().__init__()
        self.net, self.anchor, self.graph = nn.Sequential(*sines(1)()), anchor, graph
        self.shift = shift

    def forward(self, t):
        return self.net(t.expand(-1, 2))[:, 0]

    def training_step(self, batch):
        t = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(t).sum(), t, create_graph=self.graph)
        start = self(t.new_zeros(1, 1)) + self.shift - 2
        return (slope - t.cos()).square().mean() + self.anchor * start.square().mean()

    def validation_step(self, batch):
        self.log("val_error", F.mse_loss(self(batch[0]) + self.shift, batch[1]))


def solve(**settings):
    torch.manual_seed(0)
    t, solver = torch.linspace(0, 6, 128)[:, None], Solver(**settings)
    train = DataLoader(TensorDataset(t), 16, shuffle=True)
    report = fit(solver, train, DataLoader(TensorDataset(t, t[:, 0].sin() + 2), 128), epochs=12)
    return report, r2_score(t[:, 0].sin() + 2, solver(t).detach())


def test_targets_that_only_validation_has_give_the_score():
    report, expected = solve()
    assert (report.verdict.outcome, warnings_of(report)) == ("learned", [])
    assert report.run.scores.model == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("slip", "words"), [({"anchor": 0.0}, "boundary terms"), ({"graph": False}, "create_graph")]
)
def test_a_residual_that_is_met_in_vain_is_no_success(slip, words):
    report, _ = solve(**slip)
    assert warnings_of(report)[0] == ("loss_met_in_vain", "loss")
    assert words in report.findings[0].message


def test_outputs_that_validation_changes_are_not_held_against_its_targets():
    report, _ = solve(shift=2.0)
    assert not report.verdict.has_failed


class Sampled(Trained):
    """A distribution over two bits, under a `cost` of it and the batch."""

    def __init__(self, cost, reps=1):
        super().__init__()
        circuit = QuantumCircuit(2).compose(real_amplitudes(2, reps=reps))
        network = SamplerQNN(circuit=circuit, weight_params=circuit.parameters)
        self.sampler = accelerate(TorchConnector(network, [0.7] * circuit.num_parameters))
        self.cost = cost

    def training_step(self, batch):
        shares = self.sampler().flatten()
        self.log("fidelity", shares[0])
        return self.cost(shares, batch)


@pytest.mark.parametrize(("reps", "fidelity"), [(1, 1.0), (0, 0.5)])
def test_a_distribution_is_held_against_its_samples(reps, fidelity):
    module = Sampled(lambda shares, drawn: -shares[drawn].log().mean(), reps)
    module.log = lambda *given: None
    report = fit(module, DataLoader(torch.tensor([0, 3] * 80), 16), epochs=8)
    assert report.run.get("goal")["distribution"]["fidelity"] == pytest.approx(fidelity, abs=0.01)
    assert [stage for _, stage in warnings_of(report)][:1] == ["circuit"] * (not reps)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_logged_fidelity_that_ends_low_is_no_success(sign):
    report = fit(Sampled(lambda shares, _: sign * shares[0]), DataLoader(range(10)), epochs=8)
    assert warnings_of(report)[:1] == [("loss_met_in_vain", "loss")] * (sign == 1)


class LastStep(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(1, 8, batch_first=True)

    def forward(self, x):
        return self.cell(x[..., None])[0][:, -1, :2]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_front_is_tried_again_on_batches_of_its_own_size(kind):
    report = Recipe(lambda: [LastStep(kind), *sines(1)()], rate=1e-4, batch=16).fit()
    assert warnings_of(report)[0] == ("optimizer_falls_short", "optimizer")
    assert report.run.trials["usual_optimizer"].score > 0.9


def test_no_trial_draws_from_the_users_generator():
    states = []
    for steps_matter in (False, True):
        own = torch.Generator().manual_seed(0)

        def jitter(x, own=own):
            return x + 0.01 * torch.randn(x.shape, generator=own)

        report = Recipe(lambda: [jitter, *sines(1)()], rate=0.1 if steps_matter else 1e-4).fit()
        assert bool(report.run.trials) != steps_matter
        states.append(own.get_state())
    assert states[0].equal(states[1])


class Rebuilder(Trained):
    def __init__(self, last):
        super().__init__()
        self.net, self.last = nn.Sequential(nn.Linear(4, 2), *sines(4)()), last

    def training_step(self, batch):
        return F.mse_loss(self.last(self.net(batch)), batch)


@pytest.mark.parametrize("last", [torch.clone, torch.sigmoid])
def test_an_autoencoder_is_held_against_pca(last):
    torch.manual_seed(0)
    x = 0.5 * torch.randn(192, 4)
    report = fit(Rebuilder(last), DataLoader(x, 32), epochs=12)
    assert warnings_of(report)[:1] == [("inputs_not_rebuilt", "head")] * (last is torch.sigmoid)
    if last is torch.sigmoid:
        expected = PCA(2).fit(x).explained_variance_ratio_.sum()
        assert report.run.get("goal")["rebuilding"]["pca"] == pytest.approx(expected, abs=1e-4)
