"""`troubleshoot` on models that are no plain classifier or regression."""

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import troubleshoot
from qmetric_lightning.experiments.remedies import Anatomy, propose
from qmetric_lightning.experiments.trial_log import TrialLog
from qmetric_lightning.experiments.workbench import Workbench
from tests.inquiry.recipes import Trained, quantum
from tests.inquiry.test_heads import HEALTHY, RowByRow, TwoHeads, classes, number
from tests.inquiry.test_other_models import Sampled, Solver

pytestmark = pytest.mark.slow


def data(fields):
    torch.manual_seed(0)
    x = 2 * torch.rand(320, 2) - 1
    rows = TensorDataset(x, *fields(x))
    return [DataLoader(TensorDataset(*rows[at]), 32) for at in (slice(192), slice(192, None))]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_one_is_scored_and_left_alone(name):
    loss, fields = HEALTHY[name]
    loaders = data(fields)
    result = troubleshoot(TwoHeads(loss), *loaders, max_epochs=10, max_trials=2)
    assert result.summary.startswith("Nothing to mend.")
    assert (result.changes, result.findings) == ((), [])
    assert result.metric != "negative loss"
    assert result.trials[0].validation > 0.8


def two_targets(logits, value, label, wanted):
    return F.cross_entropy(logits, label) + F.mse_loss(value, wanted)


def test_the_target_that_is_learned_least_is_scored_and_mended():
    train, val = data(lambda x: classes(x) + number(x))
    module = TwoHeads(two_targets)
    nn.init.zeros_(module.number.requires_grad_(False).weight)
    result = troubleshoot(module, train, val, max_epochs=10, max_trials=4)
    x, label, wanted = val.dataset.tensors
    logits, value = (each.detach() for each in result.model.eval()(x))
    assert result.summary.startswith("Mended. As it is, your module's R² on the hardest of its 2")
    assert f"The returned model's is {r2_score(wanted, value):.3g}." in result.summary
    assert balanced_accuracy_score(label, logits.argmax(1)) > 0.85


def test_a_model_is_not_mended_while_another_target_fails():
    def loss(logits, value, label, wanted):
        return two_targets(logits.detach() * 0, value, label, wanted)

    loaders, module = data(lambda x: classes(x) + number(x)), TwoHeads(loss)
    nn.init.zeros_(module.number.requires_grad_(False).weight)
    result = troubleshoot(module, *loaders, max_epochs=10, max_trials=2)
    assert result.summary.startswith(("Improved", "Not mended"))


@pytest.mark.parametrize(("anchor", "start"), [(1, "Nothing to mend."), (0, "Not mended.")])
def test_targets_that_only_validation_has_give_the_score(anchor, start):
    torch.manual_seed(0)
    t = torch.linspace(0, 6, 128)[:, None]
    train, val = DataLoader(TensorDataset(t), 16, shuffle=True), [(t, t[:, 0].sin() + 2)]
    result = troubleshoot(Solver(anchor), train, val, max_epochs=12, max_trials=1)
    assert result.summary.startswith(start)
    if anchor:
        expected = r2_score(val[0][1], result.model(t).detach())
        assert result.trials[0].validation == pytest.approx(expected, abs=1e-4)
    else:
        assert result.findings[0].code == "loss_met_in_vain"


def test_a_loss_that_misses_its_goal_is_driven_no_further():
    module = Sampled(lambda shares, _: shares[0])
    result = troubleshoot(module, DataLoader(range(10)), max_epochs=8)
    assert [finding.code for finding in result.findings] == ["loss_met_in_vain"]
    assert (len(result.trials), result.model) == (1, None)


def test_a_run_that_cannot_be_judged_gets_no_all_clear():
    def loss(logits, value, label):
        return F.mse_loss(0.5 + value.tanh() * 0.7, label.float())

    loaders = data(classes)
    result = troubleshoot(TwoHeads(loss), *loaders, max_epochs=10, max_trials=1)
    assert result.verdict.outcome == "unknown"
    assert result.summary.startswith("Not changed, and not judged.")
    assert result.verdict.message in result.summary


def test_a_distribution_gets_the_depth_that_it_needs():
    module = Sampled(lambda shares, drawn: -shares[drawn].log().mean(), reps=0)
    module.log = lambda *given: None
    result = troubleshoot(module, DataLoader(torch.tensor([0, 3] * 80), 16), max_epochs=8)
    assert (result.metric, result.findings[0].stage) == ("negative loss", "circuit")
    assert result.summary.startswith("Mended.")
    assert result.model.sampler().flatten()[[0, 3]].tolist() == pytest.approx([0.5] * 2, abs=0.05)


class Patched(Trained):
    """The circuit meets each half of a row, and the head only their mean."""

    def __init__(self, is_looped):
        super().__init__()
        self.circuit, self.head, self.is_looped = quantum("ry:x ry"), nn.Linear(2, 1), is_looped

    def forward(self, x):
        halves = x[..., None].expand(-1, 2, 2)
        if self.is_looped:
            return self.head(sum(self.circuit(half) for half in halves.unbind(1)) / 2)
        return self.head(self.circuit(halves.reshape(-1, 2)).reshape(-1, 2, 2).mean(1))

    def training_step(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


@pytest.mark.parametrize("is_looped", [False, True])
def test_what_forward_loses_of_patches_or_steps_is_given_to_a_new_head(is_looped):
    train, val = data(lambda x: [x[:, :1] - x[:, 1:]])
    result = troubleshoot(Patched(is_looped), train, val, max_epochs=10, max_trials=12)
    x, y = val.dataset.tensors
    assert "on all that self.circuit gives" in result.changes[0].action
    assert r2_score(y, result.model.eval()(x).detach()) > 0.9


class Looped(RowByRow):
    def predict(self, row):
        return 3 * self.circuit(self.weights, 255 * row) + 1

    def training_step(self, batch):
        return torch.stack([(self.predict(x) - y) ** 2 for x, y in zip(*batch, strict=True)]).mean()

    validation_step = training_step


def test_a_loss_for_each_row_is_scored_on_what_it_compares():
    train, val = data(number)
    bench, (x, y) = Workbench(Looped(), train, val, max_epochs=1), val.dataset.tensors
    expected = torch.stack([bench.model.predict(row) for row in x]).detach()
    torch.testing.assert_close(
        bench.predict(bench.model).compared(), (expected[:, None], y[:, None])
    )


class Loose(RowByRow):
    def __init__(self, slip):
        super().__init__()
        self.slip, self.bias = slip, nn.Parameter(torch.zeros(()))
        if slip == "plain tensor":
            self.weights = self._parameters.pop("weights").detach().requires_grad_()

    def forward(self, x):
        outputs = torch.stack([self.circuit(self.weights, 255 * row) for row in x]) + self.bias
        return outputs.sign() if self.slip == "sign" else outputs

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    validation_step = training_step


@pytest.mark.parametrize(
    ("slip", "code"), [("plain tensor", "unregistered_weights"), ("sign", "weak_head")]
)
def test_a_qnode_that_is_called_for_each_row_is_mended(slip, code):
    train, val = data(lambda x: [x[:, 0].sign()])
    log = TrialLog(bench := Workbench(Loose(slip), train, val, max_epochs=6), lambda: None)
    log.changes = propose(Anatomy(bench, bench.model))
    trial = log.run(change for change in log.changes if change.code == code)
    x, y = val.dataset.tensors
    assert len(trial.changes) == 1
    assert balanced_accuracy_score(y > 0, trial.model.eval()(x) > 0) > 0.85
