"""The generators of a circuit's trainable gates, with its fixed gates moved to the end."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import torch
from qiskit import QuantumCircuit, transpile

from qmetric_lightning.analysis.lie_closure import PRIME, PauliSum, reduced, swapped
from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.simulator import flatten
from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.gates import lower
from qmetric_lightning.simulator.circuit.job import Measurand, SimulationJob
from qmetric_lightning.simulator.circuit.rotations import as_rotations

# Modulo the prime, this number stands for exp(2πi / _PARTS).
_PARTS = 960
_ROOT = pow(31, (PRIME - 1) // _PARTS, PRIME)
_I = pow(_ROOT, _PARTS // 4, PRIME)
_BASIS = ["rx", "ry", "rz", "p", "u", "h", "s", "sdg", "sx", "x", "cx", "cz", "swap"]
_ZERO = 1e-12
_SAME_ANGLE = 1e-6  # as π/2 is in single precision, or written out in a file
_MOST_WORK = 2**22


class Generators(NamedTuple):
    sums: list[PauliSum]
    qubits: int
    """Those that a gate acts on."""
    is_complete: bool
    """False if the fixed gates spread the later generators over too many strings."""
    reuploads: bool
    """Whether inputs enter after a trainable gate."""


@dataclass(eq=False)
class _TermBlock:
    """Commuting rotations by one term of the angles: a weight, or `ONE` for fixed ones."""

    term: int
    factors: dict[int, float] = field(default_factory=dict)
    masks: list[int] = field(default_factory=list)

    def commutes_with(self, string: int) -> bool:
        return not any((string & mask).bit_count() & 1 for mask in self.masks)


def trainable_generators(layer: LayerCircuit) -> Generators:
    """Gates that share a weight and commute have one generator. Encoding gates are left out."""
    try:
        job = _job(layer, layer.circuit)
        rotations = as_rotations(job).rotations
    except UnsupportedCircuitError:  # a unitary matrix has no rotations as it is
        job = _job(layer, transpile(flatten(layer.circuit), None, _BASIS, optimization_level=0))
        rotations = as_rotations(job).rotations
    qubits, trainable = job.num_qubits, _trainable_terms(job, layer)
    blocks: list[_TermBlock] = []
    reuploads = False
    for axis, angle, _ in rotations:
        string = axis.x | axis.z << qubits
        terms = {term for term, factor in angle.items() if abs(factor) > _ZERO}
        if terms - trainable - {ONE}:
            reuploads = reuploads or not all(block.commutes_with(string) for block in blocks)
        if terms & trainable or terms == {ONE}:
            for term in sorted(terms & (trainable | {ONE}), reverse=True):
                _place(blocks, term, string, angle[term], qubits)
    sums = list(_moved_past_fixed_gates(blocks, qubits))
    return Generators([total for total in sums if total], qubits, None not in sums, reuploads)


def _job(layer: LayerCircuit, circuit: QuantumCircuit) -> SimulationJob:
    parameters = [*layer.input_params, *layer.weight_params]
    return SimulationJob(lower(circuit, set()), [], parameters, Measurand("states", [], 1))


def _trainable_terms(job: SimulationJob, layer: LayerCircuit) -> set[int]:
    """The terms of the angles that change with the weights."""
    inputs = len(layer.input_params)
    draws = 0.1 + 0.3 * torch.rand(
        (2, inputs + len(layer.weight_params)), generator=torch.Generator().manual_seed(0)
    )
    draws[1, :inputs] = draws[0, :inputs]
    first, second = job.shared.evaluate(draws.double())
    # A term that is undefined at these draws is NaN, and so counts, unless a gate of inputs has it.
    changed = compress(job.shared.columns(), (first != second).tolist())
    weights = set(layer.weight_params)
    encoding = (
        form
        for gate, form in job.angles.items()
        if weights.isdisjoint(getattr(gate.angle, "parameters", ()))
    )
    return set(changed).difference(*encoding)


def _place(blocks: list[_TermBlock], term: int, string: int, factor: float, qubits: int) -> None:
    """Join the rotation to the latest block of its term, if the two can be brought together."""
    if term == ONE and all(block.commutes_with(string) for block in blocks):
        return  # it moves to the start, where it turns all generators alike
    at = next((at for at in reversed(range(len(blocks))) if blocks[at].term == term), None)
    if at is None or not blocks[at].commutes_with(string):
        blocks.append(block := _TermBlock(term))
    else:
        block, later = blocks[at], blocks[at + 1 :]
        moves_back = all(other.commutes_with(string) for other in later)
        if moves_back and string not in block.factors:
            pass
        elif all(other.commutes_with(own) for other in later for own in block.factors):
            blocks.append(blocks.pop(at))
        else:
            blocks.append(block := _TermBlock(term))
    block.factors[string] = block.factors.get(string, 0) + factor
    block.masks.append(swapped(string, qubits))


def _moved_past_fixed_gates(blocks: list[_TermBlock], qubits: int) -> Iterator[PauliSum | None]:
    """Each trainable block's generator G as F† G F, for the fixed F before it. None gives up."""
    fixed: list[tuple[int, float]] = []
    free: set[int] = set()  # a fixed rotation about one of these is in the group already
    work = 0
    for block in blocks:
        factors = {string: f for string, f in block.factors.items() if abs(f) > _ZERO}
        if block.term == ONE:
            if needed := [item for item in factors.items() if item[0] not in free]:
                fixed, free = fixed + needed, set()
            continue
        free.update(factors if len(factors) == 1 else ())
        total = reduced({s: _modular(f) * _hermitian(s, qubits) for s, f in factors.items()})
        for string, angle in reversed(fixed):
            if (work := work + len(total)) > _MOST_WORK:
                yield None
                return
            total = _turned(total, string, angle, qubits)
        yield total


