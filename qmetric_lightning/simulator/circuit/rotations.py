"""Rewrites a circuit as rotations about Pauli strings alone.

A Clifford gate (H, CX, a change of basis) turns Pauli strings into Pauli strings. So it need not be
applied: it only renames the axes of the later rotations, and the observables.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from qiskit.synthesis import OneQubitEulerDecomposer

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.expressions import ONE, Form, combine
from qmetric_lightning.simulator.circuit.gates import Gate, Phase
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.parities import parity_terms, signs

_WIDEST_CLIFFORD = 2


class Axis(NamedTuple):
    """The Pauli string i^turns · X^x · Z^z, where `x` and `z` are masks of qubits."""

    x: int
    z: int
    turns: int = 0

    def times(self, other: "Axis") -> "Axis":
        swaps = (self.z & other.x).bit_count()
        return Axis(self.x ^ other.x, self.z ^ other.z, (self.turns + other.turns + 2 * swaps) % 4)

    @property
    def sign(self) -> int:
        """What is left of i^turns beside one factor of i or none."""
        return -1 if self.turns >= 2 else 1


class Rotation(NamedTuple):
    """exp(i · angle · axis), with the axis's sign moved into the angle."""

    axis: Axis
    angle: Form
    per_row: bool


@dataclass
class RotationCircuit:
    """Rotations of |0…0⟩, and the axes that stand for the observables' terms after them.

    `layout` has the x and z masks of all these axes in a basis of its own, and how many of the
    first amplitudes can be nonzero after each.
    """

    rotations: list[Rotation]
    observed: list[Axis]
    layout: list[tuple[int, int, int]]

    @property
    def height(self) -> int:
        """The amplitudes of the state once it has stopped growing."""
        return self.layout[-1][2] if self.layout else 1

    @property
    def work(self) -> int:
        """The amplitudes that one row's rotations and terms visit."""
        return sum(height for _, _, height in self.layout)


def as_rotations(job: SimulationJob) -> RotationCircuit:
    """The job's gates and observed terms, but for a global phase."""
    qubits = range(job.num_qubits)
    frame = [(Axis(1 << qubit, 0), Axis(0, 1 << qubit)) for qubit in qubits]
    wires = [(1 << qubit, 0) for qubit in qubits]
    rotations = []

    def renamed(axis: Axis, on: Sequence[int]) -> Axis:
        result = Axis(0, 0, axis.turns)
        for bit, qubit in enumerate(on):
            for mask, image in zip(axis[:2], frame[qubit], strict=True):
                if mask >> bit & 1:
                    result = result.times(image)
        return result

    def rotate(axis: Axis, factor: float, angle: Form, per_row: bool = False) -> None:
        rotations.append(Rotation(axis, combine([(factor * axis.sign, angle)]), per_row))

    for gate in _late_single_qubit_gates(job.gates):
        if images := _clifford_images(gate):
            new = [(renamed(x, gate.qubits), renamed(z, gate.qubits)) for x, z in images]
            for qubit, pair in zip(gate.qubits, new, strict=True):
                frame[qubit] = pair
        elif isinstance(gate, Phase):
            for mask, factor in parity_terms(gate, wires):
                if mask:
                    angle = job.angles.get(gate, {ONE: 1.0})
                    rotate(renamed(Axis(0, mask), qubits), factor, angle, gate.per_row)
        elif len(gate.qubits) == 1:
            theta, phi, lam = OneQubitEulerDecomposer("ZYZ").angles(gate.matrix.astype(complex))
            for axis, value in ((Axis(0, 1), lam), (Axis(1, 1, 1), theta), (Axis(0, 1), phi)):
                rotate(renamed(axis, gate.qubits), -0.5, {ONE: value})
        else:
            raise UnsupportedCircuitError(
                f"A gate on {len(gate.qubits)} qubits is neither diagonal nor a Clifford gate, so "
                "it has no Pauli rotations. Transpile it to cx and u, or use method='stages'."
            )
    masks = [(term.mask("XY"), term.mask("YZ")) for term in job.terms]
    observed = [renamed(Axis(x, z, (x & z).bit_count() % 4), qubits) for x, z in masks]
    layout = _growing_layout([*(rotation.axis for rotation in rotations), *observed])
    return RotationCircuit(rotations, observed, layout)


def _late_single_qubit_gates(gates: Sequence[Gate]) -> Iterator[Gate]:
    """The same circuit in an order that leaves each qubit untouched for as long as possible."""
    waiting: dict[int, list[Gate]] = defaultdict(list)
    started: set[int] = set()
    for gate in gates:
        if len(gate.qubits) == 1 and gate.qubits[0] not in started:
            waiting[gate.qubits[0]].append(gate)
            continue
        started.update(gate.qubits)
        for qubit in gate.qubits:
            yield from waiting.pop(qubit, ())
        yield gate
    yield from chain(*waiting.values())


def _growing_layout(axes: Sequence[Axis]) -> list[tuple[int, int, int]]:
    """Make each new direction in which an axis flips the state the next bit of its index.

    The state then starts with one amplitude and doubles as needed, so early rotations cost little.
    """
    directions: list[int] = []
    reduced: list[tuple[int, int]] = []  # an echelon form of them, each with its new mask
    flips = []
    for axis in axes:
        rest, x = axis.x, 0
        for old, new in reduced:
            if rest ^ old < rest:
                rest, x = rest ^ old, x ^ new
        if rest:
            bit = 1 << len(directions)
            directions.append(axis.x)
            reduced.append((rest, x ^ bit))
            x = bit
        flips.append((x, 2 ** len(directions)))

    def z_mask(axis: Axis) -> int:
        return sum(((axis.z & old).bit_count() % 2) << at for at, old in enumerate(directions))

    return [(x, z_mask(axis), height) for axis, (x, height) in zip(axes, flips, strict=True)]


def _clifford_images(gate: Gate) -> list[tuple[Axis, Axis]] | None:
    if len(gate.qubits) > _WIDEST_CLIFFORD or (isinstance(gate, Phase) and gate.angle is not None):
        return None
    matrix = np.diag(np.exp(1j * gate.generator)) if isinstance(gate, Phase) else gate.matrix
    return _images_under(matrix.astype(complex).tobytes(), len(gate.qubits))


@lru_cache(maxsize=256)
def _images_under(matrix: bytes, num_qubits: int) -> list[tuple[Axis, Axis]] | None:
    """U† X U and U† Z U for each qubit, if they are all Pauli strings."""
    unitary = np.frombuffer(matrix, complex).reshape(2**num_qubits, -1)
    axes, matrices = _all_axes(num_qubits)
    images = []
    for qubit in range(num_qubits):
        for axis in (Axis(1 << qubit, 0), Axis(0, 1 << qubit)):
            image = unitary.conj().T @ matrices[axes.index(axis)] @ unitary
            distances = np.abs(matrices - image).max(axis=(1, 2))
            if distances.min() > 1e-14:
                return None
            images.append(axes[distances.argmin()])
    return list(zip(images[::2], images[1::2], strict=True))


@lru_cache
def _all_axes(num_qubits: int) -> tuple[list[Axis], np.ndarray]:
    index = np.arange(2**num_qubits)
    axes = [Axis(*map(int, parts)) for parts in np.ndindex(len(index), len(index), 4)]
    matrices = [
        1j**turns * (index[:, None] == index ^ x) * signs(num_qubits, z).T for x, z, turns in axes
    ]
    return axes, np.array(matrices)
