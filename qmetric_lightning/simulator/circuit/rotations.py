"""Rewrites a circuit as rotations about Pauli strings alone.

A Clifford gate (H, CX, a change of basis) turns Pauli strings into Pauli strings. So it need not be
applied: it only renames the axes of the later rotations, and the observables.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from qiskit.synthesis import OneQubitEulerDecomposer

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.channel import unitary_transfer
from qmetric_lightning.simulator.circuit.expressions import ONE, Form, combine
from qmetric_lightning.simulator.circuit.gates import BasisChange, Flip, Gate, Phase
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.parities import parity_terms

_WIDEST_CLIFFORD = 2
_CONSTANT = {ONE: 1.0}
_EULER = OneQubitEulerDecomposer("ZYZ")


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


_IDENTITY = Axis(0, 0)


class Rotation(NamedTuple):
    """exp(i · angle · axis), with the axis's sign moved into the angle."""

    axis: Axis
    angle: Form
    per_row: bool


class RotationCircuit:
    """The job's gates as `rotations` of the first state, followed by one Clifford gate C.

    With `keeps_basis`, C only reorders the basis states and turns their phases, so that amplitudes
    can be read without applying it. That takes a rotation for each gate such as H.

    Attributes:
        frame: C† X C and C† Z C for each qubit.
        observed: The axis that stands for each of the observables' terms.
        phases: With `keeps_basis`, the global phase that `rotations` leave out, and that of C|0…0⟩:
            the part that the rows share, and the part that they do not.
    """

    def __init__(self, job: SimulationJob, keeps_basis: bool) -> None:
        qubits = range(job.num_qubits)
        self._angles, self._keeps_basis = job.angles, keeps_basis
        self.frame = [(Axis(1 << qubit, 0), Axis(0, 1 << qubit)) for qubit in qubits]
        self.rotations: list[Rotation] = []
        self._phases: tuple[list[tuple[float, Form]], ...] = [], []
        for gate in _late_single_qubit_gates(job.gates):
            self._apply(gate)
        self.phases = [combine(parts) for parts in self._phases]
        masks = [(term.mask("XY"), term.mask("YZ")) for term in job.terms]
        self.observed = [
            self.renamed(Axis(x, z, (x & z).bit_count() % 4), qubits) for x, z in masks
        ]

    def renamed(self, axis: Axis, qubits: Sequence[int]) -> Axis:
        """C† · axis · C, for an axis on `qubits`."""
        (x, z, turns), result = axis, _IDENTITY
        for qubit in qubits:
            if x & 1:
                result = result.times(self.frame[qubit][0])
            if z & 1:
                result = result.times(self.frame[qubit][1])
            x, z = x >> 1, z >> 1
        return Axis(result.x, result.z, (result.turns + turns) % 4) if turns else result

    def _apply(self, gate: Gate) -> None:
        if self._absorb(gate):
            return
        if isinstance(gate, Phase):
            angle = self._angles.get(gate, _CONSTANT)
            for mask, factor in parity_terms(gate):
                if mask:
                    self._rotate(Axis(0, mask), gate.qubits, factor, angle, gate.per_row)
                else:
                    self._phases[gate.per_row].append((factor, angle))
        elif len(gate.qubits) == 1:
            theta, phi, lam, phase = _EULER.angles_and_phase(gate.matrix.astype(complex))
            self._apply(Phase(gate.qubits, np.array([-lam, lam]) / 2))
            self._rotate(Axis(1, 1, 1), gate.qubits, -0.5, {ONE: theta})
            self._apply(Phase(gate.qubits, np.array([-phi, phi]) / 2 + phase))
        elif gate.standard is not None:
            for part in gate.parts():
                self._apply(part)
        else:
            raise UnsupportedCircuitError(
                f"A matrix on {len(gate.qubits)} qubits is neither diagonal nor a Clifford gate, "
                "so it has no Pauli rotations. Transpile it to cx and u, or use method='stages'."
            )

    def _rotate(
        self, axis: Axis, qubits: Sequence[int], factor: float, angle: Form, per_row: bool = False
    ) -> None:
        axis = self.renamed(axis, qubits)
        self.rotations.append(Rotation(axis, combine([(factor * axis.sign, angle)]), per_row))

    def _absorb(self, gate: Gate) -> bool:
        """Make the gate a part of C, if it may be."""
        qubits = gate.qubits
        if len(qubits) > _WIDEST_CLIFFORD or (isinstance(gate, Phase) and gate.angle is not None):
            return False
        if not (images := _images_under(gate.matrix.astype(complex).tobytes(), len(qubits))):
            return False
        if self._keeps_basis and not isinstance(gate, BasisChange | Flip):
            if any(z.x for _, z in images):
                return False
            # C|0…0⟩ is a basis state, so the gate multiplies it by one entry of its matrix.
            column = sum((self.frame[q][1].sign < 0) << at for at, q in enumerate(qubits))
            self._phases[False].append((np.angle(gate.matrix[:, column].sum()), _CONSTANT))
        new = [(self.renamed(x, qubits), self.renamed(z, qubits)) for x, z in images]
        for qubit, pair in zip(qubits, new, strict=True):
            self.frame[qubit] = pair
        return True


def as_rotations(job: SimulationJob) -> RotationCircuit:
    """The job's gates and observed terms, but for a global phase, with no Clifford gate applied."""
    return RotationCircuit(job, keeps_basis=False)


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


@lru_cache(maxsize=256)
def _images_under(matrix: bytes, num_qubits: int) -> list[tuple[Axis, Axis]] | None:
    """U† X U and U† Z U for each qubit, if they are all Pauli strings."""
    transfer, images = unitary_transfer(matrix), []
    for row in (digit * 4**qubit for qubit in range(num_qubits) for digit in (1, 3)):
        string, *others = np.flatnonzero(abs(transfer[row]) > 1e-14).tolist()
        if others:
            return None
        letters = [string >> 2 * qubit & 3 for qubit in range(num_qubits)]  # I, X, Y or Z
        x, z = (
            sum((own in each) << at for at, own in enumerate(letters)) for each in ((1, 2), (2, 3))
        )
        images.append(Axis(x, z, ((x & z).bit_count() + 2 * bool(transfer[row, string] < 0)) % 4))
    return list(zip(images[::2], images[1::2], strict=True))
