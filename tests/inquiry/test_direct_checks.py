"""One real run for each kind of mistake that a direct check or a trial is meant to name."""

import math
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from pathlib import Path

import lightning as L
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import diagnosis
from qmetric_lightning import QMetric, accelerate

pytestmark = pytest.mark.slow


def quantum(words="ry:x ry cz ry", qubits=2, readout=None, start=None, input_gradients=True):
    """Each word is a layer: "ry:x" encodes, "ry" trains, "h" is fixed, "cz" joins neighbours."""
    x, weights, used = ParameterVector("x", qubits), ParameterVector("w", 999), count()
    circuit = QuantumCircuit(qubits)
    for word in words.split():
        gate = getattr(circuit, word.removesuffix(":x"))
        for at in pairwise(range(qubits)) if word[0] == "c" else range(qubits):
            if word[0] in "ch":
                gate(*at) if word[0] == "c" else gate(at)
            else:
                gate(x[at] if word.endswith(":x") else weights[next(used)], at)
    weights = weights[: next(used)]
    readout = readout or [("Z" + "I" * at).rjust(qubits, "I") for at in range(qubits)]
    network = EstimatorQNN(
        circuit=circuit,
        estimator=StatevectorEstimator(),
        observables=list(map(SparsePauliOp, readout)),
        input_params=list(x),
        weight_params=weights,
        input_gradients=input_gradients,
    )
    values = start(len(weights)) if start else 2 * torch.rand(len(weights)) - 1
    return accelerate(TorchConnector(network, values.numpy()))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


class Beside(nn.Module):
    """The inputs also go round the circuit."""

    def __init__(self):
        super().__init__()
        self.circuit, self.head = quantum("rz:x ry"), nn.Linear(4, 1)

    def forward(self, values):
        return self.head(torch.cat([self.circuit(values), values], 1))


class Redrawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.circuit = quantum()

    def forward(self, values):
        self.circuit.weight.data.uniform_(-math.pi, math.pi)
        return self.circuit(values)


def logistic(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y)


def squared(out, y):
    return F.mse_loss(out[:, 0], y)


@dataclass
class Recipe:
    parts: object = field(default=lambda: [quantum(), nn.Linear(2, 1)])
    target: object = field(default=lambda x: x[:, 0] + 0.7 * x[:, 1] > 0)
    loss: object = logistic
    width: int = 2
    span: float = 1.0
    rate: float = 0.1
    epochs: int = 8
    batch: int = 32
    is_sorted: bool = False
    validation: object = field(default=lambda x: x)

    def fit(self):
        torch.manual_seed(0)
        x = self.span * (2 * torch.rand(320, self.width) - 1)
        y, module = self.target(x).float(), Module(self)
        at = y[:192].argsort() if self.is_sorted else slice(192)
        sets = TensorDataset(x[at], y[at]), TensorDataset(self.validation(x[192:]), y[192:])
        monitor = QMetric(verbose=False, html=False)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(max_epochs=self.epochs, callbacks=[monitor], **quiet)
        trainer.fit(module, DataLoader(sets[0], self.batch), DataLoader(sets[1], 128))
        return monitor.report


class Module(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        parts = [p if isinstance(p, nn.Module) else Apply(p) for p in recipe.parts()]
        self.recipe, self.net = recipe, nn.Sequential(*parts)

    def training_step(self, batch):
        return self.recipe.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.recipe.rate)


def bare(*after, **circuit):
    return lambda: [quantum(**{"readout": ["IZ"]} | circuit), *after]


def dressed(*before, **circuit):
    return lambda: [*before, quantum(**circuit), nn.Linear(2, 1)]


def stacked(between, first="ry:x ry cz ry", second="ry:x ry"):
    return lambda: [quantum(first), between, quantum(second, readout=["IZ"])]


def anywhere(size):
    return math.tau * torch.rand(size)


def copied(values):
    return torch.Tensor(values.tolist())


