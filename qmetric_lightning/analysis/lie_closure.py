"""Counts the dimension of the Lie algebra that some sums of Pauli strings generate.

A string X^x · Z^z is one integer, with `z` above `x`. Coefficients are whole numbers modulo a
prime: with floats, rounding grows at each commutator until it passes for a new direction.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

PRIME = 15 * 2**27 + 1
PauliSum = dict[int, int]
"""The coefficient of each string."""

_WORK_PER_DIMENSION = 100


class Closure(NamedTuple):
    growth: list[int]
    """The dimension after each generator."""
    is_complete: bool


def close(generators: Sequence[PauliSum], qubits: int, limit: int) -> Closure:
    """Commute until nothing new comes, or until `limit` dimensions or their share of work."""
    is_plain = all(len(generator) == 1 for generator in generators)
    span: Any = _StringSpan(qubits) if is_plain else _SumSpan(qubits)
    found: list = []
    needed: list = []
    growth: list[int] = []
    for generator in [min(g) for g in generators] if is_plain else generators:
        # Nested commutators with the generators span the algebra, so no others are taken.
        if new := span.add(generator):
            needed.append(span.prepared(new))
            at, known = 0, len(found)
            found.append(new)
            while at < len(found):
                if len(found) == 4**qubits - 1:
                    return Closure([*growth, len(found)], True)
                if len(found) > limit or span.work > _WORK_PER_DIMENSION * limit:
                    return Closure([*growth, len(found)], False)
                # The earlier elements have met all generators but the new one.
                end, others = (known, needed[-1:]) if at < known else (len(found), needed)
                batch = found[at : min(at + span.batch, end)]
                found += span.new_commutators(batch, others)
                at += len(batch)
        growth.append(len(found))
    return Closure(growth, True)


def swapped(string: int, qubits: int) -> int:
    """Another string anticommutes with `string` if it shares an odd number of bits with this."""
    return string >> qubits | (string & (1 << qubits) - 1) << qubits


class _StringSpan:
    """The span of single strings, whose commutators are single strings."""

    batch = 256

    def __init__(self, qubits: int) -> None:
        self._qubits, self.work = qubits, 0
        self._known: set[int] = set()

    def prepared(self, string: int) -> tuple[int, int]:
        return string, swapped(string, self._qubits)

    def add(self, string: int) -> int | None:
        if string in self._known:
            return None
        self._known.add(string)
        return string

    def new_commutators(self, strings: list[int], others: list[tuple[int, int]]) -> set[int]:
        self.work += len(strings) * len(others) // 8
        new = {s ^ other for other, mask in others for s in strings if (s & mask).bit_count() & 1}
        new -= self._known
        self._known |= new
        return new


class _SumSpan:
    """The span of sums, in reduced echelon form: each row alone has its leading string."""

    batch = 1

    def __init__(self, qubits: int) -> None:
        self._qubits, self.work = qubits, 0
        self._rows: dict[int, PauliSum] = {}  # without the leading string, whose coefficient is 1

    def prepared(self, total: PauliSum) -> list[tuple[int, int, int, int]]:
        qubits = self._qubits
        return [(s, swapped(s, qubits), s << qubits, value) for s, value in total.items()]

    def add(self, total: PauliSum) -> PauliSum | None:
        """The part of `total` outside the span, which now holds it."""
        rest = dict(total)
        for string in total.keys() & self._rows.keys():
            self._subtract(rest, rest.pop(string), self._rows[string])
        if not (rest := reduced(rest)):
            return None
        leading = max(rest, key=int.bit_count)
        inverse = pow(rest[leading], -1, PRIME)
        row = {s: value * inverse % PRIME for s, value in rest.items() if s != leading}
        self.work += len(self._rows) // 8 + 4 * len(row)  # which also bounds the memory
        for key in [key for key, other in self._rows.items() if leading in other]:
            other = self._rows[key]
            self._subtract(other, other.pop(leading), row)
            self._rows[key] = reduced(other)
        self._rows[leading] = row
        return rest

    def new_commutators(self, totals: list[PauliSum], others: list) -> Iterator[PauliSum]:
        for total, other in product(totals, others):
            self.work += len(total) * len(other) // 2
            commutator: PauliSum = {}
            for string, mask, x_as_z, factor in other:
                for own, value in total.items():
                    if (own & mask).bit_count() & 1:
                        term = -value * factor if (own & x_as_z).bit_count() & 1 else value * factor
                        commutator[own ^ string] = commutator.get(own ^ string, 0) + term
            if new := self.add(reduced(commutator)):
                yield new

    def _subtract(self, total: PauliSum, factor: int, row: PauliSum) -> None:
        self.work += len(row) + 1
        for string, value in row.items():
            total[string] = total.get(string, 0) - factor * value


def reduced(total: PauliSum) -> PauliSum:
    """Modulo the prime, and without its zeros."""
    return {string: rest for string, value in total.items() if (rest := value % PRIME)}
