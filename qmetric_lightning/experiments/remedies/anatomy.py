"""How data and gradients flow through a user's module, read from its training steps."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from keyword import iskeyword
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from qmetric_lightning.experiments.fitting import optimizers_of, overridden, quietly
from qmetric_lightning.experiments.observed_step import ObservedStep, outside_a_fit, same
from qmetric_lightning.experiments.remedies.change import Edit, on_optimizer, statement
from qmetric_lightning.experiments.workbench import Workbench, observing
from qmetric_lightning.layers.discovery import find_nested_layers
from qmetric_lightning.layers.isolation import isolated_copy, isolated_rng
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.task import batch_fields

_KEPT_VALUES = 2**20


@dataclass(eq=False)
class ModuleCall:
    """A module that takes one tensor and gives one, and what went through it."""

    name: str
    module: nn.Module
    site: str
    """The module as source code, such as ``self.net[2]``."""
    is_bare: bool
    """Whether it stands for a QNode, which in the user's code is no module."""
    given: Tensor
    """The input in the first step, with its graph."""
    returned: Tensor
    times: int = 0
    """How often one step calls it."""
    gradient: Tensor | None = None
    """Of the first step's loss by `returned`; None if the graph does not join them."""
    seen: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def label(self) -> str:
        """What a message calls it."""
        variable = self.name.rpartition(".")[2].removesuffix("_simulated")
        return f"the QNode {variable}" if self.is_bare else self.site

    @cached_property
    def inputs(self) -> Tensor:
        """Those of all steps."""
        return torch.cat([pair[0] for pair in self.seen])

    @cached_property
    def outputs(self) -> Tensor:
        return torch.cat([pair[1] for pair in self.seen])

    @property
    def has_weights(self) -> bool:
        return any(p.numel() for p in self.module.parameters())


class Anatomy:
    """The unchanged module: `calls` at its start, and `trained_calls` at its end."""

    def __init__(self, bench: Workbench, trained: LightningModule) -> None:
        self.bench, self.task, self.trained = bench, bench.task, trained
        self.model = bench.start().model
        self.calls, self.step = _trace(bench, self.model)
        self.trained_calls = {call.name: call for call in _trace(bench, isolated_copy(trained))[0]}
        self.predictions = bench.predict(trained, "train")
        self.fitted_targets = bench.predict(trained, "train", "training_step").targets
        """In the units in which the training loss takes them."""
        quantum = {layer.module for layer in find_nested_layers(self.model)}
        inner = {part for module in quantum for part in module.modules()} - quantum
        self.leaves = [
            call
            for call in self.calls
            if call.module in quantum or not (call.module in inner or [*call.module.children()])
        ]
        """The quantum layers and the modules with none inside, in the order of their calls."""
        self.quantum = [call for call in self.leaves if call.module in quantum]
        places = [self.leaves.index(call) for call in self.quantum] or [0]
        self.front = [call for call in self.leaves[: places[-1]] if call not in self.quantum]
        self.head = self.leaves[places[-1] + 1 :]
        with observing(self.model):
            self.batch = bench.received(self.model, bench.batches["train"][0])
        self.fields = batch_fields(self.batch)
        once = [call for call in self.calls if call.times == 1]
        takers = [call for call in reversed(once) if self.field_of(call.given) is not None]
        self.entry = max(takers, key=lambda call: len([*call.module.modules()]), default=None)
        """The outermost module that gets the batch's inputs as they are."""
        self.exit = once[-1] if once and once[-1] is self.calls[-1] else None
        """The module that returns last."""
        self._names = count(1)
        self.optimizers, self.schedules, self._takes_new_weights = self._configure()

    @property
    def overfits(self) -> bool:
        """Whether the trained model does far better on its training rows than on others."""
        if self.predictions.targets is None:
            return False
        own, other = self.bench.score(self.predictions), self.bench.score(self.trained)
        return self.task is not None and own > max(other + 0.12, 0.8)

    def field_of(self, tensor: Tensor | None) -> str | None:
        """The path of the first batch's tensor with these values."""
        paths = sorted(self.fields, key=lambda path: self.fields[path] is not tensor)
        return next((path for path in paths if same(self.fields[path], tensor)), None)

    def before(self, call: ModuleCall) -> list[ModuleCall]:
        return self.leaves[: self.leaves.index(call)]

    def added(self, name: str, value: str) -> tuple[str, list[Edit]]:
        """A new attribute's source, and the edits that make it and have it trained."""
        while hasattr(self.model, name):
            name = f"{name}_{next(self._names)}"
        is_double = any(p.dtype == torch.float64 for p in self.model.parameters())
        is_module = not value.startswith("torch.nn.Parameter")
        if is_double and is_module:
            value += ".double()"
        edits = [statement(f"self.{name} = {value}")]
        if not self._takes_new_weights:
            edits.append(joining(f"self.{name}.parameters()" if is_module else f"[self.{name}]"))
        return f"self.{name}", edits

    def own_name(self, name: str, call: ModuleCall) -> str:
        """A name for something that belongs to one of perhaps several quantum layers."""
        return name if len(self.quantum) < 2 else f"{name}_{self.leaves.index(call)}"

    def _configure(self) -> tuple[list[torch.optim.Optimizer], list[dict[str, Any]], bool]:
        model, probe = self.model, nn.Parameter(torch.zeros(1))
        model.register_parameter("_probe", probe)
        try:
            with isolated_rng(0), quietly(), outside_a_fit(model, self.bench.max_epochs):
                optimizers, schedules = optimizers_of(model.configure_optimizers())
        except Exception:  # it needs a running Trainer, so only a new optimizer can be tried
            return [], [], True
        finally:
            del model._probe
        held = {p for o in optimizers for group in o.param_groups for p in group["params"]}
        return optimizers, schedules, probe in held


