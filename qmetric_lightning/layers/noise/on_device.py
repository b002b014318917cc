"""Puts a circuit under a noise model or a backend's calibration. Importing this loads Aer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import pi
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Measure
from qiskit.circuit.library import IGate, RZGate, SXGate

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.noise.gate_noise import GateNoise
from qmetric_lightning.layers.noise.model_channels import ModelChannels
from qmetric_lightning.layers.noise.noisy_circuit import Translation
from qmetric_lightning.layers.noise.placed_gates import (
    PlacedGate,
    assemble,
    encodes_amplitudes,
    moved,
    unroll,
    working_qubits,
)
from qmetric_lightning.layers.noise.routing import STANDARD_GATES
from qmetric_lightning.layers.noise.running_circuit import TURNS, RunningCircuit
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.simulator import is_barrier, is_reset
from qmetric_lightning.simulator.circuit.channel import Channel
from qmetric_lightning.simulator.circuit.gates import is_encoding

_NATIVE_TURNS = {"X": [RZGate(pi / 2), SXGate()], "Y": [SXGate()], "Z": []}
_GATES_DIFFER = (
    "An amplitude encoding has other gates for each row, so one circuit cannot hold their errors "
    "or their routing. Encode the inputs in angles, or train under noise that spares those gates."
)


class OnDevice:
    """A circuit, translated and routed once for all values of its parameters.

    Args:
        circuit: The user's.
        under: Its noise, whose source is a model or a backend.
        read: The qubits that are measured.
    """

    def __init__(self, circuit: QuantumCircuit, under: OutputNoise, read: Iterable[int]) -> None:
        noise = GateNoise(under.source, is_own=under.runs_as_written)
        translated = Translation(circuit, noise).unbound
        if translated is None:
            raise UnsupportedCircuitError(_GATES_DIFFER)
        self._circuit, self._noise, self._measures = circuit, noise, under.measures
        self.gates, self.is_routed = translated.gates, translated.is_routed
        self._moves = translated.moves
        self.places = {qubit: translated.place(qubit) for qubit in read}

    @cached_property
    def running(self) -> RunningCircuit:
        # A reset can only come first, where it does nothing but bring its errors.
        circuit, gates = self._circuit, self.gates
        resets = [circuit.find_bit(each.qubits[0]).index for each in circuit.data if is_reset(each)]
        if not self.is_routed:
            gates = [*(PlacedGate(IGate(), (qubit,), "reset") for qubit in resets), *gates]
        return self._running(gates, self._channels(gates))

    @cached_property
    def unrouted_gates(self) -> list[PlacedGate]:
        """The gates if the same qubits were all coupled to each other."""
        if not self.is_routed:
            return self.gates
        names = {gate.noise_name for gate in self.gates}.union(self._noise.basis)
        basis = sorted(names & STANDARD_GATES.keys())
        plain = assemble(unroll(self._circuit), self._circuit.num_qubits)
        free = transpile(plain, basis_gates=basis, seed_transpiler=0)
        ends = free.layout.final_index_layout() if free.layout else range(free.num_qubits)
        places = {end: self._moves[qubit] for qubit, end in enumerate(ends) if qubit in self._moves}
        return list(moved((gate for gate in unroll(free) if gate.qubits[0] in places), places))

    def unrouted(self) -> RunningCircuit:
        """`unrouted_gates`, where each pair of qubits has the mean error of the routed gates."""
        singles = [gate for gate in self.unrouted_gates if len(gate.qubits) == 1]
        channels = self._channels(self.gates + singles)
        pairs = [gate for gate in self.gates if len(gate.qubits) == 2]
        errors = [error.operation for gate in pairs for error in channels.after(gate)]
        transfers = [error.transfer for error in errors if error.num_qubits == 2]
        mean = Channel(np.mean(transfers or [np.eye(16)], axis=0))
        return self._running(self.unrouted_gates, channels, mean)

    def seconds(self) -> float | None:
        """How long one shot's gates and measurements take, if a backend tells."""
        if self._noise.backend is None:
            return None
        target, busy = self._noise.backend.target, defaultdict[int, float](float)
        for _, qubits, name in (*self.gates, *self._measurements()):
            properties = target[name].get(qubits) if name in target else None
            end = max(busy[qubit] for qubit in qubits) + (getattr(properties, "duration", 0) or 0)
            busy.update(dict.fromkeys(qubits, end))
        return max(busy.values(), default=0) or None

    def _measurements(self) -> list[PlacedGate]:
        return [PlacedGate(Measure(), (place,), "measure") for place in self.places.values()]

    def _turn(self, qubit: int, letter: str) -> list[PlacedGate]:
        is_native = "sx" in self._noise.basis and "h" not in self._noise.basis
        steps = (_NATIVE_TURNS if is_native else TURNS)[letter]
        return [PlacedGate(step, (self.places[qubit],), step.name) for step in steps]

    def _channels(self, gates: Sequence[PlacedGate]) -> ModelChannels:
        turns = [gate for qubit in self.places for gate in self._turn(qubit, "X")]
        return ModelChannels(self._noise.model([*gates, *turns, *self._measurements()]))

    def _running(
        self, gates: Sequence[PlacedGate], channels: ModelChannels, on_pairs: Channel | None = None
    ) -> RunningCircuit:
        used = sorted(
            {qubit for gate in gates for qubit in gate.qubits}.union(self.places.values())
        )
        index = {place: at for at, place in enumerate(used)}
        circuit = assemble(moved(with_errors(gates, channels, on_pairs), index), len(used))
        places = {qubit: index[place] for qubit, place in self.places.items()}
        if not self._measures:
            return RunningCircuit(circuit, places)
        turns = {
            (qubit, letter): [g.operation for g in with_errors(self._turn(qubit, letter), channels)]
            for qubit in places
            for letter in "XY"
        }
        misreadings = {
            qubit: [error.operation for error in channels.after(gate)]
            + list(filter(None, [channels.misreading(*gate.qubits)]))
            for qubit, gate in zip(places, self._measurements(), strict=True)
        }
        return RunningCircuit(circuit, places, turns, misreadings)


