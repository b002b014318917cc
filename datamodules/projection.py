"""From pixels to a model's inputs: PCA, then scaling."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .sources import PIXELS


class Projection(NamedTuple):
    """PCA and scaling as one affine map. Being two tensors, it loads under `weights_only`."""

    matrix: Tensor
    offset: Tensor

    @classmethod
    def fit(
        cls, images: np.ndarray, n_components: int, input_range: Sequence[float] | None
    ) -> Self:
        """Fit on `images` (N, 784), so that each of their scores spans `input_range`."""
        from sklearn.decomposition import PCA
        from sklearn.preprocessing import MinMaxScaler

        pixels = images / 255
        # Both are exact. scikit-learn's own choice at these sizes is a randomised solver.
        pca = PCA(n_components, svd_solver="full" if len(pixels) < PIXELS else "covariance_eigh")
        scores = pca.fit_transform(pixels)
        matrix, offset = pca.components_.T, -pca.components_ @ pca.mean_
        if input_range is not None:
            scaler = MinMaxScaler(tuple(input_range)).fit(scores)
            matrix, offset = matrix * scaler.scale_, offset * scaler.scale_ + scaler.min_
        return cls(torch.tensor(matrix), torch.tensor(offset))

    def __call__(self, images: np.ndarray | Tensor) -> Tensor:
        """Images (N, 784) or (N, 28, 28), from 0 to 255, as inputs (N, n_components)."""
        pixels = torch.from_numpy(np.asarray(images) / 255).double().flatten(1)
        return (pixels @ self.matrix + self.offset).to(torch.get_default_dtype())
