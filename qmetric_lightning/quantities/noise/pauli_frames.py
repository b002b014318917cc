"""Trajectories under Pauli noise, each at the price of one row of the ideal circuit.

A Pauli error passes through a Clifford gate as another Pauli string, and through a rotation
unchanged, at most reversing it. So a trajectory is the ideal circuit with some angles negated,
followed by one Pauli string: its *frame*.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from qiskit.circuit import Parameter
from qiskit_aer.noise import NoiseModel
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.noise.model_channels import ModelChannels
from qmetric_lightning.layers.noise.noisy_circuit import NoisyCircuit
from qmetric_lightning.layers.noise.on_device import with_errors
from qmetric_lightning.layers.noise.placed_gates import PlacedGate, assemble, moved
from qmetric_lightning.layers.noise.routing import STANDARD_GATES
from qmetric_lightning.simulator import compile_states
from qmetric_lightning.simulator.circuit.channel import Channel, pauli_strings, transfer_matrix
from qmetric_lightning.simulator.circuit.job import RowExpressions

# With I, X, Y, Z as 0 to 3, the product of two strings is the XOR of their numbers, up to a phase.
_AXES = {"rx": 1, "ry": 2, "rz": 3, "p": 3, "rxx": 5, "ryy": 10, "rzz": 15, "rzx": 7}
_CLIFFORDS = {"id", "x", "y", "z", "h", "s", "sdg", "sx", "sxdg", "cx", "cy", "cz", "ecr", "swap"}
_STATES_AT_ONCE = 16


def compile_frames(
    circuit: NoisyCircuit,
    parameters: Sequence[Parameter],
    shape: tuple[int, int],
    model: NoiseModel,
    seed: int,
    memory_budget: int,
) -> Callable[[Tensor], Tensor | None] | None:
    """A function from rows of parameters to each trajectory's fidelity, of `shape` (rows, shots).

    It is None for other noise, other gates, or ancillas, and gives None if memory is short.
    """
    if set(circuit.active) != set(circuit.logical):
        return None
    index, rng = {qubit: at for at, qubit in enumerate(circuit.active)}, np.random.default_rng(seed)
    frames, shots = np.zeros((math.prod(shape), len(index)), int), shape[1]
    angles: dict[Parameter, object] = {}
    gates, signs = [], []
    for gate in moved(with_errors(circuit.gates, ModelChannels(model)), index):
        step, width = gate.operation, len(gate.qubits)
        digits = 4 ** np.arange(width)
        strings = frames[:, gate.qubits] @ digits
        if isinstance(step, Channel):
            if np.abs(step.transfer - np.diag(step.transfer.diagonal())).max() > 1e-12:
                return None
            shares = (_commutation(width) @ step.transfer.diagonal()).clip(min=0)
            strings ^= rng.choice(len(shares), len(strings), p=shares / shares.sum())
        elif step.name in _AXES:
            angles[free := Parameter(f"angle {len(angles)}")] = step.params[0]
            signs.append(_commutation(width)[_AXES[step.name], strings])
            gates.append(PlacedGate(step.base_class(free), gate.qubits, step.name))
        elif step.name in _CLIFFORDS:
            strings = _images(step.name)[strings]
            gates.append(gate)
        else:
            return None
        frames[:, gate.qubits] = strings[:, None] // digits % 4
    expressions = RowExpressions(list(angles.values()), parameters, [])
    flips = torch.tensor(np.reshape(signs, (len(signs), len(frames))).T).unflatten(0, (-1, shots))
    free_circuit = assemble(gates, len(index))
    program = cache(lambda: compile_states(free_circuit, list(angles), memory_budget=memory_budget))

    def fidelities(rows: Tensor) -> Tensor | None:
        values, found = expressions.values(rows, rows[0, :0], torch.float64), []
        try:
            ideal = program()(values.float())
            for row, own in enumerate(frames.reshape(*shape, -1)):
                for part in torch.arange(shots).split(_STATES_AT_ONCE):
                    noisy = program()((values[row] * flips[row, part]).float())
                    found += [_fidelity(ideal[row], noisy[k], own[at]) for k, at in enumerate(part)]
        except NotMeasurableError:  # Aer holds one state at a time
            return None
        return torch.tensor(found, dtype=torch.float64).reshape(shape)

    return fidelities


def _fidelity(ideal: Tensor, state: Tensor, frame: np.ndarray) -> float:
    bits, places = 1 << np.arange(len(frame)), np.arange(len(state))
    x, z = bits @ ((frame == 1) | (frame == 2)), bits @ (frame >= 2)
    meant, found = (each.numpy().astype(complex) for each in (ideal, state))
    found[np.bitwise_count(places & z) & 1 == 1] *= -1
    # Single precision lets the norms drift.
    norms = np.vdot(meant, meant).real * np.vdot(found, found).real
    return float(abs(np.vdot(meant[places ^ x], found)) ** 2 / norms)


@cache
def _commutation(width: int) -> np.ndarray:
    """1 where two strings commute, and -1 elsewhere."""
    return np.array([transfer_matrix([string]).diagonal() for string in pauli_strings(width)])


@cache
def _images(name: str) -> np.ndarray:
    return np.abs(transfer_matrix([STANDARD_GATES[name].to_matrix()])).argmax(0)
