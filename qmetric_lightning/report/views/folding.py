"""Folds a circuit's text drawing to a width, between gates."""

import re

_LABEL = re.compile(r".*?: (?:\d+/)?")
# Between the wires, a cut must separate nothing that is joined.
_ENDS, _BEGINS = " ┐┘┤│║░╖╜", " ┌└├│║░╓╙"


def fold_drawing(drawing: str, width: int) -> str:
    """The drawing in parts of at most `width` columns, each with the wires' names.

    A gate that is wider than that stays whole.
    """
    lines = drawing.splitlines()
    length = max(map(len, lines), default=0)
    lines = [line.ljust(length) for line in lines]
    labels = [_LABEL.match(line) if re.search("[─═]", line) else None for line in lines]
    margin = max((label.end() for label in labels if label), default=0)
    if length <= width or not margin:
        return drawing
    gaps = [line for line, label in zip(lines, labels, strict=True) if not label]
    cuts = [
        column
        for column in range(margin + 1, length)
        if all(line[column - 1] in _ENDS and line[column] in _BEGINS for line in gaps)
    ]
    ends, room = [margin], width - margin - 2
    for cut, following in zip(cuts, [*cuts[1:], length], strict=False):
        if following - ends[-1] > room:
            ends.append(cut)
    parts = []
    for start, end in zip(ends, [*ends[1:], length], strict=True):
        rows = []
        for line, label in zip(lines, labels, strict=True):
            before = "" if start == margin else "«" if label else " "
            name = line[:margin] if label or start == margin else " " * margin
            after = "»" if label and end < length else ""
            rows.append(f"{name}{before}{line[start:end]}{after}".rstrip())
        parts.append("\n".join(rows))
    return "\n\n".join(parts)