def on_device(circuit: QuantumCircuit, under: OutputNoise, read: Iterable[int]) -> RunningCircuit:
    """As `OnDevice.running`, and also after an amplitude encoding whose gates get no error."""
    if not encodes_amplitudes(circuit):
        return OnDevice(circuit, under, read).running
    first, rest, touched = QuantumCircuit(circuit.qubits), circuit.copy_empty_like(), set[Any]()
    for item in circuit.data:
        is_first = is_encoding(item.operation) and touched.isdisjoint(item.qubits)
        (first if is_first else rest).append(item)
        touched.update(() if is_barrier(item) else item.qubits)
    encodings = list(unroll(first, is_encoding))
    device = OnDevice(rest, under, {*read, *working_qubits(encodings)})
    usual_row = first.assign_parameters(1 + np.arange(first.num_parameters) ** 0.5)
    preparation = OnDevice(assemble(unroll(usual_row), first.num_qubits), under, ())
    if device.is_routed or preparation.is_routed or preparation.running.has_noise:
        raise UnsupportedCircuitError(_GATES_DIFFER)
    running = device.running
    start = assemble(moved(encodings, dict(running.places)), running.circuit.num_qubits)
    return replace(running, circuit=start.compose(running.circuit))


def with_errors(
    gates: Iterable[PlacedGate], channels: ModelChannels, on_pairs: Channel | None = None
) -> Iterator[PlacedGate]:
    """Each gate, and then its channels. `on_pairs` replaces those of all two-qubit gates."""
    for gate in gates:
        if gate.noise_name != "delay":
            yield gate
        if on_pairs and len(gate.qubits) == 2:
            yield gate._replace(operation=on_pairs)
        else:
            yield from channels.after(gate)
