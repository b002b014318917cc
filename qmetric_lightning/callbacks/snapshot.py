"""A layer's sampled inputs at one moment, and the one simulation that all metrics share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.callbacks.sample import Call, Sample, choose
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.declared_layer import DeclaredLayer
from qmetric_lightning.layers.description import LayerCircuit, Outputs
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.memory import BYTES_PER_AMPLITUDE, require_memory
from qmetric_lightning.simulator import compile_states, logical_qubits

# Fewer rows than this would cap EDQFS and FMCR by their number.
_FEWEST_STATES = 16
# From this width on simulating is the main cost, and single precision halves it.
_SINGLE_PRECISION_QUBITS = 8
# Its rounding would pass for sensitivity to a smaller perturbation than this.
_SINGLE_PRECISION_EPSILON = 1e-3


class Programs:
    """A layer's circuit and its compiled programs. Each is tried once."""

    def __init__(self, layer: QuantumLayer, memory_budget: int) -> None:
        self.layer = layer
        self.is_opaque = isinstance(layer, DeclaredLayer)
        """Whether the layer was declared by name and shows no circuit."""
        self._memory_budget = memory_budget
        self._results: dict[str, Any] = {}

    def qubits(self, circuit: LayerCircuit) -> int:
        return self._once("qubits", lambda: len(logical_qubits(circuit.circuit)))

    def states(self, circuit: LayerCircuit) -> Outputs:
        parts = circuit.circuit, circuit.input_params, circuit.weight_params
        budget = self._memory_budget
        return self._once("states", lambda: compile_states(*parts, memory_budget=budget))

    def outputs(self, circuit: LayerCircuit) -> Outputs:
        return self._once("outputs", lambda: circuit.compile_outputs(self._memory_budget))

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._results:
            try:
                self._results[name] = make()
            except Exception as error:
                self._results[name] = error
        if isinstance(result := self._results[name], Exception):
            raise result.with_traceback(None)
        return result


class Snapshot:
    """All is on the CPU: the accelerator's memory belongs to the training."""

    def __init__(
        self,
        programs: Programs,
        sample: Sample,
        first_call: Call | None,
        epoch: int,
        settings: Settings,
        *,
        current: bool,
    ) -> None:
        self.programs, self.sample, self.epoch = programs, sample, epoch
        self.layer = programs.layer
        self.current = current
        """Whether all of the sample's outputs came from `weights`, as in validation."""
        self.first_call = first_call
        self.is_measured = False
        self.weights = (
            first_call.weights if current and first_call else self.layer.weights()
        ).cpu()
        self._settings = settings

    @cached_property
    def circuit(self) -> LayerCircuit:
        return self.layer.describe(self.sample.inputs)

    @property
    def qubits(self) -> int:
        return self.programs.qubits(self.circuit)

    @cached_property
    def inputs(self) -> Tensor:
        """(rows, n_in) in the precision to simulate in; (1, 0) if the layer takes none."""
        inputs, precision = self.sample.inputs, torch.float64
        try:
            if not self.circuit.input_params:
                inputs = inputs[:1, :0]
            if (
                self.qubits >= _SINGLE_PRECISION_QUBITS
                and self._settings.epsilon >= _SINGLE_PRECISION_EPSILON
                and self.weights.dtype != torch.float64
            ):
                precision = torch.float32
        except NotMeasurableError:
            pass
        return (inputs if inputs.shape[1] else inputs[:1]).to(precision, copy=True)

    def subset(self, count: int) -> Tensor | slice:
        """The indices of at most `count` evenly spread rows."""
        rows = len(self.inputs)
        if rows <= count:
            return slice(rows)
        return choose(self.sample.positions, count, self._settings.seed)

    def require_states_fit(self) -> None:
        """Refuse a circuit that is too wide, in the same words for every metric."""
        needed = min(len(self.inputs), _FEWEST_STATES) * BYTES_PER_AMPLITUDE * 2**self.qubits
        require_memory(needed, self._settings.memory_budget, f"Simulating {self.qubits} qubits")

    @cached_property
    def state_rows(self) -> Tensor | slice:
        """The rows whose states fit the memory budget."""
        self.require_states_fit()
        return self.subset(self._settings.memory_budget // (BYTES_PER_AMPLITUDE * 2**self.qubits))

    @cached_property
    def states(self) -> Tensor:
        """(rows, 2**qubits) for `state_rows`."""
        inputs = self.inputs[self.state_rows]
        return self.programs.states(self.circuit)(inputs, self.weights.to(inputs.dtype))

    def some_states(self, count: int) -> Tensor:
        """At most `count` of `states`, evenly spread."""
        if len(self.states) <= count:
            return self.states
        positions = self.sample.positions[self.state_rows]
        return self.states[choose(positions, count, self._settings.seed)]

    @cached_property
    def function(self) -> Callable[[Tensor], Tensor]:
        """The layer's exact outputs as a function of rows, at this moment's weights."""
        if isinstance(self.layer, DeclaredLayer):
            return self.layer.as_function()
        program, weights = self.programs.outputs(self.circuit), self.weights.to(self.inputs.dtype)
        return lambda rows: program(rows, weights).reshape(len(rows), -1)

    def release(self) -> None:
        """Drop the states, which can be large; the snapshot is kept until the next one."""
        vars(self).pop("states", None)
