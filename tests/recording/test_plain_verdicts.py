"""A plain loop and `examine` reach the verdict and the findings that a Trainer does."""

import pennylane as qml
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as criterion

from qmetric_lightning import accelerate, examine, watch
from tests.callbacks import runs
from tests.recording.test_watch import plain_fit

pytestmark = pytest.mark.slow


def circuit(rotation):
    @qml.qnode(qml.device("default.qubit", wires=2), interface="torch")
    def qnode(inputs, weights):
        qml.AngleEmbedding(inputs, range(2), rotation)
        qml.BasicEntanglerLayers(weights, range(2), qml.RY)
        return [qml.expval(qml.Z(wire)) for wire in range(2)]

    return qnode


class Dressed(runs.Classifier):
    """A Z rotation of |0⟩ is a global phase, so that encoding loses the inputs."""

    def __init__(self, rotation="Y", is_bare=False, rate=0.2):
        LightningModule.__init__(self)
        torch.manual_seed(0)
        self.is_bare, self.rate, self.head = is_bare, rate, nn.Linear(2, 1)
        if is_bare:
            self.qnode, self.angles = circuit(rotation), nn.Parameter(torch.rand(1, 2))
        else:
            self.quantum = accelerate(qml.qnn.TorchLayer(circuit(rotation), {"weights": (1, 2)}))

    def forward(self, inputs):
        if self.is_bare:
            return self.head(torch.stack(self.qnode(2 * inputs, self.angles), 1).float())[:, 0]
        return self.head(self.quantum(2 * inputs).float())[:, 0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def loaders():
    return runs.loader(96, batch_size=24), runs.loader(64, seed=1, batch_size=32)


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"rotation": "Z"}, "not_learned"),
        ({"rotation": "Z", "is_bare": True}, "not_learned"),
        ({"rate": 1e-7}, "not_learned"),
    ],
    ids=str,
)
def test_a_pennylane_model_is_judged_alike_however_it_is_watched(options, outcome):
    callback = runs.quiet()
    runs.trainer(callback, max_epochs=6).fit(Dressed(**options), *loaders())
    model = Dressed(**options)
    optimizer = model.configure_optimizers()
    with watch(model, optimizer, False, verbose=False) as run:
        plain_fit(model, run, optimizer, *loaders(), epochs=6)
    assert run.report.verdict.outcome == outcome
    assert run.report.verdict == callback.report.verdict
    assert run.report.findings == callback.report.findings

    examined = examine(model, *runs.data(64, seed=1))
    assert examined.verdict.outcome == outcome
    if "rotation" in options:
        assert examined.findings[0].stage == "encoding"


@pytest.mark.parametrize("form", ["by row", "every other step", "another tensor", "parts"])
def test_the_verdict_is_reached_whatever_the_form_of_the_loop(form):
    model, (inputs, targets) = Dressed(), runs.data(96)
    optimizer = model.configure_optimizers()
    parts = [model.quantum, model.head] if form == "parts" else model
    with watch(parts, optimizer, False, verbose=False) as run:
        for _ in range(8):
            for step, at in enumerate(range(0, 96, 24)):
                x, y = inputs[at : at + 24], targets[at : at + 24]
                optimizer.zero_grad()
                if form == "by row":
                    logits = torch.cat([model(row[None]) for row in x])
                elif form == "parts":
                    logits = model.head(model.quantum(2 * x).float())[:, 0]
                else:
                    logits = model(x)
                loss = criterion(logits, targets[at : at + 24] if form == "another tensor" else y)
                loss.backward()
                optimizer.step()
                if form != "every other step" or step % 2:
                    run.step(loss, targets=y)
            run.epoch()
    assert run.report.verdict.outcome == "learned"
    assert run.report.run.scores.metric == "balanced accuracy"


def test_a_loop_that_never_clears_its_gradients_is_told():
    model = Dressed(rate=0.01)
    optimizer = torch.optim.SGD(model.parameters(), 3.0)
    with watch(model, optimizer, False, verbose=False, trials=False) as run:
        for inputs, targets in loaders()[0]:
            loss = criterion(model(inputs), targets)
            loss.backward()
            optimizer.step()
            run.step(loss, targets=targets)
    assert run.report.run.updates["circuit"].gradient_kept
