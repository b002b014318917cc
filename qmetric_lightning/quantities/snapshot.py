"""A layer's sampled inputs at one moment, and the one simulation that all quantities share."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from qiskit import QuantumCircuit
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError, UnsupportedCircuitError
from qmetric_lightning.layers.declared_layer import DeclaredLayer
from qmetric_lightning.layers.description import LayerCircuit, Outputs
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.memory import BYTES_PER_AMPLITUDE, require_memory
from qmetric_lightning.quantities.sample import LayerCall, Sample
from qmetric_lightning.quantities.settings import Sampling, Settings
from qmetric_lightning.quantities.shared_work import SharedWork
from qmetric_lightning.simulator import (
    Program,
    compile_angles,
    compile_states,
    flatten,
    logical_qubits,
)
from qmetric_lightning.simulator.buffers import zeros

T = TypeVar("T")

_FEWEST_ROWS = 16
_CACHED_AMPLITUDES = 2**17
# From this width on simulating is the main cost, and single precision halves it.
_SINGLE_PRECISION_QUBITS = 8
# Its rounding would pass for sensitivity to a smaller perturbation than this.
_SINGLE_PRECISION_EPSILON = 1e-3
# What a row is taken to cost in a layer whose circuit is unknown.
_OPAQUE_ROW_WORK = 2**10
# The amplitudes × gates that the simulator does in a nanosecond, and a row's fixed nanoseconds.
_STATE_RATE, _OUTPUT_RATE, _ROW_COST = 24, 48, 300


def simulation_work(circuit: QuantumCircuit) -> int:
    """Amplitudes × gates: the cost of one state, from which default sample sizes follow."""
    try:
        gates = flatten(circuit).size()
    except UnsupportedCircuitError:
        # Amplitude encoding has no gates until it is bound, yet the simulator runs it.
        gates = circuit.size()
    return 2 ** len(logical_qubits(circuit)) * max(gates, 1)


@dataclass(eq=False)
class Snapshot:
    """All is on the CPU: the accelerator's memory belongs to the training.

    The first rows of the sample, however many, are an even spread of all. So a quantity takes as
    many as it can afford, and gets the same ones in every epoch.
    """

    layer: QuantumLayer
    sample: Sample
    weights: Tensor
    trainable: int | None
    """How many of the weights train; None if that is not known."""
    settings: Settings
    sampling: Sampling
    other: Sequence[int] | None = None
    """The second set of qubits for QMI. By default all but the subsystem."""
    epoch: int = 0
    current: bool = True
    """Whether all of the sample's outputs came from `weights`, as in validation."""
    first_call: LayerCall | None = None
    shared: SharedWork = field(default_factory=SharedWork)
    """What depends on the circuit alone. All snapshots of one circuit have the same."""
    _states: Tensor | None = None
    _probabilities: Tensor | None = None

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Work out something about the circuit, or fail to, once for the whole run."""
        return self.shared.once(name, make)

    @property
    def is_opaque(self) -> bool:
        """Whether the layer was declared by name and shows no circuit."""
        return isinstance(self.layer, DeclaredLayer)

    @cached_property
    def circuit(self) -> LayerCircuit:
        return self.layer.describe(self.sample.inputs)

    @property
    def qubits(self) -> int:
        circuit = self.circuit.circuit
        return self.once("qubits", lambda: len(logical_qubits(circuit)))

    @property
    def flat(self) -> QuantumCircuit:
        """The circuit in standard gates."""
        circuit = self.circuit.circuit
        return self.once("flat", lambda: flatten(circuit))

    @cached_property
    def row_work(self) -> int:
        """Amplitudes × gates: what simulating one row costs."""
        try:
            circuit = self.circuit.circuit
        except NotMeasurableError:
            return _OPAQUE_ROW_WORK
        return self.once("work", lambda: simulation_work(circuit))

    @cached_property
    def output_work(self) -> int:
        """As `row_work`, for the outputs, which need only the gates in their light cones."""
        with suppress(NotMeasurableError):
            return min(self.row_work, getattr(self.program, "work", self.row_work))
        return self.row_work

    @property
    def state_cost(self) -> float:
        """Roughly the nanoseconds that one row's state takes."""
        return self.row_work / _STATE_RATE + _ROW_COST

    @property
    def output_cost(self) -> float:
        """Roughly the nanoseconds that one row's outputs take."""
        return self.output_work / _OUTPUT_RATE + _ROW_COST

    @cached_property
    def inputs(self) -> Tensor:
        """(rows, n_in) in the precision to simulate in; (1, 0) if the layer takes none."""
        inputs, precision = self.sample.inputs, torch.float64
        with suppress(NotMeasurableError):
            if not self.circuit.input_params:
                inputs = inputs[:1, :0]
            if (
                self.qubits >= _SINGLE_PRECISION_QUBITS
                and self.settings.epsilon >= _SINGLE_PRECISION_EPSILON
                and self.weights.dtype != torch.float64
            ):
                precision = torch.float32
        return (inputs if inputs.shape[1] else inputs[:1]).to(precision, copy=True)

    @property
    def population(self) -> float:
        """How many rows the sample was taken from."""
        return self.sample.seen if self.inputs.shape[1] else 1

    def affordable_rows(self, rows: float) -> int:
        """So many rows, or all that the user asked for with `max_samples`."""
        return min(len(self.inputs), self.settings.max_samples or max(int(rows), _FEWEST_ROWS))

    def affordable_states(self, rows: float) -> int:
        """`affordable_rows`, or as many of their states as the memory budget holds."""
        size, budget = BYTES_PER_AMPLITUDE * 2**self.qubits, self.settings.memory_budget
        work = f"Simulating {self.qubits} qubits"
        require_memory(min(len(self.inputs), _FEWEST_ROWS) * size, budget, work)
        return min(self.affordable_rows(rows), budget // size)

    def in_order(self, rows: int) -> Tensor:
        """The indices of the first `rows` rows, in the order in which the layer met them."""
        return self.sample.positions[: min(rows, len(self.inputs))].argsort()

    def states(self, rows: int) -> Tensor:
        """(rows, 2**qubits), of the first rows. Ask `affordable_states` for their number."""
        known = 0 if self._states is None else len(self._states)
        if self._states is None or known < rows:
            layer, budget = self.circuit, self.settings.memory_budget
            parts = layer.circuit, layer.input_params, layer.weight_params
            program = self.once("states", lambda: compile_states(*parts, memory_budget=budget))
            more = program(self.inputs[known:rows], self.weights.to(self.inputs.dtype))
            self._states = more if self._states is None else torch.cat([self._states, more])
        return self._states[:rows]

    def probabilities(self, rows: int) -> Tensor:
        """As `states`, of each outcome."""
        if self._probabilities is None or len(self._probabilities) < rows:
            states = self.states(rows)
            self._probabilities = zeros(len(states), states.shape[1], states.real.dtype)
            step = max(_CACHED_AMPLITUDES // states.shape[1], 1)
            for part, result in zip(
                states.split(step), self._probabilities.split(step), strict=True
            ):
                torch.add(*torch.view_as_real(part).square().unbind(-1), out=result)
        return self._probabilities[:rows]

    @property
    def program(self) -> Outputs:
        """The layer's exact outputs as a function of rows and weights."""
        circuit, budget = self.circuit, self.settings.memory_budget
        return self.once("outputs", lambda: circuit.compile_outputs(budget))

    @property
    def angles(self) -> Program:
        """The angles of the gates that read an input, as a function of rows and weights."""
        layer = self.circuit
        parts = layer.circuit, layer.input_params, layer.weight_params
        return self.once("angles", lambda: compile_angles(*parts))

    @cached_property
    def function(self) -> Callable[[Tensor], Tensor]:
        """The layer's exact outputs, (rows, n_out), as a function of rows, at these weights."""
        if isinstance(self.layer, DeclaredLayer):
            return self.layer.as_function()
        program, weights = self.program, self.weights.to(self.inputs.dtype)
        return lambda rows: program(rows, weights).reshape(len(rows), -1)

    def release(self) -> None:
        """Drop the states, which can be large; the snapshot is kept until the next one."""
        self._states = self._probabilities = None
