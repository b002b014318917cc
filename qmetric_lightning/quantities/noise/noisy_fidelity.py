"""QCF: the circuit's ideal states against the same circuit run with noise.

Importing this module does not load Aer; measuring does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.output_noise import (
    Channels,
    Noise,
    OutputNoise,
    describe_noise,
    require_noise,
)
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.quantities.shared_work import SharedWork
from qmetric_lightning.simulator import compile_angles
from qmetric_lightning.simulator.noisy.density import WIDEST_DENSITY_MATRIX
from qmetric_lightning.simulator.noisy.factors import WIDEST_FACTOR

if TYPE_CHECKING:
    from qiskit_aer.noise import NoiseModel

    from qmetric_lightning.layers.noise.noisy_circuit import NoisyCircuit


# Work is counted in updates of one amplitude by one gate. A gate also has a fixed cost in Python.
# The usual amounts take about a second. They are counts, not times, so that results repeat.
_GATE_OVERHEAD = 2**14
_USUAL_DENSITY_WORK = 2**26
_MOST_DENSITY_WORK = 2**31
_USUAL_TRAJECTORY_WORK = 2**29
_MOST_TRAJECTORY_WORK = 2**33
_MOST_ROWS = 32
_MOST_TRAJECTORY_ROWS = 8
_FEWEST_TRAJECTORIES, _MOST_TRAJECTORIES = 64, 1024
# A complex128 entry in Aer, in its result and in our copy.
_BYTES_PER_ENTRY = 48


@dataclass(frozen=True)
class QcfEstimate:
    """QCF, and how it was had."""

    value: float
    standard_error: float | None
    """From the choice of rows and of trajectories. None for one row's density matrix: exact."""
    rows: int
    """How many of the given rows were simulated."""
    trajectories: int | None
    """Over all rows. None if density matrices were used."""
    gates: int
    """After translation into the gates that the noise is defined on."""
    noisy_gates: int
    """Those that the noise touches."""
    noise: str
    """A few words on which noise was used."""


def measure_qcf(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    inputs: Tensor | None = None,
    weights: Tensor | None = None,
    *,
    noise: Noise = None,
    own_noise: OutputNoise | None = None,
    trajectories: int | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    shared: SharedWork | None = None,
) -> QcfEstimate:
    """The mean fidelity under noise. It takes tens of milliseconds at best: not for every step.

    Args:
        circuit: Any circuit that the simulator runs.
        input_params: The parameters that the columns of `inputs` stand for.
        weight_params: The parameters that `weights` stands for.
        inputs: Shape (rows, inputs). Up to 32 evenly spaced rows are used, fewer if costly.
        weights: Shape (weights,), shared by the rows.
        noise: An Aer `NoiseModel`, or a backend, whose calibration is read but which is never run.
            By default the layer's own, and where it has none, depolarizing noise of 0.001 and
            0.01 after one- and two-qubit gates.
        own_noise: What the circuit's layer runs under: `layer.noise()`.
        trajectories: Sample this many noisy statevectors. By default density matrices are used,
            and trajectories only where those are too large or too slow.
        seed: Of the routing and the trajectories. No global generator is used.
        memory_budget: In bytes.
        shared: Keeps what later calls with this circuit, `noise`, seed and budget can use again.

    Raises:
        NotMeasurableError: If the noise cannot be read or touches no gate, or the circuit is out
            of reach.
    """
    from qmetric_lightning.layers.noise.gate_noise import GateNoise
    from qmetric_lightning.layers.noise.noisy_circuit import Translation, with_channels
    from qmetric_lightning.quantities.noise.exact_fidelity import exact_fidelities
    from qmetric_lightning.quantities.noise.noisy_runs import sampled_fidelities
    from qmetric_lightning.quantities.noise.pauli_frames import compile_frames

    require_noise(noise)
    if trajectories is not None:
        require_count(trajectories, "trajectories", 2)
    parameters, shared = [*input_params, *weight_params], shared or SharedWork()
    rows = _parameter_rows(inputs, weights, len(input_params), len(weight_params))
    # Compiling refuses a circuit with no single final state, and an angle such as arcsin(2)
    # is NaN here where it would be an obscure error in Qiskit.
    angles = shared.once("all angles", lambda: compile_angles(circuit, parameters))
    if not (rows.isfinite().all() and angles(rows).isfinite().all()):
        raise NotMeasurableError("The circuit's inputs, weights or angles are not finite.")

    source, words = _choose_noise(noise, own_noise or OutputNoise())
    if noise is None and source is not None:
        shared = SharedWork()  # A layer's own noise may differ from another's, and may change.
    gate_noise = GateNoise.none() if callable(source) else GateNoise(source, is_own=noise is None)
    if not callable(source):
        translation, parameters = shared.once(
            "translation", lambda: (Translation(circuit, gate_noise, seed), parameters)
        )

    def noisy_circuit(row: Tensor) -> "NoisyCircuit":
        if callable(source):
            return with_channels(source(*row.split([len(input_params), len(weight_params)])))
        return translation.at(dict(zip(parameters, row.tolist(), strict=True)))

    unbound = None if callable(source) else translation.unbound
    first = unbound or noisy_circuit(rows[0])
    n_rows, shots = _plan(first, len(rows), trajectories, memory_budget)
    rows = rows[torch.linspace(0, len(rows) - 1, n_rows).round().long()]
    circuits = [first] if unbound else [first, *map(noisy_circuit, rows[1:])]
    model, noisy_gates = (shared if unbound else SharedWork()).once(
        "noise model", lambda: gate_noise.model_and_count([circuit.gates for circuit in circuits])
    )
    # A model does not list its relaxation in delays, nor a circuit which of its gates are errors.
    only_a_run_tells = callable(source) or any(name == "delay" for *_, name in first.gates)
    if not first.active or not (noisy_gates or only_a_run_tells):
        raise _untouched(model, first)
    fidelities = None
    if shots is None:
        parts = zip(circuits, [rows] if unbound else rows[:, None], strict=True)
        fidelities = torch.cat(
            [
                exact_fidelities(
                    c, parameters, r, model, memory_budget, shared if unbound else SharedWork()
                )
                for c, r in parts
            ]
        )
    elif unbound:
        arguments = unbound, parameters, (n_rows, shots), model, seed, memory_budget
        sample = shared.once(("frames", n_rows, shots), lambda: compile_frames(*arguments))
        fidelities = sample(rows) if sample else None
    if fidelities is None:
        at_once = memory_budget // (_BYTES_PER_ENTRY * 2 ** len(first.active))
        bound = list(map(noisy_circuit, rows)) if unbound else circuits
        fidelities = sampled_fidelities(bound, model, shots or 1, at_once, seed)
    value = min(float(fidelities.mean()), 1.0)
    if not noisy_gates and math.isclose(value, 1):
        raise _untouched(model, first)
    gates = max(len(circuit.gates) for circuit in circuits)
    error, sampled = _standard_error(fidelities), shots and shots * n_rows
    words += ", after transpiling for its couplings" if first.is_routed else ""
    return QcfEstimate(value, error, n_rows, sampled, gates, noisy_gates, words)


