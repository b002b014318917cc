"""Small models, data and trainers for the callbacks' tests, and references from Qiskit alone."""

from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector, entropy, partial_trace
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from sklearn.decomposition import PCA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import QMetric, accelerate

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
SINGLE_RUN_KEYS = "qce qcf qlr qvc eee qmi fmcr edqfs qlad qos qgn bpi tsi tei".split()  # noqa: SIM905


def trainer(*callbacks, **options):
    return Trainer(callbacks=list(callbacks), **{**QUIET, "max_epochs": 2, **options})


def quiet(**options):
    return QMetric(**{"verbose": False, "html": False, **options})


def data(rows=16, width=2, seed=0):
    inputs = torch.rand(rows, width, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs[:, 0] > 0.5).float()


def loader(rows=16, width=2, seed=0, batch_size=4, **options):
    return DataLoader(TensorDataset(*data(rows, width, seed)), batch_size, **options)


def loaders(width=2):
    return loader(16, width), loader(12, width, seed=1)


def network(qubits=2, kind=EstimatorQNN, **options):
    feature_map, ansatz = zz_feature_map(qubits, reps=1), real_amplitudes(qubits, reps=1)
    return kind(
        circuit=feature_map.compose(ansatz),
        input_params=feature_map.parameters,
        weight_params=ansatz.parameters,
        **options,
    )


def connector(qubits=2, **options):
    return accelerate(TorchConnector(network(qubits, **options)))


class Classifier(LightningModule):
    def __init__(self, quantum=None, before=None, outputs=1):
        super().__init__()
        self.before = before or nn.Identity()
        self.quantum = connector() if quantum is None else quantum
        self.head = nn.Linear(outputs, 1)

    def forward(self, inputs):
        return self.head(self.quantum(self.before(inputs)).to(self.dtype)).squeeze(-1)

    def training_step(self, batch, batch_idx):
        return nn.functional.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0])
        self.log("val_loss", nn.functional.binary_cross_entropy_with_logits(logits, batch[1]))
        self.log("val_acc", ((logits > 0) == batch[1]).float().mean())

    def test_step(self, batch, batch_idx):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def states_of(layer, inputs):
    qnn = layer.neural_network
    weights = dict(zip(qnn.weight_params, layer.weight.tolist(), strict=True))
    rows = (dict(zip(qnn.input_params, row, strict=True)) for row in inputs.tolist())
    return [Statevector(qnn.circuit.assign_parameters(weights | row)) for row in rows]


def reference_features(features, input_width):
    variances = PCA().fit(features).explained_variance_
    needed = np.searchsorted(np.cumsum(variances) / variances.sum(), 0.95) + 1
    return {
        "fmcr": input_width / needed,
        "edqfs": variances.sum() ** 2 / (variances**2).sum(),
        "qlad": features.var(1).mean(),
        "qlad_across": features.var(0).mean(),
    }


def reference_metrics(layer, inputs):
    states = states_of(layer, inputs)
    qubits = states[0].num_qubits
    eee = np.mean([entropy(partial_trace(s, range(qubits // 2, qubits))) for s in states])
    probabilities = np.array([state.probabilities() for state in states])
    return reference_features(probabilities, inputs.shape[1]) | {"eee": eee, "qmi": 2 * eee}


def only(values, keys):
    return {key: values[key] for key in keys}


def events(folder="."):
    (file,) = Path(folder).rglob("events.out.*")
    return EventAccumulator(str(file), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def points(accumulator, tag):
    return {event.step: event.value for event in accumulator.Scalars(tag)}
