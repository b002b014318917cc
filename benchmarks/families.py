"""The circuits of the training benchmark, written once for every framework."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, count
from math import pi
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.neural_networks import EstimatorQNN


class Op(NamedTuple):
    """A gate by its Qiskit name. Its angle is one weight, or a function of the inputs."""

    name: str
    qubits: tuple[int, ...]
    weight: int | None = None
    encode: Callable[[Any], Any] | None = None

    def angle(self, inputs: Any, weights: Any) -> tuple[Any, ...]:
        if self.encode:
            return (self.encode(inputs),)
        return () if self.weight is None else (weights[self.weight],)


@dataclass
class Workload:
    """One training step: the mean squared error of Z-string expectations, and its gradient."""

    ops: list[Op]
    outputs: list[tuple[int, ...]]
    num_qubits: int
    batch: int
    input_gradients: bool = False

    def __post_init__(self) -> None:
        rng = np.random.default_rng(0)
        num_weights = 1 + max(op.weight or 0 for op in self.ops)
        self.inputs = rng.uniform(0, 1, (self.batch, self.num_qubits)).astype(np.float32)
        self.weights = rng.uniform(-1, 1, num_weights).astype(np.float32)
        self.targets = rng.uniform(-1, 1, (self.batch, len(self.outputs))).astype(np.float32)

    def network(self, as_written: bool = False) -> EstimatorQNN:
        """The network as a Qiskit user builds it."""
        x, w = ParameterVector("x", self.num_qubits), ParameterVector("w", len(self.weights))
        circuit = QuantumCircuit(self.num_qubits)
        for op in self.ops:
            # As zz_feature_map writes it; the peers get the shorter form.
            if op.name == "rzz" and not as_written:
                circuit.cx(*op.qubits)
                circuit.p(*op.angle(x, w), op.qubits[1])
                circuit.cx(*op.qubits)
            else:
                getattr(circuit, op.name)(*op.angle(x, w), *op.qubits)
        observables = [
            SparsePauliOp.from_sparse_list([("Z" * len(qubits), qubits, 1)], self.num_qubits)
            for qubits in self.outputs
        ]
        return EstimatorQNN(
            circuit=circuit,
            observables=observables,
            input_params=x,
            weight_params=w,
            input_gradients=self.input_gradients,
        )


def _encoding(name: str, n: int, scale: float = 1) -> list[Op]:
    return [Op(name, (q,), encode=lambda x, q=q: scale * x[q]) for q in range(n)]


def _layer(name: str, n: int, weights: Iterator[int]) -> list[Op]:
    return [Op(name, (q,), next(weights)) for q in range(n)]


def _ring(n: int) -> list[tuple[int, int]]:
    return [(n - 1, 0), *((q, q + 1) for q in range(n - 1))]


def zz_real_amplitudes(n: int, batch: int, reps: int = 3) -> Workload:
    """The paper's circuit: a full ZZ feature map, real amplitudes, and Z on every qubit."""
    weights = count()
    ops = [Op("h", (q,)) for q in range(n)] + _encoding("rz", n, 2)
    ops += [
        Op("rzz", (i, j), encode=lambda x, i=i, j=j: 2 * (pi - x[i]) * (pi - x[j]))
        for i, j in combinations(range(n), 2)
    ]
    for _ in range(reps):
        ops += _layer("ry", n, weights) + [Op("cx", (q, q + 1)) for q in reversed(range(n - 1))]
    return Workload(ops + _layer("ry", n, weights), [tuple(range(n))], n, batch)


def su2_circular(n: int, batch: int) -> Workload:
    """RY encoding, `efficient_su2` with circular entanglement, and Z on every qubit."""
    weights, ops = count(), _encoding("ry", n)
    for rep in range(4):
        ops += [Op("cx", pair) for pair in _ring(n) if rep]
        ops += _layer("ry", n, weights) + _layer("rz", n, weights)
    return Workload(ops, [tuple(range(n))], n, batch)


def reuploading(n: int, batch: int) -> Workload:
    """Thrice RX encoding, RY, RZ and a CZ ring; input gradients, and an output per qubit."""
    weights, ops = count(), []
    for _ in range(3):
        ops += _encoding("rx", n) + _layer("ry", n, weights) + _layer("rz", n, weights)
        ops += [Op("cz", pair) for pair in _ring(n)]
    ops += _layer("ry", n, weights)
    return Workload(ops, [(q,) for q in range(n)], n, batch, input_gradients=True)


def controlled_rotations(n: int, batch: int) -> Workload:
    """RY encoding, twice RY and a ring of CRX, and Z on every qubit."""
    weights, ops = count(), _encoding("ry", n)
    for _ in range(2):
        ops += _layer("ry", n, weights) + [Op("crx", pair, next(weights)) for pair in _ring(n)]
    return Workload(ops, [tuple(range(n))], n, batch)


def shallow_local(n: int, batch: int) -> Workload:
    """RY encoding, two brickwork layers of RY and CZ, a last RY, and Z on the middle qubit."""
    weights, ops = count(), _encoding("ry", n)
    for start in range(2):
        ops += _layer("ry", n, weights) + [Op("cz", (q, q + 1)) for q in range(start, n - 1, 2)]
    return Workload(ops + _layer("ry", n, weights), [(n // 2,)], n, batch)


FAMILIES: dict[str, Callable[[int, int], Workload]] = {
    family.__name__: family
    for family in (
        zz_real_amplitudes,
        su2_circular,
        reuploading,
        controlled_rotations,
        shallow_local,
    )
}
