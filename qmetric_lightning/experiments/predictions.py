"""What a module predicts for a batch, found by watching its `training_step`.

A module may have no `forward` and log nothing. But its loss compares predictions with targets, in
units that agree, so they are taken from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qmetric_lightning.experiments.fitting import (
    ignore,
    new_trainer,
    optimizers_of,
    overridden,
    training_loss,
)
from qmetric_lightning.task import batch_fields

_DIFFERENCES = {"sub", "subtract", "__sub__", "__rsub__"}
_CASTS = {"to", "type_as", "view_as", "reshape_as", "expand_as", "broadcast_tensors"}


@dataclass
class ObservedStep:
    """One pass of `training_step`, without the update.

    Args:
        loss: With its graph, if gradients were on.
        outputs: The predictions; None without targets.
        targets: In the form in which the predictions were compared with them.
        comparison: The name of torch's function that compared them; "" if it is none of its losses.
    """

    loss: Tensor | None = None
    outputs: Tensor | None = None
    targets: Tensor | None = None
    comparison: str = ""


def watch_step(
    model: LightningModule, batch: Any, targets: Tensor | None, max_epochs: int
) -> ObservedStep:
    """Run `training_step` on `batch`, which holds `targets`, up to its backward pass."""
    step, returned, forward = ObservedStep(), [], model.forward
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
        step.loss = training_loss(model)(batch, 0)
    if targets is not None and watcher.uses_targets and not step.comparison:
        # A loss written by hand may meet the targets with log(p), or with -y: the originals serve.
        step.targets = targets
        if (
            returned
            and isinstance(returned[0], Tensor)
            and returned[0].shape[:1] == targets.shape[:1]
        ):
            step.outputs = returned[0]
    return step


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
