"""Times `accelerate` on PennyLane's layers and Qiskit's estimators, against their stock forms.

A bare QNode returns a list of columns, so its time includes splitting and stacking them again.

python benchmarks/ways_in.py [--qubits 4 8 12]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qml
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.algorithms import VQC, VQR
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from qiskit_machine_learning.optimizers import COBYLA, L_BFGS_B
from torch import Tensor, nn

from qmetric_lightning import accelerate

BATCH, DEPTH = 32, 3
OVER_PENNYLANE, OVER_OUR_QISKIT, OVER_ESTIMATORS = 30, 1.2, 100


def qnode(qubits: int) -> qml.QNode:
    @qml.qnode(qml.device("default.qubit", wires=qubits))
    def circuit(inputs: Tensor, weights: Tensor) -> Any:
        for wire in range(qubits):
            qml.RY(inputs[..., wire], wire)
        for layer in weights:
            for wire in range(qubits):
                qml.RY(layer[wire], wire)
            for wire in range(qubits - 1):
                qml.CNOT([wire, wire + 1])
        return [qml.expval(qml.Z(wire)) for wire in range(qubits)]

    return circuit


def connector(weights: Tensor) -> nn.Module:
    qubits = weights.shape[1]
    inputs, angles = ParameterVector("x", qubits), ParameterVector("w", weights.numel())
    circuit = QuantumCircuit(qubits)
    for qubit in range(qubits):
        circuit.ry(inputs[qubit], qubit)
    for layer in range(DEPTH):
        for qubit in range(qubits):
            circuit.ry(angles[layer * qubits + qubit], qubit)
        for qubit in range(qubits - 1):
            circuit.cx(qubit, qubit + 1)
    observables = [SparsePauliOp.from_sparse_list([("Z", [q], 1)], qubits) for q in range(qubits)]
    network = EstimatorQNN(
        circuit=circuit,
        observables=observables,
        input_params=inputs,
        weight_params=angles,
        input_gradients=True,
    )
    return TorchConnector(network, weights.flatten().numpy())


def torch_layer(weights: Tensor) -> nn.Module:
    shapes = {"weights": weights.shape}
    return qml.qnn.TorchLayer(qnode(weights.shape[1]), shapes, {"weights": weights.clone()})


class Bare(nn.Module):
    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights, self.circuit = nn.Parameter(weights.clone()), qnode(weights.shape[1])

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack(self.circuit(inputs, self.weights), -1).float()


def step(layer: nn.Module, inputs: Tensor, by_row: bool) -> Callable[[], Tensor]:
    """Forward and backward. Gives the outputs and all gradients."""
    (weights,) = layer.parameters()

    def run() -> Tensor:
        outputs = torch.stack([layer(row) for row in inputs]) if by_row else layer(inputs)
        slopes = torch.autograd.grad(outputs.square().mean(), (inputs, weights))
        return torch.cat([part.flatten() for part in (outputs.detach(), *slopes)])

    return run


def seconds(*calls: Callable[[], Any], budget: float) -> list[float]:
    """The median of each call's time. They take turns, so that a busy moment meets them all."""
    times: list[list[float]] = [[] for _ in calls]
    while not times[0] or sum(map(sum, times)) < budget:
        for call, own in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            own.append(time.process_time() - start)
    return [statistics.median(own) for own in times]


def pennylane_table(widths: list[int]) -> None:
    print("| Qubits | Layer | Calls | `default.qubit` | Accelerated | Gain | To our Qiskit | Met |")
    print("| --- " * 8 + "|")
    for qubits in widths:
        weights, inputs = torch.rand(DEPTH, qubits), torch.rand(BATCH, qubits).requires_grad_()
        qiskit = accelerate(connector(weights))
        for name, make in (("`TorchLayer`", torch_layer), ("bare QNode", Bare)):
            for by_row in (False, True):
                layers = make(weights), accelerate(make(weights)), qiskit
                stock, fast, ours = (step(layer, inputs, by_row) for layer in layers)
                for other in (stock, ours):
                    torch.testing.assert_close(fast(), other(), atol=1e-4, rtol=0)
                (slow,), (quick, best) = seconds(stock, budget=0.3), seconds(fast, ours, budget=0.4)
                gain, ratio = slow / quick, quick / best
                met = "yes" if gain >= OVER_PENNYLANE and ratio <= OVER_OUR_QISKIT else "no"
                print(
                    f"| {qubits} | {name} | {'row by row' if by_row else 'batched'} "
                    f"| {1e3 * slow:.1f} ms | {1e3 * quick:.2f} ms | {gain:.0f}× "
                    f"| {ratio:.2f} | {met} |"
                )


def estimator_table() -> None:
    print("\n| Estimator | Optimizer | Qubits | Rows | Stock | Accelerated | Gain | Met |")
    print("| --- " * 8 + "|")
    for kind, optimizer, qubits, rows in (
        (VQC, COBYLA(maxiter=40), 2, 40),
        (VQC, COBYLA(maxiter=40), 4, 120),
        (VQC, L_BFGS_B(maxiter=2, maxfun=2), 3, 30),
        (VQR, COBYLA(maxiter=40), 4, 120),
        (VQR, L_BFGS_B(maxiter=2, maxfun=2), 3, 30),
    ):
        inputs = np.random.default_rng(0).random((rows, qubits))
        targets = inputs[:, 0] - 0.5 if kind is VQR else (inputs[:, 0] > 0.5).astype(int)
        fitted, times = [], []
        for prepare in (lambda estimator: estimator, accelerate):
            ansatz = real_amplitudes(qubits, reps=2)
            estimator = kind(
                feature_map=zz_feature_map(qubits, reps=1),
                ansatz=ansatz,
                optimizer=optimizer,
                initial_point=np.linspace(0, 1, ansatz.num_parameters),
            )
            prepare(estimator)
            times += seconds(lambda: estimator.fit(inputs, targets), budget=0.5)  # noqa: B023
            fitted.append(estimator)
        # At the same weights, since an optimizer's path magnifies rounding.
        outputs = [each.neural_network.forward(inputs, fitted[0].weights) for each in fitted]
        np.testing.assert_allclose(*outputs, atol=1e-9)
        gain = times[0] / times[1]
        print(
            f"| `{kind.__name__}` | {type(optimizer).__name__} | {qubits} | {rows} "
            f"| {times[0]:.2f} s | {1e3 * times[1]:.1f} ms | {gain:.0f}× "
            f"| {'yes' if gain >= OVER_ESTIMATORS else 'no'} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, nargs="*", default=[4, 8, 12])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(
        f"CPU time on one thread. Targets: {OVER_PENNYLANE}× `default.qubit` at batch {BATCH}, at "
        f"most {OVER_OUR_QISKIT} of our Qiskit path's time, {OVER_ESTIMATORS}× for estimators.\n"
    )
    pennylane_table(parser.parse_args().qubits)
    estimator_table()


if __name__ == "__main__":
    main()
