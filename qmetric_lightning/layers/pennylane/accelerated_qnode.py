"""A QNode and a `TorchLayer` that run on the torch simulator in place of their device."""

from copy import copy
from typing import Any

import pennylane as qml
import torch
from torch import Tensor

from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import shared_state
from qmetric_lightning.layers.pennylane.channels import qnode_noise
from qmetric_lightning.layers.pennylane.qnode_simulator import QNodeSimulator


class AcceleratedQNode(qml.QNode):
    """Takes and returns what the QNode does. A transform of it is a stock QNode again."""

    is_accelerated = True
    simulator: QNodeSimulator

    def __init__(self, qnode: qml.QNode, engine: Engine) -> None:
        if isinstance(qnode, AcceleratedQNode):
            engine = engine.after(qnode.simulator.engine)
        if (own := qnode_noise(qnode)).is_hardware:
            engine.simulated(own)  # refuses now, unless told what to simulate
        self.__dict__.update(vars(copy(qnode)), _tape=None, _qfunc_output=None)
        self.simulator = QNodeSimulator(engine)

    @torch.compiler.disable  # the simulator has compiled the circuit already
    def _impl_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.simulator(self, args, kwargs)


class AcceleratedTorchLayer(qml.qnn.TorchLayer):
    """Spares the splitting and joining of the measurements, which costs more than simulating."""

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        """What `TorchLayer` returns."""
        qnode, rows = self.qnode, inputs.flatten(0, -2) if inputs.ndim > 2 else inputs
        if not isinstance(qnode, AcceleratedQNode):
            return super().forward(inputs)
        weights = {name: weight.to(rows) for name, weight in self.qnode_weights.items()}
        plan, tensors = qnode.simulator.plan(qnode, (), {self.input_arg: rows, **weights})
        if plan is None or plan.reading.roles.axes != ({0: 0} if rows.ndim == 2 else {}):
            return super().forward(inputs)
        returned, shape = plan.reading.returned, (*inputs.shape[:-1], sum(plan.widths))
        if isinstance(returned, list) or (len(plan.widths) == 1 and plan.widths[0] > 1):
            outputs = plan.run(tensors).to(inputs.dtype)
            return outputs if outputs.shape == shape else outputs.reshape(shape)
        return super().forward(inputs)


def accelerated_torch_layer(layer: qml.qnn.TorchLayer, engine: Engine) -> qml.qnn.TorchLayer:
    """A layer with the same parameters, hooks and `state_dict`. A subclass keeps its class."""
    kind: Any = AcceleratedTorchLayer if type(layer) is qml.qnn.TorchLayer else type(layer)
    twin = object.__new__(kind)
    vars(twin).update(shared_state(layer), qnode=AcceleratedQNode(layer.qnode, engine))
    twin.qnode.simulator.engine.attach(twin)
    return twin
