"""`troubleshoot` on mistakes whose cause is known."""

import copy
import csv
import io
import pickle

import lightning as L
import pennylane as qml
import pytest
import torch
from qiskit.quantum_info import SparsePauliOp
from sklearn.metrics import accuracy_score, r2_score
from torch import nn
from torch.nn import functional as F

from qmetric_lightning import accelerate, troubleshoot
from qmetric_lightning.cli.main import main
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.workbench import Workbench
from tests.experiments.user_modules import Manual, Plain, loaders

pytestmark = pytest.mark.slow


class Detached(Plain):
    def forward(self, x):
        return self.head(self.quantum(x)).detach() + 0 * self.head.bias


class Blocked(Plain):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(2, 2)
        self.front.weight.data = torch.tensor([[0.5, -0.5], [-0.4, 0.4]])

    def forward(self, x):
        return super().forward(self.front(x))


class RowByRow(Plain):
    def __init__(self):
        super().__init__()
        network = self.quantum.neural_network
        network._observables = [SparsePauliOp("II")] * 2

    def forward(self, x):
        return self.head(torch.stack([self.quantum(row) for row in x]))


class Regressor(Plain):
    def __init__(self):
        super().__init__(outputs=1)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.forward(batch[0])[:, 0], batch[1])

    def validation_step(self, batch, batch_idx):
        pass


class BareQNode(Plain):
    def __init__(self):
        super().__init__()
        del self.quantum
        self.angles = nn.Parameter(torch.rand(1, 1, 3).repeat(2, 2, 1))

        @qml.qnode(qml.device("default.qubit", wires=2))
        def circuit(inputs, angles):
            qml.AngleEmbedding(inputs, range(2), rotation="Y")
            qml.StronglyEntanglingLayers(angles, range(2))
            return [qml.expval(qml.Z(wire)) for wire in range(2)]

        self.circuit = circuit

    def forward(self, x):
        return self.head(torch.stack(self.circuit(x, self.angles), -1).float())


def rows_of(loader):
    return (torch.cat(parts) for parts in zip(*loader, strict=True))


def accuracy(model, loader):
    x, y = rows_of(loader)
    return accuracy_score(y, model.eval()(x).argmax(1))


@pytest.fixture(scope="module")
def wrapped():
    module, (train, val) = Plain(), loaders(scale=100)
    return module, train, val, troubleshoot(module, train, val, max_epochs=10, max_trials=6)


@pytest.mark.parametrize(
    ("build", "scale", "code", "stage"),
    [
        (lambda: Plain(lr=1e-6), 1, "learning_rate", "optimizer"),
        (lambda: Manual(lr=1e-6), 1, "learning_rate", "optimizer"),
        (Detached, 1, "graph_cut", "head"),
        (Blocked, 1, "gradient_blocked", "front"),
        (RowByRow, 1, "narrow_readout", "readout"),
        (BareQNode, 1e-4, "input_range", "encoding"),
        (lambda: accelerate(Plain(), shots=1), 1, "shot_noise", "device"),
    ],
)
def test_the_cause_is_named_and_mended(build, scale, code, stage):
    module, (train, val) = build(), loaders(scale)
    result = troubleshoot(module, train, val, max_epochs=12, max_trials=6)
    assert (result.findings[0].code, result.findings[0].stage) == (code, stage)
    assert type(result.model) is type(module)
    assert accuracy(result.model, val) > 0.85


def test_a_regression_is_mended_in_the_users_units():
    train, val = loaders(label=lambda x: 5000 + 300 * x.sum(1))
    result = troubleshoot(Regressor(), train, val, max_epochs=12)
    x, y = rows_of(val)
    assert [finding.code for finding in result.findings] == ["output_range"]
    assert r2_score(y, result.model(x).detach()) > 0.85


