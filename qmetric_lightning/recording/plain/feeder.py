"""Sorts a plain loop's events, in whatever order they come, into the recorder's batches."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.recording.ledger import explain, log
from qmetric_lightning.recording.plain.held_calls import ForwardPass, HeldCalls, replay
from qmetric_lightning.recording.plain.pass_batches import (
    as_batch,
    pair_with_targets,
    sorted_inputs,
)
from qmetric_lightning.recording.plain.plain_loop import PlainLoop
from qmetric_lightning.recording.plain.step_hooks import StepHooks, stepping_scaler
from qmetric_lightning.recording.recorder import Recorder
from qmetric_lightning.recording.watcher import Moment

_HELD_OUT = re.compile("val|test|dev", re.IGNORECASE)


@dataclass
class _Batch:
    """Open from its first event until the next batch's, since any of its own may yet come."""

    passes: list[ForwardPass]
    loss: Tensor | None = None
    targets: Tensor | None = None
    scale: float | None = None
    """The scaler's, in the backward pass."""
    has_backward: bool = False
    stepped: bool = False
    is_live: bool = False
    """Whether the watchers hear it as it runs, which lets them trace it."""


@dataclass
class _Validation:
    losses: list[tuple[float, int]] = field(default_factory=list)
    """Each batch's loss and rows."""


def _contained(event: Callable[..., None]) -> Callable[..., None]:
    """Nothing of ours may end the user's loop. Events in a trial evaluation are dropped."""

    def handle(feeder: "Feeder", *arguments: Any) -> None:
        try:
            if not feeder._held.is_muted:
                event(feeder, *arguments)
        except Exception as error:
            feeder.release()
            feeder._held.is_muted, feeder.has_failed = True, True
            log.warning("QMetric stops watching this loop. %s", explain(error))

    return handle


