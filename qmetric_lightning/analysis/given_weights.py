"""The weights at which a one-call measurement takes a circuit."""

import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real
from qmetric_lightning.layers.description import LayerCircuit


def flat_weights(layer: LayerCircuit, weights: Values | None) -> Tensor:
    """One float64 value for each of the layer's `weight_params`, on the CPU."""
    flat = torch.zeros(0) if weights is None else as_real(weights, "weights").flatten()
    if len(flat) != len(layer.weight_params) or not flat.isfinite().all():
        raise ValueError(
            f"The circuit has {len(layer.weight_params)} weights, and there are "
            f"{int(flat.isfinite().sum())} finite values for them. Pass weights= with one for each."
        )
    return flat.double().cpu()
