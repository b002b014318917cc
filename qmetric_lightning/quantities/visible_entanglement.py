"""VEE: the entanglement that is left without the gates that cannot change the layer's outputs."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from qiskit.quantum_info import Pauli

from qmetric_lightning import functional
from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.memory import BYTES_PER_AMPLITUDE, require_memory
from qmetric_lightning.quantities.estimate import means_over_rows
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.simulator import Program
from qmetric_lightning.simulator.circuit.gates import Fixed, Lowered, Phase, lower
from qmetric_lightning.simulator.circuit.job import Measurand, SimulationJob
from qmetric_lightning.simulator.circuit.light_cone import light_cone
from qmetric_lightning.simulator.simulation import Simulation

_WORK, _MOST_ROWS = 2**28, 512
_WIDEST_CHECKED_GATE = 4
_IDENTITY = np.eye(2)


def _rows(snapshot: Snapshot) -> int:
    return snapshot.affordable_states(min(_WORK // snapshot.row_work, _MOST_ROWS))


def _cost(snapshot: Snapshot) -> float:
    return _rows(snapshot) * (snapshot.state_cost + 4 * snapshot.qubits * 2**snapshot.qubits)


@quantity("Circuit", Schedule.FIRST_AND_LAST, "vee", cost=_cost)
def visible_entanglement(snapshot: Snapshot) -> Measurement:
    layer, budget = snapshot.circuit, snapshot.settings.memory_budget
    if not layer.readout:  # a circuit that is only inspected
        return Measurement()
    if snapshot.qubits == 1:
        return Measurement({"vee": "A single qubit has nothing to be entangled with."})
    inputs = snapshot.inputs[: _rows(snapshot)]
    program = snapshot.once("visible states", lambda: _compile_visible_states(layer, budget))
    require_memory(BYTES_PER_AMPLITUDE * len(inputs) * program.width, budget, "VEE")
    states = program(inputs, snapshot.weights.to(inputs.dtype))
    population = snapshot.population
    (mean,) = means_over_rows(lambda rows: [functional.vee(states[rows])], len(states), population)
    return Measurement({"vee": mean})


def _compile_visible_states(layer: LayerCircuit, memory_budget: int) -> Program:
    letters: dict[int, set[str]] = {}
    if isinstance(layer.readout, Outcomes):
        letters = {qubit: {"Z"} for qubit in layer.readout.qubits}
    else:
        for observable in layer.readout:
            for label, qubits, _ in observable.simplify(atol=0, rtol=0).to_sparse_list():
                for qubit, letter in zip(qubits, label, strict=True):
                    letters.setdefault(qubit, set()).add(letter)
    inputs, weights = list(layer.input_params), list(layer.weight_params)
    gates = list(_not_commuting(lower(layer.circuit, set(inputs)), letters))[::-1]
    gates = light_cone(gates, letters, (qubit for qubit, own in letters.items() if own != {"Z"}))
    qubits = sorted({qubit for gate in gates for qubit in gate.qubits}) or [0]
    job = SimulationJob(gates, inputs, weights, Measurand("states", qubits, 2 ** len(qubits)))
    parts = [Simulation(job, None, memory_budget)]
    return Program(parts, len(inputs), len(weights), 2 ** len(qubits), memory_budget, True)


def _not_commuting(gates: Sequence[Lowered], letters: dict[int, set[str]]) -> Iterator[Lowered]:
    """From the end, the gates but those that commute with the axis that each qubit is read along.

    The light cone knows only the Z axis, and so would keep a last CZ that is written H · CX · H.
    """
    axes: dict[int, Any] = {  # None where no single axis is read
        qubit: Pauli(min(own)).to_matrix() if len(own) == 1 else None
        for qubit, own in letters.items()
    }
    for gate in reversed(gates):
        read = [axes.get(qubit, _IDENTITY) for qubit in gate.qubits]
        matrix = None if len(read) > _WIDEST_CHECKED_GATE else _matrix(gate)
        if matrix is not None and not any(axis is None for axis in read):
            if all(_commutes(matrix, axis, at, len(read)) for at, axis in enumerate(read)):
                continue
            if len(read) == 1 and getattr(gate, "angle", None) is None:
                if isinstance(gate, Phase):
                    matrix = np.diag(np.exp(1j * gate.generator))
                axes[gate.qubits[0]] = matrix.conj().T @ read[0] @ matrix
                yield gate
                continue
        axes.update(dict.fromkeys(gate.qubits))
        yield gate


def _matrix(gate: Lowered) -> np.ndarray | None:
    """Of the gate or, for a phase, of its generator."""
    if isinstance(gate, Phase):
        return np.diag(gate.generator)
    return gate.matrix if isinstance(gate, Fixed) else None


def _commutes(matrix: np.ndarray, axis: np.ndarray, at: int, width: int) -> bool:
    wide = reduce(np.kron, [np.eye(2 ** (width - at - 1)), axis, np.eye(2**at)])
    return np.abs(matrix @ wide - wide @ matrix).max() < 1e-12
