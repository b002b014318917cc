"""Reads the losses and the score in one process, wherever in the loop the module gives them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.recording.logged_key import LoggedKey
from qmetric_lightning.recording.loop import Loop
from qmetric_lightning.recording.step_buffer import StepBuffer
from qmetric_lightning.recording.watcher import BatchResult

Sums = dict[str, list[float]]
"""By source: a weighted sum of values and the sum of the weights. A source is RETURNED, or a
curve's name followed by one of the three suffixes."""

RETURNED = "returned"
STEPS, EPOCH, VALIDATION = "/steps", "/epoch", "/validation"


class CurveReader:
    """Follows the loss that `training_step` returns and the logged `keys`, by curve name."""

    def __init__(self, loop: Loop, keys: Mapping[str, LoggedKey]) -> None:
        self._loop = loop
        self._keys = keys
        self._automatic = not loop.is_manual
        self._scaled = loop.scaler is not None
        self._polled = [name for name, key in keys.items() if key.named_by_user]
        self._polled += [] if "train_loss" in self._polled else ["train_loss"]
        self._stepwise: set[str] = set()
        self._buffers: dict[str, StepBuffer[tuple[int, int]]] = {}
        self._backward_losses: list[Tensor] = []
        self._sums: Sums = {}
        self._non_finite = 0
        self._rows = self._validation_rows = 0
        self.reevaluates = False
        """Whether the optimizer runs `training_step` several times a batch, as LBFGS does."""

    def start_epoch(self) -> None:
        self._rows = 0

    def before_backward(self, loss: Tensor) -> None:
        self._backward_losses.append(loss)

    def end_batch(self, result: BatchResult) -> None:
        rows = batch_size(result.batch)
        self._rows += rows
        loss = self._batch_loss(result.loss)
        self._backward_losses = []
        if loss is not None:
            self._add_step(RETURNED, loss, rows, result.loss_factor)
        if not self._polled:
            return
        metrics = self._loop.logged()
        for name in self._polled:
            if (value := self._keys[name].fresh(metrics)) is not None:
                self._stepwise.add(name)
                self._add_step(name + STEPS, value, rows, 1)

    def start_validation(self) -> None:
        self._validation_rows = 0

    def end_validation_batch(self, batch: Any, loader: int) -> None:
        if loader == 0:
            self._validation_rows += batch_size(batch)

    def end_validation(self) -> None:
        metrics = self._loop.logged()
        for name, key in self._keys.items():
            if name not in self._stepwise and (value := key.fresh(metrics)) is not None:
                self._set(name + VALIDATION, value, self._validation_rows)

    def end_epoch(self) -> None:
        metrics = self._loop.logged()
        for name, key in self._keys.items():
            value = key.fresh(metrics)
            # A value that is only logged by step holds the last batch, not the epoch.
            if value is not None and (name not in self._stepwise or f"{key.name}_epoch" in metrics):
                self._set(name + EPOCH, value, self._rows)
        # Looking costs each step some microseconds: stop for keys that come once an epoch.
        self._polled = [n for n in self._polled if n in self._stepwise or not self._keys[n].seen]

    def take(self) -> tuple[Sums, int]:
        """All that was read since the last call, and the number of non-finite batch losses."""
        for source, buffer in self._buffers.items():
            for block, tags in buffer.drain():
                self._add_block(source, block, tags)
        taken = self._sums, self._non_finite
        self._sums, self._non_finite = {}, 0
        return taken

    def _batch_loss(self, outputs: Any) -> Tensor | None:
        passes = self._backward_losses
        if self._automatic and len(passes) > 1:
            # `outputs` has the last trial point's loss; the step's own is the first.
            self.reevaluates = True
            return passes[0].detach()
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return loss.detach() if loss.requires_grad else loss
        return passes[0].detach() if len(passes) == 1 and not self._scaled else None

    def _add_step(self, source: str, value: Tensor, rows: int, factor: int) -> None:
        if source not in self._buffers:
            self._buffers[source] = StepBuffer()
        scalar = value.reshape(()) if value.ndim else value
        for block, tags in self._buffers[source].append(scalar, (rows, factor)):
            self._add_block(source, block, tags)

    def _add_block(self, source: str, block: np.ndarray, tags: list[tuple[int, int]]) -> None:
        sums = self._sums.setdefault(source, [0.0, 0.0])
        for value, (rows, factor) in zip(block.tolist(), tags, strict=True):
            sums[0] += value * factor * rows
            sums[1] += rows
            self._non_finite += source == RETURNED and not math.isfinite(value)

    def _set(self, source: str, value: Tensor, rows: int) -> None:
        weight = max(rows, 1)
        self._sums[source] = [value.item() * weight, weight]
