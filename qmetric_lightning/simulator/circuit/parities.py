"""A diagonal gate's phase as a sum of ±coefficient, each signed by the parity of some bits."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from qmetric_lightning.simulator.circuit.gates import Phase

Wire = tuple[int, int]
"""A qubit's value in terms of a basis state's index: the parity of `index & mask`, xor `flip`."""


def signs(num_bits: int, masks: np.ndarray | int) -> np.ndarray:
    """`(2**num_bits, masks)`: -1 where an index has an odd number of a mask's bits, else 1."""
    return 1.0 - 2.0 * (np.bitwise_count(np.arange(2**num_bits)[:, None] & masks) & 1)


@cache
def _walsh_transform(num_bits: int) -> np.ndarray:
    return signs(num_bits, np.arange(2**num_bits)) / 2**num_bits


def parity_terms(gate: Phase, wires: Sequence[Wire] = ()) -> Iterator[tuple[int, float]]:
    """The gate's generator as (mask, coefficient) terms. Without `wires`, bit i is its qubit i."""
    subsets = [(0, 0)]
    for at, qubit in enumerate(gate.qubits):
        mask, flip = wires[qubit] if wires else (1 << at, 0)
        subsets += [(mask ^ other_mask, flip ^ other_flip) for other_mask, other_flip in subsets]
    coefficients = _walsh_transform(len(gate.qubits)) @ gate.generator
    for (mask, flip), coefficient in zip(subsets, coefficients.tolist(), strict=True):
        if coefficient:
            yield mask, -coefficient if flip else coefficient
