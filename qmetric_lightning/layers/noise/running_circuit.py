"""A layer's circuit as it runs: with its noise as channels, and with what precedes each reading."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, Operation, Parameter
from qiskit.circuit.library import HGate, SdgGate

from qmetric_lightning.layers.noise.placed_gates import (
    PlacedGate,
    assemble,
    has_parameters,
    moved,
)
from qmetric_lightning.simulator import is_gate
from qmetric_lightning.simulator.circuit.channel import Channel
from qmetric_lightning.simulator.circuit.gates import is_encoding
from qmetric_lightning.simulator.circuit.instructions import walk

Bases = Mapping[int, str]
"""The letter X, Y or Z in which each of some qubits is measured."""

TURNS: dict[str, list[Instruction]] = {"X": [HGate()], "Y": [SdgGate(), HGate()], "Z": []}
"""The gates after which Z reads what the letter did before."""

# Those whose derivative is half the difference of two runs. Others are opened into these.
_SHIFTABLE = {"rx", "ry", "rz", "p", "rxx", "ryy", "rzz", "rzx"}


@dataclass(frozen=True)
class RunningCircuit:
    """Its keys are the qubits of the user's circuit.

    Args:
        circuit: The gates and channels.
        places: Where each qubit is in `circuit` at the end.
        turns: By qubit and letter, the gates and channels that replace `TURNS`.
        misreadings: The channels that stand for each qubit's measurement.
    """

    circuit: QuantumCircuit
    places: Mapping[int, int]
    turns: Mapping[tuple[int, str], Sequence[Instruction]] = field(default_factory=dict)
    misreadings: Mapping[int, Sequence[Channel]] = field(default_factory=dict)

    @classmethod
    def ideal(cls, circuit: QuantumCircuit) -> "RunningCircuit":
        return cls(circuit, {qubit: qubit for qubit in range(circuit.num_qubits)})

    @property
    def has_noise(self) -> bool:
        steps = [step for each in self.turns.values() for step in each]
        in_turns = any(isinstance(step, Channel) for step in steps)
        return in_turns or any(self.misreadings.values()) or "channel" in self.circuit.count_ops()

    def measured(self, bases: Bases) -> QuantumCircuit:
        """The circuit after which Z on each qubit's place gives its measurement."""
        steps = [
            (step, [self.places[qubit]])
            for qubit, letter in bases.items()
            for step in (
                *self.turns.get((qubit, letter), TURNS[letter]),
                *self.misreadings.get(qubit, ()),
            )
        ]
        circuit = self.circuit.copy()
        if steps and circuit.num_clbits:
            circuit.remove_final_measurements()
        for step, qubits in steps:
            circuit.append(step, qubits, copy=False)
        return circuit

    def scaled(self, gates: float, readout: float) -> "RunningCircuit":
        """With the gates' errors, and the measurements', so many times as strong."""

        def scale(steps: Iterable[Any], times: float) -> list[Any]:
            return [each.scaled(times) if isinstance(each, Channel) else each for each in steps]

        old = list(_opened(self.circuit))
        new = zip(scale((gate.operation for gate in old), gates), old, strict=True)
        return RunningCircuit(
            assemble(
                (gate._replace(operation=step) for step, gate in new), self.circuit.num_qubits
            ),
            self.places,
            {key: scale(steps, gates) for key, steps in self.turns.items()},
            {key: scale(steps, readout) for key, steps in self.misreadings.items()},
        )

    def with_free_angles(self) -> tuple["RunningCircuit", dict[Parameter, Any]]:
        """With a new parameter for each angle that parameter shift moves; and those angles."""
        angles: dict[Parameter, Any] = {}

        def freed(gates: Iterable[PlacedGate]) -> Iterator[PlacedGate]:
            for gate in gates:
                step = gate.operation
                if is_encoding(step) or not has_parameters(step):
                    yield gate
                elif step.name in _SHIFTABLE:
                    angles[free := Parameter(f"shifted angle {len(angles)}")] = step.params[0]
                    yield gate._replace(operation=step.base_class(free))
                else:
                    yield from moved(freed(_opened(_in_rotations(step))), gate.qubits)

        circuit = assemble(freed(_opened(self.circuit)), self.circuit.num_qubits)
        return replace(self, circuit=circuit), angles


def _in_rotations(gate: Instruction) -> QuantumCircuit:
    if gate.name != "u":
        return gate.definition
    (theta, phi, lam), circuit = gate.params, QuantumCircuit(1)
    circuit.rz(lam, 0)
    circuit.ry(theta, 0)
    circuit.rz(phi, 0)
    return circuit


def _opened(circuit: QuantumCircuit) -> Iterator[PlacedGate]:
    def is_whole(step: Operation) -> bool:
        return isinstance(step, Channel) or is_encoding(step)

    for item, qubits in walk(circuit, is_whole):
        if qubits and is_gate(item):
            yield PlacedGate(item.operation, qubits, item.name)
