"""Small hybrid models, each trained by the real Trainer."""

from dataclasses import dataclass, field
from itertools import count, pairwise

import lightning as L
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import QMetric, accelerate


def quantum(
    words="ry:x ry cz ry", qubits=2, readout=None, start=None, input_gradients=True, **device
):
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
    return accelerate(TorchConnector(network, values.numpy()), **device)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def logistic(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y)


def squared(out, y):
    return F.mse_loss(out[:, 0], y)


@dataclass
class Recipe:
    parts: object = field(default=lambda: [quantum(), nn.Linear(2, 1)])
    target: object = field(default=lambda x: x[:, 0] + 0.7 * x[:, 1] > 0)
    loss: object = logistic
    rows: int = 320
    width: int = 2
    span: float = 1.0
    rate: float = 0.1
    epochs: int = 8
    validate_every: int = 1
    batch: int = 32
    is_sorted: bool = False
    validation: object = field(default=lambda x: x)
    held_out: slice | None = field(default_factory=lambda: slice(192, None))
    accuracy: object = None
    accumulate: int = 1
    prepare: object = field(default=lambda x: x)
    collate: object = None

    def fit(self, *callbacks):
        torch.manual_seed(0)
        x = self.span * (2 * torch.rand(self.rows, self.width) - 1)
        y, module = self.target(x).float(), Module(self)
        x = self.prepare(x)
        at = y[:192].argsort() if self.is_sorted else slice(192)
        out = self.held_out or slice(0)
        sets = TensorDataset(x[at], y[at]), TensorDataset(self.validation(x[out]), y[out])
        monitor = QMetric(verbose=False, html=False)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        length = {"max_epochs": self.epochs, "check_val_every_n_epoch": self.validate_every}
        length["accumulate_grad_batches"] = self.accumulate
        trainer = L.Trainer(callbacks=[*callbacks, monitor], **length, **quiet)
        trainer.fit(
            module,
            DataLoader(sets[0], self.batch, collate_fn=self.collate),
            self.held_out and DataLoader(sets[1], 128),
        )
        return monitor.report


class Module(L.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        parts = [p if isinstance(p, nn.Module) else Apply(p) for p in recipe.parts()]
        self.recipe, self.net = recipe, nn.Sequential(*parts)

    def training_step(self, batch):
        if self.recipe.collate and self.training:
            batch = [torch.stack(column) for column in zip(*batch, strict=True)]
        return self.recipe.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))
        if self.recipe.accuracy:
            self.log("val_acc", self.recipe.accuracy(self.net(batch[0])[:, 0], batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.recipe.rate)


def warnings_of(report):
    return [(each.code, each.stage) for each in report.findings if each.severity == "warning"]


def fit(module, *loaders, epochs):
    monitor = QMetric(verbose=False, html=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=epochs, callbacks=[monitor], **quiet).fit(module, *loaders)
    return monitor.report


class Trained(L.LightningModule):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def bare(*after, **circuit):
    return lambda: [quantum(**{"readout": ["IZ"]} | circuit), *after]


def dressed(*before, **circuit):
    return lambda: [*before, quantum(**circuit), nn.Linear(2, 1)]


def sines(outputs):
    """A circuit that gives each input's sine, under a linear head."""
    return lambda: [
        quantum("ry:x ry", start=lambda n: torch.full((n,), 1.5)),
        nn.Linear(2, outputs),
    ]


WAVE = Recipe(target=lambda x: 0.8 * x[:, 0].sin(), loss=squared, span=3)
