"""A PennyLane `TorchLayer` that fits a curve. TEI watches the validation loss, not an accuracy."""

import pennylane as qml
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from qmetric_lightning import QMetric


def circuit(inputs, weights):
    qml.AngleEmbedding(inputs, wires=range(2), rotation="Y")
    qml.BasicEntanglerLayers(weights, wires=range(2), rotation=qml.RY)
    return [qml.expval(qml.Z(wire)) for wire in range(2)]


class Regressor(LightningModule):
    def __init__(self):
        super().__init__()
        qnode = qml.QNode(circuit, qml.device("default.qubit", wires=2))
        self.quantum = qml.qnn.TorchLayer(qnode, {"weights": (2, 2)})
        self.head = nn.Linear(2, 1)

    def loss(self, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(self.head(self.quantum(inputs)).squeeze(1), targets)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


if __name__ == "__main__":
    seed_everything(0)
    inputs = 3 * torch.rand(200, 2)
    targets = inputs[:, 0].cos() + 0.5 * inputs[:, 1].cos()
    train, val = random_split(TensorDataset(inputs, targets), [0.8, 0.2])

    qmetric = QMetric(monitor="val_loss", threshold=0.05, mode="min")
    trainer = Trainer(max_epochs=10, callbacks=[qmetric], log_every_n_steps=5)
    trainer.fit(Regressor(), DataLoader(train, 32, shuffle=True), DataLoader(val, 40))
