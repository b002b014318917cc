"""Expressibility after Sim, Johnson and Aspuru-Guzik (2019): pair fidelities against Haar's.

The fidelity F of two Haar-random states of dimension d has P(F > f) = (1 - f)^(d - 1).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real, require_count, undefined

DEFAULT_BINS = 75
_ROUNDING = 1e-3  # how far outside [0, 1] a computed fidelity may fall
_FLOOR_REPEATS = 100


@dataclass(frozen=True)
class FidelityBins:
    """A division of [0, 1], with the share of Haar fidelities in each part."""

    edges: Tensor
    """(bins + 1,), from 0 to 1."""
    log_haar: Tensor
    """(bins,). Logarithms, because from 8 qubits on the last shares underflow a float."""

    @classmethod
    def of_equal_width(cls, num_qubits: int, bins: int = DEFAULT_BINS) -> "FidelityBins":
        """The literature's bins."""
        edges = _equal_steps(num_qubits, bins)
        log_tail = (2.0**num_qubits - 1) * torch.log1p(-edges)
        return cls(edges, log_tail[:-1] + torch.log(-torch.expm1(log_tail.diff())))

    @classmethod
    def of_equal_haar_mass(cls, num_qubits: int, bins: int = DEFAULT_BINS) -> "FidelityBins":
        """Bins that each hold the same share of Haar fidelities, whatever the width."""
        quantiles = _equal_steps(num_qubits, bins)
        edges = -torch.expm1(torch.log1p(-quantiles) / (2.0**num_qubits - 1))
        return cls(edges, torch.full((bins,), -math.log(bins), dtype=torch.float64))

    def count(self, fidelities: Tensor) -> Tensor:
        """How many of the fidelities, of any shape, fall in each bin: (bins,)."""
        index = torch.bucketize(fidelities.cpu().double().flatten(), self.edges[1:-1], right=True)
        return torch.bincount(index, minlength=len(self.log_haar))

    def divergence(self, counts: Tensor) -> Tensor:
        """Σ p ln(p / Haar) over the shares p of `counts`: (..., bins) -> (...)."""
        shares = counts.double() / counts.sum(-1, keepdim=True)
        return (torch.xlogy(shares, shares) - shares * self.log_haar).sum(-1).clamp(min=0)

    def standard_error(self, counts: Tensor) -> float:
        """The divergence's standard error: it is the mean over the pairs of ln(p / Haar)."""
        pairs, filled = int(counts.sum()), counts > 0
        shares = counts[filled].double() / pairs
        deviations = shares.log() - self.log_haar[filled] - self.divergence(counts)
        return math.sqrt(float(shares @ deviations.square()) / pairs)

    def floor(self, pairs: int) -> float:
        """The mean divergence that truly Haar-random states show with so many pairs."""
        haar = self.log_haar.softmax(0).numpy()
        counts = np.random.default_rng(0).multinomial(pairs, haar, size=_FLOOR_REPEATS)
        return float(self.divergence(torch.from_numpy(counts)).mean())


def expressibility_kl(fidelities: Values, num_qubits: int, bins: int = DEFAULT_BINS) -> Tensor:
    """The KL divergence, in nats, of pair fidelities from Haar's, on bins of equal width.

    Args:
        fidelities: (pairs,), each |⟨ψ(θ)|ψ(φ)⟩|² for independent random θ and φ.
        num_qubits: The states' width.
        bins: The number of bins.

    Returns:
        A scalar; NaN if there is no fidelity or one is NaN.

    A circuit that ignores its parameters scores (d - 1) ln(bins):

    >>> round(float(expressibility_kl(torch.ones(10), num_qubits=2) / math.log(75)), 6)
    3.0
    """
    return _divergence(fidelities, FidelityBins.of_equal_width(num_qubits, bins))


def expressibility_kl_haar_bins(
    fidelities: Values, num_qubits: int, bins: int = DEFAULT_BINS
) -> Tensor:
    """`expressibility_kl` on bins of equal Haar probability, which stay sharp at any width.

    A circuit that ignores its parameters scores ln(bins), the largest value:

    >>> round(float(expressibility_kl_haar_bins(torch.ones(10), num_qubits=20).exp()), 6)
    75.0
    """
    return _divergence(fidelities, FidelityBins.of_equal_haar_mass(num_qubits, bins))


def _divergence(fidelities: Values, bins: FidelityBins) -> Tensor:
    fidelities = as_real(fidelities, "fidelities")
    if fidelities.ndim != 1:
        raise ValueError(
            "fidelities must hold one real number for each pair of states, with shape (pairs,); "
            f"got shape {tuple(fidelities.shape)}."
        )
    if ((fidelities < -_ROUNDING) | (fidelities > 1 + _ROUNDING)).any():
        raise ValueError(
            f"fidelities must lie in [0, 1]; got values from {float(fidelities.min()):.4g} to "
            f"{float(fidelities.max()):.4g}. Normalise the states."
        )
    if fidelities.isnan().any():
        return undefined()
    return bins.divergence(bins.count(fidelities))


def _equal_steps(num_qubits: int, bins: int) -> Tensor:
    require_count(num_qubits, "num_qubits", 1)
    require_count(bins, "bins", 2)
    return torch.linspace(0, 1, bins + 1, dtype=torch.float64)