class Feeder:
    """Listens to the model and the optimizers until `release`.

    Args:
        steps_per_epoch: See `watch`.
        on_epoch: Called after each epoch.
    """

    def __init__(
        self,
        loop: PlainLoop,
        recorder: Recorder,
        steps_per_epoch: int | None,
        on_epoch: Callable[[], None],
    ) -> None:
        self._loop, self._recorder, self._on_epoch = loop, recorder, on_epoch
        self._steps_per_epoch = steps_per_epoch
        self._batch: _Batch | None = None
        self._validation: _Validation | None = None
        self._epoch, self._is_in_epoch = 0, False
        self._steps = self._steps_in_epoch = self._optimizer_steps = 0
        self._has_backward = self._has_passes = self.has_failed = False
        self._modes = torch._C._len_torch_function_stack()
        self._trained_on: list[Any] = []
        self._full_batch: list[Tensor] | None = None
        self._hooks = StepHooks(loop.model, loop.optimizers(), self)
        self._held = HeldCalls(
            loop.model,
            [each.module for each in recorder.layers],
            self._is_live,
            self._hooks.refresh,
        )

    def release(self) -> None:
        self._hooks.remove()
        self._held.release()

    def muted(self) -> AbstractContextManager[None]:
        return self._held.muted()

    # From the hooks

    def _is_live(self) -> bool:
        self._before_pass()
        return self._batch is not None and self._batch.is_live

    @_contained
    def _before_pass(self) -> None:
        # A trace can begin and end only here, outside a backward pass. The first step is enough.
        batch = self._batch
        if (
            batch
            and batch.is_live
            and (batch.has_backward or batch.stepped or batch.loss is not None)
        ):
            self._close_batch()
        # Modes such as a trace are a stack: one of the loop's own would be left before ours.
        is_nested = torch._C._len_torch_function_stack() != self._modes
        if not (self._batch or self._has_backward or self._optimizer_steps or is_nested):
            self._open([], is_live=True)

    @_contained
    def before_backward(self) -> None:
        last = self._batch
        is_over = bool(last and last.stepped and last.loss is not None and not last.is_live)
        self._open(self._held.take_trained(), is_over).has_backward = True
        self._recorder.before_backward(None)

    @_contained
    def after_backward(self) -> None:
        self._has_backward, batch = True, self._open([])
        batch.scale = self._loop.scaler and self._loop.scaler.get_scale()
        self._recorder.after_backward()

    @_contained
    def before_step(self, optimizer: Optimizer) -> None:
        if self._loop.scaler is None and self._optimizer_steps < len(self._loop.optimizers()):
            self._loop.scaler = stepping_scaler()
        if self._has_backward:
            batch = self._open([])
        else:  # the loop sets the gradients itself, or uses none
            batch = self._open(self._held.take_latest(), bool(self._batch and self._batch.stepped))
            self._recorder.after_backward()
        self._optimizer_steps, batch.stepped = self._optimizer_steps + 1, True
        self._recorder.before_step(optimizer, self._optimizer_steps)

    # From the user

    @_contained
    def step(self, loss: Tensor, targets: Tensor | None) -> None:
        has_loss = self._batch is None or self._batch.loss is not None
        passes = self._held.take_trained()
        if has_loss and not passes and not self._has_backward:
            passes = self._held.take_latest()
        elif has_loss and not passes and (evaluated := self._held.take()):
            self._validate(evaluated, loss, _copy(targets))  # no backward pass can follow these
            return
        batch = self._open(passes, has_loss)
        # A trace knows the targets by their identity.
        batch.loss, batch.targets = loss, targets if batch.is_live else _copy(targets)

    @_contained
    def validate(self, loss: Tensor | None, targets: Tensor | None) -> None:
        self._validate(self._held.take(), loss, _copy(targets))

    @_contained
    def end_epoch(self, scores: dict[str, float]) -> None:
        if self._validation is None and any(map(_HELD_OUT.search, scores)):
            for each in self._held.take():
                if not any(each.source is source for source in self._trained_on):
                    self._validate([each], None, None)
        if self._epoch:
            self._close_batch()
            self._close_validation(scores)
            self._loop.note_scores(scores, self._last_step)
            with self.muted():
                self._recorder.end_epoch()
            self._write_loss()
            self._is_in_epoch = False
            self._on_epoch()

    def end_run(self, *, broke_off: bool) -> None:
        _contained(Feeder._close_batch)(self)
        if not broke_off and (self._is_in_epoch or self._validation):
            self.end_epoch({})
        self.release()
        self._recorder.gather(Moment.FAILURE if broke_off else Moment.EPOCH_END)

    # Batches

    @property
    def _last_step(self) -> int:
        return max(self._steps - 1, 0)

    def _open(
        self, passes: list[ForwardPass], is_over: bool = False, *, is_live: bool = False
    ) -> _Batch:
        """The batch that an event belongs to. New passes of the model begin a new one."""
        if passes:
            self._trained_on = [each.source for each in passes if each.source is not None]
        if (batch := self._batch) and batch.is_live and passes and not batch.passes:
            batch.passes, self._has_passes = passes, True
            self._is_epoch_due(passes)  # it notes the first step's inputs
            return batch
        if batch and not passes and not is_over:
            return batch
        self._close_batch()
        self._has_passes |= bool(passes)
        if (passes or not (self._has_passes or is_live)) and self._is_epoch_due(passes):
            self.end_epoch({})
        self._close_validation({})
        if not self._is_in_epoch:
            self._epoch, self._is_in_epoch, self._steps_in_epoch = self._epoch + 1, True, 0
        self._loop.is_traceable = is_live
        with self.muted():
            self._recorder.start_batch(self._epoch, self._steps)
            replay(passes)
        self._batch = _Batch(passes, is_live=is_live)
        return self._batch

    def _close_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        # A scaler lowers its scale when it skips the optimizer's step.
        if batch.scale and not batch.stepped and self._loop.scaler.get_scale() < batch.scale:
            for optimizer in self._loop.optimizers():
                self._optimizer_steps, batch.stepped = self._optimizer_steps + 1, True
                self._recorder.before_step(optimizer, self._optimizer_steps)
        self._recorder.end_batch(as_batch(batch.passes, batch.targets), batch.loss, batch.stepped)
        self._steps += batch.stepped
        self._steps_in_epoch += batch.stepped or not self._optimizer_steps

    def _is_epoch_due(self, passes: Sequence[ForwardPass]) -> bool:
        if self._steps_per_epoch is None:
            # While every step gets the same rows, in any order, each is a pass over the data.
            values = sorted_inputs(passes)
            first = self._full_batch = values if self._full_batch is None else self._full_batch
            if len(first) != len(values) or not all(map(torch.equal, first, values)):
                self._steps_per_epoch, self._full_batch = 0, None
        limit = 1 if self._steps_per_epoch is None else self._steps_per_epoch
        has_stepped = self._steps > 0 or not self._has_backward
        return self._is_in_epoch and has_stepped and 0 < limit <= self._steps_in_epoch

    def _validate(
        self, passes: Sequence[ForwardPass], loss: Tensor | None, targets: Tensor | None
    ) -> None:
        if not self._epoch:
            return  # as with Lightning's sanity check, there is no epoch for it
        self._close_batch()
        if self._validation is None:
            self._validation, self._loop.validates = _Validation(), True
            self._recorder.start_validation()
        for part, own in pair_with_targets(passes, targets):
            self._recorder.start_validation_batch()
            with self.muted():
                replay(part)
            self._recorder.end_validation_batch(as_batch(part, own))
        if loss is not None:
            self._validation.losses.append((loss.item(), batch_size(as_batch(passes, targets))))

    def _close_validation(self, scores: dict[str, float]) -> None:
        validation, self._validation = self._validation, None
        if validation is None:
            return
        with self.muted():
            self._recorder.end_validation_batches()
            self._recorder.gather(Moment.VALIDATION_END, log=False)
        if validation.losses and "val_loss" not in scores:
            total = sum(loss * rows for loss, rows in validation.losses)
            mean = total / sum(rows for _, rows in validation.losses)
            self._loop.note_scores({"val_loss": mean}, self._last_step)
        self._recorder.end_validation()

    def _write_loss(self) -> None:
        losses = self._recorder.report.history.get("train_loss")
        if losses and "train_loss" not in self._loop.logged():
            self._loop.write({"train_loss": losses[-1]}, self._last_step)


def _copy(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().clone()
