"""Classical functions of a layer's inputs and flat weights, to take its circuit's place."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.layers.description import LayerCircuit, Outcomes, Outputs
from qmetric_lightning.quantities.frequencies import AllowedFrequencies

SURROGATE_FREQUENCIES = 256
# Short of the range's ends, where a loss may take the logarithm of 0.
_EDGE = 1 - 1e-6


def matched_network(
    circuit: LayerCircuit, inputs: Tensor, shape: torch.Size, wanted: int
) -> tuple[Outputs, Tensor]:
    """A tanh network with about `wanted` weights in the place of `circuit`, and starting weights.

    It has a hidden layer if that would be no bottleneck. Else it is one layer, with only some of
    its connections if need be. Its inputs are standardised as `inputs` `(rows, inputs)` would be.
    """
    width, columns = inputs.shape[1], shape.numel()
    variance = (inputs - (centre := inputs.mean(0))).square().mean(0)
    scale = torch.where(variance > 1e-12, variance.rsqrt(), 1.0)
    hidden = max(round((wanted - columns) / (width + 1 + columns)), min(width, columns), 1)
    deep_size = hidden * (width + 1 + columns) + columns
    flat_size = min(max(wanted, width, columns), (width + 1) * columns)
    if width and abs(deep_size - wanted) < abs(flat_size - wanted):
        network = partial(_two_layers, hidden, columns)
        fan_in = torch.tensor([width] * hidden * (width + 1) + [hidden] * columns * (hidden + 1))
    else:
        network = partial(_one_layer, _connections(width, columns)[:flat_size], columns)
        fan_in = torch.full((flat_size,), max(flat_size / columns - 1, 1))
    in_range = _range_of(circuit, shape)

    def outputs(rows: Tensor, weights: Tensor) -> Tensor:
        return in_range(network((rows - centre.to(rows)) * scale.to(rows), weights))

    return outputs, (2 * torch.rand(len(fan_in)) - 1) * fan_in.rsqrt()  # type: ignore[return-value]


def fourier_surrogate(
    circuit: LayerCircuit, allowed: AllowedFrequencies, shape: torch.Size, seed: int
) -> tuple[Outputs, Tensor, bool]:
    """A trainable sum of waves, its starting weights, and whether the frequencies are a sample.

    Half of a sample are the lowest. Most frequencies mix many inputs, and a fair draw alone would
    miss the few simple ones on which a shallow circuit lives.
    """
    frequencies = allowed.lowest_vectors(SURROGATE_FREQUENCIES + 1)
    if is_sampled := len(frequencies) > SURROGATE_FREQUENCIES:
        half = SURROGATE_FREQUENCIES // 2
        both = torch.cat([frequencies[:half], allowed.vectors(half, seed)])
        frequencies = both.round(decimals=8).unique(dim=0)
    # For the same reason a wave counts for less the more waves are as slow as it is.
    norms = frequencies.abs().sum(1)
    amplitudes = (norms[:, None] >= norms - 1e-8).sum(1).rsqrt().repeat(2)
    in_range, columns = _range_of(circuit, shape), shape.numel()

    def outputs(rows: Tensor, weights: Tensor) -> Tensor:
        phases = allowed.values(rows) @ frequencies.T.to(rows)
        waves = torch.cat([phases.cos(), phases.sin()], dim=1) * amplitudes.to(rows)
        matrix = weights.view(-1, columns)
        return in_range(torch.addmm(matrix[-1], waves, matrix[:-1]))

    return outputs, 0.05 * torch.randn((len(amplitudes) + 1) * columns), is_sampled  # type: ignore[return-value]


def _two_layers(hidden: int, columns: int, rows: Tensor, weights: Tensor) -> Tensor:
    sizes = [hidden * rows.shape[1], hidden, columns * hidden, columns]
    first, bias, second, offset = weights.split(sizes)
    inner = F.linear(rows, first.view(hidden, -1), bias).tanh()
    return F.linear(inner, second.view(columns, -1), offset).tanh()


def _one_layer(places: Tensor, columns: int, rows: Tensor, weights: Tensor) -> Tensor:
    size = columns * (rows.shape[1] + 1)
    matrix = weights.new_zeros(size).index_copy(0, places, weights).view(columns, -1)
    return F.linear(rows, matrix[:, :-1], matrix[:, -1]).tanh()


def _connections(width: int, columns: int) -> Tensor:
    """Places in a `(columns, width + 1)` matrix: one for each input and output, then biases."""
    biases = torch.arange(columns) * (width + 1) + width
    if not width:
        return biases
    order, first = torch.arange(width * columns), max(width, columns)
    places = order % columns * (width + 1) + (order + order // math.lcm(width, columns)) % width
    return torch.cat([places[:first], biases, places[first:]])


def _range_of(circuit: LayerCircuit, shape: torch.Size) -> partial[Tensor]:
    """Keeps values where the circuit's outputs lie, on which the rest of the model may rely."""
    if isinstance(circuit.readout, Outcomes):
        return partial(_probabilities, shape)
    bounds = []
    for observable in circuit.readout:
        terms = [(set(label) == {"I"}, value.real) for label, value in observable.to_list()]
        middle = sum(value for is_constant, value in terms if is_constant)
        bounds.append([middle, sum(abs(value) for is_constant, value in terms if not is_constant)])
    return partial(_expectations, *torch.tensor(bounds, dtype=torch.float64).T)


def _probabilities(shape: torch.Size, values: Tensor) -> Tensor:
    # The factor lets values between -1 and 1 come close to certainty.
    return ((2 + math.log(shape.numel())) * values).softmax(1).unflatten(1, shape)


def _expectations(middle: Tensor, reach: Tensor, values: Tensor) -> Tensor:
    return torch.addcmul(middle.to(values), reach.to(values), values.clamp(-_EDGE, _EDGE))
