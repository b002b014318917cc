"""One isolated copy of a model, with its data, that can be edited and trained."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.discovery import (
    find_bare_qnodes,
    find_nested_layers,
    find_quantum_layers,
    replace_module,
)
from qmetric_lightning.layers.isolation import evaluating, isolated_copy, isolated_rng
from qmetric_lightning.layers.layer import QuantumLayer, call_input
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Replica(Generic[ModuleT]):
    """Nothing done to `model`, `train` or `val` reaches the originals.

    The copy shares the primitives and devices, so call `simulate` before running it, and run it
    within `isolated_rng(seed)`. A loader's copy shares its data set, and has its own generator.
    """

    def __init__(
        self, model: ModuleT, train: Iterable[Any] | None = None, val: Iterable[Any] | None = None
    ) -> None:
        self.model, self.train, self.val = isolated_copy((model, train, val))
        self._originals = {id(p): (name, p) for name, p in model.named_parameters()}
        self._noiseless: dict[str, str] = {}

    def kept_apart(self) -> TorchFunctionMode:
        """A context for a first run, which stops code that reaches the original's weights."""
        return _KeepApart(self._originals)

    @property
    def layers(self) -> dict[str, QuantumLayer]:
        """The copy's quantum layers as they are now, by name."""
        return {layer.name: layer for layer in find_nested_layers(self.model)}

    def restore_noise(self) -> dict[str, str]:
        """After `simulate`: give each layer the shots and noise that it had, still simulated.

        Returns:
            For each layer whose device's noise is left out, the reason.
        """
        reasons = dict(self._noiseless)
        for stream, (name, layer) in enumerate(self.layers.items()):
            if isinstance(module := layer.module, CircuitModule):
                engine = replace(module.engine, shots="own", draws=Draws(0, stream))
                try:
                    module.own_noise = replace(module.own_noise, is_hardware=False)
                    module.set_engine(replace(engine, ignore_noise=False))
                except NotMeasurableError as error:
                    module.set_engine(engine)
                    reasons[name] = str(error)
        return reasons

    def simulate(
        self,
        call: Callable[[ModuleT], object] | None = None,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
    ) -> dict[str, str]:
        """Replace each quantum layer that can be read with a `CircuitModule` of its ideal circuit.

        Args:
            call: Runs the model on one batch, which it does in evaluation mode. All layers but
                Qiskit's need this, to show how they are called.
            memory_budget: The bytes that simulating one layer may hold at a time.

        Returns:
            For each layer that stays as it is, the reason.

        Raises:
            NotMeasurableError: Such a layer samples, or may run on hardware. It got no job.
        """
        waiting: dict[QuantumLayer, Callable[..., Any]] = {}
        stand_ins: dict[QuantumLayer, CircuitModule] = {}
        reasons: dict[str, str] = {}
        names = {layer.module: name for name, layer in self.layers.items()}

        def intercept(module: nn.Module) -> None:
            for layer in find_quantum_layers(module):
                if layer.module in names and not isinstance(layer.module, CircuitModule):
                    layer.name, waiting[layer] = names.pop(layer.module), layer.module.forward
                    vars(layer.module)["forward"] = partial(first_call, layer)

        def settle(layer: QuantumLayer, args: Any, kwargs: Any) -> None:
            interception, vars(layer.module)["forward"] = layer.module.forward, waiting[layer]
            try:
                stand_ins[layer] = _stand_in(layer, args, kwargs, memory_budget)
                # Also for a reference to the old layer that is no submodule, as in a closure.
                vars(layer.module)["forward"] = stand_ins[layer].forward
            except NotMeasurableError as error:
                if (noise := layer.noise()).device or noise.is_sampled:
                    vars(layer.module)["forward"] = interception  # every call is refused
                    raise NotMeasurableError(
                        f"A copy of layer {layer.name!r} would send jobs to your device, since it "
                        f"cannot run on the simulator. {error}"
                    ) from None
                reasons[layer.name] = str(error)
                for child in layer.module.children():
                    intercept(child)
            del waiting[layer]

        def first_call(layer: QuantumLayer, *args: Any, **kwargs: Any) -> Any:
            settle(layer, args, kwargs)
            return layer.module.forward(*args, **kwargs)

        intercept(self.model)
        with isolated_rng(), torch.no_grad(), evaluating(self.model), ExitStack() as undo:
            if "pennylane" in sys.modules:
                from qmetric_lightning.layers.pennylane.stand_ins import simulated_qnodes

                bare = find_bare_qnodes(self.model)
                undo.enter_context(
                    simulated_qnodes(self.model, bare, memory_budget, reasons, self._noiseless)
                )
            if call is not None:
                with self.kept_apart(), torch.compiler.set_stance("force_eager"):
                    call(self.model)
            while waiting:
                settle(next(iter(waiting)), (), {})
        for layer, stand_in in stand_ins.items():
            stand_in.train(layer.module.training)
            self.model = cast(ModuleT, replace_module(self.model, layer.module, stand_in))
        return reasons


class _KeepApart(TorchFunctionMode):
    def __init__(self, originals: dict[int, tuple[str, nn.Parameter]]) -> None:
        super().__init__()
        self._originals = originals

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in args:
            if id(value) in self._originals:
                raise NotMeasurableError(
                    f"The model reaches {self._originals[id(value)][0]!r} through a global or "
                    "outer variable, so a copy would use the original's. Reach it through self."
                )
        return func(*args, **(kwargs or {}))


def _stand_in(layer: QuantumLayer, args: Any, kwargs: Any, memory_budget: int) -> CircuitModule:
    module, inputs = layer.module, call_input(args, kwargs)
    if (
        layer.overrides_forward
        or getattr(module.forward, "__func__", None) is not type(module).forward
        or len(args) + len(kwargs) > 1
        or {p for p in module.parameters() if p.numel()} - set(layer.parameters())
    ):
        raise NotMeasurableError(f"Layer {layer.name!r} does more than run its circuit.")
    circuit = layer.describe(None if inputs is None else layer.rows(args, kwargs))
    weights = dict(module.named_parameters(remove_duplicate=False))
    convention = layer.call_convention(inputs)
    stand_in = CircuitModule(
        circuit, weights, convention, memory_budget=memory_budget, own_noise=layer.noise()
    )
    # Torch has no public way to a module's hooks, which may change its outputs.
    vars(stand_in).update({name: hooks for name, hooks in vars(module).items() if "_hook" in name})
    return stand_in
