"""A layer's outputs and gradients with the scatter that a device's would have."""

from collections.abc import Callable
from functools import partial
from math import pi, sqrt
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.noise.measurement import Distribution, NoisyReadout, Rng
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.simulator.circuit.job import RowExpressions

# Entries of a state times gates, over the shifted runs of one step. The fewest are made anyway.
_SHIFTED_WORK, _FEWEST_SHIFTED = 2**24, 4
_ANGLES: WeakKeyDictionary[NoisyReadout, tuple[RowExpressions, np.ndarray]] = WeakKeyDictionary()


class NoisyOutputs:
    """The `Outputs` of a `measurement`, sampled as `noise` says."""

    def __init__(self, measurement: NoisyReadout, noise: OutputNoise, draws: Draws) -> None:
        self.measurement, self.noise, self.draws = measurement, noise, draws
        self._is_exact = not (noise.is_sampled or measurement.trajectories)

    def __call__(self, inputs: Tensor | None, weights: Tensor | None) -> Tensor:
        weights = torch.zeros(0) if weights is None else weights
        inputs = weights.new_zeros(1, 0) if inputs is None else inputs
        if not (inputs.is_cpu and weights.is_cpu):
            return self(inputs.cpu(), weights.cpu()).to(inputs.device)
        noise, measurement = self.noise, self.measurement
        if self._is_exact:
            return measurement.outputs(inputs, weights, None)
        rng = self.draws.generator()
        outputs = measurement.outputs(inputs, weights, rng)
        if measurement.trajectories:
            self.draws.standard_error = sqrt(outputs.detach().var(0).mean() / len(outputs))
            outputs = outputs.mean(0)
        if not len(inputs):
            return outputs
        if noise.shots:
            drawn = sample(measurement.distributions(inputs, weights, rng), noise.shots, rng)
            outputs = _like(outputs, drawn) + (outputs - outputs.detach())
        if noise.precision:
            outputs = outputs + _like(outputs, rng.normal(0, noise.precision, outputs.shape))
        if outputs.requires_grad and (noise.gradient_shots or noise.gradient_precision):
            angles = self._angles()[0].values(inputs, weights, torch.float64)
            if angles.requires_grad:
                scatter = partial(self._scatter, inputs, weights, angles.detach(), rng)
                outputs = _Scattered.apply(outputs, angles, scatter)
        return outputs

    def _angles(self) -> tuple[RowExpressions, np.ndarray]:
        """The shifted gates' angles, and whether each has an input and a weight, `(gates, 2)`."""
        if self.measurement not in _ANGLES:
            layer, angles = self.measurement.layer, list(self.measurement.shifted[1].values())
            roles = layer.input_params, layer.weight_params
            uses = [
                [not set(role).isdisjoint(each.parameters) for role in roles] for each in angles
            ]
            _ANGLES[self.measurement] = (
                RowExpressions(angles, *roles),
                np.array(uses).reshape(-1, 2),
            )
        return _ANGLES[self.measurement]

    def _scatter(
        self, inputs: Tensor, weights: Tensor, angles: Tensor, rng: Rng, by_output: Tensor
    ) -> Tensor:
        """The error of parameter shift in the loss's gradient by each row's angles."""
        noise, by_row = self.noise, by_output.detach().double().flatten(1).numpy()
        norms = np.nan_to_num(np.linalg.norm(by_row, axis=1, keepdims=True), posinf=0)
        variances = np.full(angles.shape[1], noise.gradient_precision**2)
        gates = np.flatnonzero(self._angles()[1] @ [inputs.requires_grad, weights.requires_grad])
        if noise.gradient_shots and norms.any() and len(gates):
            # Each gate is shifted in one row, drawn by its share of the gradient's variance.
            shifted, gates = self.measurement.shifted[0], rng.permutation(gates)
            chosen = gates[: max(_FEWEST_SHIFTED, _SHIFTED_WORK // _work(shifted))]
            shares = (norms[:, 0] / norms.max()) ** 2
            rows = np.tile(rng.choice(len(norms), len(chosen), p=shares / shares.sum()), 2)
            moved = angles.numpy()[rows]
            moved[np.arange(len(rows)), np.tile(chosen, 2)] += np.repeat([pi, -pi], len(chosen)) / 2
            given = torch.cat([inputs.detach()[rows], torch.from_numpy(moved).float()], 1)
            parts = shifted.distributions(given, weights, rng)
            one_shot = sum(part.variance(by_row[rows] / norms[rows]) for part in parts)
            found = np.reshape(one_shot, (2, -1)).mean(0) / noise.gradient_shots
            variances[gates] += np.append(found, [found.mean()] * (len(gates) - len(found)))
        spread = noise.gradient_gain * norms * np.sqrt(variances)
        return torch.from_numpy(spread * rng.standard_normal(spread.shape))


def sample(distributions: list[Distribution], shots: int, rng: Rng) -> Any:
    """`(rows, outputs)` from so many shots of each setting."""
    return sum(
        each.outputs(rng.multinomial(shots, each.probabilities) / shots) for each in distributions
    )


def _like(outputs: Tensor, values: np.ndarray) -> Tensor:
    return torch.as_tensor(values, dtype=outputs.dtype).reshape(outputs.shape)


def _work(measurement: NoisyReadout) -> int:
    circuit, base = measurement.running.circuit, 4 if measurement.running.has_noise else 2
    return max(1, len(circuit.data)) * base**circuit.num_qubits


class _Scattered(torch.autograd.Function):
    """Passes the outputs on, and their gradient back. The angles get the gradient's error."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, angles: Tensor, scatter: Callable) -> Tensor:
        ctx.scatter = scatter
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        return by_output, ctx.scatter(by_output), None
