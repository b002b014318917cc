"""Real runs, each with one mistake, under a real Trainer."""

import lightning as L
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from qmetric_lightning import QMetric
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.report.findings import diagnose
from qmetric_lightning.report.report import Report

pytestmark = pytest.mark.slow
X = 3 * torch.rand(300, 2, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 1.7).float()


class Model(L.LightningModule):
    """It has no forward, logs nothing, and computes its loss by hand."""

    def __init__(self, rate=0.1, after=lambda out: out, sign=1, scale=1):
        super().__init__()
        self.rate, self.after, self.sign, self.scale = rate, after, sign, scale
        x, circuit, ansatz = ParameterVector("x", 2), QuantumCircuit(2), real_amplitudes(2, reps=1)
        circuit.ry(x[0], 0), circuit.ry(x[1], 1)
        readout = [SparsePauliOp("IZ"), SparsePauliOp("ZI")]
        layer = LayerCircuit(circuit.compose(ansatz), list(x), list(ansatz.parameters), readout)
        self.quantum, self.head = CircuitModule(layer, torch.rand(4)), nn.Linear(2, 1)

    def logits(self, x):
        return self.after(self.head(self.quantum(self.scale * x))[:, 0])

    def training_step(self, batch):
        out, y = self.logits(batch["rows"]), batch["answer"]
        return -self.sign * (y * F.logsigmoid(out) + (1 - y) * F.logsigmoid(-out)).mean()

    def validation_step(self, batch):
        self.logits(batch["rows"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def fit(folder, monitor=None, val_y=Y[200:], **mistake):
    torch.manual_seed(0)
    model, monitor = Model(**mistake), monitor or QMetric(verbose=False, html=False)
    train, val = (
        DataLoader([{"answer": b, "rows": a} for a, b in zip(x, y, strict=True)], 25)
        for x, y in ((X[:200], Y[:200]), (X[200:], val_y))
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=6, callbacks=[monitor], default_root_dir=folder, **quiet)
    trainer.fit(model, train, val)
    return monitor.report, model


def test_a_healthy_run_is_scored_as_scikit_learn_does_and_pays_for_no_trial(tmp_path):
    report, model = fit(tmp_path)
    expected = balanced_accuracy_score(Y[200:], model.logits(X[200:]) > 0)
    assert report.run.scores.model == pytest.approx(expected, abs=0.03)
    assert report.verdict.outcome == "learned"
    assert not report.run.trials
    assert all(finding.severity == "info" for finding in report.findings)


@pytest.mark.parametrize(
    ("mistake", "code", "stage"),
    [
        ({"val_y": 1 - Y[200:]}, "sets_differ", "data"),
        ({"scale": 60}, "encoding_wraps", "encoding"),
        ({"after": lambda out: -out.round().abs()}, "graph_cut", "head"),
        ({"sign": -1}, "loss_misleads", "loss"),
        ({"rate": 1e-6, "after": lambda out: out + 3}, "optimizer_falls_short", "optimizer"),
    ],
)
def test_the_first_finding_is_the_mistake(tmp_path, mistake, code, stage):
    report, _ = fit(tmp_path, **mistake)
    assert report.verdict.outcome == "not_learned"
    assert (report.findings[0].code, report.findings[0].stage) == (code, stage)
    assert diagnose(Report.model_validate_json(report.model_dump_json())) == report.findings


def test_trials_can_be_turned_off_and_change_nothing(tmp_path):
    ends = []
    for trials in (True, False):
        report, model = fit(tmp_path, QMetric(trials=trials, verbose=False, html=False), sign=-1)
        assert bool(report.run.trials) == trials
        assert report.findings[0].severity == "warning"
        ends.append(torch.cat([*(p.flatten() for p in model.parameters()), torch.rand(1)]))
    assert torch.equal(*ends)


def test_a_wrong_pointer_to_the_targets_gives_the_reason(tmp_path):
    report, _ = fit(tmp_path, QMetric(targets="label", verbose=False, html=False))
    assert report.verdict.outcome == "unknown"
    assert "'answer', 'rows'" in report.verdict.message
