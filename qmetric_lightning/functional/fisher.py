"""Fisher information: the quantum one of a state, and the effective dimension of a classifier."""

import math

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import (
    Values,
    as_real,
    as_states,
    as_tensor,
    require_count,
    undefined,
)

SMALLEST_DATASET = 19
"""Below this size, n / (2π ln n) is under 1 and the effective dimension has no meaning."""


def quantum_fisher_information(state: Values, derivatives: Values) -> Tensor:
    """F_ij = 4 Re(⟨∂_i ψ|∂_j ψ⟩ - ⟨∂_i ψ|ψ⟩⟨ψ|∂_j ψ⟩), four times the Fubini-Study metric.

    Args:
        state: (2**n,), of length 1.
        derivatives: (parameters, 2**n), the state's derivative by each parameter.

    Returns:
        (parameters, parameters).

    At angle 0, RY moves the state |0⟩ and RZ only turns its phase:

    >>> quantum_fisher_information([1, 0], [[0, 0.5], [-0.5j, 0]]).tolist()
    [[1.0, 0.0], [0.0, 0.0]]
    """
    states, tangents = as_states(state, "state"), as_tensor(derivatives, "derivatives")
    if len(states) != 1 or tangents.shape[1:] != states.shape[1:]:
        raise ValueError(
            "state must have shape (2**qubits,) and derivatives (parameters, 2**qubits); got "
            f"{tuple(states.squeeze(0).shape)} and {tuple(tangents.shape)}"
        )
    tangents = tangents.to(states)
    moving = torch.addmm(tangents, tangents @ states.mH, states, alpha=-1)
    parts = torch.view_as_real(moving).flatten(1)
    return 4 * parts @ parts.T


def effective_dimension(spectra: Values, dataset_size: int) -> Tensor:
    """The effective dimension of Abbas et al. (2021), with γ = 1.

    With κ = n / (2π ln n), it is 2 ln(mean over the draws of √det(1 + κ F̂)) / ln κ, where F̂ is
    the Fisher matrix scaled so that its mean trace is the number of parameters.

    Args:
        spectra: (draws, parameters), the Fisher matrix's eigenvalues at each draw of the weights.
        dataset_size: n, at least 19.

    Returns:
        A scalar; NaN if the spectra are empty or all 0.

    >>> round(float(effective_dimension([[1.0, 1.0, 0.0]], 10**30)), 1)
    2.0
    """
    require_count(dataset_size, "dataset_size", SMALLEST_DATASET)
    eigenvalues = as_real(spectra, "spectra").double()
    if eigenvalues.numel() == 0:
        return undefined(eigenvalues)
    if eigenvalues.ndim != 2 or (eigenvalues < 0).any():
        raise ValueError(
            "spectra must have shape (draws, parameters) and no negative value; got shape "
            f"{tuple(eigenvalues.shape)} and a least value of {float(eigenvalues.min()):.3g}"
        )
    kappa = dataset_size / (math.tau * math.log(dataset_size))
    half_log_determinants = torch.log1p(kappa * eigenvalues / eigenvalues.mean()).sum(1) / 2
    log_mean = half_log_determinants.logsumexp(0) - math.log(len(eigenvalues))
    return 2 * log_mean / math.log(kappa)
