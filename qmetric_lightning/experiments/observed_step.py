"""One step of a module outside a fit, traced and read as the verdict reads it.

A module may have no `forward` and log nothing. But its loss compares predictions with targets, in
units that agree, so they are taken from there.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.experiments.fitting import (
    ignore,
    new_trainer,
    optimizers_of,
    overridden,
    step_loss,
)
from qmetric_lightning.inquiry.operation_trace import Node, Tracer, descendants, run_operation
from qmetric_lightning.inquiry.rows import LAST_OUTPUT
from qmetric_lightning.inquiry.step_roles import ERRORS, read_steps, state_of
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.layers.discovery import find_nested_layers
from qmetric_lightning.recording.batch_listener import BatchListener
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.task import TargetPointer, batch_fields, find_targets
from qmetric_lightning.task.targets import target_path

_POINTED_TO = "targets"


@dataclass
class ObservedStep:
    """One pass of a step, without the update, as one head of the model meets it.

    Args:
        loss: With its graph, if gradients were on.
        outputs: The predictions; None without targets.
        targets: In the form in which the predictions were compared with them.
        comparison: The name of torch's function that compared them; "" if it is none of its losses.
        inputs: The batch's tensors that the predictions follow from.
        traced: The step's graph, with this head's roles.
    """

    loss: Tensor | None = None
    outputs: Tensor | None = None
    targets: Tensor | None = None
    comparison: str = ""
    inputs: tuple[Tensor, ...] = ()
    traced: TracedStep | None = None

    def compares_as(self, other: "ObservedStep") -> bool:
        return same(self.outputs, other.outputs) and same(self.targets, other.targets)

    def without_graph(self, *, keeps_trace: bool) -> "ObservedStep":
        loss = None if self.loss is None else self.loss.detach()
        return replace(self, loss=loss, traced=self.traced if keeps_trace else None)


def same(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors hold the same values, in any shape and precision."""
    if first is None or second is None or first.numel() != second.numel():
        return False
    return torch.allclose(first.flatten().float(), second.flatten().float(), equal_nan=True)


def watch_step(
    model: LightningModule, batch: Any, pointer: TargetPointer, method: str
) -> list[ObservedStep]:
    """Run the step named `method` up to its backward pass. There is one result for each head."""
    rows, fields = batch_size(batch), batch_fields(batch)
    if pointer is not None and (targets := find_targets(batch, pointer)) is not None:
        fields = {p: t for p, t in fields.items() if t is not targets} | {_POINTED_TO: targets}
    fields = {path: field for path, field in fields.items() if len(field) == rows}
    guess = target_path(fields) if pointer is None else _POINTED_TO
    tracer = _KeepingTracer()
    nodes = {tracer.node(field): path for path, field in fields.items()}
    fields = {path: field.detach().clone() for path, field in fields.items()}
    with closing(BatchListener(model, find_nested_layers(model))) as listener:
        listener.start()
        listener.tracer = tracer
        with suppress(_BackwardError), tracer:
            tracer.returned = step_loss(getattr(model, method))(batch, 0)
        last = listener.columns(rows, ()).get(LAST_OUTPUT)
    loss = tracer.returned if isinstance(tracer.returned, Tensor) else None
    options: dict[str, Any] = {"is_certain": pointer is not None, "state": state_of(model)}

    def observed(head: TracedStep) -> ObservedStep:
        given = None if head.target_field is None else fields.get(head.target_field)
        paths = head.input_fields or [path for path in fields if path != head.target_field]
        step = ObservedStep(loss, inputs=tuple(fields[p] for p in paths), traced=head)
        if head.prediction and head.target:
            with suppress(Exception):  # such as a loop that calls its circuit twice for a row
                outputs, targets = map(tracer.value, (head.prediction, head.target))
                return replace(step, outputs=outputs, targets=targets, comparison=_comparison(head))
            return step
        # The graph is cut, or the rows are not told apart.
        return step if given is None else replace(step, outputs=last, targets=given)

    # A step that returns no loss is read up to its first error.
    for end in tracer.errors if loss is None else [tracer.node(loss)]:
        heads = [observed(head) for head in read_steps(end, nodes, rows, guess, **options)]
        if loss is not None or heads[0].comparison:
            return heads
    return [ObservedStep(loss)]


def _comparison(step: TracedStep) -> str:
    assert step.prediction is not None
    assert step.target is not None
    model, known = (descendants([end], step.nodes) for end in (step.prediction, step.target))
    for node in step.nodes:
        sides = {(parent in model, parent in known) for parent in node.parents}
        if ERRORS.fullmatch(node.name) and (False, True) in sides and node in model:
            return "mse_loss" if node.name.endswith("sub") else node.name
    return ""


class _BackwardError(BaseException):
    """Ends a step of manual optimization before it changes a weight."""


class _KeepingTracer(Tracer):
    """Also keeps the values that the operations took, and which of them look like errors."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Node, Tensor] = {}
        self._layer_outputs: dict[str, list[Tensor]] = defaultdict(list)
        self.errors: list[Node] = []
        self.returned: Any = None

    def value(self, node: Node) -> Tensor:
        """As in the step. A node that stands for a loop over the rows is worked out."""
        if node in self._values or node.tensor is not None:
            return self._values.get(node, node.tensor).detach()  # type: ignore[union-attr]
        if node.layer is not None:
            calls = self._layer_outputs[node.layer]
            return torch.stack(calls).reshape(node.shape)
        return run_operation(node, {parent: self.value(parent) for parent in node.parents})

    def note_layer(self, name: str, inputs: Tensor | None, output: Tensor) -> None:
        super().note_layer(name, inputs, output)
        self._values[self.node(output)] = kept = output.detach()
        self._layer_outputs[name].append(kept)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "backward":
            self.returned = args[0]
            raise _BackwardError
        may_write = name.endswith("_") and name not in ("__get__", "__getitem__")
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, Tensor) and not value.is_complex():
                if may_write or (kwargs or {}).get("inplace"):
                    self._values[self.node(value)] = value.detach().clone()
                else:
                    self._values.setdefault(self.node(value), value.detach())
        self._outdated.clear()  # The values are kept, so a change through a view loses none.
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and ERRORS.fullmatch(name.strip("_")):
            self.errors.append(self.node(result))
        return result


@contextmanager
def outside_a_fit(model: LightningModule, max_epochs: int) -> Iterator[None]:
    """Let the module's code log, and ask for its Trainer or optimizers, although none runs."""

    def optimizers(*args: Any, **kwargs: Any) -> Any:
        found = optimizers_of(model.configure_optimizers())[0]
        return found[0] if len(found) == 1 else found

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward()

    skipped = dict.fromkeys(("log", "log_dict", "toggle_optimizer", "lr_schedulers"), ignore)
    stand_ins = {"optimizers": optimizers, "manual_backward": backward, **skipped}
    with overridden(model, _trainer=_IdleTrainer(model, max_epochs), **stand_ins):
        yield


class _IdleTrainer:
    """Few steps read their Trainer, and making one is slow."""

    def __init__(self, model: LightningModule, max_epochs: int) -> None:
        self._make = cache(lambda: new_trainer(model, max_epochs=max_epochs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)
