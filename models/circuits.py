"""The bundled hybrid's circuit: an encoding of the inputs, an ansatz of weights, and a readout."""

from itertools import combinations
from typing import Literal

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, pauli_feature_map, real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.neural_networks import EstimatorQNN, NeuralNetwork, SamplerQNN

Encoding = Literal["angle", "z", "zz", "amplitude", "reuploading"]
ReadoutChoice = Literal["auto", "parity", "z", "pairs", "probabilities"]

ANSATZES = {"real_amplitudes": real_amplitudes, "efficient_su2": efficient_su2}


def count_qubits(encoding: Encoding, n_features: int) -> int:
    return max((n_features - 1).bit_length(), 1) if encoding == "amplitude" else n_features


def build_network(
    qubits: int,
    encoding: Encoding,
    feature_map_reps: int,
    ansatz: str | QuantumCircuit,
    ansatz_reps: int,
    readout: ReadoutChoice,
) -> NeuralNetwork:
    """The network, on Qiskit Machine Learning's default primitives, which are exact."""
    feature_map = _feature_map(qubits, encoding, feature_map_reps)
    uploads, reps = (ansatz_reps, 1) if encoding == "reuploading" else (1, ansatz_reps)
    block = ANSATZES[ansatz](qubits, reps=reps) if isinstance(ansatz, str) else ansatz
    # New parameters, since a file's may be named like the inputs.
    weights = list(ParameterVector("θ", uploads * block.num_parameters))
    circuit, size = QuantumCircuit(qubits), block.num_parameters
    for upload in range(uploads):
        circuit.compose(feature_map, inplace=True)
        circuit.compose(block.assign_parameters(weights[upload * size :][:size]), inplace=True)
    parts = {"circuit": circuit, "input_params": feature_map.parameters, "weight_params": weights}
    if readout == "probabilities":
        return SamplerQNN(**parts)
    return EstimatorQNN(observables=_observables(qubits, readout), **parts)


def _feature_map(qubits: int, encoding: Encoding, reps: int) -> QuantumCircuit:
    if encoding == "amplitude":
        return raw_feature_vector(2**qubits)
    if encoding in ("z", "zz"):
        # zz_feature_map itself refuses a single qubit.
        paulis = ["z", "zz"][: min(len(encoding), qubits)]
        return pauli_feature_map(qubits, reps=reps, paulis=paulis)
    circuit = QuantumCircuit(qubits)
    for qubit, value in enumerate(ParameterVector("x", qubits)):
        circuit.ry(reps * value if reps > 1 else value, qubit)
    return circuit


def _observables(qubits: int, readout: ReadoutChoice) -> list[SparsePauliOp]:
    sizes = {"parity": [qubits], "z": [1], "pairs": [1, 2]}[readout]
    return [
        SparsePauliOp.from_sparse_list([("Z" * size, subset, 1)], qubits)
        for size in sizes
        for subset in combinations(range(qubits), size)
    ]
