"""Overlaps of states: with each other (QCE), and with their noisy versions (QCF)."""

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import (
    Values,
    as_states,
    as_tensor,
    require_count,
    require_ones,
    scalar,
    undefined,
)

# Rows of the overlap matrix formed at a time.
_ROW_BLOCK = 128


def qce(states: Values) -> Tensor:
    """Quantum circuit expressibility: 1 − Σ_{i<j} |⟨ψi|ψj⟩|² / (N(N−1)).

    That is 1 − (mean pair fidelity) / 2, so equal states give 0.5.

    Args:
        states: Shape (N, 2**qubits), each of length 1, from random parameters.

    Returns:
        A scalar. NaN for non-finite states or fewer than two.

    >>> qce([[1, 0], [0, 1], [0, 1]])
    tensor(0.8333, dtype=torch.float64)
    """
    rows = as_states(states)
    return qce_from_overlaps(overlap_sums(rows), len(rows))


def overlap_sums(rows: Tensor) -> Tensor:
    """Σ_j |⟨i|j⟩|² for each row i of a complex matrix, j = i included: (N, d) -> (N,)."""
    count, size = rows.shape
    if count > 4 * size:
        # Through the d × d matrix Σ|j⟩⟨j|, the cost is linear in N.
        return torch.linalg.vecdot(rows, rows @ (rows.mH @ rows)).real
    sums = rows.new_zeros(count, dtype=torch.float64)
    for start in range(0, count, _ROW_BLOCK):
        end = start + _ROW_BLOCK
        overlaps = rows[start:] @ rows[start:end].mH
        squares = overlaps.real.square() + overlaps.imag.square()
        # The matrix is symmetric: each block below the diagonal counts for its mirror image too.
        sums[start:end] += squares.sum(0)
        sums[end:] += squares[_ROW_BLOCK:].sum(1)
    return sums


def qce_from_overlaps(sums: Tensor, count: int) -> Tensor:
    """QCE of `count` states from their `overlap_sums`, or those of rows with the same Σ|j⟩⟨j|."""
    if count < 2:
        return undefined(sums)
    pair_sum = (sums.sum() - count) / 2
    return (1 - pair_sum / (count * (count - 1))).clamp(0.5, 1)


def haar_qce(n_qubits: int) -> Tensor:
    """The QCE of Haar-random states, 1 − 2^−(n+1): the value to read a circuit's against.

    >>> haar_qce(3)
    tensor(0.9375, dtype=torch.float64)
    """
    require_count(n_qubits, "n_qubits", 1)
    return scalar(1 - 0.5 ** (n_qubits + 1))


def qcf(ideal: Values, noisy: Values) -> Tensor:
    """Quantum circuit fidelity: ⟨ψ|ρ|ψ⟩ of each ideal state ψ and its noisy state ρ, averaged.

    Args:
        ideal: Statevectors, shape (N, d) or (d,) with d = 2**qubits, each of length 1.
        noisy: Density matrices of trace 1, shape (N, d, d) or (d, d), or pure states in the shape
            of `ideal`.

    Returns:
        A scalar. NaN for empty or non-finite states.

    >>> qcf([1, 0], [[0.9, 0.0], [0.0, 0.1]])
    tensor(0.9000, dtype=torch.float64)
    """
    given, mixed = as_tensor(ideal, "ideal"), as_tensor(noisy, "noisy")
    states = as_states(given, "ideal")
    size = states.shape[1]
    if mixed.shape == given.shape:
        overlaps = torch.linalg.vecdot(states, as_states(mixed, "noisy").to(states))
        return overlaps.abs().square().clamp(max=1).mean()
    if mixed.shape != (*given.shape, size):
        raise ValueError(
            f"noisy must have shape {(*given.shape, size)} for density matrices or "
            f"{tuple(given.shape)} for pure states; got {tuple(mixed.shape)}"
        )
    matrices = mixed.reshape(-1, size, size).to(states)
    traces = matrices.diagonal(dim1=1, dim2=2).real.sum(1)
    require_ones(traces, "Each density matrix must have trace 1", "Divide each by its trace.")
    fidelities = torch.linalg.vecdot(states, (matrices @ states[..., None])[..., 0]).real / traces
    return fidelities.where(fidelities.isfinite(), torch.nan).clamp(0, 1).mean()
