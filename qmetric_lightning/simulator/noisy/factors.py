"""A job's gates and channels as transfer matrices, gathered into blocks on two qubits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.channel import transfer_matrix, unitary_transfer
from qmetric_lightning.simulator.circuit.expressions import Form, combine
from qmetric_lightning.simulator.circuit.gates import Noise, Phase
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.parities import parity_terms, signs

WIDEST_FACTOR = 4


class Factor(NamedTuple):
    """The matrix `parts[0]`, plus cos(angle) · `parts[1]` + sin(angle) · `parts[2]` if it turns."""

    qubits: tuple[int, ...]
    parts: np.ndarray
    angle: Form | None = None
    per_row: bool = False

    def transposed(self) -> "Factor":
        """What the factor does to an observable."""
        return self._replace(parts=self.parts.swapaxes(1, 2))

    def on(self, qubits: tuple[int, ...]) -> "Factor":
        """The same factor as a matrix on these two qubits."""
        if self.qubits == qubits:
            return self
        parts = self.parts
        if len(self.qubits) == 1:
            parts = np.eye(4)[:, None, :, None] * parts[:, None, :, None, :]
        parts = parts.reshape(-1, 4, 4, 4, 4)
        if self.qubits[0] != qubits[0]:
            parts = parts.transpose(0, 2, 1, 4, 3)
        return self._replace(qubits=qubits, parts=parts.reshape(-1, 16, 16))


Block = list[Factor]
"""Factors on the same qubits, in order. Either each turns, or there is only one."""


def as_factors(job: SimulationJob) -> Iterator[Factor]:
    """The job's gates and channels, in order."""
    for gate in job.gates:
        width = len(gate.qubits)
        turns = isinstance(gate, Phase) and gate.angle is not None
        if width > (2 if turns else WIDEST_FACTOR):
            raise UnsupportedCircuitError(
                f"A gate or channel on {width} qubits is too wide to simulate with noise. "
                "Transpile the circuit to cx and u."
            )
        if isinstance(gate, Noise):
            yield Factor(gate.qubits, gate.transfer[None])
        elif turns:
            for mask, coefficient in parity_terms(gate):
                if mask:
                    angle = combine([(2 * coefficient, job.angles[gate])])
                    yield Factor(gate.qubits, _turning_parts(width, mask), angle, gate.per_row)
        else:
            yield Factor(gate.qubits, unitary_transfer(gate.matrix.astype(complex).tobytes())[None])


@cache
def _turning_parts(width: int, mask: int) -> np.ndarray:
    """Those of exp(i · angle / 2 · the string of Z on `mask`)."""
    none, quarter, half = (
        transfer_matrix([np.diag(np.exp(0.5j * angle * signs(width, mask)[:, 0]))]).round()
        for angle in (0, np.pi / 2, np.pi)
    )
    return np.array([(none + half) / 2, (none - half) / 2, quarter - (none + half) / 2])


def split_at_last_inputs(factors: Sequence[Factor]) -> tuple[list[Factor], list[Factor]]:
    """The same circuit as a head, and the longest tail that is the same for all rows."""
    head, tail, reached = [], [], set[int]()
    for factor in reversed(factors):
        if factor.per_row or reached.intersection(factor.qubits):
            reached.update(factor.qubits)
            head.append(factor)
        else:
            tail.append(factor)
    return head[::-1], tail[::-1]


def as_blocks(factors: Sequence[Factor], num_qubits: int) -> list[Block]:
    """Blocks that touch every qubit, of which there are two or more. A wider factor stays alone."""
    blocks: list[tuple[tuple[int, ...], list[Factor]]] = []
    last: dict[int, int] = {}
    waiting: dict[int, list[Factor]] = defaultdict(list)

    def add(qubits: tuple[int, ...], *then: Factor) -> None:
        at = last.get(qubits[0])
        if at is None or at != last.get(qubits[1]) or len(blocks[at][0] + qubits) > 4:
            at = len(blocks)
            blocks.append((qubits, []))
        last.update(dict.fromkeys(qubits, at))
        blocks[at][1].extend([*_interleaved([waiting.pop(qubit, []) for qubit in qubits]), *then])

    def settle(qubits: Sequence[int]) -> None:
        alone = []
        for qubit in qubits:
            if qubit in last and len(blocks[last[qubit]][0]) == 2:
                blocks[last[qubit]][1].extend(waiting.pop(qubit, []))
            elif qubit in waiting or qubit not in last:
                alone.append(qubit)
        for first, *second in (alone[at : at + 2] for at in range(0, len(alone), 2)):
            add((first, second[0] if second else (first - 1) % num_qubits))

    for factor in factors:
        if len(factor.qubits) == 1:
            waiting[factor.qubits[0]].append(factor)
            continue
        if len(factor.qubits) > 2:
            settle(factor.qubits)
        add(factor.qubits, factor)
    settle(range(num_qubits))
    return [_absorbed(own, qubits) for qubits, own in blocks]


def _interleaved(queues: Sequence[Sequence[Factor]]) -> list[Factor]:
    """Several qubits' factors, with those that all rows share side by side where they can be."""
    ranked = []
    for queue in queues:
        rank = 0
        for factor in queue:
            rank += factor.angle is not None and factor.per_row != rank % 2
            ranked.append((rank, factor))
    return [factor for _, factor in sorted(ranked, key=lambda pair: pair[0])]


def _absorbed(factors: Sequence[Factor], qubits: tuple[int, ...]) -> Block:
    """The factors, with each constant one multiplied into its neighbour."""
    block = [Factor(qubits, np.eye(4 ** len(qubits))[None])]
    for factor in (each.on(qubits) for each in factors):
        if factor.angle is None:
            block[-1] = block[-1]._replace(parts=factor.parts @ block[-1].parts)
        elif block[-1].angle is None:
            block[-1] = factor._replace(parts=factor.parts @ block[-1].parts)
        else:
            block.append(factor)
    return block
