"""Drops the gates that cannot change what is read at the end of a circuit."""

from collections.abc import Iterable, Sequence

from qmetric_lightning.simulator.circuit.gates import Flip, Lowered, Phase

# What the observable, carried back through the gates so far, does on a qubit.
_NOTHING, _DIAGONAL, _ANYTHING = range(3)


def light_cone(
    gates: Sequence[Lowered], diagonal: Iterable[int], off_diagonal: Iterable[int] = ()
) -> list[Lowered]:
    """The gates that matter to an observable with Z on `diagonal` and X or Y on `off_diagonal`."""
    reach = dict.fromkeys(diagonal, _DIAGONAL) | dict.fromkeys(off_diagonal, _ANYTHING)
    kept = []
    for gate in reversed(gates):
        after = [reach.get(qubit, _NOTHING) for qubit in gate.qubits]
        if any(after) and (before := _carry_back(gate, after)) is not None:
            reach.update(zip(gate.qubits, before, strict=True))
            kept.append(gate)
    return kept[::-1]


def _carry_back(gate: Lowered, after: list[int]) -> list[int] | None:
    """The observable's reach before `gate`, or None if the two commute."""
    if isinstance(gate, Phase):
        return [max(reach, _DIAGONAL) for reach in after] if _ANYTHING in after else None
    if not isinstance(gate, Flip):
        return [_ANYTHING] * len(after)
    if gate.name != "cx":
        return after[::-1]
    control, target = after
    if target == _NOTHING and control == _DIAGONAL:
        return None
    return [max(control, _DIAGONAL), max(after)]
