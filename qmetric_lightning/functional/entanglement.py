"""Entropies of parts of pure states, in bits. Qubit 0 is the lowest bit of a state's index."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from numbers import Integral

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_states, undefined

# Single-precision amplitudes leave a product state with an entropy below this.
_ROUNDING_ENTROPY = 1e-10
# One pass over a wide state gives the density matrix of a few qubits as quickly as that of one.
_BLOCK_QUBITS = 3
# A state is reordered in pieces that stay in the cache, unless its density matrix would not.
_CACHED_QUBITS, _WIDEST_CACHED_MATRIX = 14, 6
_BANDS = 8


def eee(states: Values, subsystem: Sequence[int] | None = None) -> Tensor:
    """Effective entanglement entropy: the von Neumann entropy of a subsystem, averaged.

    Args:
        states: Shape (N, 2**n) or (2**n,), each of length 1.
        subsystem: Its qubits. By default the first n // 2.

    Returns:
        A scalar, in bits. NaN for empty or non-finite states, or a single qubit.

    >>> eee([0.5**0.5, 0, 0, 0.5**0.5])
    tensor(1.0000, dtype=torch.float64)
    """
    return eee_and_qmi(states, subsystem)[0]


def qmi(
    states: Values, subsystem: Sequence[int] | None = None, other: Sequence[int] | None = None
) -> Tensor:
    """Quantum mutual information: S(A) + S(B) − S(AB) for disjoint sets of qubits, averaged.

    Args:
        states: Shape (N, 2**n) or (2**n,), each of length 1.
        subsystem: The qubits of A. By default the first n // 2.
        other: The qubits of B. By default all the rest.

    Returns:
        A scalar, in bits. NaN for empty or non-finite states, or a single qubit.

    >>> ghz = [0.5**0.5, 0, 0, 0, 0, 0, 0, 0.5**0.5]
    >>> qmi(ghz, [0], [1])
    tensor(1.0000, dtype=torch.float64)
    """
    return eee_and_qmi(states, subsystem, other)[1]


def eee_and_qmi(
    states: Values, subsystem: Sequence[int] | None = None, other: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """`eee` and `qmi` of states of shape (N, 2**n) or (2**n,), sharing the subsystem's entropy.

    >>> [round(float(value), 6) for value in eee_and_qmi([0.5**0.5, 0, 0, 0.5**0.5])]
    [1.0, 2.0]
    """
    rows = _as_rows(states)
    if not len(rows):
        return undefined(rows), undefined(rows)
    first, second = split_qubits(_count_qubits(rows), subsystem, other)
    if not first:
        return undefined(rows), undefined(rows)
    entropy = _mean_entropy(rows, first)
    if len(first) + len(second) == _count_qubits(rows):
        # The whole is pure, so its entropy is 0 and its two parts have the same.
        return entropy, 2 * entropy
    joint = _mean_entropy(rows, first + second)
    return entropy, _mutual_information(entropy, _mean_entropy(rows, second), joint)


def pairwise_qmi(states: Values) -> Tensor:
    """The mutual information of every pair of qubits, averaged over the states.

    Args:
        states: Shape (N, 2**n) or (2**n,), each of length 1.

    Returns:
        Shape (n, n), in bits: symmetric, with 0 on the diagonal by convention. The pairs are NaN
        for empty or non-finite states.

    >>> pairwise_qmi([0.5**0.5, 0, 0, 0.5**0.5])
    tensor([[0.0000, 2.0000],
            [2.0000, 0.0000]], dtype=torch.float64)
    """
    rows = _as_rows(states)
    n_qubits = _count_qubits(rows)
    singles = [_drop_rounding(each.mean()) for each in _single_entropies(rows)]
    matrix = rows.new_zeros(n_qubits, n_qubits, dtype=torch.float64)
    blocks = _blocks(n_qubits)
    left = set(combinations(range(n_qubits), 2))
    for group in [a + b for a, b in combinations(blocks, 2)] or blocks:
        reduced = _reduced(rows, group)
        for i, j in left.intersection(combinations(group, 2)):
            joint = _entropies_of(_traced(reduced, [group.index(i), group.index(j)]))
            matrix[i, j] = _mutual_information(singles[i], singles[j], _drop_rounding(joint.mean()))
            left.remove((i, j))
    return matrix + matrix.T


def vee(states: Values) -> Tensor:
    """The entropy of each state's most entangled qubit, averaged. Only product states give 0.

    It is the visible entanglement entropy if the states were made without the gates that commute
    with the readout.

    Args:
        states: Shape (N, 2**n) or (2**n,), each of length 1.

    Returns:
        A scalar, in bits. NaN for empty or non-finite states.

    >>> vee([0.5**0.5, 0, 0, 0.5**0.5, 0, 0, 0, 0])
    tensor(1.0000, dtype=torch.float64)
    """
    return _drop_rounding(_single_entropies(_as_rows(states)).amax(0).mean())


def split_qubits(
    n_qubits: int, subsystem: Sequence[int] | None = None, other: Sequence[int] | None = None
) -> tuple[list[int], list[int]]:
    """The two sets of qubits that EEE and QMI compare, checked and with the defaults filled in."""
    first = list(range(n_qubits // 2))
    if subsystem is not None:
        first = as_qubits(subsystem, "subsystem", n_qubits)
    rest = [qubit for qubit in range(n_qubits) if qubit not in first]
    if not rest:
        raise ValueError(f"subsystem must leave out at least one of the qubits; got {first}")
    second = rest if other is None else as_qubits(other, "other", n_qubits)
    if not set(first).isdisjoint(second):
        raise ValueError(f"subsystem and other must share no qubit; got {first} and {second}")
    return first, second


def as_qubits(qubits: Sequence[int], name: str, n_qubits: float = math.inf) -> list[int]:
    """A checked list of qubits. Leave `n_qubits` out while the width is unknown."""
    listed = list(qubits) if isinstance(qubits, Iterable) else []
    in_range = all(isinstance(qubit, Integral) and 0 <= qubit < n_qubits for qubit in listed)
    if not listed or not in_range or len(set(listed)) < len(listed):
        last = f"to {n_qubits - 1}" if n_qubits < math.inf else "up"
        raise ValueError(
            f"{name} must be a list of different qubits from 0 {last}, such as [0]; got {qubits!r}"
        )
    return [int(qubit) for qubit in listed]


def _as_rows(states: Values) -> Tensor:
    """Many circuits have real amplitudes, on which all that follows is several times as fast."""
    rows = as_states(states)
    return rows if rows.imag[:1].any() or rows.imag.any() else rows.real.contiguous()


def _count_qubits(states: Tensor) -> int:
    return states.shape[1].bit_length() - 1


def _mutual_information(first: Tensor, second: Tensor, joint: Tensor) -> Tensor:
    return _drop_rounding(first + second - joint)


def _mean_entropy(states: Tensor, qubits: list[int]) -> Tensor:
    rest = [qubit for qubit in range(_count_qubits(states)) if qubit not in qubits]
    # Both sides of a pure state have the same entropy, and the smaller has the smaller matrix.
    return _drop_rounding(_entropies_of(_reduced(states, min(qubits, rest, key=len))).mean())


def _blocks(n_qubits: int) -> list[list[int]]:
    qubits = list(range(n_qubits))
    return [qubits[start : start + _BLOCK_QUBITS] for start in qubits[::_BLOCK_QUBITS]]


def _single_entropies(states: Tensor) -> Tensor:
    """Of each qubit: (qubits, states)."""
    blocks = [(_reduced(states, block), len(block)) for block in _blocks(_count_qubits(states))]
    singles = [_traced(reduced, [at]) for reduced, size in blocks for at in range(size)]
    return _entropies_of(torch.stack(singles))


def _axes(n_qubits: int, kept: list[int]) -> list[int]:
    """For a batch with an axis for each qubit: those of `kept`, and then the others."""
    traced = [qubit for qubit in range(n_qubits) if qubit not in kept]
    return [n_qubits - qubit for side in (kept, traced) for qubit in sorted(side, reverse=True)]


def _reduced(states: Tensor, kept: list[int]) -> Tensor:
    """Each state's density matrix of the `kept` qubits. Of a wide one, only the lower triangle."""
    n_qubits = _count_qubits(states)
    split = states.reshape(len(states), *[2] * n_qubits).permute(0, *_axes(n_qubits, kept))
    if len(kept) > _WIDEST_CACHED_MATRIX:
        return _lower_triangles(split.reshape(len(states), 2 ** len(kept), -1))
    fixed = max(n_qubits - _CACHED_QUBITS, 0)
    shape = 2 ** len(kept), 2 ** (n_qubits - len(kept) - fixed)
    whole: tuple[slice | int, ...] = (slice(None),) * len(kept)
    if not fixed:
        split = split.reshape(len(states), *shape)
        return split @ split.mH
    matrices = states.new_zeros(len(states), shape[0], shape[0])
    for row, bits in product(range(len(states)), product((0, 1), repeat=fixed)):
        piece = split[row][whole + bits].reshape(shape)
        matrices[row].addmm_(piece, piece.mH)
    return matrices


