"""A dressed circuit: a bare PennyLane QNode between two `Linear` layers, called row by row."""

import pennylane as qml
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import make_circles
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from qmetric_lightning import QMetric, accelerate

QUBITS, DEPTH = 4, 3


@qml.qnode(qml.device("default.qubit", wires=QUBITS))
def circuit(features, flat_angles):
    for wire in range(QUBITS):
        qml.Hadamard(wire)
        qml.RY(features[wire], wire)
    for angles in flat_angles.reshape(DEPTH, QUBITS):
        for wire in range(QUBITS - 1):
            qml.CNOT([wire, wire + 1])
        for wire, angle in enumerate(angles):
            qml.RY(angle, wire)
    return [qml.expval(qml.Z(wire)) for wire in range(QUBITS)]


class Dressed(LightningModule):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Linear(2, QUBITS), nn.Linear(QUBITS, 2)
        self.angles = nn.Parameter(0.1 * torch.randn(DEPTH * QUBITS))

    def forward(self, inputs):
        features = torch.tanh(self.front(inputs)) * torch.pi / 2
        rows = [torch.stack(circuit(row, self.angles)) for row in features]
        return self.head(torch.stack(rows).float())

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


if __name__ == "__main__":
    seed_everything(0)
    inputs, labels = make_circles(240, noise=0.1, factor=0.4, random_state=0)
    data = TensorDataset(torch.tensor(inputs).float(), torch.tensor(labels))
    train, val = random_split(data, [0.75, 0.25])

    qmetric = QMetric()  # finds the QNode, and counts only `angles` as quantum
    trainer = Trainer(max_epochs=10, callbacks=[qmetric], log_every_n_steps=5)
    trainer.fit(accelerate(Dressed()), DataLoader(train, 16, shuffle=True), DataLoader(val, 60))
