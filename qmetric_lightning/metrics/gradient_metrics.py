"""The gradient metrics, averaged over optimizer steps. One update is one step."""

from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.functional.gradients import (
    Gradients,
    flatten_gradients,
    step_norms,
    step_squares,
)
from qmetric_lightning.metrics.base import AveragedMetric


class _StepMetric(AveragedMetric):
    def update(self, gradients: Gradients) -> None:
        """Add one step's gradient: a tensor, or one for each parameter. None is no step."""
        flat = flatten_gradients(gradients)
        self._add_mean(self._of_steps(flat), min(len(flat), 1))

    def add_steps(self, gradients: Tensor) -> list[float]:
        """Add gradients of shape (steps, components) at once, and return each step's value."""
        values = self._of_steps(gradients.double()).tolist()
        self._add_sum(torch.tensor([sum(values), len(values)], dtype=torch.float64))
        return values

    def _of_steps(self, gradients: Tensor) -> Tensor:
        raise NotImplementedError


class QuantumGradientNorm(_StepMetric):
    """QGN: the mean over steps of the length of the quantum parameters' gradient.

    >>> metric = QuantumGradientNorm()
    >>> metric.update([3.0, 4.0])
    >>> metric.update([0.0, 1.0])
    >>> float(metric.compute())
    3.0
    """

    key = "qgn"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def _of_steps(self, gradients: Tensor) -> Tensor:
        return step_norms(gradients)


class BarrenPlateauIndicator(_StepMetric):
    """BPI: the mean over steps of the mean squared gradient component.

    Args:
        per_component: False averages the squared norm.

    >>> metric = BarrenPlateauIndicator()
    >>> metric.update([3.0, 4.0])
    >>> metric.update([0.0, 1.0])
    >>> float(metric.compute())
    6.5
    """

    key = "bpi"

    def __init__(self, *, per_component: bool = True, **kwargs: Any) -> None:
        super().__init__(per_component, **kwargs)
        self.per_component = per_component

    def _of_steps(self, gradients: Tensor) -> Tensor:
        return step_squares(gradients, self.per_component)
