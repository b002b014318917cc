"""A run of X, CX and SWAP gates, and any change of the qubits' order, as one gather."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.gates import Flip
from qmetric_lightning.simulator.circuit.parities import Wire
from qmetric_lightning.simulator.stages.stage import Coefficients


def trace_back(wires: list[Wire], gate: Flip) -> None:
    """Change each qubit's wire from its value after `gate` to its value before."""
    first, last = gate.qubits[0], gate.qubits[-1]
    if gate.name == "swap":
        wires[first], wires[last] = wires[last], wires[first]
    else:
        mask, flip = wires[first] if gate.name == "cx" else (0, 1)
        wires[last] = wires[last][0] ^ mask, wires[last][1] ^ flip


class Permutation:
    """Moves each amplitude from the index whose bit `i` is `wires[i]` of its new index."""

    reads = None

    def __init__(self, wires: Sequence[Wire], device: torch.device) -> None:
        sources = np.array([sum(flip << bit for bit, (_, flip) in enumerate(wires))])
        for new_bit in range(len(wires)):
            toggled = sum((mask >> new_bit & 1) << bit for bit, (mask, _) in enumerate(wires))
            sources = np.concatenate([sources, sources ^ toggled])
        targets = np.empty_like(sources)
        targets[sources] = np.arange(len(sources))
        self._sources = torch.from_numpy(sources).to(device)
        self._targets = torch.from_numpy(targets).to(device)

    def prepare(self, coefficients: Coefficients) -> None:
        return None

    def apply(self, operator: None, state: Buffer) -> Buffer:
        return gather(state, self._sources)

    def undo(self, operator: None, state: Buffer) -> Buffer:
        return gather(state, self._targets)

    def collect(self, state: Buffer, adjoint: Buffer, gradients: Coefficients) -> None:
        """A permutation has no parameters."""


def gather(state: Buffer, index: Tensor) -> Buffer:
    """The state's amplitudes in the order of `index`."""
    result = state.blank()
    # Selecting from a vector is several times faster than from a matrix of one column.
    shape = (state.height, -1) if state.width > 1 else (-1,)
    torch.index_select(state.view(*shape), 0, index, out=result.view(*shape))
    return result
