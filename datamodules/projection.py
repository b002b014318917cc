"""From raw values to a model's inputs: PCA, then scaling."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class AffineMap(NamedTuple):
    """PCA and scaling as one affine map. Being two tensors, it loads under `weights_only`."""

    matrix: Tensor
    offset: Tensor

    @classmethod
    def fit(
        cls,
        rows: np.ndarray,
        n_components: int,
        input_range: Sequence[float] | None,
        *,
        standardize: bool = False,
    ) -> Self:
        """Fit on `rows` (N, F), so that each of their scores spans `input_range`.

        Args:
            standardize: For columns in different units: each first gets the variance 1, and they
                are mixed by PCA only if there are more than `n_components`.
        """
        from sklearn.decomposition import PCA
        from sklearn.preprocessing import MinMaxScaler, StandardScaler

        count, width = rows.shape
        scale = StandardScaler().fit(rows).scale_ if standardize else np.ones(width)
        if standardize and n_components == width:
            matrix = np.diag(1 / scale)
        else:
            # Both are exact. scikit-learn's own choice at these sizes is a randomised solver.
            pca = PCA(n_components, svd_solver="full" if count < width else "covariance_eigh")
            pca.fit((rows - rows.mean(axis=0)) / scale)
            # Beyond the rows' rank a component is rounding error, which scaling would blow up.
            is_real = pca.explained_variance_ratio_ > 1e-12
            matrix = pca.components_.T * is_real / scale[:, None]
        offset = -rows.mean(axis=0) @ matrix
        if input_range is not None:
            scaler = MinMaxScaler(tuple(input_range)).fit(rows @ matrix + offset)
            matrix, offset = matrix * scaler.scale_, offset * scaler.scale_ + scaler.min_
        return cls(torch.tensor(matrix), torch.tensor(offset))

    def __call__(self, rows: np.ndarray | Tensor) -> Tensor:
        """Rows (N, F) as inputs (N, n_components)."""
        values = torch.tensor(np.ascontiguousarray(rows)).double().flatten(1)
        return (values @ self.matrix + self.offset).to(torch.get_default_dtype())


class Projection(AffineMap):
    """An affine map of pixels/255."""

    def __call__(self, images: np.ndarray | Tensor) -> Tensor:
        """Images (N, 784) or (N, 28, 28), from 0 to 255, as inputs (N, n_components)."""
        return super().__call__(np.asarray(images) / 255)
