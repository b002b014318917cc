"""LightningModules as users write them, and their data."""

import lightning as L
import torch
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


def connector(qubits=2, **options):
    encoding, ansatz = z_feature_map(qubits, reps=1), real_amplitudes(qubits, reps=1)
    each_z = [SparsePauliOp.from_sparse_list([("Z", [q], 1)], qubits) for q in range(qubits)]
    network = EstimatorQNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
        observables=each_z,
        **options,
    )
    return TorchConnector(network)


def loaders(scale=1.0, rows=160, row=lambda x, y: (x, y), label=lambda x: (x.sum(1) > 1).long()):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(2 * rows, 2, generator=generator)
    data = [row(*pair) for pair in zip(scale * x, label(x), strict=True)]
    return DataLoader(data[:rows], 32, True, generator=generator), DataLoader(data[rows:], 64)


class Plain(L.LightningModule):
    def __init__(self, lr=0.1, outputs=2, **options):
        super().__init__()
        torch.manual_seed(0)
        self.lr, self.quantum, self.head = lr, connector(**options), nn.Linear(2, outputs)

    def forward(self, x):
        return self.head(self.quantum(x))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


class Scheduled(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]


class SecondOrder(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class Annealed(Plain):
    def training_step(self, batch):
        return super().training_step(batch, 0) / (1 + self.current_epoch)


class Manual(Plain):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


class WithoutForward(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quantum, self.head = connector(), nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        margin = self.head(self.quantum(batch["features"]))[:, 0]
        return {"loss": (margin - (2 * batch["label"] - 1)).square().mean()}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)
