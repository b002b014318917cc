"""The Meyer-Wallach measure of entanglement, and its mean: a circuit's entangling capability."""

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_states

_ROUNDING_STEPS = 16  # a product state's measure stays within so many machine epsilons of 0


def meyer_wallach(states: Values) -> Tensor:
    """Q = 2 (1 - the mean over the qubits of each one's purity), from 0 to 1.

    Args:
        states: (states, 2**n) or (2**n,), each of length 1.

    Returns:
        (states,).

    >>> meyer_wallach([[0.5**0.5, 0, 0, 0.5**0.5], [0.5, 0.5, 0.5, 0.5]]).round().tolist()
    [1.0, 0.0]
    """
    return unchecked_meyer_wallach(as_states(states))


def unchecked_meyer_wallach(states: Tensor) -> Tensor:
    """`meyer_wallach` of a simulator's (states, 2**n), in their own precision."""
    num_qubits = states.shape[-1].bit_length() - 1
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


def entangling_capability(states: Values) -> Tensor:
    """The mean of `meyer_wallach` over (draws, 2**n) states: a scalar, NaN with no draws."""
    return meyer_wallach(states).mean()


def haar_entangling_capability(num_qubits: int) -> float:
    """The entangling capability of Haar-random states: (d - 2) / (d + 1)."""
    return (2**num_qubits - 2) / (2**num_qubits + 1)
