"""Brings small per-step tensors to the host in blocks, so that no step waits for the device."""

from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

Tag = TypeVar("Tag")

BLOCK_STEPS = 128


class StepBuffer(Generic[Tag]):
    """Holds at most two blocks of equally shaped tensors, each tensor with a tag."""

    def __init__(self) -> None:
        self._values: list[Tensor] = []
        self._tags: list[Tag] = []
        self._sent: tuple[Tensor, list[Tag], torch.cuda.Event | None] | None = None

    def append(self, value: Tensor, tag: Tag) -> list[tuple[np.ndarray, list[Tag]]]:
        """Add a step. Now and then this returns an earlier block, whose copy has long arrived."""
        self._values.append(value)
        self._tags.append(tag)
        if len(self._tags) < BLOCK_STEPS:
            return []
        arrived = self._receive()
        self._send()
        return arrived

    def drain(self) -> list[tuple[np.ndarray, list[Tag]]]:
        """All that is held, as blocks of (steps, ...) in float64 with their tags."""
        arrived = self._receive()
        self._send()
        return arrived + self._receive()

    def _send(self) -> None:
        if not self._tags:
            return
        block = torch.stack(self._values)
        copy = block.to("cpu", non_blocking=block.is_cuda)
        copied = torch.cuda.current_stream(block.device).record_event() if block.is_cuda else None
        self._sent = (copy, self._tags, copied)
        self._values, self._tags = [], []

    def _receive(self) -> list[tuple[np.ndarray, list[Tag]]]:
        if self._sent is None:
            return []
        block, tags, copied = self._sent
        self._sent = None
        if copied is not None:
            copied.synchronize()
        return [(block.double().numpy(), tags)]
