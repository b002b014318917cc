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

    def __init__(self, name: str, module: nn.Module, inner: Sequence[QuantumLayer] = ()) -> None:
        super().__init__(name, module)
        self._inner = inner
        self._input_shape = torch.Size()
        self._gets_more_arguments = False

    def parameters(self) -> list[nn.Parameter]:
        """The quantum parameters: those that the module lists, or that leave no doubt.

        Raises:
            NotMeasurableError: They cannot be told from the classical ones.
        """
        module = self.module
        if hasattr(type(module), "quantum_parameters"):
            return list(dict.fromkeys(module.quantum_parameters()))  # type: ignore[operator]
        if self._inner:
            return list(dict.fromkeys(p for layer in self._inner for p in layer.parameters()))
        everything = super().parameters()
        if _is_classical(module) and not list(module.children()):  # no other weights can be meant
            return everything
        classical = {p for m in module.modules() if _is_classical(m) for p in m.parameters(False)}
        others = [parameter for parameter in everything if parameter not in classical]
        if len(others) == 1 or not everything:
            return others
        raise NotMeasurableError(
            f"Layer {self.name!r} does not show which of its weights are quantum. Give "
            f"{type(module).__name__} a method quantum_parameters() that returns them."
        )

    def weights(self) -> Tensor:
        """Empty if the quantum parameters are not known; the outputs can still be measured."""
        try:
            return super().weights()
        except NotMeasurableError:
            return torch.zeros(0)

    def rows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        inputs = call_input(args, kwargs)
        self._input_shape = torch.Size() if inputs is None else inputs.shape
        self._gets_more_arguments |= len(args) + len(kwargs) > 1
        rows = super().rows(args, kwargs)
        return rows if inputs is None or inputs.ndim < 2 else inputs.detach().flatten(1)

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
        device, dtype = self._called_with or (like.device, like.dtype)
        if dtype not in (torch.float32, torch.float64):  # as autocast gives, which is now off
            dtype = like.dtype

        def evaluate(rows: Tensor) -> Tensor:
            with self._on_the_side(), isolated_rng(), StayInTorch():
                return self._replay(twin, rows.to(device, dtype)).reshape(len(rows), -1).cpu()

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


def _is_classical(module: nn.Module) -> bool:
    """Whether it is one of torch's classical layers, such as Linear, and no mere container."""
    return any(
        kind.__module__.startswith("torch.nn.modules.")
        and kind.__module__ not in (nn.Module.__module__, nn.Sequential.__module__)
        for kind in type(module).__mro__
    )
