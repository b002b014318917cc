"""Qiskit Machine Learning's `TorchConnector` as a quantum layer."""

from typing import cast

import torch
from qiskit_machine_learning.connectors import TorchConnector
from torch import Tensor, nn

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import CallConvention, LayerCircuit
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.layer import QuantumLayer, offers_circuit
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.layers.qiskit.accelerated_connector import AcceleratedConnector
from qmetric_lightning.layers.qiskit.networks import describe_network, is_accelerated, misreading
from qmetric_lightning.layers.qiskit.primitives import network_noise


class ConnectorLayer(QuantumLayer):
    """A stock or accelerated connector, or a subclass of either."""

    module: TorchConnector

    @property
    def passes_input_gradients(self) -> bool:
        return bool(self.module.neural_network.input_gradients)

    @property
    def overrides_forward(self) -> bool:
        stock = TorchConnector.forward, AcceleratedConnector.forward
        return type(self.module).forward not in stock

    @property
    def is_stock(self) -> bool:
        return type(self.module) is TorchConnector and not is_accelerated(
            self.module.neural_network
        )

    def parameters(self) -> list[nn.Parameter]:
        # A subclass may add classical parameters, and a network may have no weights.
        weight = cast(nn.Parameter, self.module.weight)
        return [weight] if weight.numel() else []

    def weight_names(self) -> list[str]:
        weight_params = getattr(self.module.neural_network, "weight_params", None)
        if weight_params is None:
            return super().weight_names()
        return [parameter.name for parameter in weight_params]

    def noise(self) -> OutputNoise:
        own, module = network_noise(self.module.neural_network), self.module
        return module.engine.simulated(own) if isinstance(module, AcceleratedConnector) else own

    def configured_noise(self) -> OutputNoise:
        return network_noise(self.module.neural_network)

    def misreading(self) -> str | None:
        is_stock = not isinstance(self.module, AcceleratedConnector)
        fault = misreading(self.module.neural_network) if is_stock else None
        return fault and f"SamplerQNN gives {fault}"

    def accelerated(self, engine: Engine) -> nn.Module:
        module = self.module
        if isinstance(module, AcceleratedConnector):
            if not engine.chooses_noise and engine.method in (None, module.engine.method):
                return module
            engine = engine.after(module.engine)
        if type(module) not in (TorchConnector, AcceleratedConnector):
            raise UnsupportedCircuitError(
                f"Replacing it would lose what {type(module).__name__} adds to TorchConnector. "
                "Hold a plain TorchConnector in your module instead of subclassing it."
            )
        return AcceleratedConnector(module, engine)

    def call_convention(self, inputs: Tensor | None) -> CallConvention:
        return CallConvention(
            dtype="weights" if isinstance(self.module, AcceleratedConnector) else torch.float32,
            sparse=bool(self.module.sparse),
            input_gradients=self.passes_input_gradients,
        )

    def _read_circuit(self, inputs: Tensor | None) -> LayerCircuit:
        if offers_circuit(self.module):
            return super()._read_circuit(inputs)
        return describe_network(self.module.neural_network)
