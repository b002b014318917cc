"""An `EstimatorQNN` and a `SamplerQNN` that run on the torch simulator in place of a primitive."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from qiskit_machine_learning.neural_networks import EstimatorQNN, NeuralNetwork, SamplerQNN
from torch import Tensor

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.qiskit.networks import describe_network, readout_state
from qmetric_lightning.layers.qiskit.primitives import primitive_noise


class _AcceleratedNetwork(NeuralNetwork):
    """Takes and returns NumPy arrays in double precision, as the network that it is made from."""

    is_accelerated = True
    engine: Engine

    def __init__(self, network: NeuralNetwork, engine: Engine) -> None:
        vars(self).update(vars(network), engine=engine, _readout=None)
        self._program(by_row=False)  # refuses now what it cannot run

    def _program(self, by_row: bool) -> Outputs:
        """With `by_row` the weights are inputs too, so that each row has its own gradient."""
        if (readout := readout_state(self)) != self._readout:
            self._readout: Any = readout
            self._programs: dict[bool, Outputs] = {}
        if by_row not in self._programs:
            circuit = describe_network(self)
            if by_row:
                everything = [*circuit.input_params, *circuit.weight_params]
                circuit = replace(circuit, input_params=everything, weight_params=[])
            self._programs[by_row] = self.engine.compile(circuit, primitive_noise(self))
        return self._programs[by_row]

    def _forward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> Any:
        return self._array(self._program(by_row=False)(*_tensors(input_data, weights)))

    def _backward(self, input_data: np.ndarray | None, weights: np.ndarray | None) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            rows, shared = _tensors(input_data, weights)
            point = torch.cat([rows, shared.expand(len(rows), -1)], 1).requires_grad_()
            outputs = self._program(by_row=True)(point, None).flatten(1)
            slopes = point.new_zeros(len(point), prod(self.output_shape), point.shape[1])
            for at in range(outputs.shape[1] if outputs.requires_grad else 0):
                (slopes[:, at],) = torch.autograd.grad(
                    outputs[:, at].sum(), point, retain_graph=True, materialize_grads=True
                )
        parts = slopes.unflatten(1, self.output_shape).tensor_split([self.num_inputs], -1)
        return self._array(parts[0]) if self.input_gradients else None, self._array(parts[1])

    def _array(self, values: Tensor) -> Any:
        if self.sparse:
            from sparse import COO  # type: ignore[import-not-found]

            return COO(values.numpy())
        return values.numpy()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readout": None, "_programs": {}}


class AcceleratedEstimatorQNN(_AcceleratedNetwork, EstimatorQNN):
    """An `EstimatorQNN` that never calls its estimator."""


class AcceleratedSamplerQNN(_AcceleratedNetwork, SamplerQNN):
    """A `SamplerQNN` that never calls its sampler."""


def accelerated_network(network: NeuralNetwork, engine: Engine) -> NeuralNetwork:
    """The network's form on the simulator. The original stays as it is."""
    for kind in (AcceleratedEstimatorQNN, AcceleratedSamplerQNN):
        if type(network) in (kind, kind.__bases__[1]):
            return kind(network, engine.after(network.engine) if type(network) is kind else engine)
    raise UnsupportedCircuitError(
        f"{type(network).__name__} is neither a plain EstimatorQNN nor a plain SamplerQNN, so what "
        "it adds would be lost."
    )


def _tensors(inputs: np.ndarray | None, weights: np.ndarray | None) -> tuple[Tensor, Tensor]:
    return (
        torch.from_numpy(np.zeros((1, 0)) if inputs is None else inputs),
        torch.from_numpy(np.zeros(0) if weights is None else weights),
    )
