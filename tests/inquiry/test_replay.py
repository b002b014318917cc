"""The traced step is run again faithfully, or not at all."""

from dataclasses import replace

import pennylane as qml
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate
from qmetric_lightning.inquiry.operation_trace import Tracer, ancestry, run_operation
from tests.inquiry.recipes import Recipe, Trained, fit, sines, squared, warnings_of

mse = F.mse_loss


def replayed(function, traced_on, given):
    with Tracer() as tracer:
        end = tracer.node(function(traced_on))
    values = {}
    for node in ancestry([end]):
        held = given if node.tensor is traced_on else node.tensor
        values[node] = run_operation(node, values) if node.function else held
    return values[end]


def test_a_sparse_matrix_is_not_written_beyond_the_size_that_it_had():
    def diagonal(x):
        places = torch.ones_like(x).cumsum(0).long().expand(2, -1) - 1
        return torch.sparse_coo_tensor(places, x, (4, 4), check_invariants=False).to_dense()

    assert replayed(diagonal, torch.zeros(4), torch.ones(4)).equal(torch.eye(4))
    with pytest.raises(RuntimeError, match="size is inconsistent"):
        replayed(diagonal, torch.zeros(4), torch.ones(61))


@pytest.mark.parametrize("kind", ["attention", "lstm"])
def test_dropout_within_an_operation_is_turned_off(kind):
    torch.manual_seed(0)
    layers = {"attention": nn.MultiheadAttention(4, 1, 0.5), "lstm": nn.LSTM(4, 4, 2, dropout=0.5)}
    layer, x = layers[kind], torch.randn(5, 3, 4)

    def apply(x):
        return layer(*[x] * (3 if kind == "attention" else 1))[0]

    again = replayed(apply, x, x)
    layer.eval()
    assert torch.allclose(again, apply(x), atol=1e-6)


class Patches(nn.Module):
    """Calls the circuit on as many patches as a batch has rows."""

    def __init__(self):
        super().__init__()
        self.circuit, self.head = sines(1)()

    def forward(self, x):
        return self.head(torch.stack([self.circuit(x[:, at]) for at in range(8)], 1).mean(1))


@pytest.mark.slow
def test_a_loop_over_patches_is_not_taken_for_one_over_rows():
    recipe = Recipe(lambda: [Patches()], lambda x: x[:, ::2].mean(1), squared, width=16, batch=8)
    report = replace(recipe, prepare=lambda x: x.view(-1, 8, 2), rate=1e-4, epochs=2).fit()
    assert report.run.get("replayed") == pytest.approx(report.run.scores.model, abs=1e-4)
    assert report.run.trials["usual_optimizer"].score > 0.9


class Custom(Trained):
    def __init__(self, predict, rate=0.1):
        super().__init__()
        self.net, self.predict, self.rate = nn.Sequential(*sines(1)()), predict, rate

    def training_step(self, batch):
        return mse(self.predict(self, batch[0]), batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def run(make, epochs=11):
    torch.manual_seed(0)
    x = 2 * torch.rand(256, 2) - 1
    rows, module = TensorDataset(x, x[:, :1]), make()
    return fit(module, DataLoader(rows, 32), DataLoader(rows, 256), epochs=epochs), module, x


def annealed(module, x):
    return module.net(x) * min(1.0, 0.2 + module.current_epoch / 5)


@pytest.mark.slow
def test_a_step_that_changes_during_the_run_is_read_as_it_ends():
    report, module, x = run(lambda: Custom(annealed))
    assert report.verdict.outcome == "learned"
    expected = r2_score(x[:, 0], module.net(x).detach())
    assert report.run.scores.model == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_a_change_through_a_view_gives_no_score_in_place_of_a_wrong_one():
    def shifted(module, x):
        outputs = module.net(x)
        outputs[:, 0].add_(2)
        return outputs

    assert run(lambda: Custom(shifted))[0].verdict.outcome == "unknown"


@pytest.mark.slow
def test_sequences_may_be_padded_batch_by_batch():
    def padded(rows):
        sequences, targets = zip(*rows, strict=True)
        return pad_sequence(sequences, batch_first=True), torch.stack(targets)

    torch.manual_seed(0)
    sequences = [torch.rand(int(length), 2) - 0.5 for length in torch.randint(1, 40, (300,))]
    rows = [(each, each[0, :1]) for each in sequences]
    loaders = (DataLoader(part, 16, collate_fn=padded) for part in (rows[:200], rows[200:]))
    report = fit(Custom(lambda module, x: module.net(x[:, 0]), 1e-5), *loaders, epochs=4)
    assert report.run.scores.reference > 0.95
    assert warnings_of(report)[0] == ("optimizer_falls_short", "optimizer")


class Bare(Trained):
    def __init__(self, is_registered):
        super().__init__()

        @qml.qnode(qml.device("default.qubit", wires=2), interface="torch")
        def circuit(weights, rows):
            qml.AngleEmbedding(rows, range(2), rotation="Y")
            qml.BasicEntanglerLayers(weights, range(2), qml.RY)
            return [qml.expval(qml.Z(wire)) for wire in range(2)]

        self.circuit, self.bias = accelerate(circuit), nn.Parameter(torch.zeros(()))
        weights = torch.full((1, 2), 0.2, requires_grad=True)
        self.weights = nn.Parameter(weights) if is_registered else weights

    def predict(self, x):
        return self.circuit(self.weights, x)[0] + self.bias

    def training_step(self, batch):
        return mse(self.predict(batch[0]), batch[1][:, 0].sign())


@pytest.mark.slow
@pytest.mark.parametrize("is_registered", [True, False])
def test_a_bare_qnode_stays_in_the_trace(is_registered):
    report, module, x = run(lambda: Bare(is_registered))
    assert report.run.get("traced")["reaches_circuit"]
    assert warnings_of(report)[:1] == [("unregistered_weights", "optimizer")] * (not is_registered)
    expected = balanced_accuracy_score(x[:, 0] > 0, module.predict(x) > 0)
    assert report.verdict.has_failed == (expected < 0.8)


class Quiet(Trained):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*sines(1)())

    def training_step(self, batch):
        return mse(self.net(batch[0]), batch[1])


class Counted(TensorDataset):
    reads = 0

    def __getitem__(self, place):
        self.reads += 1
        return super().__getitem__(place)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "order"), [(TensorDataset, [0, 1]), (TensorDataset, [1, 0]), (Counted, [1, 0])]
)
def test_a_validation_loader_without_its_step_is_scored_if_it_is_plain(kind, order):
    torch.manual_seed(0)
    x, module = 2 * torch.rand(300, 2) - 1, Quiet()
    held_out = kind(x[200:, order], x[200:, :1])
    train = DataLoader(TensorDataset(x[:200], x[:200, :1]), 32)
    report = fit(module, train, DataLoader(held_out), epochs=8)
    if kind is Counted:
        assert (report.run.scores.source, held_out.reads) == ("training", 0)
        return
    expected = r2_score(x[200:, 0], module.net(x[200:, order]).detach())
    assert report.run.scores.model == pytest.approx(max(expected, -1), abs=1e-4)
    assert warnings_of(report)[:1] == [("sets_differ", "data")] * (order == [1, 0])
