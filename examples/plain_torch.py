"""A plain torch loop with LBFGS, as in Qiskit's tutorials. `watch` adds the three marked lines."""

import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch import nn

from qmetric_lightning import accelerate, examine, watch


def sample(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = 0.5 * torch.rand(rows, 3)
    return inputs, (inputs[:, 0] > 0.25).long()


if __name__ == "__main__":
    torch.manual_seed(0)
    encoding, ansatz = zz_feature_map(3, reps=1), real_amplitudes(3, reps=2)
    network = SamplerQNN(
        circuit=encoding.compose(ansatz),
        input_params=encoding.parameters,
        weight_params=ansatz.parameters,
    )
    model = nn.Sequential(accelerate(TorchConnector(network)), nn.Linear(8, 2))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    inputs, classes = sample(200)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), classes)
        loss.backward()
        return loss

    with watch(model, optimizer) as run:  # 1
        for _ in range(8):
            loss = optimizer.step(closure)
            run.step(loss, targets=classes)  # 2
            run.epoch()  # 3

    unseen = examine(model, *sample(200))
    print("On unseen rows:", unseen.verdict.message)
