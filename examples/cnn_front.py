"""Your own Qiskit model, with a small CNN in front: tell handwritten threes from eights."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from qmetric_lightning import QMetric, accelerate


class CnnHybrid(LightningModule):
    def __init__(self):
        super().__init__()
        encoding, ansatz = z_feature_map(2, reps=1), real_amplitudes(2, reps=2)
        network = EstimatorQNN(
            circuit=encoding.compose(ansatz),
            observables=[SparsePauliOp("ZI"), SparsePauliOp("IZ")],
            input_params=encoding.parameters,
            weight_params=ansatz.parameters,
            input_gradients=True,  # Without this the CNN never learns, and QMetric says so.
        )
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2), nn.Sigmoid()
        )
        self.quantum = TorchConnector(network)
        self.head = nn.Linear(2, 2)

    def forward(self, images):
        return self.head(self.quantum(self.cnn(images)))

    def training_step(self, batch, batch_idx):
        images, classes = batch
        return nn.functional.cross_entropy(self(images), classes)

    def validation_step(self, batch, batch_idx):
        images, classes = batch
        logits = self(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, classes))
        self.log("val_acc", (logits.argmax(1) == classes).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    seed_everything(0)
    digits = load_digits()
    wanted = (digits.target == 3) | (digits.target == 8)
    images = torch.tensor(digits.images[wanted] / 16, dtype=torch.float32).unsqueeze(1)
    classes = torch.tensor(digits.target[wanted] == 8).long()
    train, val = random_split(TensorDataset(images, classes), [0.8, 0.2])

    qmetric = QMetric()
    trainer = Trainer(max_epochs=8, callbacks=[qmetric], log_every_n_steps=5)
    trainer.fit(accelerate(CnnHybrid()), DataLoader(train, 32, shuffle=True), DataLoader(val, 32))
