"""What a kernel matrix says about a model before it is trained."""

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real

# An eigenvalue below this share of the largest is rounding.
_RELATIVE_ZERO = 1e-13


def target_alignment(kernel: Values, labels: Values, balanced: bool = False) -> Tensor:
    """The cosine between a kernel (N, N) and the ideal one: yᵀKy / (N ‖K‖) for labels ±1.

    Args:
        kernel: Of the rows with themselves.
        labels: Each row's class, as numbers or names. With C classes the ideal kernel is 1 within
            a class and −1 / (C − 1) between two.
        balanced: Divide each label by its class's size, so that a large class does not dominate.

    >>> target_alignment(torch.eye(4), [1, 1, -1, -1])
    tensor(0.5000, dtype=torch.float64)
    """
    matrix = _as_kernel(kernel, "kernel")
    names = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    _, index, sizes = np.unique(names, return_inverse=True, return_counts=True)
    is_measured = names.dtype.kind == "f" and len(sizes) > 2 and (names % 1).any()
    if names.size != len(matrix) or len(sizes) < 2 or is_measured:
        raise ValueError(
            f"labels must give one of at least two classes for each of the {len(matrix)} rows; "
            f"got shape {names.shape} with {len(sizes)} different values."
        )
    index = index.ravel()
    signs = np.where(index[:, None] == index, 1, -1 / (len(sizes) - 1))
    ideal = matrix.new_tensor(signs / np.outer(sizes[index], sizes[index]) if balanced else signs)
    return (matrix * ideal).sum() / (matrix.norm() * ideal.norm())


def kernel_concentration(kernel: Values) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the values off the diagonal of a kernel (N, N)."""
    matrix = _as_kernel(kernel, "kernel")
    others = matrix[~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)]
    return others.mean(), (others - others.mean()).square().mean()


def geometric_difference(quantum: Values, classical: Values, regularization: float = 0) -> Tensor:
    """√‖√Kq Kc⁻¹ √Kq‖ of two kernels (N, N), each scaled to a trace of N (Huang et al. 2021).

    Near 1, the classical kernel learns whatever the quantum one does. Only near √N can there be
    labels that the quantum one learns better. It is infinite if Kq has a direction that Kc lacks.

    Args:
        quantum: Kq.
        classical: Kc.
        regularization: λ. Kc⁻¹ becomes Kc (Kc + λ)⁻², as for a model trained with that ridge.
    """
    kernels = _as_kernel(quantum, "quantum"), _as_kernel(classical, "classical")
    if kernels[0].shape != kernels[1].shape or not regularization >= 0:
        raise ValueError(
            "The kernels must be of the same rows, and regularization 0 or more; got "
            f"{len(kernels[0])} and {len(kernels[1])} rows, and {regularization}."
        )
    ours, theirs = (kernel * len(kernel) / kernel.trace() for kernel in kernels)
    values, vectors = torch.linalg.eigh(theirs)
    zero = _RELATIVE_ZERO * values[-1]
    ours, is_kept = vectors.T @ ours @ vectors, values > zero
    if not regularization and (ours.diagonal()[~is_kept] > 100 * zero).any():
        return ours.new_tensor(torch.inf)
    roots = (values.sqrt() / (values + regularization)).where(is_kept, 0)
    return torch.linalg.eigvalsh(roots[:, None] * ours * roots)[-1].sqrt()


def _as_kernel(kernel: Values, name: str) -> Tensor:
    matrix = as_real(kernel, name).double()
    if matrix.ndim != 2 or matrix.shape != matrix.T.shape or not matrix.allclose(matrix.T, 0, 1e-5):
        raise ValueError(
            f"{name} must be a finite, symmetric matrix of some rows with themselves; got one of "
            f"shape {tuple(matrix.shape)} that is not."
        )
    return matrix
