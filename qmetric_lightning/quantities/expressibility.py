"""A circuit's expressibility and entangling capability, from random pairs of its states."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from qiskit import QuantumCircuit
from torch import Tensor

from qmetric_lightning.errors import NO_PARAMETERS, NotMeasurableError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.functional.haar_divergence import DEFAULT_BINS, FidelityBins
from qmetric_lightning.functional.meyer_wallach import (
    haar_entangling_capability,
    unchecked_meyer_wallach,
)
from qmetric_lightning.layers.any_circuit import as_quantum_circuit
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.simulator import compile_states, logical_qubits

DEFAULT_PAIRS = 5000
EXPRESSIBILITY_KEYS = ("expressibility_kl", "expressibility_kl_haar_bins", "entangling_capability")

# Under this many pairs, a histogram of 75 bins is mostly noise.
_FEWEST_PAIRS = 150
_Z_95 = 1.96
_CHUNK_BYTES = 2**24  # larger chunks are no faster
_COPIES = 4  # of a chunk's states: the simulator's and the Meyer-Wallach measure's


@dataclass(frozen=True)
class Expressibility:
    """All that one sample of pairs shows."""

    estimates: dict[str, Estimate]
    """Under `EXPRESSIBILITY_KEYS`."""
    counts: list[int]
    """The pairs whose fidelity fell in each bin of equal width."""
    haar_bin_counts: list[int]
    """The same for the bins of equal Haar probability."""


@quantity("Circuit", Schedule.ONCE, *EXPRESSIBILITY_KEYS, cost=lambda s: s.sampling.pair_work)
def expressibility(snapshot: Snapshot) -> Measurement:
    circuit, sampling, settings = snapshot.circuit.circuit, snapshot.sampling, snapshot.settings
    if not circuit.num_parameters:
        raise NotMeasurableError(NO_PARAMETERS)
    if not (pairs := sampling.pairs):
        snapshot.affordable_states(0)  # refuses a wide circuit in the other metrics' words
        pairs = min(DEFAULT_PAIRS, sampling.pair_work // snapshot.row_work)
        if pairs < _FEWEST_PAIRS:
            reason = (
                "Simulating thousands of states of this circuit would take too long. Call "
                f"inspect_circuit with pairs={DEFAULT_PAIRS} to do it anyway."
            )
            return Measurement(dict.fromkeys(EXPRESSIBILITY_KEYS, reason))
    result = measure_expressibility(
        circuit,
        pairs=pairs,
        bins=sampling.bins,
        seed=settings.seed,
        memory_budget=settings.memory_budget,
        on_progress=sampling.on_pairs,
    )
    counts = {"fidelity_counts": result.counts, "haar_bin_counts": result.haar_bin_counts}
    return Measurement(result.estimates, counts)


def measure_expressibility(
    circuit: Any,
    *,
    example: Any = (),
    pairs: int = DEFAULT_PAIRS,
    bins: int = DEFAULT_BINS,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    on_progress: Callable[[int], None] | None = None,
) -> Expressibility:
    """Both divergences and the entangling capability, with every parameter uniform in [0, 2π).

    Args:
        circuit: A Qiskit or PennyLane circuit. With no free parameter it has one state.
        example: For PennyLane, the arguments of a call, whose shapes it needs.
        pairs: The number of pairs of states. The time is proportional to it, the memory is not.
        bins: The number of bins of each kind.
        seed: Seeds a private generator.
        memory_budget: In bytes. It does not change the draws.
        on_progress: Called with the number of pairs finished since the last call.

    Raises:
        NotMeasurableError: The circuit cannot be simulated, or not within the budget.
    """
    sample = _RandomPairs(as_quantum_circuit(circuit, example), pairs, seed, memory_budget)
    equal_width = FidelityBins.of_equal_width(sample.num_qubits, bins)
    equal_mass = FidelityBins.of_equal_haar_mass(sample.num_qubits, bins)
    counts, haar_bin_counts = torch.zeros(2, bins, dtype=torch.int64)
    moments = torch.zeros(2, dtype=torch.float64)
    for first, second in sample.angles():
        states = sample.states(first)
        fidelities = _fidelities(states, sample.states(second))
        counts += equal_width.count(fidelities)
        haar_bin_counts += equal_mass.count(fidelities)
        moments += _entanglement_moments(states)
        if on_progress:
            on_progress(len(first))
    estimates = (
        _divergence_estimate(equal_width, counts),
        _divergence_estimate(equal_mass, haar_bin_counts),
        _entanglement_estimate(moments, pairs, sample.num_qubits),
    )
    return Expressibility(
        dict(zip(EXPRESSIBILITY_KEYS, estimates, strict=True)),
        counts.tolist(),
        haar_bin_counts.tolist(),
    )


def expressibility_kl(
    circuit: Any,
    *,
    example: Any = (),
    haar_bins: bool = False,
    pairs: int = DEFAULT_PAIRS,
    bins: int = DEFAULT_BINS,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Estimate:
    """How far the circuit's pair fidelities are from Haar's, in nats. Lower is more expressive.

    With `haar_bins`, the bins have equal Haar probability, not equal width: use that to rank
    circuits. The other arguments are those of `measure_expressibility`.
    """
    sample = _RandomPairs(as_quantum_circuit(circuit, example), pairs, seed, memory_budget)
    divide = FidelityBins.of_equal_haar_mass if haar_bins else FidelityBins.of_equal_width
    division = divide(sample.num_qubits, bins)
    counts = torch.zeros(bins, dtype=torch.int64)
    for first, second in sample.angles():
        counts += division.count(_fidelities(sample.states(first), sample.states(second)))
    return _divergence_estimate(division, counts)


def entangling_capability(
    circuit: Any,
    *,
    example: Any = (),
    draws: int = DEFAULT_PAIRS,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Estimate:
    """The mean Meyer-Wallach measure over `draws` states, every parameter uniform in [0, 2π)."""
    sample = _RandomPairs(as_quantum_circuit(circuit, example), draws, seed, memory_budget)
    moments = torch.zeros(2, dtype=torch.float64)
    for first, _ in sample.angles():
        moments += _entanglement_moments(sample.states(first))
    return _entanglement_estimate(moments, draws, sample.num_qubits)


class _RandomPairs:
    """Random parameter pairs for a circuit, a chunk at a time, and their states."""

    def __init__(self, circuit: QuantumCircuit, pairs: int, seed: int, memory_budget: int) -> None:
        require_count(pairs, "The number of pairs or draws", 2)
        self.num_qubits = len(logical_qubits(circuit))
        if self.num_qubits == 0:
            raise NotMeasurableError("The circuit has no qubits.")
        self._pairs, self._seed, self._width = pairs, seed, circuit.num_parameters
        pair_bytes = 2 * (8 * 2**self.num_qubits + 4 * self._width)
        work = f"Comparing two states of {self.num_qubits} qubits"
        require_memory(_COPIES * pair_bytes, memory_budget, work)
        self._chunk = max(1, min(_CHUNK_BYTES, memory_budget // _COPIES) // pair_bytes)
        self._program = compile_states(
            circuit, list(circuit.parameters), memory_budget=memory_budget
        )

    def angles(self) -> Iterator[tuple[Tensor, ...]]:
        """Both members of each pair: two (chunk, parameters) tensors."""
        generator = np.random.default_rng(self._seed)
        for start in range(0, self._pairs, self._chunk):
            shape = (min(self._chunk, self._pairs - start), 2, self._width)
            # Single precision is twice as fast, and its rounding is far below the sampling error.
            turns = torch.from_numpy(generator.random(shape, dtype=np.float32))
            yield turns.mul_(math.tau).unbind(1)

    def states(self, angles: Tensor) -> Tensor:
        with torch.no_grad():
            return self._program(angles, None)


def _fidelities(first: Tensor, second: Tensor) -> Tensor:
    return _finite(torch.linalg.vecdot(first, second).abs().square())


def _entanglement_moments(states: Tensor) -> Tensor:
    measure = _finite(unchecked_meyer_wallach(states)).double()
    return torch.stack([measure.sum(), measure.square().sum()])


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise NotMeasurableError(
            "Some of the circuit's angles, such as an arcsine, are undefined for parameters in "
            "[0, 2π). Bind those parameters first."
        )
    return values


def _divergence_estimate(bins: FidelityBins, counts: Tensor) -> Estimate:
    pairs, value = int(counts.sum()), float(bins.divergence(counts))
    error = bins.standard_error(counts)
    # A histogram overstates the divergence by this much (Miller and Madow). The value keeps the
    # bias, as the literature's does; the interval reaches down to allow for it.
    bias = (int(counts.count_nonzero()) - 1) / (2 * pairs)
    interval = (max(0.0, value - bias - _Z_95 * error), value + _Z_95 * error)
    return Estimate(value, interval, error, bins.floor(pairs), rows=pairs)


def _entanglement_estimate(moments: Tensor, draws: int, num_qubits: int) -> Estimate:
    mean, mean_square = (moments / draws).tolist()
    error = math.sqrt(max(0.0, mean_square - mean**2) / (draws - 1))
    interval = (max(0.0, mean - _Z_95 * error), min(1.0, mean + _Z_95 * error))
    return Estimate(mean, interval, error, haar_entangling_capability(num_qubits), rows=draws)
