"""A fitted Qiskit classifier or regressor, such as `VQC` or `VQR`, as a torch module."""

import sys
from typing import Any

import numpy as np
import torch
from qiskit_machine_learning.exceptions import QiskitMachineLearningError
from torch import Tensor, nn

from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.qiskit.networks import describe_network
from qmetric_lightning.layers.qiskit.primitives import network_noise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

# Never imported here, since it loads scikit-learn. Whoever has an estimator has imported it.
_ALGORITHMS = "qiskit_machine_learning.algorithms"


class FittedEstimator(nn.Module):
    """The estimator's ideal circuit on the simulator, with a copy of its weights, in float64.

    It returns what the estimator's network does, `(rows, outputs)`. Of a classifier's several
    outputs the largest is the class; a single one means class 1 if it is positive.

    Attributes:
        quantum: The quantum layer.
        classes: A classifier's label for each class, in order; None for a regressor.
    """

    def __init__(self, estimator: Any, memory_budget: int = DEFAULT_MEMORY_BUDGET) -> None:
        super().__init__()
        if (weights := fitted_weights(estimator)) is None:
            raise ValueError(
                f"The {type(estimator).__name__} has no weights yet. Call its fit(X, y) first."
            )
        network = estimator.neural_network
        circuit, own = describe_network(network), network_noise(network)
        self.quantum = CircuitModule(circuit, weights, memory_budget=memory_budget, own_noise=own)
        is_classifier = isinstance(estimator, sys.modules[_ALGORITHMS].NeuralNetworkClassifier)
        self.classes = _classes(estimator) if is_classifier else None

    def forward(self, inputs: Tensor) -> Tensor:
        return self.quantum(inputs)

    def encode(self, targets: Any) -> Tensor:
        """Targets as `fit` takes them, to class indices `(rows,)` or values `(rows, outputs)`."""
        targets = np.asarray(targets.toarray() if hasattr(targets, "toarray") else targets)
        if self.classes is None:
            return torch.tensor(targets, dtype=torch.float64).reshape(len(targets), -1)
        if targets.shape[1:] == (len(self.classes),):
            return torch.from_numpy(targets.argmax(1))
        indices, labels = {c: i for i, c in enumerate(self.classes)}, targets.ravel().tolist()
        if unknown := [label for label in labels if label not in indices]:
            raise ValueError(
                f"targets has the label {unknown[0]!r}, and the classifier can only predict "
                f"{self.classes}."
            )
        return torch.tensor([indices[label] for label in labels])

    def decide(self, outputs: Tensor) -> Tensor:
        """The predictions for these outputs, in the form that `encode` gives."""
        if self.classes is None:
            return outputs
        return (outputs[:, 0] > 0).long() if outputs.shape[1] == 1 else outputs.argmax(1)


def is_estimator(value: object) -> bool:
    """Whether it is one of Qiskit Machine Learning's classifiers or regressors on a network."""
    return _ALGORITHMS in sys.modules and isinstance(value, sys.modules[_ALGORITHMS].TrainableModel)


def fitted_weights(estimator: Any) -> Tensor | None:
    """A flat copy in float64, or None before its `fit`."""
    try:
        return torch.tensor(estimator.weights, dtype=torch.float64).flatten()
    except QiskitMachineLearningError:
        return None


def _classes(classifier: Any) -> list[Any]:
    encoder = classifier._target_encoder  # fitted only if the labels needed it
    if hasattr(encoder, "categories_"):
        return encoder.categories_[0].tolist()
    if hasattr(encoder, "classes_"):
        return encoder.classes_.tolist()
    (outputs,) = classifier.neural_network.output_shape
    return [-1, 1] if outputs == 1 else list(range(outputs))
