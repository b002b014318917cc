"""Groups gates into steps that each cost a pass or two over the state.

Two kinds of step alternate. A *run* holds flips and diagonal gates on any qubits, and becomes one
reordering and one multiplication. A *round* holds groups of gates on a few qubits each, and each
group becomes one dense matrix. Many gates could go either way, so a few strategies are tried and
the cheapest plan wins.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil

from qmetric_lightning.simulator.circuit.gates import BasisChange, Flip, Gate, Phase

_FIXED_COST = 300.0


@dataclass
class GateGroup:
    """Gates that together act on a few qubits."""

    qubits: set[int]
    gates: list[Gate] = field(default_factory=list)


@dataclass
class PlanStep:
    """A run and then a round; either may be empty."""

    run: list[Gate]
    round: list[GateGroup]


@dataclass(frozen=True)
class _Strategy:
    block_qubits: int
    rounds_take: int
    """The widest flip or diagonal gate that a round takes if it has room."""
    rounds_need: int
    """The widest one that is left to a round even though a run could take it."""


def schedule(gates: Sequence[Gate], num_qubits: int) -> list[PlanStep]:
    """The cheapest plan found for gates on qubits `0..num_qubits - 1`."""
    sizes = [4] if num_qubits <= 4 else [4, 5]
    strategies = [
        _Strategy(size, takes, needs)
        for size in sizes
        for takes, needs in ((1, 1), (size, 1), (size, size))
    ]
    plans = (_plan(list(gates), num_qubits, strategy) for strategy in strategies)
    return min(plans, key=lambda plan: step_cost(plan, num_qubits, rows=32))


def least_step_cost(gates: Sequence[Gate], num_qubits: int, rows: int) -> float:
    """What hardly any plan beats. On many qubits a block holds only a few rotations."""
    changes = sum(isinstance(gate, BasisChange) for gate in gates) if num_qubits > 5 else 0
    return _FIXED_COST + changes * (1 + _one_pass(num_qubits, rows) / 5)


def _one_pass(num_qubits: int, rows: int) -> float:
    return 2 ** min(num_qubits, 30) * 0.02 * rows / 32


def layer_times(gates: Sequence[Gate]) -> list[int]:
    """Each gate's earliest layer: an odd one if it has an angle, else an even one."""
    reached: dict[int, int] = defaultdict(int)
    times = []
    for gate in gates:
        time = max(reached[qubit] for qubit in gate.qubits)
        time += (time + _has_angle(gate)) % 2
        reached.update(dict.fromkeys(gate.qubits, time))
        times.append(time)
    return times


def _has_angle(gate: Gate) -> bool:
    return isinstance(gate, Phase) and gate.angle is not None


def _suits_round(gate: Gate, widest: int) -> bool:
    if isinstance(gate, Phase) and gate.per_row:
        return False
    return len(gate.qubits) <= widest or not isinstance(gate, Phase | Flip)


def _plan(waiting: list[Gate], num_qubits: int, strategy: _Strategy) -> list[PlanStep]:
    steps = []
    while waiting:
        run = _next_run(waiting, num_qubits, strategy)
        waiting = _without(waiting, run)
        groups = _next_round(waiting, num_qubits, strategy)
        waiting = _without(waiting, [gate for group in groups for gate in group.gates])
        steps.append(PlanStep(run, _pack(groups, strategy.block_qubits)))
    return steps


def _without(gates: list[Gate], taken: list[Gate]) -> list[Gate]:
    """`gates` less `taken`, without visiting the long tail after the last one taken."""
    left, kept, at = set(taken), [], 0
    while left:
        if gates[at] in left:
            left.remove(gates[at])
        else:
            kept.append(gates[at])
        at += 1
    return kept + gates[at:]


