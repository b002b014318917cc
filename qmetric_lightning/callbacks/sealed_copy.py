"""Runs a module whose circuit is unknown, with no effect on the run or on any device behind it."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.declared_layer import DeclaredLayer

_WAYS_OUT = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__float__}
_REMEDY = "Give it a method quantum_circuit() that returns a LayerCircuit."


class _StayInTorch(TorchFunctionMode):
    """A job for an estimator or a sampler needs numbers, so none can start while these stay in."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _WAYS_OUT:
            raise NotMeasurableError("its values leave torch, perhaps for a quantum device")
        return func(*args, **(kwargs or {}))


def sealed_copy(layer: DeclaredLayer) -> Callable[[Tensor], Tensor]:
    """A function of rows (rows, n_in) that evaluates a copy of the module as it is now."""

    def refuse(error: Exception) -> NotMeasurableError:
        return NotMeasurableError(
            f"Layer {layer.name!r} cannot be run on the side ({error}). {_REMEDY}"
        )

    try:
        with isolate_rng():
            twin = copy.deepcopy(layer.module).eval()
    except Exception as error:
        raise refuse(error) from error
    like = next((p for p in twin.parameters() if p.is_floating_point()), torch.zeros(()))

    def evaluate(rows: Tensor) -> Tensor:
        try:
            with isolate_rng(), _StayInTorch():
                return layer.replay(twin, rows.to(like)).cpu()
        except Exception as error:
            raise refuse(error) from error

    return evaluate
