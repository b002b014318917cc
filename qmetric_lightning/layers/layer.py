"""One view of a quantum layer, whichever framework it comes from."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import CallConvention, LayerCircuit
from qmetric_lightning.layers.engine import Engine
from qmetric_lightning.layers.isolation import StayInTorch
from qmetric_lightning.layers.output_noise import OutputNoise


class QuantumLayer:
    """A quantum module of a model.

    Used as it is, this class stands for a module that has a method
    ``quantum_circuit() -> LayerCircuit``. Its parameters, flattened in order, are the circuit's
    weights. A subclass adapts each framework.
    """

    def __init__(self, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        self.owner = module
        """The module that holds the weights."""
        self._description: LayerCircuit | str | None = None  # a str is why there is none
        self._called_with: tuple[torch.device, torch.dtype] | None = None

    @property
    def passes_input_gradients(self) -> bool:
        """Whether the layers before this one get a gradient through it."""
        return True

    @property
    def is_guess(self) -> bool:
        """Whether only the model's code suggests this layer, and no call has shown it yet."""
        return False

    @property
    def overrides_forward(self) -> bool:
        """Whether the user's code stands between a call and the framework's own circuit."""
        return False

    @property
    def is_stock(self) -> bool:
        """Whether it runs on its framework's own simulator or device, and could be accelerated."""
        return False

    def parameters(self) -> list[nn.Parameter]:
        """The quantum parameters, each once, frozen ones too."""
        return list(self.module.parameters())

    def unreached(self, parameter: nn.Parameter) -> set[int]:
        """The flat positions in one of `parameters()` that are not handed to the circuit."""
        return set()

    def attach(self) -> None:
        """Make sure that `module` sees the layer's calls, until `detach`."""

    def detach(self) -> None:
        """Leave all as it was before `attach`."""

    def weights(self) -> Tensor:
        """A detached, flat copy of the weights, in the order of the circuit's `weight_params`."""
        return flat_copy(self.parameters())

    def weight_names(self) -> list[str]:
        """A name for each component of `parameters()`, flattened in order."""
        names = {parameter: name for name, parameter in self.owner.named_parameters()}
        shapes = [(names.get(p, "weights"), p.shape) for p in self.parameters()]
        return [component for entry in shapes for component in component_names(*entry)]

    def rows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """A forward call's input, detached, as (rows, n_in); (1, 0) for a call without one."""
        inputs = call_input(args, kwargs)
        if inputs is None:
            return self.weights().new_zeros(1, 0)
        self._called_with = inputs.device, inputs.dtype
        if inputs.ndim == 2:  # this runs at every step
            return inputs.detach()
        inputs = torch.atleast_1d(inputs.detach())
        return inputs.reshape(math.prod(inputs.shape[:-1]), inputs.shape[-1])

    def output_rows(self, output: Any, rows: int) -> Tensor:
        """What a forward call on so many `rows` returned, detached, as (rows, n_out)."""
        if not isinstance(output, Tensor):
            raise NotMeasurableError(
                f"Layer {self.name!r} returns a {type(output).__name__}, not a tensor."
            )
        if rows == 0 or output.numel() % rows:
            raise NotMeasurableError(
                f"Layer {self.name!r} returned shape {tuple(output.shape)} for {rows} rows of "
                "input, which is not one output for each row."
            )
        if output.ndim == 2 and output.shape[0] == rows and output.layout is torch.strided:
            return output.detach()
        return output.detach().to_dense().reshape(rows, -1)

    def describe(self, inputs: Tensor | None = None) -> LayerCircuit:
        """The layer's circuit, read once.

        Args:
            inputs: Some result of `rows`. A PennyLane layer learns its input width from it.

        Raises:
            NotMeasurableError: The layer has no circuit that can be read; the message says why.
        """
        if self._description is None:
            try:
                self._description = self._read_circuit(inputs)
            except NotMeasurableError as error:
                self._description = str(error)
        if isinstance(self._description, str):
            raise NotMeasurableError(self._description)
        n_inputs = len(self._description.input_params)
        if inputs is not None and n_inputs and inputs.shape[-1] != n_inputs:
            raise NotMeasurableError(
                f"Layer {self.name!r} is called with {inputs.shape[-1]} values a row, and its "
                f"circuit has {n_inputs} input parameters."
            )
        return self._description

    def as_function(self) -> Callable[[Tensor], Tensor]:
        """The layer as it is now, from rows (rows, n_in) to (rows, n_out). No device is called."""
        outputs, weights = self.describe().compile_outputs(), self.weights().cpu()
        return lambda rows: outputs(rows, weights).flatten(1)

    def noise(self) -> OutputNoise:
        """How the layer's outputs differ from its circuit's exact ones."""
        return OutputNoise()

    def configured_noise(self) -> OutputNoise:
        """As `noise`, for the primitive or device that the user set up, even once accelerated."""
        return self.noise()

    def misreading(self) -> str | None:
        """A known fault by which the framework returns other values than the circuit's."""
        return None

    def accelerated(self, engine: Engine) -> nn.Module | None:
        """The module's form on the simulator, with its class and parameters, if it has one."""
        return None

    def call_convention(self, inputs: Tensor | None) -> CallConvention:
        """How the module returns its outputs for these inputs. It may be run, but not a device."""
        args = [] if inputs is None else [inputs.clone()]
        rows = self.rows(args, {}).cpu()
        try:
            with StayInTorch():
                output = self.module.forward(*args)
        except NotMeasurableError:
            return CallConvention()
        except Exception as error:  # the user's module may raise anything
            raise NotMeasurableError(f"Layer {self.name!r} raised {error!r}.") from error
        real = self.output_rows(output, len(rows)).cpu()
        exact = self.as_function()(rows[:, : len(self.describe().input_params)]).to(real)
        if real.shape != exact.shape or not torch.allclose(real, exact, atol=1e-3, rtol=1e-3):
            raise NotMeasurableError(f"Layer {self.name!r} does not return its circuit's outputs.")
        leading = 0 if inputs is None else max(inputs.ndim - 1, 0)
        return CallConvention(tuple(output.shape[leading:]), dtype=output.dtype)

    def _read_circuit(self, inputs: Tensor | None) -> LayerCircuit:
        kind = type(self.module).__name__
        if not offers_circuit(self.module):
            raise NotMeasurableError(
                f"Layer {self.name!r} does not show its circuit. Give {kind} a method "
                "quantum_circuit() that returns a LayerCircuit."
            )
        description = self.module.quantum_circuit()  # type: ignore[operator]
        if not isinstance(description, LayerCircuit):
            raise NotMeasurableError(
                f"{kind}.quantum_circuit() must return a LayerCircuit, and returned a "
                f"{type(description).__name__}."
            )
        n_weights = sum(parameter.numel() for parameter in self.parameters())
        if len(description.weight_params) != n_weights:
            raise NotMeasurableError(
                f"{kind}.quantum_circuit() lists {len(description.weight_params)} weight_params, "
                f"and the module's parameters hold {n_weights} values. List one for each value, "
                "in order, and keep classical layers outside the module."
            )
        return description


