"""The states that a circuit gives for random parameters, and QCE, which compares them."""

import math
from dataclasses import dataclass

import torch
from qiskit import QuantumCircuit
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.functional import haar_qce
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.functional.fidelity import overlap_sums, qce_from_overlaps
from qmetric_lightning.memory import BYTES_PER_AMPLITUDE, DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.simulator import compile_states, flatten, logical_qubits

_MOST_DRAWS = 2000
_FEWEST_DRAWS = 8
# Each limit is about 0.2 s of one core. Wide circuits get fewer draws, and need fewer, because
# their overlaps are small.
_OVERLAP_WORK = 2**29  # draws² × amplitudes
_SIMULATION_WORK = 2**28  # draws × amplitudes × gates


@dataclass(frozen=True)
class QceEstimate:
    """QCE from a sample of states."""

    value: float
    standard_error: float
    haar: float
    """The QCE of Haar-random states of this width."""
    draws: int


def measure_qce(
    circuit: QuantumCircuit,
    *,
    draws: int | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> QceEstimate:
    """QCE with every parameter, inputs too, uniform in [0, 2π). Arguments as `random_states`."""
    if not circuit.num_parameters:
        raise NotMeasurableError("The circuit has no free parameters to draw at random.")
    return estimate_qce(random_states(circuit, draws=draws, seed=seed, memory_budget=memory_budget))


def estimate_qce(states: Tensor) -> QceEstimate:
    """QCE of `random_states`, with the jackknife's standard error."""
    draws, size = states.shape
    sums = overlap_sums(states)
    value = float(qce_from_overlaps(sums, draws))
    if math.isnan(value):
        raise NotMeasurableError("Some gate angles are not finite for parameters in [0, 2π).")
    error = float(sums.std(correction=0)) / ((draws - 2) * math.sqrt(draws - 1))
    return QceEstimate(value, error, float(haar_qce(size.bit_length() - 1)), draws)


def random_states(
    circuit: QuantumCircuit,
    *,
    draws: int | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Tensor:
    """The circuit's states for `random_parameters`: (draws, 2**qubits), complex128.

    Args:
        circuit: Any circuit that the simulator runs. A bound one gives its one state.
        draws: By default 2,000, or fewer where time or memory would not allow so many.
        seed: Of a private generator.
        memory_budget: In bytes.
    """
    n_qubits = len(logical_qubits(circuit))
    size = 2**n_qubits
    if not circuit.num_parameters:
        draws = 1
    elif draws is None:
        affordable = min(
            _MOST_DRAWS,
            math.isqrt(_OVERLAP_WORK // size),
            _SIMULATION_WORK // simulation_work(circuit),
            memory_budget // (size * BYTES_PER_AMPLITUDE),
        )
        draws = max(affordable, _FEWEST_DRAWS)
    else:
        require_count(draws, "draws", 3)
    require_memory(
        draws * size * BYTES_PER_AMPLITUDE,
        memory_budget,
        f"Measuring {draws} state(s) of {n_qubits} qubits",
    )
    program = compile_states(circuit, list(circuit.parameters), memory_budget=memory_budget)
    with torch.no_grad():
        return program(random_parameters(circuit, draws, seed), None)


def random_parameters(circuit: QuantumCircuit, draws: int, seed: int) -> Tensor:
    """Values uniform in [0, 2π) for `circuit.parameters`: (draws, parameters), float64."""
    generator = torch.Generator().manual_seed(seed)
    shape = (draws, circuit.num_parameters)
    return math.tau * torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def simulation_work(circuit: QuantumCircuit) -> int:
    """Amplitudes × gates: the cost of one state, from which default sample sizes follow."""
    try:
        gates = flatten(circuit).size()
    except UnsupportedCircuitError:
        # Amplitude encoding has no gates until it is bound, yet the simulator runs it.
        gates = circuit.size()
    return 2 ** len(logical_qubits(circuit)) * max(gates, 1)