WAVE = Recipe(target=lambda x: 0.8 * x[:, 0].sin(), loss=squared, span=3)
WIDE = Recipe(target=lambda x: x[:, 3] - x[:, 11] > 0, width=24, rate=0.05)
SIGNED = Recipe(target=lambda x: x[:, 0].sign(), loss=squared)
MISTAKES = {
    "detach": (
        Recipe(lambda: [quantum("h ry:x ry", readout=["ZZ"]), torch.detach, nn.Linear(1, 1)]),
        "graph_cut head",
    ),
    "a new tensor": (
        replace(WAVE, parts=lambda: [quantum(start=torch.zeros), copied, nn.Linear(2, 1)]),
        "graph_cut head",
    ),
    "a list between two circuits": (
        replace(WAVE, parts=stacked(copied)),
        "front_cut_off front",
    ),
    "sign in the loss": (
        replace(WAVE, parts=bare(), loss=lambda out, y: (out[:, 0].sign() - y).square().mean()),
        "graph_cut loss",
    ),
    "argmax in the loss": (
        Recipe(
            lambda: [quantum(start=torch.zeros)],
            loss=lambda out, y: squared(out.argmax(1, True).float(), y).requires_grad_(),
        ),
        "graph_cut loss",
    ),
    "no input gradients": (
        replace(WIDE, parts=lambda: dressed(nn.Linear(24, 2), input_gradients=False)()),
        "gradient_blocked front",
    ),
    "steps of radians": (replace(WAVE, rate=20), "optimizer_falls_short optimizer"),
    "weights hardly move": (replace(WAVE, rate=1e-4), "optimizer_falls_short optimizer"),
    "still falling": (replace(WAVE, rate=0.012), "optimizer_falls_short optimizer"),
    "a saddle": (
        replace(SIGNED, parts=bare(words="ry:x rx rz rx", start=torch.zeros)),
        "bad_start circuit",
    ),
    "an input that changes no output": (
        replace(SIGNED, parts=bare(words="ry:x ry", readout=["ZI"])),
        "readout_too_narrow readout",
    ),
    "an even model": (Recipe(dressed(words="rx:x ry cx ry")), "model_is_even encoding"),
    "a missing frequency": (
        replace(WAVE, target=lambda x: (3 * x[:, 0]).sin()),
        "encoding_loses_signal encoding",
    ),
    "targets out of range": (
        replace(WAVE, parts=bare(), target=lambda x: 5 + 3 * x[:, 0].sin()),
        "head_cannot_fit head",
    ),
    "expectation values as logits": (
        Recipe(bare(words="ry:x ry"), target=lambda x: x[:, 0] > 0.7),
        "head_cannot_fit head",
    ),
    "a loss that broadcasts": (
        replace(WAVE, loss=lambda out, y: (out - y).square().mean()),
        "loss_misleads loss",
    ),
    "the loss's arguments swapped": (
        Recipe(loss=lambda out, y: logistic(y[:, None], out[:, 0])),
        "loss_misleads loss",
    ),
    "a squared expectation value": (
        replace(WAVE, parts=bare(torch.square), span=1.5),
        "head_cannot_fit head",
    ),
    "a layer in a list": (
        replace(WIDE, parts=lambda: dressed(nn.Linear(24, 2).forward)()),
        "unregistered_weights front",
    ),
    "a tower of sigmoids": (
        Recipe(lambda: dressed(*(m for _ in range(9) for m in (nn.Linear(2, 2), nn.Sigmoid())))()),
        "front_fades front",
    ),
    "columns left out": (
        replace(WIDE, parts=dressed(lambda x: x[:, :2])),
        "front_loses_signal encoding",
    ),
    "weights drawn in forward": (
        Recipe(lambda: [Redrawn(), nn.Linear(2, 1)]),
        "weights_reset circuit",
    ),
    "a scaling in training only": (
        Recipe(dressed(lambda x: x if torch.is_grad_enabled() else x + 3)),
        "validation_differs data",
    ),
    "sorted rows": (Recipe(is_sorted=True, rate=0.3, epochs=2, batch=8), "rows_sorted data"),
    "validation scaled apart": (Recipe(validation=lambda x: 40 + 14 * x), "sets_differ data"),
    "random labels": (Recipe(target=lambda x: torch.rand(len(x)) > 0.5), "no_signal data"),
    "the first of two circuits loses the inputs": (
        replace(WAVE, parts=stacked(nn.Identity(), first="rz:x ry")),
        "outputs_ignore_inputs encoding",
    ),
    "the second of two circuits loses them": (
        replace(WAVE, parts=stacked(nn.Identity(), second="rz:x ry")),
        "outputs_ignore_inputs encoding",
    ),
    "the parity of twelve qubits": (
        replace(
            SIGNED,
            parts=bare(words="ry:x ry cz ry", qubits=12, readout=["Z" * 12], start=anywhere),
            width=12,
            span=2,
            epochs=4,
        ),
        "readout_too_narrow readout",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_first_warning_names_the_mistake(mistake):
    recipe, expected = MISTAKES[mistake]
    report = recipe.fit()
    first = report.findings[0]
    assert report.verdict.outcome in ("partly", "not_learned")
    assert f"{first.severity} {first.code} {first.stage}" == f"warning {expected}", first.message


def test_a_class_that_is_never_predicted_is_folded_under_its_cause():
    findings = Recipe(lambda: [quantum(), nn.Linear(2, 1), torch.sigmoid]).fit().findings
    symptom = next(each for each in findings if each.code == "class_never_predicted")
    assert (findings[0].stage, symptom.cause) == ("head", findings[0].code)


def test_a_circuit_that_its_mean_could_replace_is_noted():
    report = Recipe(lambda: [Beside()]).fit()
    assert report.verdict.outcome == "learned"
    assert "circuit_unused" in [finding.code for finding in report.findings]


def test_a_model_that_learns_on_many_turns_gets_no_warning_and_no_trial():
    report = replace(WAVE, span=30).fit()
    assert report.verdict.outcome == "learned"
    assert {finding.severity for finding in report.findings} == {"info"}
    assert not report.run.trials


def test_a_circuit_that_learns_a_distribution_from_samples_has_learned():
    def chances(z):
        first, second = ((1 + z) / 2).T
        return torch.stack([a * b for a in (first, 1 - first) for b in (second, 1 - second)], 1)

    recipe = Recipe(
        lambda: [quantum("ry:x ry"), chances],
        target=lambda x: torch.arange(len(x)) % 2,
        loss=lambda out, y: F.nll_loss((out + 1e-4).log(), y.long()),
        span=0,
    )
    assert recipe.fit().verdict.outcome == "learned"


def test_a_compiled_model_is_judged_by_its_outputs():
    parts = dressed(words="rz:x ry")
    recipe = Recipe(lambda: [torch.compile(nn.Sequential(*parts()), backend="eager")], epochs=2)
    report = recipe.fit()
    assert (report.verdict.outcome, report.findings[0].stage) == ("not_learned", "encoding")


def test_validation_rows_of_one_class_that_the_model_misses_are_no_success():
    case = diagnosis.load_cases(Path(diagnosis.__file__).parent / "mistakes/tutorials/cases.py")
    report, warnings, _ = diagnosis.run(case["class_absent_from_training"], fixed=False, seed=0)
    assert (report.verdict.outcome, warnings[0].code) == ("not_learned", "class_not_trained")
