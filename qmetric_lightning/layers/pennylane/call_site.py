"""The module that stands for a bare QNode, so that it can be listened to like any other layer."""

import sys
from contextlib import suppress
from time import perf_counter
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function


class CallSite(nn.Module):
    """Each of the QNode's calls is repeated here. The model goes on with the real results."""

    call_seconds = 0.0
    _outputs: Any = None

    def forward(self, inputs: Tensor) -> Any:
        return self._outputs

    def repeat(self, rows: Tensor, start: float, results: Any) -> None:
        """The call that began at `start` gave `results` for `rows`."""
        seconds, outputs = perf_counter() - start, results
        parts, _ = sys.modules["pennylane"].pytrees.flatten(results)
        with suppress(RuntimeError, TypeError):  # then the listeners refuse the results
            outputs = torch.cat([torch.as_tensor(p).reshape(len(rows), -1) for p in parts], 1)
        vars(self).update(_outputs=outputs, call_seconds=seconds)
        self(rows)
        vars(self).update(_outputs=None)
        if outputs is not results and has_torch_function([outputs]):
            first = 0
            for part in parts:
                if isinstance(part, Tensor):
                    measurement = _Measurement(outputs, part, first)
                    handle_torch_function(measurement, [outputs], outputs)
                    first = measurement.columns.stop


class _Measurement:
    """Shows a tracer of torch's operations that a result is part of the site's outputs."""

    __name__ = "measurement"

    def __init__(self, outputs: Tensor, result: Tensor, first: int) -> None:
        self.columns = slice(first, first + result.numel() // len(outputs))
        is_batched = result.ndim > (result.numel() > len(outputs))
        self._shape = (-1, *result.shape[1:]) if is_batched else result.shape
        self._outputs, self._result = ref(outputs), ref(result)

    def __call__(self, outputs: Tensor) -> Tensor | None:
        if outputs is self._outputs():
            return self._result()
        return outputs[:, self.columns].reshape(self._shape)
