"""Steps with several heads, several fields, or outputs that are not the predictions themselves."""

import pennylane as qml
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import accelerate
from tests.inquiry.recipes import Trained, fit, quantum, sines, warnings_of

pytestmark = pytest.mark.slow
mse = F.mse_loss


class TwoHeads(Trained):
    def __init__(self, loss, check=None):
        super().__init__()
        (self.circuit, self.logits), self.number = sines(2)(), nn.Linear(2, 1)
        self.loss, self.check = loss, check or loss

    def forward(self, x):
        features = self.circuit(x)
        return self.logits(features), self.number(features)[:, 0]

    def training_step(self, batch):
        return self.loss(*self(batch[0]), *batch[1:])

    def validation_step(self, batch):
        self.log("val_loss", self.check(*self(batch[0]), *batch[1:]))


def run(make, fields, epochs=10):
    """The report, the module, and the validation rows."""
    torch.manual_seed(0)
    x = 2 * torch.rand(320, 2) - 1
    rows, module = TensorDataset(x, *fields(x)), make()
    loaders = (DataLoader(TensorDataset(*rows[at]), 32) for at in (slice(192), slice(192, None)))
    return fit(module, *loaders, epochs=epochs), module, rows[192:]


def number(x):
    return [x.sum(1) + 0.1 * torch.randn(len(x))]


def classes(x):
    return [(x[:, 0] > 0).long()]


def missing(values, code):
    return values.where(torch.rand(len(values)) > 0.3, code)


def triplets(points, _, y):
    alike, distances = y[:, None] == y, (points[:, None] - points).square().sum(2)
    gaps = distances[:, :, None] - distances[:, None]
    return F.relu(gaps + 1)[alike[:, :, None] & ~alike[:, None]].mean()


HEALTHY = {
    "a head for each column": (
        lambda a, b, y: mse(a[:, 0], y[:, 0]) + mse(b, y[:, 1]),
        lambda x: [x],
    ),
    "a variance": (lambda a, b, y: F.gaussian_nll_loss(b, y, a[:, 0].exp()), number),
    "a distribution": (lambda a, b, y: -Normal(b, a[:, 0].exp()).log_prob(y).mean(), number),
    "a weak auxiliary head": (lambda a, b, y: mse(a[:, 0].sigmoid(), y) / 99 + mse(b, y), number),
    "a mask before the targets": (
        lambda a, b, mask, y: mse(b * mask, y * mask),
        lambda x: [missing(torch.ones(len(x)), 0), *number(x)],
    ),
    "an offset": (
        lambda a, b, offset, y: mse(b + offset, y),
        lambda x: [offset := torch.randn(len(x)), x[:, 0] + offset],
    ),
    "unlabelled rows": (
        lambda a, b, y: F.cross_entropy(a, y),
        lambda x: [missing(*classes(x), -100)],
    ),
    "missing numbers": (
        lambda a, b, y: mse(b[~y.isnan()], y[~y.isnan()]),
        lambda x: [missing(*number(x), torch.nan)],
    ),
    "log rates": (
        lambda a, b, y: F.poisson_nll_loss(b, y),
        lambda x: [torch.poisson((2 + 2 * x[:, 0].sin()).exp())],
    ),
    "triplets": (triplets, classes),
    "ranks": (lambda a, b, y: F.softplus(b - b[:, None])[y[:, None] > y].mean(), number),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_each_is_read_as_its_owner_would(name):
    loss, fields = HEALTHY[name]
    report, _, _ = run(lambda: TwoHeads(loss), fields)
    assert (report.verdict.outcome, warnings_of(report)) == ("learned", [])
    assert report.run.scores.model > 0.8
    assert report.run.scores.reference > 0.8


def test_the_verdict_is_on_the_target_that_is_learned_least():
    def loss(logits, value, label, wanted):
        return F.cross_entropy(logits, label) + mse(value.sigmoid() / 9, wanted)

    report, module, (x, _, y) = run(lambda: TwoHeads(loss), lambda x: classes(x) + number(x))
    expected = r2_score(y, module(x)[1].detach().sigmoid() / 9)
    assert report.run.scores.model == pytest.approx(expected, abs=1e-5)
    assert warnings_of(report)[0] == ("head_cannot_fit", "head")
    assert "hardest of its 2 targets" in report.verdict.message


def test_a_classifier_beside_a_triplet_loss_is_the_head_that_counts():
    def loss(logits, value, label):
        return F.cross_entropy(logits * 0, label) + triplets(value[:, None], None, label)

    assert run(lambda: TwoHeads(loss), classes)[0].verdict.outcome == "not_learned"


class Beside(Trained):
    def __init__(self):
        super().__init__()
        self.main, self.helper = nn.Sequential(quantum("rz:x ry"), nn.Linear(2, 2)), nn.Linear(2, 2)

    def training_step(self, batch):
        return sum(F.cross_entropy(head(batch[0]), batch[1]) for head in (self.helper, self.main))


def test_a_head_that_goes_round_the_circuit_does_not_speak_for_it():
    assert warnings_of(run(Beside, classes)[0])[0] == ("outputs_ignore_inputs", "encoding")


class Rescaled(Trained):
    def __init__(self, factor):
        super().__init__()
        self.net, self.factor = nn.Sequential(*sines(1)()), factor

    def training_step(self, batch):
        return mse(self.net(batch[0])[:, 0], batch[1] / 10)

    def validation_step(self, batch):
        self.log("val_loss", mse(self.factor * self.net(batch[0])[:, 0], batch[1]))


@pytest.mark.parametrize("factor", [10, 1])
def test_a_scaling_that_validation_forgets_is_no_success(factor):
    report, module, (x, y) = run(lambda: Rescaled(factor), lambda x: [10 * x[:, 0]])
    expected = r2_score(y, factor * module.net(x).detach())
    assert report.run.scores.model == pytest.approx(expected, abs=1e-5)
    assert report.verdict.has_failed == (factor == 1)


class RowByRow(Trained):
    def __init__(self):
        super().__init__()

        @qml.qnode(qml.device("default.qubit", wires=2), interface="torch")
        def circuit(weights, row):
            qml.AngleEmbedding(row / 255, range(2), rotation="Y")
            qml.BasicEntanglerLayers(weights, range(2), qml.RY)
            return qml.expval(qml.Z(0))

        self.circuit, self.weights = accelerate(circuit), nn.Parameter(torch.rand(2, 2))

    def training_step(self, batch):
        outputs = torch.stack([self.circuit(self.weights, row) for row in batch[0]])
        return (outputs - batch[1]).square().mean()


def test_a_qnode_that_is_called_for_each_row_gets_its_trials():
    report, _, _ = run(RowByRow, lambda x: [x[:, 0].sign()], epochs=6)
    assert warnings_of(report)[0] == ("encoding_too_narrow", "encoding")
    assert report.run.trials["angle_encoding"].score > 0.85
    assert report.run.trials["head_alone"].score > 0.85
    assert report.run.trials["usual_optimizer"].steps == 200
