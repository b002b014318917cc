"""A generative model: a circuit with no inputs learns a distribution. There is no validation."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from qiskit.circuit.library import real_amplitudes
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch.utils.data import DataLoader

from qmetric_lightning import QMetric, accelerate

QUBITS = 3
TARGET = torch.distributions.Binomial(2**QUBITS - 1, 0.4)


class BornMachine(LightningModule):
    def __init__(self):
        super().__init__()
        ansatz = real_amplitudes(QUBITS, reps=3)
        self.quantum = TorchConnector(SamplerQNN(circuit=ansatz, weight_params=ansatz.parameters))
        self.register_buffer("target", TARGET.log_prob(torch.arange(2.0**QUBITS)).exp())

    def training_step(self, outcomes, batch_idx):
        probabilities = self.quantum()
        self.log("distance", (probabilities - self.target).abs().sum() / 2)
        return -(probabilities[outcomes] + 1e-3).log().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


if __name__ == "__main__":
    seed_everything(0)
    outcomes = TARGET.sample((1280,)).long()

    qmetric = QMetric(monitor="distance", threshold=0.1, mode="min")
    trainer = Trainer(max_epochs=10, callbacks=[qmetric], log_every_n_steps=5)
    trainer.fit(accelerate(BornMachine()), DataLoader(outcomes, 128, shuffle=True))