def joining(parameters: str) -> Edit:
    """Hand more parameters to the optimizer."""
    return on_optimizer(f'optimizer.param_groups[0]["params"] += {parameters}')


def site_of(model: nn.Module, name: str) -> str:
    """Source code for a module or a parameter of `model`, which is ``self``."""
    source, parent = "self", model
    for part in name.split(".") if name else ():
        child = getattr(parent, part)
        if part.isidentifier() and not iskeyword(part):
            source += f".{part}"
        elif isinstance(parent, nn.Sequential | nn.ModuleList | nn.ParameterList):
            source += f"[{[id(each) for each in parent].index(id(child))}]"
        else:
            source = f"getattr({source}, {part!r})"
        parent = child
    return source


def _trace(bench: Workbench, model: LightningModule) -> tuple[list[ModuleCall], ObservedStep]:
    calls: dict[str, ModuleCall] = {}
    steps: list[ObservedStep] = []
    rows = batch_size(bench.batches["train"][0])

    def watching(name: str) -> Callable[[nn.Module, Any, Any], None]:
        def hook(module: nn.Module, args: Any, output: Any) -> None:
            given = args[0] if len(args) == 1 else None if args else torch.zeros(1, 0)
            if not (isinstance(given, Tensor) and isinstance(output, Tensor)):
                return
            if not steps:
                site, is_bare = site_of(model, name), name in bench.bare
                calls.setdefault(name, ModuleCall(name, module, site, is_bare, given, output))
                calls[name].times += 1
            if (call := calls.get(name)) and len(call.seen) * given.numel() < _KEPT_VALUES:
                # A module that is called row by row gives one row of a table.
                is_row = call.given.ndim == 1 and len(call.given) != rows
                pair = (t.detach().to_dense().clone() for t in (given, output))
                pair = (t.reshape(1, -1) if is_row else torch.atleast_1d(t) for t in pair)
                if (
                    given.shape[1:] == call.given.shape[1:]
                    and output.shape[1:] == call.returned.shape[1:]
                ):
                    call.seen.append((next(pair), next(pair)))

        return hook

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = own_forward(*args, **kwargs)
        if args and not kwargs:
            watching("")(model, args, output)
        return output

    own_forward = model.forward
    with ExitStack() as undo, observing(model):
        for name, module in list(model.named_modules())[1:]:
            undo.enter_context(module.register_forward_hook(watching(name)))
        undo.enter_context(overridden(model, forward=forward))
        for batch in bench.batches["train"]:
            step = bench.step(model, batch)
            steps = steps or [step]
        loss, reached = steps[0].loss, [c for c in calls.values() if c.returned.requires_grad]
        if loss is not None and loss.requires_grad and reached:
            found = torch.autograd.grad(
                loss.sum(), [c.returned for c in reached], allow_unused=True
            )
            for call, gradient in zip(reached, found, strict=True):
                call.gradient = gradient
    return list(calls.values()), steps[0]
