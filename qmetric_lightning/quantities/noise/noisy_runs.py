"""Samples trajectories under any noise on Aer, and compares them with the ideal states.

Aer leaves idle qubits out, so a small circuit on a large device stays small.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector
from qiskit_aer import AerSimulator
from qiskit_aer.library import SaveStatevector
from qiskit_aer.noise import NoiseModel
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.noise.noisy_circuit import NoisyCircuit
from qmetric_lightning.quantities.noise.exact_fidelity import DIRTY_ANCILLAS

_LABEL = "state"


def sampled_fidelities(
    circuits: Sequence[NoisyCircuit], model: NoiseModel, shots: int, at_once: int, seed: int
) -> Tensor:
    """The fidelity of each trajectory, holding `at_once` of them at a time: (circuits, shots)."""
    # Aer seeds shot i with seed + i, so nearby seeds would share most of their trajectories.
    seeds = np.random.default_rng(seed)
    fidelities = []
    for circuit in circuits:
        job, first_seed = circuit.for_aer(circuit.gates), int(seeds.integers(2**62))
        (ideal,) = _ideal_states([circuit], [job])
        jobs = [_saving_states(circuit, job)]
        for done in range(0, shots, at_once):
            count = min(at_once, shots - done)
            (states,) = _run(jobs, count, first_seed + done, noise_model=model)
            states *= count // len(states)  # Aer runs a circuit with nothing random in it once
            # Summing over the ancillas' outcomes traces them out.
            overlaps = (ideal.conj() @ _by_ancilla(circuit, state) for state in states)
            fidelities += [overlap.abs().square().sum() for overlap in overlaps]
    return torch.stack(fidelities).reshape(len(circuits), shots)


def _ideal_states(circuits: Sequence[NoisyCircuit], jobs: Sequence[QuantumCircuit]) -> list[Tensor]:
    # From the very gates that get the noise, so that a product formula's error is not counted.
    jobs = [
        job if circuit.ideal_gates is None else circuit.for_aer(circuit.ideal_gates)
        for circuit, job in zip(circuits, jobs, strict=True)
    ]
    results = _run(list(map(_saving_states, circuits, jobs)))
    states = [_by_ancilla(c, state)[:, 0] for c, (state,) in zip(circuits, results, strict=True)]
    if not all(abs(torch.linalg.vector_norm(state) - 1) < 1e-6 for state in states):
        raise NotMeasurableError(DIRTY_ANCILLAS)
    return states


def _saving_states(circuit: NoisyCircuit, job: QuantumCircuit) -> QuantumCircuit:
    saving, active = job.copy(), circuit.active
    saving.append(SaveStatevector(len(active), label=_LABEL, pershot=True), active)
    return saving


def _by_ancilla(circuit: NoisyCircuit, state: Statevector) -> Tensor:
    """A state of the active qubits as a matrix: (user's outcomes, ancillas' outcomes)."""
    highest_first = circuit.active[::-1]
    axes = [highest_first.index(qubit) for qubit in reversed(circuit.logical)]
    amplitudes = torch.from_numpy(state.data).reshape([2] * len(highest_first))
    return amplitudes.movedim(axes, list(range(len(axes)))).reshape(2 ** len(axes), -1)


def _run(
    jobs: list[QuantumCircuit], shots: int = 1, seed: int = 0, noise_model: NoiseModel | None = None
) -> list[Any]:
    simulator = AerSimulator(method="statevector", noise_model=noise_model)
    result = simulator.run(jobs, shots=shots, seed_simulator=seed).result()
    if not result.success:
        raise NotMeasurableError(f"Aer could not simulate the noise: {result.status}")
    return [result.data(index)[_LABEL] for index in range(len(jobs))]
