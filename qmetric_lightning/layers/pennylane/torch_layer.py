"""PennyLane's `TorchLayer` as a quantum layer. Importing this module does not import PennyLane."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import CallConvention, LayerCircuit
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import call_input, offers_circuit
from qmetric_lightning.layers.pennylane.qnode_layer import QNodeLayer
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall, Roles


def is_torch_layer(module: nn.Module) -> bool:
    """Whether the module is a `TorchLayer`. There can be none before PennyLane is imported."""
    pennylane = sys.modules.get("pennylane")
    return pennylane is not None and isinstance(module, pennylane.qnn.TorchLayer)


class PennyLaneLayer(QNodeLayer):
    """A `TorchLayer`, or a subclass."""

    module: Any

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        # A quantum function may be written for a batch, or for one row: it is read as it is called.
        self._input_ndim: int | None = None

    @property
    def overrides_forward(self) -> bool:
        from qmetric_lightning.layers.pennylane.accelerated_qnode import AcceleratedTorchLayer

        stock = sys.modules["pennylane"].qnn.TorchLayer.forward, AcceleratedTorchLayer.forward
        return type(self.module).forward not in stock

    @property
    def qnode(self) -> Any:
        return self.module.qnode

    def parameters(self) -> list[nn.Parameter]:
        return list(self.module.qnode_weights.values())

    def rows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        inputs = call_input(args, kwargs)
        self._input_ndim = None if inputs is None else inputs.ndim
        return super().rows(args, kwargs)

    def output_rows(self, output: Any, rows: int) -> Tensor:
        # Measurements returned as a tuple are stacked in front of the batch, and a list behind it.
        if isinstance(output, Tensor) and output.ndim > (self._input_ndim or 2) > 1:
            output = output.movedim(0, -2)
        return super().output_rows(output, rows)

    def describe(self, inputs: Tensor | None = None) -> LayerCircuit:
        # Unlike other refusals this one is not remembered: a later call may bring inputs.
        if inputs is None and self._description is None and not offers_circuit(self.module):
            raise NotMeasurableError(f"Layer {self.name!r} has not been called yet.")
        return super().describe(inputs)

    def accelerated(self, engine: Engine) -> nn.Module:
        from qmetric_lightning.layers.pennylane.accelerated_qnode import accelerated_torch_layer

        return accelerated_torch_layer(self.module, engine)

    def call_convention(self, inputs: Tensor | None) -> CallConvention:
        if inputs is None:
            raise NotMeasurableError(f"Layer {self.name!r} has not been called yet.")
        qml, module = sys.modules["pennylane"], self.module
        rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs
        arguments = {module.input_arg: rows, **module.qnode_weights}
        with qml.queuing.AnnotatedQueue():
            returned = self.qnode.func(**{k: v.to(rows, copy=True) for k, v in arguments.items()})
        readout = self.describe().readout
        if isinstance(returned, tuple) and len(returned) > 1 and isinstance(readout, Sequence):
            return CallConvention((len(returned), len(readout) // len(returned)), True, "inputs")
        is_number = isinstance(returned, qml.measurements.ExpectationMP)
        return CallConvention(() if is_number else None, dtype="inputs")

    def _read_circuit(self, inputs: Tensor | None) -> LayerCircuit:
        if inputs is None or offers_circuit(self.module):
            return super()._read_circuit(inputs)
        # `inputs` may be a copy on the CPU, and the function may hold tensors where it is called.
        device, dtype = self._called_with or (inputs.device, inputs.dtype)
        dtype = torch.promote_types(dtype, torch.float)
        row = torch.zeros(inputs.shape[-1], dtype=dtype, device=device)
        examples = {0: [row.sum()], 1: [row], None: [row[None], row]}
        module, errors = self.module, []
        weights = {name: w.detach().to(row) for name, w in module.qnode_weights.items()}
        for example in examples.get(self._input_ndim, [row[None]]):
            call = QuantumCall(self.qnode, (), {module.input_arg: example, **weights})
            roles = Roles([0], range(1, len(weights) + 1), {0: 0} if example.ndim == 2 else {})
            try:
                self._reading = self._read(call, roles)
                return self._reading.circuit
            except NotMeasurableError as error:
                errors.append(error)
        raise errors[0]
