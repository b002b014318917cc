"""The generators of a circuit's trainable gates, with its fixed gates moved to the end."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import PauliEvolutionGate

from qmetric_lightning.analysis.lie_closure import PRIME, PauliSum, reduced, swapped
from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.simulator import flatten
from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.gates import lower
from qmetric_lightning.simulator.circuit.instructions import walk
from qmetric_lightning.simulator.circuit.job import Measurand, SimulationJob
from qmetric_lightning.simulator.circuit.rotations import as_rotations

# Modulo the prime, this number stands for exp(2πi / _PARTS).
_PARTS = 960
_ROOT = pow(31, (PRIME - 1) // _PARTS, PRIME)
_I = pow(_ROOT, _PARTS // 4, PRIME)
# And this one for exp(i / _STEPS_A_RADIAN), a step that divides four decimals and their eighths.
_GENERIC, _STEPS_A_RADIAN = 31, 240_000
_SHIFTS = np.arange(-2 * _PARTS, 2 * _PARTS + 1)
_BASIS = ["rx", "ry", "rz", "p", "u", "h", "s", "sdg", "sx", "x", "cx", "cz", "swap"]
_ZERO = 1e-12
_SAME_ANGLE = 1e-6  # as π/2 is in single precision, or written out in a file
_SAME_DECIMAL = 1e-13
_MOST_WORK = 2**22


class Generators(NamedTuple):
    sums: list[PauliSum]
    qubits: int
    """Those that a gate acts on."""
    is_complete: bool
    """False if the fixed gates spread the later generators over too many strings."""
    faithful: int
    """How many of the first sums keep all their relations. The others may span too much."""
    reuploads: bool
    """Whether inputs enter after a trainable gate."""


@dataclass(eq=False)
class _TermBlock:
    """Commuting rotations by one term of the angles: a weight, or `ONE` for a fixed one."""

    term: int
    factors: dict[int, float] = field(default_factory=dict)
    masks: list[int] = field(default_factory=list)
    is_forced: bool = True
    """False if it was taken for a new layer, and could as well have joined the one before."""

    def commutes_with(self, string: int) -> bool:
        return not any((string & mask).bit_count() & 1 for mask in self.masks)


def trainable_generators(layer: LayerCircuit) -> Generators:
    """Gates that share a weight and commute have one generator. Encoding gates are left out."""
    splits_evolution = False
    try:
        job = _job(layer, layer.circuit)
        rotations = as_rotations(job).rotations
    except UnsupportedCircuitError:  # a unitary matrix has no rotations as it is
        job = _job(layer, transpile(flatten(layer.circuit), None, _BASIS, optimization_level=0))
        rotations = as_rotations(job).rotations
        whole = walk(layer.circuit, lambda gate: isinstance(gate, PauliEvolutionGate))
        splits_evolution = any(isinstance(item.operation, PauliEvolutionGate) for item, _ in whole)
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
    found = list(_moved_past_fixed_gates(blocks, qubits))
    sums, flags = [total for total, _ in found if total], [flag for total, flag in found if total]
    faithful = 0 if splits_evolution else [*flags, False].index(False)
    is_complete = all(total is not None for total, _ in found)
    return Generators(sums, qubits, is_complete, faithful, reuploads)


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
    """Join the rotation to a block of its term, if the two can be brought together."""
    if term == ONE:
        # Each stays alone, since a block of them would tie up the gates on unrelated qubits.
        for block in reversed(blocks):
            if block.term == ONE and string in block.factors:
                break
            if not block.commutes_with(string):
                blocks.append(block := _TermBlock(term))
                break
        else:
            return  # it moves to the start, where it turns all generators alike
    else:
        block = _block_to_join(blocks, term, string)
    block.factors[string] = block.factors.get(string, 0) + factor
    block.masks.append(swapped(string, qubits))


def _block_to_join(blocks: list[_TermBlock], term: int, string: int) -> _TermBlock:
    """The earliest that the string can reach, so that the order of unrelated gates is no matter.

    The blocks that must follow it move with it to the end. If there is none, it is a new one.
    """
    moved = [_TermBlock(term)]
    for at in [at for at in reversed(range(len(blocks))) if blocks[at].term == term]:
        tied = [blocks[at]]
        for other in blocks[at + 1 :] if tied[0].commutes_with(string) else ():
            if not all(block.commutes_with(own) for block in tied for own in other.factors):
                tied.append(other)
                if not other.commutes_with(string):
                    break
        if not tied[-1].commutes_with(string):
            break
        if string in tied[0].factors and (len(tied) > 1 or moved[0].factors):
            moved[0].is_forced = False
            break
        moved = tied
    blocks[:] = [block for block in blocks if block not in moved] + moved
    return moved[0]


def _moved_past_fixed_gates(
    blocks: list[_TermBlock], qubits: int
) -> Iterator[tuple[PauliSum | None, bool]]:
    """Each trainable block's generator G as F† G F, for the fixed F before it. None gives up.

    With each comes whether it keeps all its relations to the others.
    """
    fixed: list[tuple[int, float]] = []
    free: set[int] = set()  # a fixed rotation about one of these is in the group already
    work = 0
    for block in blocks:
        factors = {string: f for string, f in block.factors.items() if abs(f) > _ZERO}
        if block.term == ONE:
            if not factors.keys() <= free:
                fixed += factors.items()
                free = set(filter(block.commutes_with, free))
            continue
        free.update(factors if len(factors) == 1 else ())
        # Only the factors' ratios matter, and those of π and 3π are simple.
        scale = next((f for f in factors.values() if not _modular(f)[1]), 1)
        ratios = {string: _modular(f / scale) for string, f in factors.items()}
        total = reduced({s: ratio * _hermitian(s, qubits) for s, (ratio, _) in ratios.items()})
        is_faithful = block.is_forced and all(is_simple for _, is_simple in ratios.values())
        for string, angle in reversed(fixed):
            if (work := work + len(total)) > _MOST_WORK:
                yield None, False
                return
            total, before = _turned(total, string, angle, qubits), total
            is_faithful &= _on_circle(2 * angle)[2] or total == before
        yield total, is_faithful


def _turned(total: PauliSum, axis: int, angle: float, qubits: int) -> PauliSum:
    """A string P that anticommutes with the axis A becomes P · exp(2i · angle · A)."""
    mask, turned = swapped(axis, qubits), dict(total)
    cosine, i_sine, _ = _on_circle(2 * angle)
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
def _on_circle(angle: float) -> tuple[int, int, bool]:
    """cos and i · sin modulo the prime, and whether they keep all relations to other angles.

    They do for a fraction of a turn plus a short decimal, since exp(i) is transcendental.
    """
    parts = round(angle / math.tau * _PARTS)
    rest = angle - parts * math.tau / _PARTS
    steps = (rest + _SHIFTS * (math.tau / _PARTS)) * _STEPS_A_RADIAN
    errors = abs(steps - steps.round()) / _STEPS_A_RADIAN
    power, is_faithful = 0, True
    if errors[at := errors.argmin()] < _SAME_DECIMAL:
        parts, power = parts - int(_SHIFTS[at]), round(steps[at])
    elif abs(rest) >= _SAME_ANGLE:
        power, is_faithful = (1 if rest > 0 else -1) * zlib.crc32(b"%.9f" % abs(rest)), False
    point = pow(_ROOT, parts, PRIME) * pow(_GENERIC, power, PRIME)
    inverse, half = pow(point, -1, PRIME), pow(2, -1, PRIME)
    return (point + inverse) * half % PRIME, (point - inverse) * half % PRIME, is_faithful


@lru_cache(maxsize=4096)
def _modular(number: float) -> tuple[int, bool]:
    """The simple fraction that `number` is but for rounding, and True; or its first 36 bits."""
    fraction = Fraction(number).limit_denominator(10**4)
    if not (is_simple := math.isclose(fraction, number, rel_tol=_ZERO)):
        mantissa, exponent = math.frexp(number)
        fraction = round(mantissa * 2**36) * Fraction(2) ** (exponent - 36)
    return fraction.numerator * pow(fraction.denominator, -1, PRIME), is_simple
