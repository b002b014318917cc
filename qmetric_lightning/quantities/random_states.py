"""The states that a circuit gives for random parameters, and QCE, which compares them."""

import math
from dataclasses import replace

import torch
from qiskit import QuantumCircuit
from torch import Tensor

from qmetric_lightning.errors import NO_PARAMETERS, NotMeasurableError
from qmetric_lightning.functional import haar_qce
from qmetric_lightning.functional.fidelity import overlap_sums, qce_from_overlaps
from qmetric_lightning.memory import BYTES_PER_AMPLITUDE, DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot, simulation_work
from qmetric_lightning.simulator import compile_states, logical_qubits

_MOST_DRAWS = 2000
_FEWEST_DRAWS = 8
# Each limit is about 0.2 s of one core. Wide circuits get fewer draws, and need fewer, because
# their overlaps are small.
_OVERLAP_WORK = 2**29  # draws² × amplitudes
_SIMULATION_WORK = 2**28  # draws × amplitudes × gates


@quantity("Circuit", Schedule.ONCE, "qce", cost=lambda snapshot: _SIMULATION_WORK)
def state_spread(snapshot: Snapshot) -> Measurement:
    draws, settings = snapshot.sampling.draws, snapshot.settings
    snapshot.affordable_states(0)  # refuses a wide circuit in the other metrics' words
    arguments = {"seed": settings.seed, "memory_budget": settings.memory_budget}
    return Measurement({"qce": measure_qce(snapshot.circuit.circuit, draws=draws, **arguments)})


def measure_qce(
    circuit: QuantumCircuit,
    *,
    draws: int | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Estimate:
    """QCE with every parameter, inputs too, uniform in [0, 2π), and the jackknife's error."""
    if not circuit.num_parameters:
        raise NotMeasurableError(NO_PARAMETERS)
    qubits, draws = len(logical_qubits(circuit)), draws or usual_draws(circuit, memory_budget)
    needed = draws * 2**qubits * BYTES_PER_AMPLITUDE
    require_memory(needed, memory_budget, f"Measuring {draws} states of {qubits} qubits")
    program = compile_states(circuit, list(circuit.parameters), memory_budget=memory_budget)
    with torch.no_grad():
        sums = overlap_sums(program(random_parameters(circuit, draws, seed), None))
    value = float(qce_from_overlaps(sums, draws))
    if math.isnan(value):
        raise NotMeasurableError("Some gate angles are not finite for parameters in [0, 2π).")
    error = float(sums.std(correction=0)) / ((draws - 2) * math.sqrt(draws - 1))
    estimate = Estimate.with_error(value, error, draws, draws, most=1)
    return replace(estimate, reference=float(haar_qce(qubits)))


def usual_draws(circuit: QuantumCircuit, memory_budget: int) -> int:
    """2,000, or fewer where time or memory would not allow so many."""
    size = 2 ** len(logical_qubits(circuit))
    affordable = min(
        _MOST_DRAWS,
        math.isqrt(_OVERLAP_WORK // size),
        _SIMULATION_WORK // simulation_work(circuit),
        memory_budget // (size * BYTES_PER_AMPLITUDE),
    )
    return max(affordable, _FEWEST_DRAWS)


def random_parameters(circuit: QuantumCircuit, draws: int, seed: int) -> Tensor:
    """Values uniform in [0, 2π) for `circuit.parameters`: (draws, parameters), float64."""
    generator = torch.Generator().manual_seed(seed)
    shape = (draws, circuit.num_parameters)
    return math.tau * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
