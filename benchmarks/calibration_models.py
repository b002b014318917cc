"""A calibration case's data and model, and its training under a default `QMetric()`."""

import tempfile

import lightning as L
import numpy as np
import torch
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.preprocessing import minmax_scale, scale
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.calibration_cases import Case
from benchmarks.calibration_circuits import output_width, quantum_layer
from qmetric_lightning import QMetric, Report

_VALIDATION_SAMPLES = 50


def train(case: Case) -> Report:
    """Train the case's model and return QMetric's report."""
    L.seed_everything(case.seed, verbose=False)
    qmetric = QMetric(verbose=False, html=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=case.epochs,
            callbacks=[qmetric],
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(CalibrationModel(case), *_loaders(case))
    return qmetric.report


class CalibrationModel(L.LightningModule):
    """An optional classical layer, the quantum layer, and a head unless the task has no data."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case = case
        self.front = _front(case)
        self.quantum = quantum_layer(case)
        self.head = _head(case)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: list[Tensor]) -> None:
        self._step(batch, "val")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.quantum.requires_grad_(self.case.optimized != "frozen")
        trained = self.head if self.case.optimized == "head" else self
        if self.case.optimizer == "sgd":
            return torch.optim.SGD(trained.parameters(), lr=0.3 / self.case.loss_scale)
        return torch.optim.Adam(trained.parameters(), lr=0.05, eps=1e-8 * self.case.loss_scale)

    def _step(self, batch: list[Tensor], stage: str) -> Tensor:
        x, y = batch
        if self.case.data == "none":
            no_inputs = (x[0],) if self.case.framework == "pennylane" else ()
            loss = 1 - self._outputs(1, *no_inputs).sum()
        else:
            prediction = self.head(self._outputs(len(x), self.front(x)))[:, 0]
            if self.case.data == "wave":
                loss = nn.functional.mse_loss(prediction, y)
            else:
                loss = nn.functional.binary_cross_entropy_with_logits(prediction, y)
                self.log(f"{stage}_acc", ((prediction > 0) == y.bool()).float().mean())
        loss = loss * self.case.loss_scale
        self.log(f"{stage}_loss", loss, on_step=False, on_epoch=True)
        return loss

    def _outputs(self, rows: int, *inputs: Tensor) -> Tensor:
        outputs = self.quantum(*inputs).float().reshape(rows, -1)
        return outputs[:, :1] if self.case.readout == "one_probability" else outputs


def _front(case: Case) -> nn.Module:
    if case.front is None:
        return nn.Identity()
    linear = nn.Linear(case.qubits, case.qubits)
    if case.front == "sigmoid":
        return nn.Sequential(nn.BatchNorm1d(case.qubits, momentum=0.5), linear, nn.Sigmoid())
    nn.init.constant_(linear.bias, -5.0)
    return nn.Sequential(linear, nn.ReLU())


def _head(case: Case) -> nn.Module:
    if case.data == "none":
        return nn.Identity()
    if not case.hidden:
        return nn.Linear(output_width(case), 1)
    hidden = nn.Linear(output_width(case), case.hidden)
    return nn.Sequential(hidden, nn.ReLU(), nn.Linear(case.hidden, 1))


def _loaders(case: Case) -> tuple[DataLoader, DataLoader | None]:
    if case.data == "none":
        return DataLoader(TensorDataset(torch.zeros(3, 1), torch.zeros(3))), None
    generator = np.random.default_rng(case.seed)
    features, targets = _table(case, generator)
    order = generator.permutation(len(targets))[: case.samples + _VALIDATION_SAMPLES]
    x = torch.tensor(features[order] * case.input_scale, dtype=torch.float32)
    y = torch.tensor(targets[order], dtype=torch.float32)
    flipped = round(case.label_noise * case.samples)
    y[:flipped] = 1 - y[:flipped]
    if case.missing_value:
        x[0, 0] = torch.nan
    training = TensorDataset(x[: case.samples], y[: case.samples])
    validation = TensorDataset(x[case.samples :], y[case.samples :])
    return DataLoader(training, 16, shuffle=True), DataLoader(validation, _VALIDATION_SAMPLES)


def _table(case: Case, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One feature in [0, 1] for each qubit, and the targets."""
    if case.data == "wave":
        features = generator.random((200, case.qubits))
        return features, np.sin(3 * features[:, 0]) - features[:, -1] ** 2
    if case.data == "moons":
        features, labels = datasets.make_moons(200, noise=0.1, random_state=case.seed)
    elif case.data == "digits":
        features, labels = datasets.load_digits(n_class=2, return_X_y=True)
    else:
        features, labels = getattr(datasets, f"load_{case.data}")(return_X_y=True)
    components = PCA(min(case.qubits, features.shape[1], 4)).fit_transform(scale(features))
    columns = np.arange(case.qubits) % components.shape[1]
    return minmax_scale(components[:, columns]), labels == 0
