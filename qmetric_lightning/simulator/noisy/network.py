"""A noisy circuit as a tensor network, whose blocks are multiplied in any order that is cheap.

A *wire* is a qubit's stretch between two blocks, and is a leg of both. A shallow circuit can be
multiplied along its qubits and not along time, so that no array is as large as a density matrix.
"""

from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import NamedTuple

from qmetric_lightning.simulator.circuit.job import PauliTerm
from qmetric_lightning.simulator.noisy.contraction import Contraction, Operand
from qmetric_lightning.simulator.noisy.factors import Block

# Work is counted in products of two vectors.
_WORK_OF_A_STEP, _WORK_OF_A_TILE_ROW = 100, 20
_WORK_WORTH_A_TRY = 2000  # for each block: the search then takes as long as some fifty steps
_MOST_TRIES = 64


class _Node(NamedTuple):
    """A block, or the product of two earlier nodes."""

    wires: int
    """Those that lead to other nodes, as bits."""
    ends: int
    """The qubits whose last block it holds, as two bits each."""
    per_row: bool
    parts: tuple[int, ...] = ()


class Network:
    """The blocks, with each qubit's last leg set to a term's letter.

    A node is computed once for all terms that have the same letters on its `ends`.
    """

    def __init__(self, blocks: Sequence[Block], terms: Sequence[PauliTerm]) -> None:
        self._blocks, self._terms = blocks, terms
        self._strings = [
            sum("IXYZ".index(letter) << 2 * qubit for qubit, letter in term.paulis.items())
            for term in terms
        ]
        self._last: dict[int, int] = {}
        self._legs: list[tuple[int, ...]] = []
        self._earlier: list[set[int]] = []
        names, makers = count(), dict[int, int]()
        for number, (first, *_) in enumerate(blocks):
            before = [self._last[qubit] for qubit in first.qubits if qubit in self._last]
            after = [next(names) for _ in first.qubits]
            self._last.update(zip(first.qubits, after, strict=True))
            self._legs.append((*after[:2], *before, *after[2:]))
            self._earlier.append({makers[leg] for leg in before})
            makers.update(dict.fromkeys(after, number))
        self.nodes = [
            _Node(
                sum(1 << leg for leg in legs if leg not in self._last.values()),
                sum(3 << 2 * qubit for qubit, leg in self._last.items() if leg in legs),
                any(factor.per_row for factor in block),
            )
            for block, legs in zip(blocks, self._legs, strict=True)
        ]

    def try_order(self, rng: Random, rows: int, work: float, room: int) -> float:
        """Keep a greedy order if it takes less `work` and fits the `room`. Returns the lesser work.

        The neighbours whose product is smallest beside themselves go first, with some chance.
        """
        nodes, spent, greed, chance = self.nodes[: len(self._blocks)], 0, rng.random(), rng.random()
        neighbours: dict[int, set[int]] = {}  # of the nodes that wait to be multiplied
        pairs: list[tuple[float, int, int]] = []

        def offer(new: int, others: set[int]) -> None:
            neighbours[new] = others
            for old in sorted(others):
                neighbours[old].add(new)
                a, b = nodes[old].wires, nodes[new].wires
                # Logarithms to base 4, of the product's size and of the larger factor's.
                growth = (a ^ b).bit_count() - greed * max(a.bit_count(), b.bit_count())
                heappush(pairs, (rng.gauss(growth, chance / 2), old, new))

        for number, earlier in enumerate(self._earlier):
            offer(number, set(earlier))
        while len(neighbours) > 1:
            # With no pair left, the nodes are numbers from parts that no gate joins.
            i, j = heappop(pairs)[1:] if pairs else list(neighbours)[:2]
            if i not in neighbours or j not in neighbours:
                continue
            a, b = nodes[i], nodes[j]
            each, parts = min((_work(a, b), (i, j)), (_work(b, a), (j, i)))
            node = _Node(a.wires ^ b.wires, a.ends | b.ends, a.per_row or b.per_row, parts)
            versions = len({string & node.ends for string in self._strings})
            spent += each * versions * (rows if node.per_row else 1)
            # Each may have a gradient, a reordered copy with one too, and tables of places.
            room -= 6 * versions * 4 ** max(2, node.wires.bit_count())
            if spent >= work or room < 0:
                return work
            nodes.append(node)
            near = neighbours.pop(i) | neighbours.pop(j)
            offer(len(nodes) - 1, {old for old in near if old in neighbours})
        self.nodes = nodes
        return spent

    def write(self, plan: Contraction) -> Operand:
        """Add the steps that give the outputs. Returns the last array."""
        arrays: list[dict[int, Operand]] = []
        used: set[int] = set()
        for number, node in enumerate(self.nodes):
            strings = sorted({string & node.ends for string in self._strings})
            if node.parts:
                found = [
                    plan.product(*(arrays[at][string & self.nodes[at].ends] for at in node.parts))
                    for string in strings
                ]
            else:
                block = self._blocks[number]
                matrix = replace(plan.block_matrix(block, used), legs=self._legs[number])
                found = [self._ended(matrix, string) for string in strings]
                used.update(block[0].qubits)
            arrays.append(
                {s: replace(array, is_kept=True) for s, array in zip(strings, found, strict=True)}
            )
        for (observable, _, coefficient), string in zip(self._terms, self._strings, strict=True):
            plan.read_strings(arrays[-1][string], observable, [(0, coefficient)])
        return found[-1]

    def _ended(self, matrix: Operand, string: int) -> Operand:
        for qubit, leg in self._last.items():
            if leg in matrix.legs:
                matrix = matrix.at(leg, string >> 2 * qubit & 3)
        return matrix


def cheaper_network(
    blocks: Sequence[Block], terms: Sequence[PauliTerm], rows: int, work: float, room: int
) -> Network | None:
    """One that takes less than `work` for so many rows, within `room` numbers, if one is found."""
    if not terms or len(blocks) < 2:
        return None
    network, rng = Network(blocks, terms), Random(0)
    for tries in range(1, _MOST_TRIES + 1):
        if work < tries * _WORK_WORTH_A_TRY * len(blocks):
            break
        work = network.try_order(rng, rows, work, room)
    return network if len(network.nodes) > len(blocks) else None


def _work(first: _Node, second: _Node) -> int:
    """Of `Contraction.product`."""
    summed = (first.wires & second.wires).bit_count()
    groups = 4 ** (first.wires.bit_count() - summed)
    vectors = 4 ** max(0, second.wires.bit_count() - summed - 2)
    return vectors * (4**summed * (groups + _WORK_OF_A_TILE_ROW) + 4 * groups) + _WORK_OF_A_STEP
