"""The size of the quantum parameters' gradient at one step. Nothing here waits for the device."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real, undefined

Gradients: TypeAlias = Values | Iterable[Values | None] | None


def qgn(gradients: Gradients) -> Tensor:
    """Quantum gradient norm: the Euclidean length of one step's gradient.

    Args:
        gradients: A tensor of any shape, or one for each parameter. None entries are left out.

    Returns:
        A float64 scalar, since float32 gives 0 for gradients near 1e-25. NaN if there is no
        gradient; NaN and infinity carry through.

    >>> qgn([torch.tensor([3.0]), torch.tensor([0.0, 4.0])])
    tensor(5., dtype=torch.float64)
    """
    flat = flatten_gradients(gradients)
    return step_norms(flat) if len(flat) else undefined(flat)


def bpi(gradients: Gradients, *, per_component: bool = True) -> Tensor:
    """Barren plateau indicator: the mean squared component of one step's gradient.

    Args:
        gradients: As for `qgn`.
        per_component: False gives the squared norm, which grows with the number of parameters.

    Returns:
        A float64 scalar. NaN if there is no gradient; NaN and infinity carry through.

    >>> bpi(torch.tensor([3.0, 4.0]))
    tensor(12.5000, dtype=torch.float64)
    """
    flat = flatten_gradients(gradients)
    return step_squares(flat, per_component) if len(flat) else undefined(flat)


def step_norms(steps: Tensor) -> Tensor:
    """`qgn` of each flat gradient in (..., components)."""
    return torch.linalg.vector_norm(steps, dim=-1)


def step_squares(steps: Tensor, per_component: bool) -> Tensor:
    """`bpi` of each flat gradient in (..., components)."""
    return torch.linalg.vecdot(steps, steps) / (steps.shape[-1] if per_component else 1)


def flatten_gradients(gradients: Gradients) -> Tensor:
    """All components as one float64 vector, which is empty if there is no gradient."""
    if isinstance(gradients, Tensor | np.ndarray) or not isinstance(gradients, Iterable):
        gradients = [gradients]
    parts = [as_real(part, "gradients").flatten() for part in gradients if part is not None]
    if len(parts) == 1:
        return parts[0].double()
    if not parts:
        return torch.empty(0, dtype=torch.float64)
    return torch.cat([part.to(parts[0].device, torch.float64) for part in parts])
