"""Noise as an instruction of a circuit, held as its Pauli transfer matrix.

Entry (i, j) of that matrix is how much of Pauli string i the channel makes of string j. Strings are
numbered in base 4, with I, X, Y, Z as digits and the first qubit lowest.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import isqrt

import numpy as np
from qiskit.circuit import Instruction

_PAULIS = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


class Channel(Instruction):
    """A noise channel with the transfer matrix `transfer`."""

    def __init__(self, transfer: np.ndarray) -> None:
        super().__init__("channel", len(transfer).bit_length() // 2, 0, [])
        self.transfer = transfer

    def scaled(self, times: float) -> "Channel":
        """The channel applied so many times: for the fraction, once with that probability."""
        whole, fraction = divmod(times, 1)
        partly = (1 - fraction) * np.eye(len(self.transfer)) + fraction * self.transfer
        return Channel(np.linalg.matrix_power(self.transfer, int(whole)) @ partly)


@cache
def pauli_strings(num_qubits: int) -> np.ndarray:
    """All strings' matrices, `(4**n, 2**n, 2**n)`."""
    if num_qubits == 0:
        return np.ones((1, 1, 1))
    return np.array([np.kron(p, rest) for p in _PAULIS for rest in pauli_strings(num_qubits - 1)])


def transfer_matrix(operators: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """That of the channel with these Kraus operators. A unitary is its own only one."""
    size = len(operators[0])
    strings = pauli_strings(size.bit_length() - 1)
    images = sum(operator @ strings @ operator.conj().T for operator in operators)
    return (strings.reshape(size**2, -1).conj() @ np.reshape(images, (size**2, -1)).T).real / size


@lru_cache(maxsize=256)
def unitary_transfer(matrix: bytes) -> np.ndarray:
    """That of the complex matrix with these bytes."""
    entries = np.frombuffer(matrix, complex)
    return transfer_matrix(entries.reshape(1, isqrt(len(entries)), -1))


def kraus_operators(transfer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shares that add up to 1, and operators K, such that the channel is Σ share · K ρ K†.

    Each has a unitary's norm, and those of Pauli noise are the Pauli strings themselves.
    """
    strings = pauli_strings(len(transfer).bit_length() // 2)
    recipe = "ij,iab,jcd,mac,nbd->mn"  # the channel as Σ chi[m, n] · P_m ρ P_n
    parts = transfer, strings, strings.conj(), strings.conj(), strings
    chi = np.einsum(recipe, *parts, optimize=True) / len(strings[0]) ** 3
    shares, vectors = np.linalg.eigh(chi.round(14))
    kept = shares > 1e-13
    return shares[kept] / shares[kept].sum(), np.tensordot(vectors[:, kept].T, strings, 1)
