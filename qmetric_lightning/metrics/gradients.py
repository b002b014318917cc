"""The gradient metrics, averaged over optimizer steps. One update is one step."""

from typing import Any

from qmetric_lightning import functional
from qmetric_lightning.functional.gradients import Gradients, flatten_gradients
from qmetric_lightning.metrics.base import AveragedMetric


class QuantumGradientNorm(AveragedMetric):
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

    def update(self, gradients: Gradients) -> None:
        """Add one step's gradient: a tensor, or one for each parameter. None is no step."""
        flat = flatten_gradients(gradients)
        self._add_mean(functional.qgn(flat), min(len(flat), 1))


class BarrenPlateauIndicator(AveragedMetric):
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

    def update(self, gradients: Gradients) -> None:
        """Add one step's gradient: a tensor, or one for each parameter. None is no step."""
        flat = flatten_gradients(gradients)
        self._add_mean(functional.bpi(flat, per_component=self.per_component), min(len(flat), 1))
