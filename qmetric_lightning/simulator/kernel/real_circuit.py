"""A job as rotations of a real vector that is no longer than it has to be.

Whether a number is an amplitude's real or imaginary part counts as one more bit of its index. Each
Pauli string then maps v[i] to ±v[i ^ x], with the sign of the parity of i & z, so the kernel needs
only one kind of rotation. The index is counted in the directions x that the circuit has moved in so
far: the vector doubles with each new one, and stays half as long if the circuit is real.
"""

from math import pi
from typing import Any, NamedTuple

import numpy as np

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.circuit.rotations import Axis, Rotation, RotationCircuit
from qmetric_lightning.simulator.kernel.ordering import Span, late_growth

_IMAGINARY = 1
_MOST_BITS = 30  # a place in the result, and its sign, fit 32 bits
_NEGLIGIBLE_PHASE = 1e-12


class RealAxis(NamedTuple):
    """A rotation or an observed term, on the first 2**bits entries."""

    x: int
    z: int
    bits: int
    factor: float
    source: Any
    """The `Rotation` or the `PauliTerm`, whose angle or coefficient counts `factor` times."""


class RealCircuit:
    """The rotations in the order that the kernel applies them, and the terms that are not zero."""

    def __init__(self, job: SimulationJob) -> None:
        self.measurand, kind = job.measurand, job.measurand.kind
        if kind != "expectations":
            _require_bits(self.width.bit_length())
        self._circuit = circuit = RotationCircuit(job, keeps_basis=kind != "expectations")
        rotations, self._quarter_turns = circuit.rotations, 0
        if kind == "states":
            rotations = [*self._global_phases(), *rotations]
        # The generator of exp(i · angle · axis) is i · axis.
        axes = [_real(Axis(x, z, turns + 1)) for (x, z, turns), _, _ in rotations]

        self.encoded_bits = len(job.encoded_qubits)
        self._span = span = Span(2 << qubit for qubit in job.encoded_qubits)
        reached = Span(span.directions)
        for x, _ in axes:
            reached.add(x)
            _require_bits(len(reached))
        if _IMAGINARY in reached:  # first, since every diagonal gate would wait for it
            span.add(_IMAGINARY)
        order = list(late_growth(axes, span))
        self.bits = len(span)

        self.rotations = []
        for at, bits in order:
            sign = 1 if rotations[at].axis.turns % 2 else -1
            self.rotations.append(RealAxis(*span.masks(*axes[at]), bits, sign, rotations[at]))
        self.terms = []
        for term, axis in zip(job.terms, circuit.observed, strict=True):
            x, z = _real(axis)
            if x in span:  # any other leads to entries that are always zero
                self.terms.append(RealAxis(*span.masks(x, z), self.bits, axis.sign, term))

    @property
    def width(self) -> int:
        """The real numbers in a row of the result."""
        return self.measurand.width * (2 if self.measurand.kind == "states" else 1)

    def _global_phases(self) -> list[Rotation]:
        shared, per_row = self._circuit.phases
        # Quarter turns are left to `places`, which keeps a real circuit real.
        self._quarter_turns = round(shared.get(ONE, 0) / (pi / 2))
        shared = shared | {ONE: shared.get(ONE, 0) - self._quarter_turns * pi / 2}
        phases = [Rotation(Axis(0, 0), per_row, True)] if per_row else []
        if len(shared) > 1 or abs(shared[ONE]) > _NEGLIGIBLE_PHASE:
            phases.append(Rotation(Axis(0, 0), shared, False))
        return phases

    def places(self) -> np.ndarray:
        """For each entry, twice its place in a row of states or probabilities, plus 1 if negated.

        An entry that is no part of the result has the place `width`.
        """
        frame, is_state = self._circuit.frame, self.measurand.kind == "states"
        count = len(self.measurand.qubits)
        # A state's other qubits must be |0⟩, so each of them that is set adds to the place too.
        read = frame if is_state else frame[:count]
        outcomes = np.empty(2**self.bits, np.min_scalar_type(2 ** max(31, len(read) + 2)))
        turns = np.empty(len(outcomes) * is_state, np.uint8)
        outcomes[0] = sum((z.sign < 0) << qubit for qubit, (_, z) in enumerate(read))
        turns[:1] = self._quarter_turns % 4
        for bit, direction in enumerate(self._span.directions):
            old, new = slice(2**bit), slice(2**bit, 2 ** (bit + 1))
            flips = sum(
                ((z.z & direction >> 1).bit_count() & 1) << q for q, (_, z) in enumerate(read)
            )
            outcomes[new] = outcomes[old] ^ flips
            if is_state:
                # The last Clifford gate turns these flips into a Pauli string, whose phase is owed.
                axis = self._circuit.renamed(Axis(flips, 0), range(len(frame)))
                # A step to the imaginary part turns by a quarter, and a step from it turns back.
                is_imaginary = direction & _IMAGINARY
                _, z = self._span.masks(0, axis.z << 1 | is_imaginary)
                halves = np.bitwise_count(np.arange(2**bit, dtype=np.uint32) & z)
                turns[new] = turns[old] + 2 * halves + (is_imaginary - axis.turns) % 4
        if not is_state:
            return (outcomes << 1).astype(np.uint32, copy=False)
        outcomes = np.minimum(outcomes << 1 | turns & 1, self.width)
        return (outcomes << 1 | turns >> 1 & 1).astype(np.uint32, copy=False)


def _require_bits(bits: int) -> None:
    if bits > _MOST_BITS:
        raise UnsupportedCircuitError(f"The kernel holds states of up to 2^{_MOST_BITS} numbers.")


def _real(axis: Axis) -> tuple[int, int]:
    """The masks x and z. A factor of i swaps the real and imaginary parts, and negates one."""
    return axis.x << 1 | axis.turns & 1, axis.z << 1 | axis.turns & 1
