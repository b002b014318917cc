"""Runs a `TorchConnector`'s circuit on the torch simulator in place of its primitive."""

from copy import deepcopy
from typing import Any

import cloudpickle
import torch
from qiskit_machine_learning.connectors import TorchConnector
from torch import Tensor

from qmetric_lightning.layers.description import outputs_of_any_shape
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import shared_state
from qmetric_lightning.layers.qiskit.networks import describe_network, readout_state
from qmetric_lightning.layers.qiskit.primitives import network_noise


class AcceleratedConnector(TorchConnector):
    """A `TorchConnector` that gives its network's outputs without calling its primitive.

    It shares the parameters, and so the `state_dict`, of the connector that it is made from.
    """

    def __init__(self, connector: TorchConnector, engine: Engine) -> None:
        # TorchConnector's constructor would make new weights, and lose the hooks.
        vars(self).update(shared_state(connector))
        self.engine = engine
        engine.attach(self)
        self._compile()

    def _compile(self) -> None:
        circuit = describe_network(self.neural_network)
        self._outputs = self.engine.compile(circuit, network_noise(self.neural_network))
        self._readout = readout_state(self.neural_network)

    @torch.compiler.disable  # the simulator has compiled the circuit already
    def forward(self, input_data: Tensor | None = None) -> Tensor:
        """Outputs `(..., *output_shape)` for inputs `(..., num_inputs)`."""
        network, weights = self.neural_network, self.weight
        inputs = weights.new_zeros(0) if input_data is None else input_data
        if readout_state(network) != self._readout:
            self._compile()
        if inputs.requires_grad and not network.input_gradients:
            inputs = inputs.detach()
        outputs = outputs_of_any_shape(self._outputs, network.num_inputs, inputs, weights)
        return outputs.to_sparse() if self.sparse else outputs

    def __deepcopy__(self, copies: dict[int, Any]) -> "AcceleratedConnector":
        # Not through the pickled network, so that the caller can keep its primitive from a copy.
        twin = copies[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(super().__getstate__() | {"_outputs": None}, copies))
        twin._compile()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A SamplerQNN's interpret function is a lambda by default, which pickle refuses.
        network = cloudpickle.dumps(self.neural_network)
        uncompiled = {"_outputs": None, "_readout": None, "_neural_network": network}
        return super().__getstate__() | uncompiled

    def __setstate__(self, state: dict[str, Any]) -> None:
        network = cloudpickle.loads(state["_neural_network"])
        if "engine" not in state:  # a pickle of version 0.1
            state["engine"] = Engine(state.pop("memory_budget"), ignore_noise=True)
        super().__setstate__({**state, "_neural_network": network})
        self._compile()
