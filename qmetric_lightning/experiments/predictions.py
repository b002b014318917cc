"""What a module predicts for a batch, found by watching one of its steps.

A module may have no `forward` and log nothing. But its loss compares predictions with targets, in
units that agree, so they are taken from there.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments.fitting import (
    ignore,
    new_trainer,
    optimizers_of,
    overridden,
    step_loss,
)
from qmetric_lightning.task import Task, batch_fields

Rows = slice | Tensor

_DIFFERENCES = {"sub", "subtract", "__sub__", "__rsub__"}
_CASTS = {"to", "type_as", "view_as", "reshape_as", "expand_as", "broadcast_tensors"}


@dataclass
class ObservedStep:
    """One pass of a step, without the update.

    Args:
        loss: With its graph, if gradients were on.
        outputs: The predictions; None without targets.
        targets: In the form in which the predictions were compared with them.
        comparison: The name of torch's function that compared them; "" if it is none of its losses.
        given: The targets as the batch holds them.
    """

    loss: Tensor | None = None
    outputs: Tensor | None = None
    targets: Tensor | None = None
    comparison: str = ""
    given: Tensor | None = None

    def compares_as(self, other: "ObservedStep") -> bool:
        return same(self.outputs, other.outputs) and same(self.targets, other.targets)


@dataclass(frozen=True)
class Predictions:
    """A model's outputs and the targets, `(rows, ...)` or None if there are none, and its loss."""

    outputs: Tensor | None
    targets: Tensor | None
    loss: float
    comparison: str
    """The name of the torch loss that compared them, if one did."""
    known: Tensor | None = None
    """Which of the batches' rows these are: those with a missing target cannot be scored."""

    @classmethod
    def of(cls, steps: Sequence[ObservedStep], sizes: Iterable[int], loss: float) -> Self:
        """Those of these steps, on batches with so many rows."""
        tables = [
            [t.detach().to_dense().reshape(rows, -1).cpu() for t in (s.outputs, s.targets, s.given)]
            for s, rows in zip(steps, sizes, strict=True)
            if s.outputs is not None and s.targets is not None and s.given is not None
            if not any(t.numel() % rows for t in (s.outputs, s.targets, s.given))
        ]
        if tables:
            outputs, targets, given = (torch.cat(parts) for parts in zip(*tables, strict=True))
            if (known := given.isfinite().all(1)).any():
                return cls(outputs[known], targets[known], loss, steps[0].comparison, known)
        return cls(None, None, loss, "")

    def row_scores(self, task: Task, rows: Rows = slice(None)) -> Tensor:
        """Each of these rows' part in their score."""
        outputs, targets = self.compared(rows)
        return task.row_scores(self.as_read(task).read(outputs, targets), targets)

    def compared(self, rows: Rows = slice(None)) -> tuple[Tensor, Tensor]:
        """The outputs and the targets of these rows."""
        if self.outputs is None or self.targets is None:
            raise NotMeasurableError("The module's loss no longer compares it with the targets.")
        return self.outputs[rows], self.targets[rows]

    def as_read(self, task: Task) -> Task:
        """The task, with a single output changing class where the loss takes it to."""
        cuts = {"binary_cross_entropy_with_logits": 0.0, "binary_cross_entropy": 0.5}
        cuts["mse_loss"] = sum(task.values or (0, 1)) / 2
        return replace(task, threshold=cuts.get(self.comparison))


def same(first: Tensor | None, second: Tensor | None) -> bool:
    """Whether two tensors hold the same values, in any shape and precision."""
    if first is None or second is None or first.numel() != second.numel():
        return False
    return torch.allclose(first.flatten().float(), second.flatten().float(), equal_nan=True)


