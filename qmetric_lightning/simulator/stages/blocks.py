"""Gates on a few neighbouring qubits as one dense matrix, shared by all rows.

A block's matrix is L_m · E_m ··· L_1 · E_1 · L_0, with constant matrices L and diagonal matrices E
that hold all its angles. So the blocks of one size are built, and differentiated, together.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.buffers import Buffer
from qmetric_lightning.simulator.circuit.expressions import Form, combine
from qmetric_lightning.simulator.circuit.gates import Gate, Phase
from qmetric_lightning.simulator.method import Precision
from qmetric_lightning.simulator.stages.schedule import layer_times
from qmetric_lightning.simulator.stages.stage import Coefficients, Source


class Block:
    """`gates` on `qubits`, which are the bits of the state's index from `lowest_bit` upward."""

    def __init__(self, gates: Sequence[Gate], qubits: Sequence[int], lowest_bit: int) -> None:
        self.size = 2 ** len(qubits)
        self.end_bit = lowest_bit + len(qubits)
        times = layer_times(gates)
        self.depth = (max(times) + 1) // 2
        self.constants = np.tile(np.eye(self.size, dtype=complex), (self.depth + 1, 1, 1))
        self.angles: list[list[tuple[Phase, np.ndarray]]] = [[] for _ in range(self.depth)]
        index = np.arange(self.size)
        for gate, time in zip(gates, times, strict=True):
            bits = [qubits.index(qubit) for qubit in gate.qubits]
            own = sum((index >> bit & 1) << at for at, bit in enumerate(bits))
            layer = self.constants[time // 2]
            if not isinstance(gate, Phase):
                others = index & ~sum(1 << bit for bit in bits)
                layer[:] = (gate.matrix[own][:, own] * (others[:, None] == others)) @ layer
            elif gate.angle is None:
                layer *= np.exp(1j * gate.generator[own])[:, None]
            else:
                self.angles[time // 2].append((gate, gate.generator[own]))
        # A real matrix takes half the arithmetic. One that is real at arbitrary angles always is.
        arbitrary = np.random.default_rng(0)
        matrix = self.constants[0]
        for layer, angles in zip(self.constants[1:], self.angles, strict=True):
            phases = sum(arbitrary.uniform(1, 2) * generator for _, generator in angles)
            matrix = (layer * np.exp(1j * phases)) @ matrix
        self.is_real = bool(np.abs(matrix.imag).max() < 1e-14)


class BlockFamily:
    """Builds the matrices of varying blocks of one size, all real or all complex."""

    def __init__(
        self,
        blocks: Sequence[Block],
        add_shared: Callable[[list[Form]], slice],
        forms: Mapping[Phase, Form],
        precision: Precision,
    ) -> None:
        self._blocks = blocks
        depth, size = max(block.depth for block in blocks), blocks[0].size
        constants = np.tile(np.eye(size, dtype=complex), (depth + 1, len(blocks), 1, 1))
        for at, block in enumerate(blocks):
            constants[: block.depth + 1, at] = block.constants
        self._constants = precision.tensor(constants).unbind()
        phases: list[Form] = []
        for layer in range(depth):
            for block in blocks:
                angles = block.angles[layer] if layer < block.depth else []
                parts = [(forms[gate], generator.tolist()) for gate, generator in angles]
                phases += [combine((g[z], angle) for angle, g in parts) for z in range(size)]
        self._rows = add_shared(phases)
        self._shape = depth, len(blocks), 1, size
        self._one = precision.tensor(np.ones(1))

    def build(self, coefficients: Coefficients, rows: int) -> list[Tensor]:
        """Put the matrices into `coefficients`, and return the products that `collect` needs."""
        diagonals = torch.polar(self._one, coefficients.shared[self._rows]).view(self._shape)
        product, tails = self._constants[-1], []
        for diagonal, constant in zip(
            diagonals.unbind()[::-1], self._constants[-2::-1], strict=True
        ):
            tails.append(product)
            product = torch.bmm(product * diagonal, constant)
        # With one row, real arithmetic would leave the lowest block as many tiny products.
        if self._blocks[0].is_real and rows > 1:
            product = product.real.contiguous()
        coefficients.blocks.update(zip(self._blocks, product.unbind(), strict=True))
        return tails

    def collect(self, tails: list[Tensor], gradients: Coefficients) -> None:
        """Turn the blocks' overlaps into the gradients of their phases.

        With s the column of L_m ··· L_j that a phase of E_j multiplies, and O the overlap of the
        adjoint and the state after the block, that phase's gradient is Im(s† O s).
        """
        columns = torch.stack(tails[::-1])
        overlaps = torch.stack([gradients.blocks[block] for block in self._blocks])
        by_phase = torch.linalg.vecdot(columns, overlaps.to(columns.dtype) @ columns, dim=-2)
        gradients.shared[self._rows] = by_phase.view(-1, 1).imag


class Round:
    """Applies blocks on disjoint qubits."""

    def __init__(self, blocks: Sequence[Block], num_qubits: int, precision: Precision) -> None:
        self._outer = {block: 2 ** (num_qubits - block.end_bit) for block in blocks}
        self._varying = [block for block in blocks if block.depth]
        self._fixed = {
            block: precision.tensor(block.constants[0]) for block in blocks if not block.depth
        }
        self.reads: Source | None = "shared" if self._varying else None

    def prepare(self, coefficients: Coefficients) -> list[tuple[Block, Tensor]]:
        varying = [(block, coefficients.blocks[block]) for block in self._varying]
        return [*self._fixed.items(), *varying]

    def apply(self, operator: list[tuple[Block, Tensor]], state: Buffer) -> Buffer:
        for block, matrix in operator:
            state = self._multiply(block, matrix, state)
        return state

    def undo(self, operator: list[tuple[Block, Tensor]], state: Buffer) -> Buffer:
        return self.apply([(block, matrix.mH.resolve_conj()) for block, matrix in operator], state)

    def _multiply(self, block: Block, matrix: Tensor, state: Buffer) -> Buffer:
        result = state.blank()
        outer, size, real = self._outer[block], block.size, not matrix.is_complex()
        if outer * size == state.height * state.width and not real:
            torch.mm(state.view(outer, size), matrix.T, out=result.view(outer, size))
        else:
            torch.bmm(
                matrix.expand(outer, size, size),
                state.view(outer, size, -1, real=real),
                out=result.view(outer, size, -1, real=real),
            )
        return result

    def collect(self, state: Buffer, adjoint: Buffer, gradients: Coefficients) -> None:
        # The other blocks of the round act on other qubits, so they leave an overlap as it is.
        for block in self._varying:
            overlap = self._overlap(block, state, adjoint)
            earlier = gradients.blocks.get(block)
            gradients.blocks[block] = overlap if earlier is None else earlier + overlap

    def _overlap(self, block: Block, state: Buffer, adjoint: Buffer) -> Tensor:
        """adjoint · state†, summed over the rows and the other qubits.

        A real block's gradients depend on its real part alone.
        """
        outer, size, real = self._outer[block], block.size, block.is_real
        if outer * size == state.height * state.width:
            overlap = torch.mm(state.view(outer, size, adjoint=True), adjoint.view(outer, size)).T
            return overlap.real if real else overlap
        left = adjoint.view(outer, size, -1, real=real)
        right = state.view(outer, size, -1, real=real, adjoint=True)
        if outer == 1:
            return torch.bmm(left, right)[0]
        parts = Buffer(outer, size * size, left)
        return torch.bmm(left, right, out=parts.view(outer, size, size)).sum(0)
