"""The paper's hybrid model."""

from itertools import combinations
from typing import Literal

from qiskit.circuit.library import pauli_feature_map, real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import Tensor, nn

from qmetric_lightning.layers.acceleration import accelerate

from .classifier import Classifier


class HybridClassifier(Classifier):
    """A ZZ feature map and a real-amplitudes ansatz, read out by a linear layer.

    Args:
        n_features: The width of the input, and so the number of qubits.
        n_classes: With two, the circuit gives the paper's one value, Z on all qubits. With more,
            it gives Z on each qubit and on each pair.
        feature_map_reps: The repetitions of the feature map.
        ansatz_reps: The repetitions of the ansatz.
        engine: "accelerated" trains on our simulator, and "qiskit" on the stock connector.
        learning_rate: Adam's learning rate.
    """

    default_accelerator = "cpu"  # the compiled simulator and Qiskit's primitives run there

    def __init__(
        self,
        n_features: int = 3,
        n_classes: int = 2,
        feature_map_reps: int = 1,
        ansatz_reps: int = 3,
        engine: Literal["accelerated", "qiskit"] = "accelerated",
        learning_rate: float = 0.01,
    ) -> None:
        super().__init__(n_features, n_classes, learning_rate)
        self.require_at_least(1, feature_map_reps=feature_map_reps)
        self.require_at_least(0, ansatz_reps=ansatz_reps)
        if engine not in ("accelerated", "qiskit"):
            raise ValueError(f'engine must be "accelerated" or "qiskit", not {engine!r}.')
        self.save_hyperparameters()
        observables = _observables(n_features, self.is_binary)
        connector = TorchConnector(_network(n_features, feature_map_reps, ansatz_reps, observables))
        self.quantum = accelerate(connector) if engine == "accelerated" else connector
        self.head = nn.Linear(len(observables), self.n_logits)

    def logits(self, inputs: Tensor) -> Tensor:
        # The stock connector returns float32 whatever the model's precision.
        return self.head(self.quantum(inputs).to(self.head.weight.dtype))


def _observables(qubits: int, is_binary: bool) -> list[SparsePauliOp]:
    if is_binary:
        return [SparsePauliOp("Z" * qubits)]
    return [
        SparsePauliOp.from_sparse_list([("Z" * size, subset, 1)], qubits)
        for size in (1, 2)
        for subset in combinations(range(qubits), size)
    ]


def _network(
    qubits: int, feature_map_reps: int, ansatz_reps: int, observables: list[SparsePauliOp]
) -> EstimatorQNN:
    # This is zz_feature_map, which itself refuses a single qubit.
    feature_map = pauli_feature_map(qubits, reps=feature_map_reps, paulis=["z", "zz"][:qubits])
    ansatz = real_amplitudes(qubits, reps=ansatz_reps)
    # The default estimator is an exact V2 primitive. StatevectorEstimator() would add noise.
    return EstimatorQNN(
        circuit=feature_map.compose(ansatz),
        observables=observables,
        input_params=feature_map.parameters,
        weight_params=ansatz.parameters,
    )