def watch_step(
    model: LightningModule, batch: Any, targets: Tensor | None, max_epochs: int, method: str
) -> ObservedStep:
    """Run the step named `method` on `batch`, which holds `targets`, up to its backward pass."""
    step, returned, forward = ObservedStep(given=targets), [], model.forward
    watcher = _Watcher(step, batch, targets)

    def tapped(*args: Any, **kwargs: Any) -> Any:
        returned.append(forward(*args, **kwargs))
        return returned[-1]

    with (
        outside_a_fit(model, max_epochs),
        overridden(model, forward=tapped),
        suppress(_BackwardError),
        watcher,
    ):
        step.loss = step_loss(getattr(model, method))(batch, 0)
    if targets is None or not watcher.uses_targets:
        return step
    outputs = returned[0] if returned and isinstance(returned[0], Tensor) else None
    if not step.comparison:
        # A loss written by hand may meet the targets with log(p), or with -y: the originals serve.
        step.targets = targets
        if outputs is not None and outputs.shape[:1] == targets.shape[:1]:
            step.outputs = outputs
    elif (
        outputs is not None
        and outputs.shape == targets.shape
        and _is_part(step.outputs, outputs)
        and _is_part(step.targets, targets)
    ):  # A loss may take the columns one by one, or leave one out. All of them count.
        step.outputs, step.targets = outputs, targets
    return step


def _is_part(part: Tensor | None, whole: Tensor) -> bool:
    if part is None or part.numel() >= whole.numel():
        return False
    return bool((torch.isin(part.detach(), whole.detach().to(part)) | part.isnan()).all())


class _BackwardError(BaseException):
    """Ends a step of manual optimization before it changes a weight."""


class _Watcher(TorchFunctionMode):
    """Follows all that is computed from the targets, to where it first meets something else."""

    def __init__(self, step: ObservedStep, batch: Any, targets: Tensor | None) -> None:
        super().__init__()
        self._step, self.uses_targets = step, False
        self._derived = {} if targets is None else {id(targets): targets}
        self._of_batch = {id(tensor): tensor for tensor in batch_fields(batch).values()}
        self._rows = () if targets is None else targets.shape[:1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, name = self._step, getattr(func, "__name__", "")
        if name == "backward":
            step.loss = args[0]
            raise _BackwardError
        result = func(*args, **(kwargs or {}))
        if not step.comparison:
            given = [*args, *(kwargs or {}).values()]
            given += [part for value in given if isinstance(value, tuple) for part in value]
            tensors = [value for value in given if isinstance(value, Tensor)]
            if isinstance(result, Tensor):
                self._follow_targets(name, tensors, result)
            self._follow_batch(name, tensors, args[0] if name == "__setitem__" else result)
        return result

    def _follow_targets(self, name: str, tensors: list[Tensor], result: Tensor) -> None:
        step, derived = self._step, [t for t in tensors if id(t) in self._derived]
        others = [t for t in tensors if id(t) not in self._derived and self._may_predict(t)]
        if name in _DIFFERENCES:  # y - x[:, -1] is another target, and no error of a prediction
            others = [t for t in others if id(t) not in self._of_batch]
        self.uses_targets |= bool(derived)
        if derived and others and name not in _CASTS:
            if name in _DIFFERENCES or name.endswith(("_loss", "entropy", "logits", "kl_div")):
                step.comparison = "mse_loss" if name in _DIFFERENCES else name
            if step.comparison or step.outputs is None:
                step.outputs, step.targets = others[0], derived[0]
        elif derived and (name not in _CASTS or id(tensors[0]) in self._derived):
            self._derived[id(result)] = result

    def _follow_batch(self, name: str, tensors: list[Tensor], result: Any) -> None:
        """Keep track of what is computed from the batch alone."""
        sources = tensors[:1] if name in _CASTS else tensors
        is_blank = name.startswith("new_") or name.endswith("_like")  # the model may fill it
        if sources and not is_blank and all(id(t) in self._of_batch for t in sources):
            self._of_batch[id(result)] = result
        else:
            self._of_batch.pop(id(result), None)  # it may have been changed in place

    def _may_predict(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.shape[:1] == self._rows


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