def offers_circuit(module: nn.Module) -> bool:
    """Whether the module's class has the method ``quantum_circuit()``."""
    # Asked of the class: a wrapper such as torch.compile's forwards its instance's attributes.
    return callable(getattr(type(module), "quantum_circuit", None))


def shared_state(module: nn.Module) -> dict[str, Any]:
    """The attributes for a twin that has the module's parameters and hooks, in its own tables."""
    return {
        name: copy(value) if isinstance(value, dict | set) else value
        for name, value in vars(module).items()
        # A copy taken during a run holds its own stock method.
        if name != "forward" or getattr(value, "__func__", None) is not type(module).forward
    }


def call_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The first tensor among a forward call's arguments."""
    if args and isinstance(args[0], Tensor):
        return args[0]
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def flat_copy(tensors: Iterable[Tensor]) -> Tensor:
    """The values of all, in order and detached; empty if there are none."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors] or [torch.zeros(0)])


def component_names(name: str, shape: Sequence[int]) -> list[str]:
    """Name each component of a tensor, in the order of `flatten`.

    >>> component_names("w", (2, 1)), component_names("bias", ())
    (['w[0,0]', 'w[1,0]'], ['bias'])
    """
    if not shape:
        return [name]
    return [f"{name}[{','.join(map(str, index))}]" for index in product(*map(range, shape))]