def _lower_triangles(factors: Tensor) -> Tensor:
    """Enough of `factors @ factors.mH` for its eigenvalues, in little more than half the time."""
    side = factors.shape[1]
    matrices, step = factors.new_zeros(len(factors), side, side), side // _BANDS
    for end in range(step, side + 1, step):
        matrices[:, end - step : end, :end] = factors[:, end - step : end] @ factors[:, :end].mH
    return matrices


def _traced(matrices: Tensor, kept: list[int]) -> Tensor:
    """As `_reduced`, from density matrices."""
    n_qubits = _count_qubits(matrices)
    order = torch.arange(2**n_qubits, device=matrices.device).reshape(1, *[2] * n_qubits)
    order = order.permute(0, *_axes(n_qubits, kept)).reshape(2 ** len(kept), -1)
    return matrices[:, order[:, None], order[None]].sum(-1)


def _entropies_of(matrices: Tensor) -> Tensor:
    if not math.isfinite(matrices.sum().real):
        return undefined(matrices).expand(matrices.shape[:-2])
    eigenvalues = torch.linalg.eigvalsh(matrices).clamp_(min=0)
    return torch.special.entr(eigenvalues).sum(-1) / math.log(2)


def _drop_rounding(bits: Tensor) -> Tensor:
    return bits.masked_fill(bits < _ROUNDING_ENTROPY, 0)
