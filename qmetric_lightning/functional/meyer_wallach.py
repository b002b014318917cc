"""The Meyer-Wallach measure of entanglement, and its mean: a circuit's entangling capability."""

import torch
from torch import Tensor

_ROUNDING_STEPS = 16  # a product state's measure stays within so many machine epsilons of 0


def meyer_wallach(states: Tensor) -> Tensor:
    """Q = 2 (1 - the mean over the qubits of each one's purity), from 0 to 1.

    Args:
        states: (..., 2**n) state vectors. Each is normalised first; a zero vector gives NaN.

    Returns:
        (...).

    >>> meyer_wallach(torch.tensor([[1.0, 0, 0, 1], [1, 1, 1, 1]]))
    tensor([1., 0.])
    """
    dimension = states.shape[-1] if states.ndim else 0
    num_qubits = dimension.bit_length() - 1
    if dimension < 2 or dimension != 2**num_qubits:
        raise ValueError(
            f"states must have shape (..., 2**n) for n ≥ 1 qubits; got {tuple(states.shape)}."
        )
    states = states.to(torch.promote_types(states.dtype, torch.float32))
    conjugates = states.conj().resolve_conj()
    marginal = (states * conjugates).real
    determinants = torch.zeros_like(marginal[..., 0])
    for qubit in reversed(range(num_qubits)):
        halves = (-1, 2, 2**qubit)
        zero, one = conjugates.unflatten(-1, halves), states.unflatten(-1, halves)
        coherence = (zero[..., 0, :] * one[..., 1, :]).sum((-2, -1))
        marginal = marginal.unflatten(-1, (2, -1))
        # For one qubit, 1 - purity is twice the determinant of its density matrix.
        determinants += marginal.sum(-1).prod(-1) - coherence.abs().square()
        marginal = marginal.sum(-2)
    measure = 4 * determinants / (num_qubits * marginal[..., 0].square())
    is_rounding = measure < _ROUNDING_STEPS * torch.finfo(measure.dtype).eps
    return measure.masked_fill(is_rounding, 0).clamp(max=1)


def entangling_capability(states: Tensor) -> Tensor:
    """The mean of `meyer_wallach` over (draws, 2**n) states: a scalar, NaN with no draws."""
    return meyer_wallach(states).mean()


def haar_entangling_capability(num_qubits: int) -> float:
    """The entangling capability of Haar-random states: (d - 2) / (d + 1)."""
    return (2**num_qubits - 2) / (2**num_qubits + 1)