def _choose_noise(noise: Noise, own: OutputNoise) -> tuple["Noise | Channels", str]:
    """The user's noise, else the layer's own, else the default; and a few words on it."""
    if noise is not None or own.device is None:
        return noise, describe_noise(noise)
    if own.source is None:
        raise NotMeasurableError(
            f"The layer's own noise cannot be read: {own.device}. Pass an Aer NoiseModel or a "
            "backend as noise."
        )
    words = "channels" if callable(own.source) else describe_noise(own.source)
    return own.source, f"the layer's own {words}"


def _parameter_rows(
    inputs: Tensor | None, weights: Tensor | None, n_inputs: int, n_weights: int
) -> Tensor:
    rows = torch.empty(1, 0) if inputs is None else inputs
    shared = torch.empty(0) if weights is None else weights
    if rows.shape[1:] != (n_inputs,) or not len(rows) or shared.shape != (n_weights,):
        raise ValueError(
            f"inputs must have shape (rows, {n_inputs}) and weights ({n_weights},); "
            f"got {tuple(rows.shape)} and {tuple(shared.shape)}"
        )
    rows = rows if n_inputs else rows[:1]
    parts = (rows, shared.expand(len(rows), -1))
    return torch.cat([part.detach().cpu().double() for part in parts], dim=1)


def _plan(
    circuit: "NoisyCircuit", rows: int, trajectories: int | None, memory_budget: int
) -> tuple[int, int | None]:
    """How many rows to simulate, and how many trajectories of each (None: its density matrix)."""
    width, gates = len(circuit.active), max(len(circuit.gates), 1)
    is_narrow = all(len(gate.qubits) <= WIDEST_FACTOR for gate in circuit.gates)
    if trajectories is None and is_narrow and width <= WIDEST_DENSITY_MATRIX:
        # One row of several would leave the spread between them unknown.
        fewest, work = min(rows, 2), gates * (4**width + _GATE_OVERHEAD)
        room = memory_budget // (_BYTES_PER_ENTRY * 4**width)
        if fewest <= room and fewest * work <= _MOST_DENSITY_WORK:
            return min(rows, _MOST_ROWS, room, max(fewest, _USUAL_DENSITY_WORK // work)), None
    require_memory(_BYTES_PER_ENTRY * 2**width, memory_budget, f"A noisy state of {width} qubits")
    if trajectories is None:
        work = gates * 2**width
        if _FEWEST_TRAJECTORIES * work > _MOST_TRAJECTORY_WORK:
            raise NotMeasurableError(
                f"Simulating noise on {gates} gates and {width} qubits would take too long. "
                "Call inspect_circuit with trajectories=100 to do it anyway."
            )
        affordable = max(_USUAL_TRAJECTORY_WORK // work, _FEWEST_TRAJECTORIES)
        trajectories = min(affordable, _MOST_TRAJECTORIES)
    rows = min(rows, _MOST_TRAJECTORY_ROWS, trajectories // 2)
    return rows, math.ceil(trajectories / rows)


def _standard_error(fidelities: Tensor) -> float | None:
    rows, shots = fidelities.shape
    errors = []
    if rows > 1:
        errors.append(float(fidelities.mean(1).std()) / math.sqrt(rows))
    if shots > 1:
        # With one more hit and one more miss, a sample that met no error does not look exact.
        padded = torch.cat([fidelities.flatten(), fidelities.new_tensor([0, 1])])
        errors.append(float(padded.std()) / math.sqrt(len(padded)))
    return max(errors, default=None)


def _untouched(model: "NoiseModel", circuit: "NoisyCircuit") -> NotMeasurableError:
    if circuit.ideal_gates is not None:
        return NotMeasurableError(
            "The layer's own noise touches no gate, and readout error is not part of QCF. To "
            "measure under other noise, pass an Aer NoiseModel or a backend as noise."
        )
    noisy = ", ".join(model.noise_instructions) or "nothing"
    where = f" (qubits {model.noise_qubits[:8]})" if model.noise_qubits else ""
    gates = ", ".join(sorted({gate.noise_name for gate in circuit.gates})) or "no gates"
    return NotMeasurableError(
        f"The noise model touches no gate of this circuit: it has errors on {noisy}{where}, and "
        f"the circuit runs as {gates}. Add errors for those. Readout error is not part of QCF."
    )
