"""One remedy for all quantum layers at once: those that the same code made share its faults."""

from dataclasses import replace

from qmetric_lightning.experiments.remedies.anatomy import Anatomy
from qmetric_lightning.experiments.remedies.change import Change

_LATER = 2


def across_layers(anatomy: Anatomy, changes: list[Change]) -> list[Change]:
    """These changes and, after those that every layer has, their union.

    If the layers look alike, the union is tried before its parts.
    """
    labels = {call.name: call.label for call in anatomy.quantum}
    if len(labels) < 2:
        return changes
    shapes = {
        (call.given.shape, call.returned.shape, sum(p.numel() for p in call.module.parameters()))
        for call in anatomy.quantum
    }
    are_alike, result = len(shapes) == 1, []
    groups: dict[str, list[Change]] = {}
    for change in changes:
        if change.layer in labels and labels[change.layer] in change.action:
            action = change.action.replace(labels[change.layer], "each quantum layer")
            groups.setdefault(action, []).append(change)
    groups = {action: group for action, group in groups.items() if len(group) == len(labels)}
    unions = {group[-1]: _union(action, group) for action, group in groups.items()}
    parts = {change for group in groups.values() for change in group}
    for change in changes:
        result.append(_later(change) if are_alike and change in parts else change)
        if union := unions.get(change):
            result.append(union if are_alike else _later(union))
    return result


def _union(action: str, group: list[Change]) -> Change:
    return replace(
        group[0],
        action=action,
        edits=[edit for change in group for edit in change.edits],
        slots=[slot for change in group for slot in change.slots],
        sign=group[0].sign if all(change.sign for change in group) else None,
        layer=None,
    )


def _later(change: Change) -> Change:
    return replace(change, size=change.size + _LATER)
