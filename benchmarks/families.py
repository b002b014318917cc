"""The circuits of the training benchmark, written once for every framework."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, count
from math import pi
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN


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


VARIANTS = ("SamplerQNN", "states", "amplitude encoding", "Hamiltonian", "float64", "inference")
HAMILTONIAN_TERMS = 300

Term = tuple[str, tuple[int, ...], float]
"""Pauli letters, their qubits, and a coefficient."""


@dataclass
class Workload:
    """One training step: the mean squared error of Z-string expectations, and its gradient.

    A variant changes what is read, how the inputs enter or the precision, or takes no gradient.
    """

    ops: list[Op]
    outputs: list[tuple[int, ...]]
    num_qubits: int
    batch: int
    input_gradients: bool = False
    variant: str = ""

    def __post_init__(self) -> None:
        rng, n, variant = np.random.default_rng(0), self.num_qubits, self.variant
        self.real = np.float64 if variant == "float64" else np.float32
        self.has_amplitudes = variant == "amplitude encoding"
        self.ops = [op for op in self.ops if not (op.encode and self.has_amplitudes)]
        self.observables: list[list[Term]] = [[("Z" * len(on), on, 1.0)] for on in self.outputs]
        num_weights = 1 + max(op.weight or 0 for op in self.ops)
        shape = self.batch, 2**n if self.has_amplitudes else n
        self.inputs = rng.uniform(0, 1, shape).astype(self.real)
        self.weights = rng.uniform(-1, 1, num_weights).astype(self.real)
        if variant == "Hamiltonian":
            self.observables = [[_random_term(rng, n) for _ in range(HAMILTONIAN_TERMS)]]
        # States are compared by their real and imaginary parts, in Qiskit's order.
        shape = {"SamplerQNN": (2**n,), "states": (2**n, 2)}.get(variant, (len(self.observables),))
        self.targets = rng.uniform(-1, 1, (self.batch, *shape)).astype(self.real)

    def big_endian(self, rows: np.ndarray) -> np.ndarray:
        """Rows of amplitudes or probabilities, for a framework whose qubit 0 is the highest bit."""
        order = np.arange(2**self.num_qubits).reshape([2] * self.num_qubits).T.ravel()
        return np.ascontiguousarray(rows[:, order])

    def network(self, as_written: bool = False) -> EstimatorQNN | SamplerQNN:
        """The network as a Qiskit user builds it."""
        n, w = self.num_qubits, ParameterVector("w", len(self.weights))
        circuit = raw_feature_vector(2**n) if self.has_amplitudes else QuantumCircuit(n)
        x = list(circuit.parameters) or ParameterVector("x", n)
        for op in self.ops:
            # As zz_feature_map writes it; the peers get the shorter form.
            if op.name == "rzz" and not as_written:
                circuit.cx(*op.qubits)
                circuit.p(*op.angle(x, w), op.qubits[1])
                circuit.cx(*op.qubits)
            else:
                getattr(circuit, op.name)(*op.angle(x, w), *op.qubits)
        options = {"input_params": x, "weight_params": w, "input_gradients": self.input_gradients}
        if self.variant == "SamplerQNN":
            return SamplerQNN(circuit=circuit, **options)
        observables = [SparsePauliOp.from_sparse_list(terms, n) for terms in self.observables]
        return EstimatorQNN(circuit=circuit, observables=observables, **options)


def _random_term(rng: np.random.Generator, n: int) -> Term:
    """On up to four qubits, as in a molecule or a lattice."""
    qubits = rng.permutation(n)[: rng.integers(2, 5)].tolist()
    return "".join(rng.choice(list("XYZ"), len(qubits))), tuple(qubits), rng.normal() / 10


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
