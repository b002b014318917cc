"""The simulator's entry points: each turns a circuit into a function of inputs and weights.

`method` names a way to simulate, from `METHODS`. By default each call takes the cheapest.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.simulator.circuit.gates import Lowered, Phase, lower
from qmetric_lightning.simulator.circuit.instructions import logical_qubits
from qmetric_lightning.simulator.circuit.job import Measurand, RowExpressions, SimulationJob
from qmetric_lightning.simulator.circuit.light_cone import light_cone
from qmetric_lightning.simulator.circuit.observables import expectation_jobs
from qmetric_lightning.simulator.noisy.trajectories import Trajectories
from qmetric_lightning.simulator.simulation import Simulation, shared_simulation
from qmetric_lightning.simulator.transforms import require_eager

_MOST_RUNS = 64


class Program:
    """Maps inputs `(rows, num_inputs)` and weights `(num_weights,)` to `(rows, width)`.

    The rows share the weights; a parameter that differs between rows is an input. The result is in
    double precision if an argument is, else in single, and can be differentiated to any order.
    """

    def __init__(
        self,
        parts: Sequence[Callable[[Tensor, Tensor, torch.dtype], Tensor]],
        num_inputs: int,
        num_weights: int,
        width: int,
        memory_budget: int,
        is_complex: bool = False,
    ) -> None:
        self.num_inputs, self.num_weights, self.width = num_inputs, num_weights, width
        self._parts = parts
        self._runs: dict[tuple[Any, ...], Callable[[Tensor, Tensor], Tensor]] = {}
        self._last: Any = None, None
        self._memory_budget, self._is_complex = memory_budget, is_complex

    @property
    def work(self) -> int:
        """Amplitudes × gates of one row, in the light cones that are simulated."""
        return sum(getattr(part, "work", 0) for part in self._parts)

    def __call__(self, inputs: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        if is_dynamo_compiling():  # the circuit is compiled already
            return torch.compiler.disable(self.__call__)(inputs, weights)
        if weights is None:
            weights = torch.zeros(0, dtype=torch.float64) if inputs is None else inputs.new_zeros(0)
        if inputs is None:
            inputs = weights.new_zeros(1, 0)
        require_eager(inputs, weights)
        kind = (  # all that the checks and the choice of a method depend on
            inputs.shape, inputs.dtype, inputs.is_cpu, inputs.requires_grad,
            weights.shape, weights.dtype, weights.is_cpu, weights.requires_grad,
            inputs.is_inference() or weights.is_inference(),
            is_grad_enabled(), torch.get_num_threads(),
        )  # fmt: skip
        last, run = self._last
        if kind != last:  # which is quicker to see than to look up
            if len(self._runs) >= _MOST_RUNS:
                self._runs.clear()
            run = self._runs[kind] = self._runs.get(kind) or self._prepare(inputs, weights)
            self._last = kind, run
        return run(inputs, weights)

    def _prepare(self, inputs: Tensor, weights: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        shape = inputs.shape
        if len(shape) != 2 or shape[1] != self.num_inputs or weights.shape != (self.num_weights,):
            raise ValueError(
                f"The circuit takes inputs of shape (rows, {self.num_inputs}) and weights of shape "
                f"({self.num_weights},), but received {tuple(inputs.shape)} and "
                f"{tuple(weights.shape)}."
            )
        real = torch.float64 if torch.float64 in (inputs.dtype, weights.dtype) else torch.float32
        dtype, rows, width = real.to_complex() if self._is_complex else real, shape[0], self.width
        needed = rows * width * dtype.itemsize
        require_memory(needed, self._memory_budget, f"A result of {rows} × {width} values")
        if rows == 0:
            # Joined to the graph, so that a backward pass gives the weights a gradient of zero.
            return lambda x, w: (
                (x.sum(1, keepdim=True) + w.sum().to(x.device)).to(dtype).repeat(1, width)
            )
        if inputs.is_cpu and weights.is_cpu:
            simulations = (part for part in self._parts if isinstance(part, Simulation))
            runs = [run for each in simulations if (run := each.direct(inputs, weights, real))]
            if len(runs) == len(self._parts):
                return runs[0] if len(runs) == 1 else partial(_sum_of, runs)
        return partial(_run_in_torch, self._parts, real)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runs": {}, "_last": (None, None)}


def _sum_of(parts: Sequence[Any], *arguments: Any) -> Tensor:
    return reduce(add, (part(*arguments) for part in parts))


def _run_in_torch(
    parts: Sequence[Any], real: torch.dtype, inputs: Tensor, weights: Tensor
) -> Tensor:
    if not (inputs.is_cpu or inputs.is_cuda):  # such as MPS, which has no float64
        return _run_in_torch(parts, real, inputs.cpu(), weights.cpu()).to(inputs.device)
    if torch.is_autocast_enabled("cpu" if inputs.is_cpu else "cuda"):
        with torch.autocast(inputs.device.type, enabled=False):
            return _run_in_torch(parts, real, inputs, weights)
    if not (inputs.is_cpu and weights.is_cpu):
        weights = weights.to(inputs.device)
    return _sum_of(parts, inputs, weights, real)


def compile_states(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    *,
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Program:
    """The final states of `logical_qubits(circuit)`, `(rows, 2**qubits)`, in Qiskit's order.

    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> circuit, angle = QuantumCircuit(1), Parameter("angle")
    >>> _ = circuit.ry(angle, 0)
    >>> compile_states(circuit, [angle])(torch.tensor([[0.0], [torch.pi]])).abs().round()
    tensor([[1., 0.],
            [0., 1.]])
    """
    inputs, weights, gates = _lower(circuit, input_params, weight_params)
    qubits = logical_qubits(circuit)
    width = 2 ** len(qubits)
    job = SimulationJob(gates, inputs, weights, Measurand("states", qubits, width))
    parts = [shared_simulation(job, method, memory_budget)]
    program = Program(parts, len(inputs), len(weights), width, memory_budget, is_complex=True)
    if job.num_qubits > len(qubits):
        arbitrary = torch.from_numpy(np.random.default_rng(0).random(len(inputs) + len(weights)))
        state = program(arbitrary[None, : len(inputs)], arbitrary[len(inputs) :])
        if torch.linalg.vector_norm(state) < 1 - 1e-9:
            raise UnsupportedCircuitError(
                "Qubits outside the circuit's layout do not end in |0⟩, so the layout's qubits "
                "have no state of their own. Add all gates before transpiling."
            )
    return program


def compile_probabilities(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    *,
    qubits: Sequence[int] | None = None,
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Program:
    """The outcomes' probabilities, `(rows, 2**len(qubits))`. Bit `i` of one is `qubits[i]`."""
    inputs, weights, gates = _lower(circuit, input_params, weight_params)
    qubits = logical_qubits(circuit) if qubits is None else list(qubits)
    if len(set(qubits).intersection(range(circuit.num_qubits))) < len(qubits):
        raise ValueError(
            f"qubits must be different indices below {circuit.num_qubits}, but are {qubits}."
        )
    measurand = Measurand("probabilities", qubits, 2 ** len(qubits))
    job = SimulationJob(light_cone(gates, qubits), inputs, weights, measurand)
    parts = [shared_simulation(job, method, memory_budget)]
    return Program(parts, len(inputs), len(weights), measurand.width, memory_budget)