def test_a_healthy_module_is_trained_once_and_not_changed():
    train, val = loaders(label=lambda x: (x[:, 0] > 0.5).long())
    result = troubleshoot(Plain(), train, val, max_epochs=20)
    assert (result.findings, result.changes, result.code, len(result.trials)) == ([], (), "", 1)
    assert accuracy(result.model, val) > 0.9


def test_nothing_mends_labels_that_the_inputs_do_not_predict():
    generator = torch.Generator().manual_seed(1)
    data = loaders(label=lambda x: torch.randint(2, (len(x),), generator=generator))
    result = troubleshoot(Plain(), *data, max_epochs=5, max_trials=8)
    assert result.model is None
    assert result.findings[0].stage == "data"


def test_lucky_weights_are_not_taken_for_a_remedy():
    bench = Workbench(Detached(), *loaders(), max_epochs=1)
    search = Search(bench, lambda: None, 10)
    healthy = Workbench(Plain(), *loaders(), max_epochs=20)
    lucky = search.record((), 9, healthy.fit(healthy.model))
    lucky.seed = 0
    assert lucky.check > 0.9
    assert not search.beats_control([lucky, search.run((), 1), search.run((), 2)])


def test_it_repeats_and_leaves_the_original_alone(wrapped, tmp_path):
    module, train, val, first = wrapped
    streams = torch.get_rng_state(), train.generator.get_state()
    again = troubleshoot(module, train, val, max_epochs=10, max_trials=6)
    assert all(map(torch.equal, streams, (torch.get_rng_state(), train.generator.get_state())))
    assert str(again) == str(first)
    torch.testing.assert_close(module.state_dict(), Plain().state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


def test_the_mended_model_can_be_copied_pickled_and_trained_on():
    train, val = loaders(label=lambda x: 5000 + 300 * x.sum(1))
    model, (x, _) = troubleshoot(Regressor(), train, val, max_epochs=12).model, rows_of(val)
    before, twin = model(x), copy.deepcopy(model)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), before)
    L.Trainer(max_epochs=1, accelerator="cpu", logger=False).fit(twin, train)
    assert twin.output_scale != model.output_scale
    assert torch.equal(model(x), before)


def test_the_result_shows_its_lines_and_saves_every_trial(wrapped):
    result = wrapped[-1]
    assert "self.quantum.register_forward_pre_hook" in result.code
    assert result.code in str(result)
    assert "register_forward_pre_hook" in result.save("result.html").read_text()
    rows = list(csv.DictReader(io.StringIO(result.render("csv"))))
    assert [float(row["Confirming"]) for row in rows] == [trial.check for trial in result.trials]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"module": nn.Linear(2, 2)}, TypeError, "no LightningModule"),
        ({"train": None, "val": None}, TypeError, "no training data"),
        ({"train": iter([])}, TypeError, "read many times"),
        ({"train": []}, ValueError, "gave no batch"),
        ({"max_epochs": 0}, ValueError, "max_epochs"),
        ({"max_trials": 0}, ValueError, "max_trials"),
        ({"targets": "label"}, ValueError, "names no tensor"),
        ({"epochs": 3}, TypeError, "epochs"),
        ({"callbacks": []}, TypeError, "callbacks"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, words):
    train, val = loaders()
    with pytest.raises(error, match=words):
        troubleshoot(**{"module": Plain(), "train": train, "val": val} | arguments)


def test_the_command_line_says_which_option_mends_the_run(tmp_path, capsys):
    x, y = rows_of(loaders(rows=300)[1])
    lines = [f"{a},{b},{label}" for (a, b), label in zip(x.tolist(), y.tolist(), strict=True)]
    (tmp_path / "table.csv").write_text("\n".join(["a,b,label", *lines]))
    options = ["--data", "table.csv", "--model.learning_rate=1e-7", "--trainer.max_epochs=8"]
    main(["train", *options, "--troubleshoot"])
    assert "To train so, add --model.learning_rate=" in capsys.readouterr().out
    assert len(list(tmp_path.rglob("troubleshooting.html"))) == 1
