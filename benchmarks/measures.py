"""The Fourier spectrum, Lie dimension, kernel and Hessian against PennyLane's and Qiskit's.

Run `python -m benchmarks.measures`. Each side starts from the circuit, so our times include reading
and compiling it, and both must reach the same result.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import zz_feature_map
from qiskit_machine_learning.kernels import FidelityQuantumKernel, FidelityStatevectorKernel
from torch.nn.functional import mse_loss

from benchmarks.ansatz import fastest
from qmetric_lightning import fourier_spectrum, lie_dimension, loss_landscape, quantum_kernel

RANDOM = np.random.default_rng(0)


class Race(NamedTuple):
    work: str
    peer_name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    target: float = 10
    tolerance: float = 1e-9


def torch_layer(qubits: int, uploads: int, depth: int) -> Any:
    """Angle encoding and `depth` strongly entangling layers, `uploads` times."""

    @qml.qnode(qml.device("default.qubit", wires=qubits))
    def circuit(inputs: Any, weights: Any) -> Any:
        for block in weights:
            qml.AngleEmbedding(inputs, range(qubits))
            qml.StronglyEntanglingLayers(block, range(qubits))
        return qml.expval(qml.Z(0))

    torch.manual_seed(0)
    return qml.qnn.TorchLayer(circuit, {"weights": (uploads, depth, qubits, 3)}).double()


def fourier() -> Iterator[Race]:
    for qubits, uploads in ((3, 3), (4, 3)):
        layer = torch_layer(qubits, uploads, 1)

        def peer(layer: Any = layer, qubits: int = qubits, uploads: int = uploads) -> Any:
            def function(inputs: Any) -> Any:
                rows = np.stack(np.broadcast_arrays(*inputs), -1)
                return layer.qnode(rows, layer.weights.detach().numpy())

            return qml.fourier.coefficients(function, qubits, uploads, use_broadcasting=True)

        def ours(layer: Any = layer, qubits: int = qubits) -> Any:
            return fourier_spectrum(layer, torch.zeros(1, qubits).double()).coefficients

        work = f"Fourier series, {qubits} inputs of degree {uploads}"
        yield Race(work, "`fourier.coefficients`, broadcast", ours, peer)


def lie() -> Iterator[Race]:
    cases = (
        ("Ising chain", 12, ["X"], ["ZZ"], False),
        ("Ising chain", 30, ["X"], ["ZZ"], False),
        ("Ising chain with shared angles", 12, ["X"], ["ZZ"], True),
        ("Heisenberg chain", 5, [], ["XX", "YY", "ZZ"], False),
    )
    for name, n, singles, pairs, shared in cases:
        groups = [[(letter, [qubit]) for qubit in range(n)] for letter in singles]
        groups += [[(letters, [*edge]) for edge in pairwise(range(n))] for letters in pairs]
        groups = groups if shared else [[term] for group in groups for term in group]
        circuit = QuantumCircuit(n)
        for angle, group in zip(ParameterVector("θ", len(groups)), groups, strict=True):
            for letters, qubits in group:
                getattr(circuit, f"r{letters.lower()}")(angle, *qubits)
        sums = [
            qml.pauli.PauliSentence(
                {qml.pauli.PauliWord(dict(zip(on, word, strict=True))): 1.0 for word, on in group}
            )
            for group in groups
        ]
        yield Race(
            f"Lie dimension, {name}, {n} qubits",
            "`lie_closure`",
            lambda circuit=circuit: int(lie_dimension(circuit)),
            lambda sums=sums: len(qml.lie_closure(sums, pauli=True)),
        )


def kernel() -> Iterator[Race]:
    cases = (
        (FidelityQuantumKernel, 4, 40, 10),
        (FidelityStatevectorKernel, 4, 200, 2),
        (FidelityStatevectorKernel, 12, 200, 2),
    )
    for peer, qubits, count, target in cases:
        circuit, rows = zz_feature_map(qubits), RANDOM.uniform(0, 2, (count, qubits))
        yield Race(
            f"Kernel, {count} rows on {qubits} qubits",
            f"`{peer.__name__}`",
            lambda circuit=circuit, rows=rows: quantum_kernel(circuit, rows),
            lambda p=peer, c=circuit, rows=rows: p(feature_map=c, enforce_psd=False).evaluate(rows),
            target,
        )


def hessian() -> Iterator[Race]:
    for qubits in (4, 8):
        layer = torch_layer(qubits, 1, 3)
        x, y = (torch.from_numpy(RANDOM.uniform(-1, 1, shape)) for shape in ((32, qubits), 32))

        def peer(layer: Any = layer, x: Any = x, y: Any = y) -> Any:
            def loss(flat: Any) -> Any:
                return mse_loss(layer.qnode(x, flat.view_as(layer.weights)), y)

            return torch.autograd.functional.hessian(loss, layer.weights.detach().flatten())

        def ours(layer: Any = layer, x: Any = x, y: Any = y) -> Any:
            return loss_landscape(layer, (x, y), loss=mse_loss).hessian

        work = f"Hessian, {layer.weights.numel()} weights, 32 rows on {qubits} qubits"
        yield Race(work, "`default.qubit`, backpropagation", ours, peer)


def main() -> None:
    measures = {measure.__name__: measure for measure in (fourier, lie, kernel, hessian)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    print("| Work | Peer | Ours, s | Peer, s | Ratio | Target |\n" + "| --- " * 6 + "|")
    for name in parser.parse_args().only:
        for race in measures[name]():
            race.ours()  # imports are not timed
            (our_time, ours), (peer_time, peers) = fastest(race.ours), fastest(race.peer)
            np.testing.assert_allclose(ours, peers, 0, race.tolerance, err_msg=race.work)
            ratio = peer_time / our_time
            print(
                f"| {race.work} | {race.peer_name} | {our_time:.2g} | {peer_time:.2g} | "
                f"{ratio:.1f}× | {race.target}× {'met' if ratio >= race.target else 'missed'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