def compile_expectations(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    *,
    observables: Sequence[SparsePauliOp],
    method: str | None = None,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Program:
    """The observables' expectation values, `(rows, len(observables))`."""
    inputs, weights, gates = _lower(circuit, input_params, weight_params)
    widths = {observable.num_qubits for observable in observables}
    if widths != {circuit.num_qubits}:
        raise UnsupportedCircuitError(
            f"The circuit has {circuit.num_qubits} qubits, but its observables act on "
            f"{sorted(widths)}. After transpiling, use observable.apply_layout(circuit.layout)."
        )
    jobs = expectation_jobs(gates, inputs, weights, observables)
    parts = [shared_simulation(job, method, memory_budget) for job in jobs]
    return Program(parts, len(inputs), len(weights), len(observables), memory_budget)


def compile_paulis(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    *,
    qubits: Sequence[int],
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Program:
    """The expectation of every Pauli string on `qubits`, `(rows, 4**qubits)`, with no gradient."""
    inputs, weights, gates = _lower(circuit, input_params, weight_params)
    measurand = Measurand("paulis", qubits, 4 ** len(qubits))
    simulation = shared_simulation(
        SimulationJob(gates, inputs, weights, measurand), None, memory_budget
    )
    parts = [torch.no_grad()(simulation.__call__)]
    return Program(parts, len(inputs), len(weights), measurand.width, memory_budget)


def compile_trajectories(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
    *,
    qubits: Sequence[int],
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Trajectories:
    """As `compile_probabilities`, for samples of a circuit with channels."""
    *roles, gates = _lower(circuit, input_params, weight_params)
    return Trajectories(light_cone(gates, qubits), roles, qubits, memory_budget)


def compile_angles(
    circuit: QuantumCircuit,
    input_params: Sequence[Parameter] = (),
    weight_params: Sequence[Parameter] = (),
) -> Program:
    """The angle of each gate that depends on an input, `(rows, gates)`, in radians."""
    inputs, weights, gates = _lower(circuit, input_params, weight_params)
    angles = [g.angle for g in gates if isinstance(g, Phase) and g.per_row and g.qubits]
    part = RowExpressions(angles, inputs, weights).values
    return Program([part], len(inputs), len(weights), len(angles), DEFAULT_MEMORY_BUDGET)


def _lower(
    circuit: QuantumCircuit, input_params: Sequence[Parameter], weight_params: Sequence[Parameter]
) -> tuple[list[Parameter], list[Parameter], list[Lowered]]:
    inputs, weights = list(input_params), list(weight_params)
    listed = Counter(parameter.name for parameter in inputs + weights)
    wrong = [parameter.name for parameter in circuit.parameters if parameter.name not in listed]
    wrong += [name for name, count in listed.items() if count > 1]
    if wrong:
        raise ValueError(
            "input_params and weight_params together must list each of the circuit's parameters "
            f"once, which fails for {', '.join(wrong[:5])}{', …' if len(wrong) > 5 else ''}."
        )
    by_name = {parameter.name: parameter for parameter in circuit.parameters}
    return inputs, weights, lower(circuit, {by_name.get(p.name, p) for p in inputs})
