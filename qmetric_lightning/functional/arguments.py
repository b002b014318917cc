"""Turns what users pass into tensors of a known shape, or says what is wrong with it."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Values: TypeAlias = Tensor | np.ndarray | Sequence[Any] | float

# Far above a long single-precision simulation's drift, far below a forgotten normalisation.
_NORM_TOLERANCE = 1e-3


def as_tensor(values: Values, name: str) -> Tensor:
    """`values` as a detached tensor, on a device that has float64. Python floats stay float64."""
    if not isinstance(values, Tensor):
        try:
            if isinstance(values, list | tuple) and any(isinstance(v, Tensor) for v in values):
                values = torch.stack([as_tensor(value, name) for value in values])
            else:
                values = torch.from_numpy(np.array(values))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must be numbers in a tensor, an array or lists of equal length; "
                f"got {type(values).__name__} ({error})"
            ) from error
    if values.is_sparse:  # as a SamplerQNN may return
        values = values.to_dense()
    return values.detach().cpu() if values.is_mps else values.detach()


def as_real(values: Values, name: str) -> Tensor:
    """As `as_tensor`, refusing complex numbers, which a cast would cut to their real part."""
    tensor = as_tensor(values, name)
    if tensor.is_complex():
        raise ValueError(
            f"{name} must be real; got {tensor.dtype}. For the outcome probabilities of "
            "statevectors, pass states.abs() ** 2."
        )
    return tensor


def as_features(features: Values) -> Tensor:
    """A real (samples, columns) matrix in its own dtype."""
    matrix = as_real(features, "features")
    if matrix.shape == (0,):
        return matrix.reshape(0, 0)
    if matrix.ndim != 2:
        raise ValueError(
            f"features must have shape (samples, columns); got {tuple(matrix.shape)}. Use "
            "features.reshape(samples, -1), with one row for each sample."
        )
    return matrix


def as_states(states: Values, name: str = "states") -> Tensor:
    """Statevectors as a (states, 2**qubits) complex128 matrix with rows of length exactly 1."""
    matrix = as_tensor(states, name)
    if matrix.shape == (0,):
        matrix = matrix.reshape(0, 2)
    size = matrix.shape[-1] if matrix.ndim in (1, 2) else 0
    if size < 2 or size & (size - 1):
        raise ValueError(
            f"{name} must have shape (states, 2**qubits) or (2**qubits,); got {tuple(matrix.shape)}"
        )
    # Real arithmetic is several times faster than complex division and absolute values.
    parts = torch.view_as_real(matrix.reshape(-1, size).to(torch.complex128).resolve_conj())
    lengths = torch.linalg.vector_norm(parts, dim=(1, 2), keepdim=True)
    require_ones(lengths, f"Each of {name} must have length 1", "Divide each by its norm.")
    return torch.view_as_complex(parts / lengths)


def require_ones(values: Tensor, requirement: str, remedy: str) -> None:
    """Refuse finite norms or traces other than 1. The others pass, and make the result NaN."""
    errors = (values - 1).abs_().nan_to_num_(0.0, 0.0)
    if errors.numel() and errors.max().item() > _NORM_TOLERANCE:
        raise ValueError(f"{requirement}; got {values.flatten()[errors.argmax()]:.6g}. {remedy}")


def require_count(value: int, name: str, minimum: int = 0) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}; got {value!r}")


def require_choice(value: Any, name: str, choices: Sequence[Any]) -> None:
    """Refuse anything but one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def require_share(value: float, name: str) -> None:
    """Refuse a value outside (0, 1]."""
    if not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1 (0.5 is 50%); got {value!r}")


def scalar(value: float, like: Tensor | None = None) -> Tensor:
    """A float64 result, on the device of `like`."""
    return torch.full((), value, dtype=torch.float64, device=None if like is None else like.device)


def undefined(like: Tensor | None = None) -> Tensor:
    """The result that stands for "no such value"."""
    return scalar(math.nan, like)
