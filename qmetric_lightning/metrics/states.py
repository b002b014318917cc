"""The circuit metrics that accumulate over batches of statevectors, in Qiskit's qubit order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.functional.arguments import as_states, as_tensor
from qmetric_lightning.functional.entanglement import as_qubits
from qmetric_lightning.functional.fidelity import overlap_sums, qce_from_overlaps
from qmetric_lightning.metrics.base import AveragedMetric
from qmetric_lightning.metrics.scatter import Moments, ScatterMetric


class QuantumCircuitExpressibility(ScatterMetric):
    """QCE: 1 − (mean fidelity over all pairs of states) / 2, pairs across batches included.

    >>> metric = QuantumCircuitExpressibility()
    >>> metric.update(torch.tensor([[1.0, 0.0]]))
    >>> metric.update(torch.tensor([[0.0, 1.0]]))
    >>> float(metric.compute())
    1.0
    """

    key = "qce"
    state_dtype = torch.complex128
    higher_is_better = True
    plot_lower_bound = 0.5
    plot_upper_bound = 1.0

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(self.key, **kwargs)

    def update(self, states: Tensor) -> None:
        """Add `states` of shape (N, 2**qubits), each of length 1."""
        self._add_rows(as_states(states))

    def compute(self) -> Tensor:
        """The value over every update since the last reset, on all ranks."""
        summary = self._summary()
        if not isinstance(summary, Moments):
            return qce_from_overlaps(overlap_sums(summary), len(summary))
        # The squared entries of Σ|ψ⟩⟨ψ| add up to those of the states' overlaps.
        frame = summary.scatter + summary.samples * self._scatter(summary.mean[None])
        return qce_from_overlaps(torch.view_as_real(frame).square(), int(summary.samples))


class QuantumCircuitFidelity(AveragedMetric):
    """QCF: the mean fidelity of ideal states with their noisy versions.

    >>> metric = QuantumCircuitFidelity()
    >>> metric.update(torch.tensor([1.0, 0.0]), torch.eye(2) / 2)
    >>> float(metric.compute())
    0.5
    """

    key = "qcf"
    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(self, ideal: Tensor, noisy: Tensor) -> None:
        """Add statevectors of shape (N, d) and density matrices (N, d, d), as `functional.qcf`."""
        self._add_mean(functional.qcf(ideal, noisy), _count_states(ideal))


class EffectiveEntanglementEntropy(AveragedMetric):
    """EEE: the mean entropy of a subsystem, in bits. By default, of the first n // 2 qubits.

    >>> metric = EffectiveEntanglementEntropy()
    >>> metric.update(torch.tensor([[0.5**0.5, 0, 0, 0.5**0.5], [1, 0, 0, 0]]))
    >>> round(float(metric.compute()), 6)
    0.5
    """

    key = "eee"

    def __init__(self, subsystem: Sequence[int] | None = None, **kwargs: Any) -> None:
        subsystem = None if subsystem is None else as_qubits(subsystem, "subsystem")
        super().__init__(subsystem, **kwargs)
        self.subsystem = subsystem

    def update(self, states: Tensor) -> None:
        """Add `states` of shape (N, 2**qubits), each of length 1."""
        self._add_mean(functional.eee(states, self.subsystem), _count_states(states))


class QuantumMutualInformation(AveragedMetric):
    """QMI: the mean of S(A) + S(B) − S(AB), in bits. Arguments as `functional.qmi`.

    >>> metric = QuantumMutualInformation([0], [1])
    >>> metric.update(torch.tensor([[0.5**0.5, 0, 0, 0.5**0.5], [1, 0, 0, 0]]))
    >>> round(float(metric.compute()), 6)
    1.0
    """

    key = "qmi"

    def __init__(
        self,
        subsystem: Sequence[int] | None = None,
        other: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        subsystem = None if subsystem is None else as_qubits(subsystem, "subsystem")
        other = None if other is None else as_qubits(other, "other")
        super().__init__(subsystem, other, **kwargs)
        self.subsystem, self.other = subsystem, other

    def update(self, states: Tensor) -> None:
        """Add `states` of shape (N, 2**qubits), each of length 1."""
        self._add_mean(functional.qmi(states, self.subsystem, self.other), _count_states(states))


def _count_states(states: Tensor) -> int:
    matrix = as_tensor(states, "states")
    return len(matrix) if matrix.ndim == 2 else min(len(matrix), 1)
