"""Cuts a circuit's text drawing between its gates, so that a page can fold it to any width."""

import re
from itertools import pairwise

# A qubit's line begins with its name, and a gate on it is a box from ┤ to ├.
_QUBIT_LINE = re.compile(r"[^│┌└├]*:.*?[─┤]")
_BOX = re.compile(r"┤([^├]*)")
_SHORTEST = 8


def pieces_of(drawing: str) -> list[str]:
    """Blocks of lines which, set side by side, are the drawing.

    >>> pieces_of("q: ─┤ Rx(a) ├─┤ H ├─")
    ['q: ─┤ Rx(a) ├', '─┤ H ├─']
    """
    lines = drawing.splitlines()
    width = max(map(len, lines), default=0)
    lines = [line.ljust(width) for line in lines]
    boxes = (box for line in lines if _QUBIT_LINE.match(line) for box in _BOX.finditer(line))
    inside = {place for box in boxes for place in range(box.start(1), box.end(1) + 1)}
    cuts = [0]
    for place, column in enumerate(zip(*lines, strict=True)):
        is_gap = place not in inside and set(column) <= set(" ─═┌┤└├")
        if is_gap and place - cuts[-1] >= _SHORTEST:
            cuts.append(place)
    return ["\n".join(line[a:b] for line in lines) for a, b in pairwise([*cuts, width])]
