"""The variance of the features, within each sample and across samples."""

from functools import reduce

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_features, undefined

# Entries taken at a time, so that wide features need no float64 copy of the whole.
_BLOCK_ENTRIES = 2**18


def qlad(features: Values) -> Tensor:
    """Quantum layer activation diversity: the population variance within a sample, averaged.

    Args:
        features: Shape (samples, columns), usually probabilities. Rows are taken as they are, so
            divide counts by the number of shots first.

    Returns:
        A scalar: 0 for uniform rows or one column, NaN for empty or non-finite features.

    >>> qlad([[1.0, 0.0], [0.5, 0.5]])
    tensor(0.1250, dtype=torch.float64)
    """
    matrix = as_features(features)
    return _mean_variance(matrix, dim=1) if matrix.numel() else undefined(matrix)


def qlad_across(features: Values) -> Tensor:
    """Each column's population variance across the samples, averaged.

    Args:
        features: Shape (samples, columns).

    Returns:
        A scalar: 0 for equal samples, NaN for non-finite features or fewer than two samples.

    >>> qlad_across([[1.0, 0.0], [0.5, 0.5]])
    tensor(0.0625, dtype=torch.float64)
    """
    matrix = as_features(features)
    has_pairs = len(matrix) > 1 and matrix.numel()
    return _mean_variance(matrix, dim=0) if has_pairs else undefined(matrix)


def _mean_variance(matrix: Tensor, dim: int) -> Tensor:
    step = max(_BLOCK_ENTRIES // matrix.shape[dim], 1)
    blocks = [matrix] if matrix.numel() <= _BLOCK_ENTRIES else matrix.split(step, dim=1 - dim)
    sums = []
    for block in blocks:
        # Taking the first entry off makes a constant exactly 0. torch.var is several times slower.
        shifted = block.to(torch.float64, copy=True).sub_(block.narrow(dim, 0, 1).double())
        sums.append(shifted.sub_(shifted.mean(dim, keepdim=True)).square_().sum())
    return reduce(torch.add, sums) / matrix.numel()
