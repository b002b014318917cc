"""A copy of a model whose derivatives are exact, and can be taken for many rows at once."""

from math import prod

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.layers.qiskit.connector_layer import ConnectorLayer
from qmetric_lightning.layers.replica import Replica


def linearized_copy(model: nn.Module, memory_budget: int) -> Replica[nn.Module]:
    """A copy in evaluation mode, whose connectors run on the simulator."""
    replica = Replica(model)
    for layer in find_quantum_layers(replica.model.eval()):
        if isinstance(layer, ConnectorLayer) and not layer.overrides_forward:
            vars(layer.module)["forward"] = _LinearizedConnector(layer, memory_budget)
        else:
            _require_exact_derivatives(layer)
    return replica


def in_double(values: Tensor) -> Tensor:
    """In float64, which MPS lacks: from there the values go to the CPU, still differentiable."""
    return (values.cpu() if values.is_mps else values).double()


def _require_exact_derivatives(layer: QuantumLayer) -> None:
    if layer.noise().is_sampled:
        raise NotMeasurableError(
            f"Layer {layer.name!r} is sampled, and its noise would pass for information. Run it "
            "without shots."
        )
    if not layer.passes_input_gradients:
        raise NotMeasurableError(
            f"Layer {layer.name!r} hides the derivatives by its inputs. Set input_gradients=True."
        )


class _LinearizedConnector:
    """A connector's exact outputs and first derivatives, as plain torch operations.

    Unlike the simulator's backward pass, those can be batched over many rows' gradients at once.
    The derivatives by the inputs are there even if the network would not pass them on.
    """

    def __init__(self, layer: QuantumLayer, memory_budget: int) -> None:
        described, self._connector = layer.describe(), layer.module
        by_row = [*described.input_params, *described.weight_params]
        self._outputs = LayerCircuit(
            described.circuit, by_row, [], described.readout
        ).compile_outputs(memory_budget)

    def __call__(self, input_data: Tensor | None = None) -> Tensor:
        weights = self._connector.get_parameter("weight")
        inputs = weights.new_zeros(0) if input_data is None else input_data
        leading = inputs.shape[:-1]
        rows = inputs.reshape(prod(leading), inputs.shape[-1])
        values = torch.cat([rows, weights.expand(len(rows), -1)], 1)
        # In double precision, so that a probability near 0 stays in step with its derivative.
        point = in_double(values.detach()).requires_grad_()
        exact = self._outputs(point, None)
        outputs = exact.detach().flatten(1).to(weights)
        if exact.requires_grad and values.requires_grad:
            slopes = [
                torch.autograd.grad(column.sum(), point, retain_graph=True, materialize_grads=True)
                for column in exact.flatten(1).unbind(1)
            ]
            jacobian = torch.stack([slope for (slope,) in slopes], 1).to(values)
            change = jacobian @ (values - values.detach())[..., None]
            outputs = outputs + change[..., 0].to(weights.dtype)
        return outputs.reshape(*leading, *exact.shape[1:])
