"""The features' principal components, and the two metrics read from their variances."""

import math

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import (
    Values,
    as_features,
    as_real,
    require_count,
    require_share,
    scalar,
    undefined,
)

# Columns centred at a time, so that wide features need no float64 copy of the whole.
_COLUMN_BLOCK = 2048
# Lets a share that equals the threshold, 1 included, reach it despite rounding.
_SHARE_SLACK = 1e-10


def feature_spectrum(features: Values, *, scale: float = 0.0) -> Tensor:
    """The variance along each principal component, largest first, as scikit-learn's PCA has it.

    Features whose spread is within rounding of their size count as constant, and have a spectrum
    of zeros, as does a single sample. Any value that is not finite makes the spectrum NaN.

    Args:
        features: Shape (samples, columns).
        scale: The size of the numbers that the features were computed from, where that can exceed
            their own. Pass 1 for expectation values: a constant 0 arrives as pure rounding noise,
            which nothing else tells from small features.

    Returns:
        Shape (min(samples, columns),), float64.

    >>> feature_spectrum([[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    tensor([2.6667, 0.6667], dtype=torch.float64)
    """
    matrix = as_features(features)
    scatter, mean = smaller_scatter(matrix)
    return spectrum_from_scatter(scatter, mean, len(matrix), relative_rounding(matrix.dtype), scale)


def feature_projection(features: Values, components: int = 2) -> Tensor:
    """Each sample's coordinates along the leading principal components.

    Args:
        features: Shape (samples, columns).
        components: How many. Those that the features lack are 0.

    Returns:
        Shape (samples, components), float64. NaN if any feature is not finite.

    >>> feature_projection([[0.0, 0.0], [0.0, 0.0], [9.0, 12.0]], components=1).flatten()
    tensor([-5., -5., 10.], dtype=torch.float64)
    """
    require_count(components, "components", 1)
    matrix = as_features(features)
    scatter, mean = smaller_scatter(matrix)
    projection = scatter.new_zeros(len(matrix), components)
    if not matrix.numel() or not math.isfinite(scatter.trace()):
        return projection.fill_(math.nan)
    squares, axes = torch.linalg.eigh(scatter)
    squares, axes = squares.flip(0)[:components], axes.flip(1)[:, :components]
    is_wide = len(matrix) < matrix.shape[1]
    scores = axes * squares.clamp(min=0).sqrt() if is_wide else (matrix - mean) @ axes
    # An axis has no sign of its own; fixing one keeps pictures from flipping between epochs.
    signs = scores.gather(0, scores.abs().argmax(0, keepdim=True)).sign()
    projection[:, : scores.shape[1]] = scores * signs
    return projection


def edqfs(features: Values, *, scale: float = 0.0) -> Tensor:
    """Effective dimension of the quantum feature space: (Σλ)² / Σλ² over the feature spectrum.

    Args:
        features: Shape (samples, columns).
        scale: As in `feature_spectrum`.

    Returns:
        A scalar. NaN for constant or non-finite features, or fewer than two samples.

    >>> edqfs([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])
    tensor(2., dtype=torch.float64)
    """
    return edqfs_from_spectrum(feature_spectrum(features, scale=scale))


def fmcr(
    features: Values, input_dim: int, threshold: float = 0.95, *, scale: float = 0.0
) -> Tensor:
    """Feature map compression ratio: input width over the principal components needed.

    Args:
        features: Shape (samples, columns).
        input_dim: The width of the quantum layer's input.
        threshold: The share of the variance that the components must reach.
        scale: As in `feature_spectrum`.

    Returns:
        A scalar. NaN for constant or non-finite features, or fewer than two samples.

    >>> fmcr([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]], input_dim=3)
    tensor(3., dtype=torch.float64)
    """
    return fmcr_from_spectrum(feature_spectrum(features, scale=scale), input_dim, threshold)


def edqfs_from_spectrum(spectrum: Values) -> Tensor:
    """`edqfs` from a `feature_spectrum` of shape (components,), which FMCR can share.

    >>> edqfs_from_spectrum([3.0, 1.0])
    tensor(1.6000, dtype=torch.float64)
    """
    shares = _variance_shares(spectrum)
    return shares.dot(shares).reciprocal() if len(shares) else undefined(shares)


def fmcr_from_spectrum(spectrum: Values, input_dim: int, threshold: float = 0.95) -> Tensor:
    """`fmcr` from a `feature_spectrum` of shape (components,), which EDQFS can share.

    >>> fmcr_from_spectrum([0.9, 0.08, 0.02], input_dim=3)
    tensor(1.5000, dtype=torch.float64)
    """
    require_count(input_dim, "input_dim", 1)
    require_share(threshold, "threshold")
    shares = _variance_shares(spectrum)
    if not len(shares):
        return undefined(shares)
    explained = shares.sort(descending=True).values.cumsum(0)
    return scalar(input_dim / (int((explained < threshold - _SHARE_SLACK).sum()) + 1), shares)


def relative_rounding(dtype: torch.dtype) -> float:
    """The relative spread that rounding alone gives a simulated constant of this dtype."""
    if dtype == torch.float32:
        return 2e-6
    if dtype in (torch.float16, torch.bfloat16):
        # These were computed more precisely and rounded once.
        return torch.finfo(dtype).eps / 2
    return 1e-13


def require_scale(scale: float) -> None:
    """Refuse a `scale` that `feature_spectrum` cannot use."""
    if not 0 <= scale < math.inf:
        raise ValueError(f"scale must be finite and not negative; got {scale!r}")


def spectrum_from_scatter(
    scatter: Tensor, mean: Tensor, samples: int, rounding: float, scale: float
) -> Tensor:
    """The spectrum from XᵀX or XXᵀ, for centred features X whose column means were `mean`."""
    require_scale(scale)
    total = scatter.trace().item()
    if not math.isfinite(total):
        return scatter.new_full((len(scatter),), math.nan)
    size = max(mean.dot(mean).item(), scale**2)
    if samples < 2 or total <= samples * size * rounding**2:
        return scatter.new_zeros(len(scatter))
    return torch.linalg.eigvalsh(scatter).flip(0).clamp_(min=0).div_(samples - 1)


def smaller_scatter(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """XᵀX or XXᵀ of the centred matrix, whichever is smaller, and the column means."""
    samples, columns = matrix.shape
    if samples >= columns:
        centred, mean = _centre(matrix)
        return centred.T @ centred, mean
    scatter = matrix.new_zeros(samples, samples, dtype=torch.float64)
    means = []
    for block in matrix.split(_COLUMN_BLOCK, dim=1):
        centred, mean = _centre(block)
        scatter.addmm_(centred, centred.T)
        means.append(mean)
    return scatter, torch.cat(means)


def _centre(matrix: Tensor) -> tuple[Tensor, Tensor]:
    precise = matrix.to(torch.float64, copy=True)
    mean = precise.mean(0)
    return precise.sub_(mean), mean


def _variance_shares(spectrum: Values) -> Tensor:
    """Each component's share of the variance; empty where the shares are undefined."""
    variances = as_real(spectrum, "spectrum").double()
    if variances.ndim != 1:
        raise ValueError(f"spectrum must have shape (components,); got {tuple(variances.shape)}")
    if len(variances) and variances.min().item() < 0:
        raise ValueError(f"spectrum holds variances, which cannot be {variances.min():.6g}")
    total = variances.sum().item()
    return variances / total if 0 < total < math.inf else variances[:0]
