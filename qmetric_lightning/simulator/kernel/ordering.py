"""Reorders rotations that commute, so that a state grows late and is worked on in small blocks.

A rotation mixes entry i with entry i ^ x. So rotations whose masks x span k directions never mix
entries from different blocks of 2^k, and can all be applied to one block while it is in the cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

Masks = tuple[int, int]
"""The masks x and z of an axis."""

# Rotations move only within windows of this many, which keeps planning linear in the depth.
_WINDOW = 1024


class Span:
    """The masks that some `directions` make by xor."""

    def __init__(self, directions: Iterable[int] = ()) -> None:
        self.directions: list[int] = []
        self.echelon: dict[int, int] = {}
        """Masks with different highest bits, and the directions that make each."""
        for direction in directions:
            self.add(direction)

    def __len__(self) -> int:
        return len(self.directions)

    def __contains__(self, x: int) -> bool:
        return not self._reduce(x)[0]

    def _reduce(self, x: int) -> tuple[int, int]:
        used = 0
        for mask, own in self.echelon.items():
            if x ^ mask < x:
                x, used = x ^ mask, used ^ own
        return x, used

    def add(self, x: int, room: float = float("inf")) -> bool:
        """Include `x`, unless that takes more than `room` directions."""
        rest, used = self._reduce(x)
        if rest and len(self) >= room:
            return False
        if rest:
            self.echelon[rest] = used | 1 << len(self)
            self.directions.append(x)
        return True

    def masks(self, x: int, z: int) -> Masks:
        """An axis within the span, for an index that has one bit for each direction."""
        parities = (((z & own).bit_count() & 1) << at for at, own in enumerate(self.directions))
        return self._reduce(x)[1], sum(parities)


class _Backlog:
    """A window's axes that are still to be applied. Sets of them are the bits of an integer."""

    def __init__(self, axes: Sequence[Masks], start: int, commute: bool) -> None:
        self._axes, self._start = axes[start : start + _WINDOW], start
        self.left = 2 ** len(self._axes) - 1
        self._clashes = [0] * len(self._axes) if commute else _anticommuting(self._axes)

    def take(self, span: Span, room: int) -> list[int]:
        """Those that can come next, if `span` may grow to `room` directions."""
        taken, free = [], self.left
        while free:
            bit = free & -free
            at = bit.bit_length() - 1
            clashes, free = self._clashes[at], free ^ bit
            if not clashes & self.left & bit - 1 and span.add(self._axes[at][0], room):
                self.left ^= bit
                taken.append(self._start + at)
            else:
                free &= ~clashes
        return taken


def _anticommuting(axes: Sequence[Masks]) -> list[int]:
    having: list[dict[int, int]] = [defaultdict(int), defaultdict(int)]
    bits = [[list(_bits(mask)) for mask in axis] for axis in axes]
    for at, axis in enumerate(bits):
        for side, own in zip(having, axis, strict=True):
            for bit in own:
                side[bit] |= 1 << at
    clashes = [0] * len(axes)
    for at, axis in enumerate(bits):
        for side, own in zip(reversed(having), axis, strict=True):
            for bit in own:
                clashes[at] ^= side[bit]
    return clashes


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield mask & -mask
        mask &= mask - 1


def late_growth(axes: Sequence[Masks], span: Span) -> Iterator[tuple[int, int]]:
    """Each rotation's index and the size of `span`, which grows only when nothing else can run."""
    for start in range(0, len(axes), _WINDOW):
        backlog, room = _Backlog(axes, start, commute=False), len(span)
        while backlog.left:
            yield from ((at, len(span)) for at in backlog.take(span, room))
            room += 1


def sweeps(
    axes: Sequence[Masks], bits: int, block_bits: int, low_bits: int, commute: bool
) -> Iterator[tuple[list[int], Span]]:
    """Runs of axes on 2^bits entries, each with a span of blocks that includes the `low_bits`."""
    units = [1 << bit for bit in range(bits)]
    if bits <= block_bits:
        yield list(range(len(axes))), Span(units)
        return
    for start in range(0, len(axes) or 1, _WINDOW):
        backlog, is_first = _Backlog(axes, start, commute), True
        while backlog.left or is_first:
            span, is_first = Span(units[:low_bits]), False
            taken = backlog.take(span, block_bits)
            for unit in units:  # the lowest, so that a block lies in few pieces
                span.add(unit, block_bits)
            yield taken, Span(sorted(span.echelon))
