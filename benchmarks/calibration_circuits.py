"""A calibration case's quantum layer, in Qiskit or PennyLane."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN

from benchmarks.calibration_cases import Case
from qmetric_lightning import accelerate


def quantum_layer(case: Case) -> torch.nn.Module:
    """The layer, with weights drawn from torch's global generator."""
    count = (case.depth + 1) * case.qubits * len(case.rotations)
    weights = math.tau * torch.rand(count)
    if case.framework == "pennylane":
        return _pennylane_layer(case, weights)
    connector = TorchConnector(_qiskit_network(case, count), weights)
    return accelerate(connector) if case.framework == "qiskit" else connector


def output_width(case: Case) -> int:
    """The number of outputs in a row."""
    widths = {"each": case.qubits, "probabilities": 2**case.qubits, "own_register": 2**case.qubits}
    return widths.get(case.readout, 1)


def _gates(
    case: Case, x: Sequence[Any], weights: Sequence[Any]
) -> Iterator[tuple[str, list, list]]:
    """Each gate's name, angles and qubits."""
    qubits, unused = range(case.qubits), iter(weights)
    for block in range(case.depth + 1):
        if len(x) and (block == 0 or case.encoding == "reuploading"):
            yield from _encoding(case, x)
        for rotation in case.rotations:
            yield from ((rotation, [next(unused)], [qubit]) for qubit in qubits)
        if case.entangler and block < case.depth:
            yield from ((case.entangler, [], [qubit, qubit + 1]) for qubit in qubits[:-1])


def _encoding(case: Case, x: Sequence[Any]) -> Iterator[tuple[str, list, list]]:
    qubits = range(case.qubits)
    if case.encoding != "zz":
        rotation = "ry" if case.encoding == "reuploading" else case.encoding
        yield from ((rotation, [2 * x[qubit]], [qubit]) for qubit in qubits)
        return
    for qubit in qubits:
        yield from [("h", [], [qubit]), ("rz", [x[qubit]], [qubit])]
    for qubit in qubits[:-1]:
        angle = 2 * (math.pi - x[qubit] / 2) * (math.pi - x[qubit + 1] / 2)
        yield "rzz", [angle], [qubit, qubit + 1]


def _qiskit_network(case: Case, weight_count: int) -> EstimatorQNN | SamplerQNN:
    x = ParameterVector("x", 0 if case.data == "none" else case.qubits)
    weights = ParameterVector("w", weight_count)
    circuit = QuantumCircuit(case.qubits)
    for name, angles, qubits in _gates(case, x, weights):
        getattr(circuit, name)(*angles, *qubits)
    shared = {
        "input_params": list(x),
        "weight_params": list(weights),
        "input_gradients": case.input_gradients and case.front is not None,
    }
    if case.readout == "own_register":
        # The network then returns the batch's average in every row.
        circuit.add_register(ClassicalRegister(case.qubits, "c"))
        circuit.measure(range(case.qubits), range(case.qubits))
    if case.readout in ("probabilities", "one_probability", "own_register"):
        return SamplerQNN(circuit=circuit, **shared)
    if case.shots:
        # Only the estimator's own precision reaches the gradients.
        shared["estimator"] = StatevectorEstimator(
            default_precision=case.shots**-0.5, seed=np.random.default_rng(case.seed)
        )
        shared["default_precision"] = None
    observables = [
        SparsePauliOp.from_sparse_list(terms, case.qubits) for terms in _observable_terms(case)
    ]
    return EstimatorQNN(circuit=circuit, observables=observables, **shared)


def _observable_terms(case: Case) -> list[list[tuple[str, list[int], float]]]:
    qubits = list(range(case.qubits))
    if case.readout == "each":
        return [[("Z", [qubit], 1.0)] for qubit in qubits]
    if case.readout == "first":
        return [[("Z", [0], 1.0)]]
    if case.readout == "parity":
        return [[("Z" * case.qubits, qubits, 1.0)]]
    if case.readout == "ising":
        couplings = [("ZZ", [qubit, qubit + 1], 1.0) for qubit in qubits[:-1]]
        return [couplings + [("X", [qubit], 0.7) for qubit in qubits]]
    subsets = ([qubit for qubit in qubits if mask >> qubit & 1] for mask in range(2**case.qubits))
    return [[("Z" * len(subset), subset, 0.5**case.qubits) for subset in subsets]]


def _pennylane_layer(case: Case, initial: torch.Tensor) -> torch.nn.Module:
    import pennylane as qml

    gates = {"h": qml.H, "cx": qml.CNOT, "cz": qml.CZ, "rzz": qml.IsingZZ}
    gates |= {"rx": qml.RX, "ry": qml.RY, "rz": qml.RZ}
    wires = range(case.qubits)

    def circuit(inputs: torch.Tensor, weights: torch.Tensor) -> Any:
        x = [] if case.data == "none" else [inputs[..., wire] for wire in wires]
        for name, angles, qubits in _gates(case, x, weights):
            gates[name](*angles, wires=qubits)
        if case.readout in ("probabilities", "one_probability"):
            return qml.probs(wires)
        if case.readout == "projector":
            return qml.expval(qml.Projector([0] * case.qubits, wires))
        words = [
            [
                factor * qml.pauli.PauliWord(dict(zip(qubits, letters, strict=True))).operation()
                for letters, qubits, factor in terms
            ]
            for terms in _observable_terms(case)
        ]
        return [qml.expval(qml.sum(*terms) if len(terms) > 1 else terms[0]) for terms in words]

    node = qml.QNode(circuit, qml.device("default.qubit", wires=case.qubits, seed=case.seed))
    if case.shots:
        node = qml.set_shots(node, case.shots)
    return qml.qnn.TorchLayer(node, {"weights": initial.shape}, {"weights": initial})