def _turned(total: PauliSum, axis: int, angle: float, qubits: int) -> PauliSum:
    """A string P that anticommutes with the axis A becomes P · exp(2i · angle · A)."""
    mask, turned = swapped(axis, qubits), dict(total)
    cosine, i_sine = _on_circle(2 * angle)
    for string, value in total.items():
        if (string & mask).bit_count() & 1:
            sign = (-1) ** (string & axis << qubits).bit_count()
            gained = sign * value * i_sine * _hermitian(axis, qubits)
            turned[string] += value * (cosine - 1)
            turned[string ^ axis] = turned.get(string ^ axis, 0) + gained
    return reduced(turned)


def _hermitian(string: int, qubits: int) -> int:
    """The factor, 1 or i, that makes X^x · Z^z Hermitian."""
    return _I if (string & string >> qubits).bit_count() & 1 else 1


@lru_cache(maxsize=4096)
def _on_circle(angle: float) -> tuple[int, int]:
    """cos and i · sin modulo the prime. Beyond a fraction of a turn, the angle is a generic one."""
    parts = round(angle / math.tau * _PARTS)
    rest = angle - parts * math.tau / _PARTS
    sign = 0 if abs(rest) < _SAME_ANGLE else 1 if rest > 0 else -1
    generic = pow(31, sign * zlib.crc32(b"%.9f" % abs(rest)), PRIME)
    point = pow(_ROOT, parts, PRIME) * generic
    inverse, half = pow(point, -1, PRIME), pow(2, -1, PRIME)
    return (point + inverse) * half % PRIME, (point - inverse) * half % PRIME


@lru_cache(maxsize=4096)
def _modular(number: float) -> int:
    """The simple fraction that `number` is but for rounding, or else its first 36 bits."""
    fraction = Fraction(number).limit_denominator(10**4)
    if not math.isclose(fraction, number, rel_tol=_ZERO):
        mantissa, exponent = math.frexp(number)
        fraction = round(mantissa * 2**36) * Fraction(2) ** (exponent - 36)
    return fraction.numerator * pow(fraction.denominator, -1, PRIME)
