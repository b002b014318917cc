"""A plain torch module that runs any `LayerCircuit` on the simulator."""

from collections.abc import Mapping
from copy import copy, deepcopy
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.layers.description import (
    CallConvention,
    LayerCircuit,
    Outcomes,
    Outputs,
    outputs_of_any_shape,
)
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import QuantumLayer, call_input, shared_state
from qmetric_lightning.layers.noise.noisy_outputs import NoisyOutputs
from qmetric_lightning.layers.output_noise import NO_NOISE, OutputNoise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

Weights = Tensor | Mapping[str, nn.Parameter]
"""Starting values for one parameter named ``weight``, or existing parameters by name, in order."""


class _Compiled:
    """A circuit and its program. Neither ever changes, so a module's copies share them."""

    __slots__ = "circuit", "engine", "outputs", "own"

    def __init__(self, circuit: LayerCircuit, engine: Engine, own: OutputNoise) -> None:
        self.circuit, self.engine, self.own = circuit, engine, own
        self.outputs = engine.compile(circuit, own)

    def __deepcopy__(self, copies: dict[int, Any]) -> "_Compiled":
        twin = object.__new__(_Compiled)
        twin.circuit, twin.own, twin.outputs = self.circuit, self.own, self.outputs
        twin.engine = deepcopy(self.engine, copies)
        if isinstance(self.outputs, NoisyOutputs):  # only its draws are copied
            twin.outputs = deepcopy(self.outputs, copies)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self.circuit, self.engine, self.own)


class CircuitModule(nn.Module):
    """The circuit's outputs, `(..., *shape)` for inputs `(..., inputs)`.

    They are exact until `set_engine` or `accelerate` asks for noise. `own_noise` is that of the
    layer for which the module stands.
    """

    def __init__(
        self,
        circuit: LayerCircuit,
        weights: Weights,
        convention: CallConvention | None = None,
        *,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        own_noise: OutputNoise = NO_NOISE,
    ) -> None:
        super().__init__()
        self.convention = convention or CallConvention()
        self.engine, self.own_noise = Engine(memory_budget, ignore_noise=True), own_noise
        self.set_circuit(circuit, weights)

    def quantum_circuit(self) -> LayerCircuit:
        """A copy of the circuit, to edit and pass to `set_circuit`."""
        return _own_copy(self._compiled.circuit)

    def set_circuit(self, circuit: LayerCircuit, weights: Weights | None = None) -> None:
        """Run `circuit` from now on. Without `weights` it takes the present parameters."""
        present = dict(self.named_parameters(remove_duplicate=False))
        if isinstance(weights, Tensor):
            trains = not present or any(p.requires_grad for p in present.values())
            weights = {"weight": nn.Parameter(weights.detach().clone(), trains)}
        weights = present if weights is None else weights
        count = sum(parameter.numel() for parameter in set(weights.values()))
        if count != len(circuit.weight_params):
            raise ValueError(
                f"The circuit has {len(circuit.weight_params)} weight_params, and there are "
                f"{count} weights. Pass weights with one value for each."
            )
        self._compiled = _Compiled(_own_copy(circuit), self.engine, self.own_noise)
        for name in present:
            delattr(self, name)
        for name, parameter in weights.items():
            self.register_parameter(name.replace(".", "_"), parameter)

    def set_engine(self, engine: Engine) -> None:
        """Simulate in this way from now on."""
        self._compiled = _Compiled(self._compiled.circuit, engine, self.own_noise)
        self.engine = engine
        engine.attach(self)

    def use_outputs(self, outputs: Outputs) -> None:
        """Take the circuit's outputs from this function, until the circuit or the engine is set."""
        self._compiled.outputs = outputs

    @torch.compiler.disable  # the simulator has compiled the circuit already
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """The first tensor among the arguments holds the inputs."""
        convention, width = self.convention, len(self._compiled.circuit.input_params)
        weights = torch.cat([p.flatten() for p in self.parameters()] or [torch.zeros(0)])
        inputs = call_input(args, kwargs)
        inputs = weights.new_zeros(0) if inputs is None else torch.atleast_1d(inputs)
        if convention.dtype == "inputs":
            weights = weights.to(inputs)
        if not convention.input_gradients:
            inputs = inputs.detach()
        inputs, leading = inputs if width else inputs[..., :0], inputs.shape[:-1]
        outputs = outputs_of_any_shape(self._compiled.outputs, width, inputs, weights)
        shape = convention.shape
        if shape is not None and prod(shape) == prod(outputs.shape[len(leading) :]):
            outputs = outputs.reshape((*leading, *shape))
            if convention.stacked:
                outputs = outputs.movedim(len(leading), 0).contiguous()
        if isinstance(convention.dtype, torch.dtype):
            outputs = outputs.to(convention.dtype)
        return outputs.to_sparse() if convention.sparse else outputs


class CircuitModuleLayer(QuantumLayer):
    """A `CircuitModule` as a quantum layer."""

    module: CircuitModule

    @property
    def passes_input_gradients(self) -> bool:
        return self.module.convention.input_gradients

    def noise(self) -> OutputNoise:
        return self.module.engine.simulated(self.module.own_noise)

    def accelerated(self, engine: Engine) -> nn.Module:
        twin = copy(self.module)
        vars(twin).update(shared_state(self.module))
        twin.set_engine(engine.after(twin.engine))
        return twin

    def output_rows(self, output: Any, rows: int) -> Tensor:
        convention = self.module.convention
        if convention.stacked and prod(convention.shape or ()) * rows == output.numel():
            output = output.movedim(0, -2)
        return super().output_rows(output, rows)

    def call_convention(self, inputs: Tensor | None) -> CallConvention:
        return self.module.convention


def _own_copy(described: LayerCircuit) -> LayerCircuit:
    readout = described.readout
    if not isinstance(readout, Outcomes):
        readout = [observable.copy() for observable in readout]
    elif readout.columns is not None:  # as numbers, not through the user's function
        readout = replace(readout, columns=list(readout.columns))
    inputs, weights = list(described.input_params), list(described.weight_params)
    return LayerCircuit(described.circuit.copy(), inputs, weights, readout)
