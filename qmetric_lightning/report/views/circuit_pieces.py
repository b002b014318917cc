"""Cuts a circuit's text drawing between its gates, so that a page can fold it to any width."""

import re
from itertools import pairwise

_WIRE_NAME = re.compile(r"(?=.*[─═]).*?: (?:\d+/)?")
# Between the wires, a cut must separate nothing that is joined.
_ENDS, _BEGINS = " ┐┘┤│║░╖╜", " ┌└├│║░╓╙"
_SHORTEST = 8


def pieces_of(drawing: str) -> list[str]:
    """Blocks of lines which, set side by side, are the drawing. The first has the wires' names."""
    lines = drawing.splitlines()
    names = [_WIRE_NAME.match(line) for line in lines]
    margin = max((name.end() for name in names if name), default=0)
    # A line such as "global phase: π" moves to the right, or it would be repeated with the names.
    lines = [
        line if name or line[:margin].isspace() else " " * margin + line
        for line, name in zip(lines, names, strict=True)
    ]
    width = max(map(len, lines), default=0)
    lines = [line.ljust(width) for line in lines]
    gaps = [line for line, name in zip(lines, names, strict=True) if not name]
    cuts = [0, margin]
    for place in range(margin + 1, width):
        is_free = all(line[place - 1] in _ENDS and line[place] in _BEGINS for line in gaps)
        if is_free and place - cuts[-1] >= _SHORTEST:
            cuts.append(place)
    return ["\n".join(line[a:b] for line in lines) for a, b in pairwise([*cuts, width])]
