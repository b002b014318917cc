"""The metrics in a plain torch loop, with no Trainer."""

import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch import nn
from torchmetrics import MetricCollection

from qmetric_lightning import accelerate, functional
from qmetric_lightning.metrics import EDQFS, FMCR, QLAD, QOS

if __name__ == "__main__":
    torch.manual_seed(0)
    encoding, ansatz = zz_feature_map(3, reps=1), real_amplitudes(3, reps=2)
    network = SamplerQNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
    )
    quantum, head = accelerate(TorchConnector(network)), nn.Linear(8, 2)
    optimizer = torch.optim.Adam([*quantum.parameters(), *head.parameters()], lr=0.05)
    inputs = 0.5 * torch.rand(256, 3)
    classes = (inputs[:, 0] > 0.25).long()

    features = MetricCollection({"edqfs": EDQFS(), "fmcr": FMCR(input_dim=3), "qlad": QLAD()})
    sensitivity = QOS()
    for epoch in range(1, 9):
        features.reset()
        sensitivity.reset()
        norms = []
        for rows in torch.randperm(len(inputs)).split(32):
            probabilities = quantum(inputs[rows])
            loss = nn.functional.cross_entropy(head(probabilities), classes[rows])
            optimizer.zero_grad()
            loss.backward()
            norms.append(functional.qgn(quantum.weight.grad))
            optimizer.step()
            features.update(probabilities)
            sensitivity.update(quantum, inputs[rows])
        values = {"loss": loss.detach(), "qgn": torch.stack(norms).mean()}
        values |= {"qos": sensitivity.compute(), **features.compute()}
        print(f"epoch {epoch}:", ", ".join(f"{key} {value:.3g}" for key, value in values.items()))
