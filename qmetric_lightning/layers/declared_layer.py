"""A module that the user declared quantum by name, and that shows no circuit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.isolation import StayInTorch, isolated_copy, isolated_rng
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

    def as_function(self) -> Callable[[Tensor], Tensor]:
        """Runs a copy in evaluation mode, and stops it before it can reach a device."""
        with self._on_the_side():
            twin = isolated_copy(self.module).eval()
        like = next((p for p in twin.parameters() if p.is_floating_point()), torch.zeros(()))

        def evaluate(rows: Tensor) -> Tensor:
            with self._on_the_side(), isolated_rng(), StayInTorch():
                return self._replay(twin, rows.to(like)).reshape(len(rows), -1).cpu()

        return evaluate

    def _replay(self, twin: nn.Module, rows: Tensor) -> Tensor:
        if self._gets_more_arguments:
            raise NotMeasurableError("it is called with more arguments than its input")
        # Not `twin(...)`, which would run the user's hooks.
        if len(self._input_shape) < 2:
            return torch.stack([twin.forward(row.reshape(self._input_shape)) for row in rows])
        return twin.forward(rows.unflatten(1, self._input_shape[1:]))

    @contextmanager
    def _on_the_side(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the user's module may raise anything
            raise NotMeasurableError(
                f"Layer {self.name!r} cannot be run on the side ({error}). Give it a method "
                "quantum_circuit() that returns a LayerCircuit."
            ) from error
