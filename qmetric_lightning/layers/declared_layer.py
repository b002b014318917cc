"""A module that the user declared quantum by name, and that shows no circuit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.layer import QuantumLayer, call_input


class DeclaredLayer(QuantumLayer):
    """Only torch's convention is known of it: the first dimension counts the samples."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, module)
        self._input_shape = torch.Size()
        self._gets_more_arguments = False

    def rows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        inputs = call_input(args, kwargs)
        self._input_shape = torch.Size() if inputs is None else inputs.shape
        self._gets_more_arguments |= len(args) + len(kwargs) > 1
        if inputs is None or inputs.ndim < 2:
            return super().rows(args, kwargs)
        return inputs.detach().flatten(1)

    def output_rows(self, output: Any, rows: int) -> Tensor:
        if isinstance(output, Tensor) and output.ndim and rows and len(output) % rows:
            raise NotMeasurableError(
                f"Layer {self.name!r} returned shape {tuple(output.shape)} for {rows} samples. "
                "Put the samples in the first dimension."
            )
        return super().output_rows(output, rows)

    def replay(self, twin: nn.Module, rows: Tensor) -> Tensor:
        """(rows, n_out): call a copy of the module on `rows` as the model calls the module."""
        if self._gets_more_arguments:
            raise NotMeasurableError("it is called with more arguments than its input")
        # Not `twin(...)`, which would run the user's hooks.
        if len(self._input_shape) < 2:
            outputs = torch.stack([twin.forward(row.reshape(self._input_shape)) for row in rows])
        else:
            outputs = twin.forward(rows.unflatten(1, self._input_shape[1:]))
        return outputs.reshape(len(rows), -1)