def _next_run(waiting: list[Gate], num_qubits: int, strategy: _Strategy) -> list[Gate]:
    ready: list[Gate] = []
    blocked: set[int] = set()
    for gate in waiting:
        if isinstance(gate, Phase | Flip) and blocked.isdisjoint(gate.qubits):
            ready.append(gate)
        else:
            blocked.update(gate.qubits)
            if len(blocked) == num_qubits:
                break
    # The next round takes the trailing gates that suit it at no cost.
    run: list[Gate] = []
    followed: set[int] = set()
    for gate in reversed(ready):
        if followed.intersection(gate.qubits) or not _suits_round(gate, strategy.rounds_need):
            run.append(gate)
            followed.update(gate.qubits)
    return run[::-1]


def _next_round(waiting: list[Gate], num_qubits: int, strategy: _Strategy) -> list[GateGroup]:
    group_of: dict[int, GateGroup] = {}
    blocker: dict[int, Gate] = {}
    for gate in waiting:
        groups = {id(group_of[q]): group_of[q] for q in gate.qubits if q in group_of}.values()
        qubits = set(gate.qubits).union(*(group.qubits for group in groups))
        # A unitary wider than a block is a block by itself.
        fits = len(qubits) <= strategy.block_qubits or not groups
        is_ready = blocker.keys().isdisjoint(gate.qubits)
        if is_ready and fits and _suits_round(gate, strategy.rounds_take):
            if len(groups) == 1:
                (merged,) = groups
                merged.qubits = qubits
            else:
                merged = GateGroup(qubits, [held for group in groups for held in group.gates])
            merged.gates.append(gate)
            group_of.update(dict.fromkeys(qubits, merged))
        else:
            blocker = dict.fromkeys(gate.qubits, gate) | blocker
            if len(blocker) == num_qubits:
                break

    def joins_a_later_group(qubit: int) -> bool:
        gate = blocker.get(qubit)
        fits = gate is not None and len(gate.qubits) <= strategy.block_qubits
        return gate is not None and fits and _suits_round(gate, strategy.rounds_need)

    found = list({id(group): group for group in group_of.values()}.values())
    urgent = [g for g in found if len(g.qubits) > 1 or not joins_a_later_group(min(g.qubits))]
    return urgent or found


def _pack(groups: list[GateGroup], block_qubits: int) -> list[GateGroup]:
    """Merge small groups into as few blocks as will hold them, of about equal size."""
    total = sum(len(group.qubits) for group in groups)
    blocks: list[GateGroup] = []
    room = 0
    for group in sorted(groups, key=lambda group: min(group.qubits)):
        if len(group.qubits) > room:
            blocks.append(GateGroup(set()))
            room = ceil(total / ceil(total / block_qubits))
        blocks[-1].qubits |= group.qubits
        blocks[-1].gates += group.gates
        room -= len(group.qubits)
        total -= len(group.qubits)
    return blocks


def step_cost(plan: list[PlanStep], num_qubits: int, rows: int) -> float:
    """Roughly the microseconds of a training step, from timings of each kind of pass."""
    one_pass, cost = _one_pass(num_qubits, rows), _FIXED_COST
    depths: dict[int, list[int]] = defaultdict(list)
    for step in plan:
        if any(isinstance(gate, Flip) for gate in step.run):
            cost += 8 + one_pass
        phases = [gate for gate in step.run if isinstance(gate, Phase)]
        if any(not gate.per_row for gate in phases):
            has_weights = any(_has_angle(gate) and not gate.per_row for gate in phases)
            cost += 60 + 3 * one_pass if has_weights else 8 + one_pass
        if any(gate.per_row for gate in phases):
            cost += 60 + 6 * one_pass
        if any(max(g.qubits) - min(g.qubits) >= len(g.qubits) for g in step.round):
            cost += 8 + one_pass
        for group in step.round:
            size = len(group.qubits)
            cost += 20 + one_pass * max(3, 2**size / 3)
            depths[size].append((max(layer_times(group.gates)) + 1) // 2)
    for size, of_size in depths.items():
        varying = [depth for depth in of_size if depth]
        if varying:
            cost += 40 + max(varying) * (8 + len(varying) * 8**size / 1200)
    return cost
