"""The feature-space metrics, accumulated over batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.functional.arguments import (
    as_features,
    require_count,
    require_share,
    undefined,
)
from qmetric_lightning.functional.sensitivity import (
    DEFAULT_DIRECTIONS,
    require_perturbation_settings,
    sensitivity_sum,
)
from qmetric_lightning.functional.spectrum import (
    relative_rounding,
    require_scale,
    smaller_scatter,
    spectrum_from_scatter,
)
from qmetric_lightning.metrics.base import AveragedMetric
from qmetric_lightning.metrics.scatter import Moments, ScatterMetric


class QuantumOutputSensitivity(AveragedMetric):
    """QOS: the mean of ‖f(x + ε) − f(x)‖² / ‖ε‖². The arguments are those of `functional.qos`.

    >>> metric = QuantumOutputSensitivity()
    >>> metric.update(lambda x: 2 * x, torch.ones(4, 3))
    >>> round(float(metric.compute()), 4)
    4.0
    """

    key = "qos"

    def __init__(
        self,
        epsilon: float = 0.01,
        seed: int = 0,
        *,
        directions: int = DEFAULT_DIRECTIONS,
        **kwargs: Any,
    ) -> None:
        require_perturbation_settings(epsilon, seed, directions)
        super().__init__(epsilon, seed, directions, **kwargs)
        self.epsilon, self.seed, self.directions = epsilon, seed, directions

    def update(self, fn: Callable[[Tensor], Tensor], inputs: Tensor) -> None:
        """Add `inputs` of shape (samples, ...). `fn` must be deterministic, and is not kept."""
        sums = sensitivity_sum(fn, inputs, self.epsilon, self.seed, self.directions)
        self._add_sum(torch.stack(sums))


class QuantumLayerActivationDiversity(AveragedMetric):
    """QLAD: the population variance within each sample's features, averaged.

    >>> metric = QuantumLayerActivationDiversity()
    >>> metric.update(torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
    >>> float(metric.compute())
    0.125
    """

    key = "qlad"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def update(self, features: Tensor) -> None:
        """Add `features` of shape (samples, columns)."""
        matrix = as_features(features)
        self._add_mean(functional.qlad(matrix), len(matrix))


class ActivationDiversityAcrossSamples(ScatterMetric):
    """Each feature's population variance across all samples, averaged. NaN below two samples.

    >>> metric = ActivationDiversityAcrossSamples()
    >>> metric.update(torch.tensor([[1.0, 0.0]]))
    >>> metric.update(torch.tensor([[0.5, 0.5]]))
    >>> float(metric.compute())
    0.0625
    """

    key = "qlad_across"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(self.key, **kwargs)

    def update(self, features: Tensor) -> None:
        """Add `features` of shape (samples, columns)."""
        self._add_rows(as_features(features))

    def compute(self) -> Tensor:
        """The value over every update since the last reset, on all ranks."""
        summary = self._summary()
        if isinstance(summary, Moments):
            return summary.scatter.mean() / summary.samples
        return undefined(summary)

    def _scatter(self, centred: Tensor) -> Tensor:
        return centred.square().sum(0, keepdim=True)

    def _most_rows(self, columns: int) -> int:
        return 1


class _SpectrumMetric(ScatterMetric):
    """EDQFS and FMCR have the same state, so a MetricCollection keeps it once."""

    rounding: Tensor

    def __init__(self, scale: float, **kwargs: Any) -> None:
        require_scale(scale)
        super().__init__("feature", **kwargs)
        self.scale = scale
        self.add_state("rounding", torch.zeros((), dtype=torch.float64), dist_reduce_fx="max")

    def update(self, features: Tensor) -> None:
        """Add `features` of shape (samples, columns)."""
        matrix = as_features(features)
        self._add_rows(matrix)
        if matrix.numel():
            self.rounding = self.rounding.clamp(min=relative_rounding(matrix.dtype))

    def _spectrum(self) -> Tensor:
        summary = self._summary()
        if isinstance(summary, Moments):
            scatter, mean, samples = summary.scatter, summary.mean, int(summary.samples)
        else:
            (scatter, mean), samples = smaller_scatter(summary), len(summary)
        return spectrum_from_scatter(scatter, mean, samples, float(self.rounding), self.scale)


class EffectiveDimensionOfQuantumFeatureSpace(_SpectrumMetric):
    """EDQFS: (Σλ)² / Σλ² over the spectrum of all samples. Arguments as `functional.edqfs`.

    >>> metric = EffectiveDimensionOfQuantumFeatureSpace()
    >>> metric.update(torch.tensor([[1.0, 0.0], [-1.0, 0.0]]))
    >>> metric.update(torch.tensor([[0.0, 1.0], [0.0, -1.0]]))
    >>> float(metric.compute())
    2.0
    """

    key = "edqfs"

    def __init__(self, *, scale: float = 0.0, **kwargs: Any) -> None:
        super().__init__(scale, **kwargs)

    def compute(self) -> Tensor:
        """The value over every update since the last reset, on all ranks."""
        return functional.edqfs_from_spectrum(self._spectrum())


class FeatureMapCompressionRatio(_SpectrumMetric):
    """FMCR: input width over the principal components needed. Arguments as `functional.fmcr`.

    >>> metric = FeatureMapCompressionRatio(input_dim=3)
    >>> metric.update(torch.tensor([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]]))
    >>> float(metric.compute())
    3.0
    """

    key = "fmcr"

    def __init__(
        self, input_dim: int, threshold: float = 0.95, *, scale: float = 0.0, **kwargs: Any
    ) -> None:
        require_count(input_dim, "input_dim", 1)
        require_share(threshold, "threshold")
        super().__init__(scale, **kwargs)
        self.input_dim, self.threshold = input_dim, threshold

    def compute(self) -> Tensor:
        """The value over every update since the last reset, on all ranks."""
        return functional.fmcr_from_spectrum(self._spectrum(), self.input_dim, self.threshold)
