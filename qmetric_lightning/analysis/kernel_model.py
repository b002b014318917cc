"""A fitted support vector machine on a quantum kernel, as a module that `examine` can run."""

import sys
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from qmetric_lightning.analysis.quantum_kernel import quantum_kernel
from qmetric_lightning.layers.qiskit.fitted_estimator import FittedEstimator

_MOST_ROWS = 1000
_SAME_STATE = 1 - 1e-9


def is_kernel_model(value: object) -> bool:
    """Whether it is scikit-learn's `SVC` or `SVR`, or a subclass such as Qiskit's `QSVC`."""
    svm = sys.modules.get("sklearn.svm")  # slow to load, and loaded if the user has a machine
    return svm is not None and isinstance(value, svm.SVC | svm.SVR | svm.NuSVC | svm.NuSVR)


class KernelModel(FittedEstimator):
    """Predicts with the exact kernel in place of the machine's own, which may call a device.

    It returns values `(rows, 1)`, or 1 for the predicted class and 0 for the others.
    """

    def __init__(self, machine: Any, memory_budget: int) -> None:
        nn.Module.__init__(self)
        name, kernel = type(machine).__name__, machine.kernel
        if isinstance(kernel, partial) and kernel.func is quantum_kernel:
            self._kernel = kernel
        elif hasattr(owner := getattr(kernel, "__self__", None), "feature_map"):
            self._kernel = partial(quantum_kernel, owner, memory_budget=memory_budget)
        else:
            raise TypeError(
                f"The {name} does not show its feature map. Fit it with kernel=functools.partial("
                "quantum_kernel, feature_map), or with a Qiskit kernel's evaluate."
            )
        if not hasattr(machine, "support_"):
            raise ValueError(f"The {name} is not fitted yet. Call its fit(X, y) first.")
        twin = copy(machine)
        twin.kernel = self._kernel
        self._predict = lambda rows: twin.predict(rows)  # a copy of the module shares this
        # With a kernel of its own, a machine keeps its training rows and no support vectors.
        self._training = np.asarray(machine._BaseLibSVM__Xfit)
        self.classes = machine.classes_.tolist() if hasattr(machine, "classes_") else None
        self._support = machine.support_, machine.n_support_

    def forward(self, inputs: Tensor) -> Tensor:
        predicted = self._predictions(inputs.numpy())
        if self.classes is None:
            return predicted
        return nn.functional.one_hot(predicted, len(self.classes)).double()

    def facts(self, inputs: Any, targets: Tensor | None) -> dict[str, float]:
        """What the `kernel_concentration` finding reads. Scores are accuracies, or R²."""
        training = self._training[:: -(-len(self._training) // _MOST_ROWS)]
        kernel = self._kernel(training)
        mean, variance = kernel.concentration
        nearest = np.median((kernel - np.eye(len(kernel))).max(1))
        facts = {"mean": mean, "spread": variance**0.5, "nearest": float(nearest)}
        if self.classes is not None:  # only a support vector can be on the wrong side
            rows, sizes = self._support
            predicted = self._predictions(self._training[rows]).numpy()
            wrong = (predicted != np.repeat(range(len(sizes)), sizes)).sum()
            facts["training_score"] = float(1 - wrong / len(self._training))
        if targets is not None:
            step = -(-len(targets) // _MOST_ROWS)
            rows, targets = np.asarray(inputs, dtype=float)[::step], targets[::step]
            if np.median(self._kernel(rows, self._training).max(1)) < _SAME_STATE:
                facts |= self._scores(self._predictions(rows), targets)
        return facts

    def _predictions(self, rows: np.ndarray) -> Tensor:
        return self.encode(self._predict(rows))

    def _scores(self, predicted: Tensor, targets: Tensor) -> dict[str, float]:
        if self.classes is None:
            score = 1 - (predicted - targets).square().mean() / targets.var(correction=0)
            return {"score": float(score), "constant_score": 0.0} if score.isfinite() else {}
        score, largest = (predicted == targets).double().mean(), targets.bincount().max()
        return {"score": float(score), "constant_score": int(largest) / len(targets)}
