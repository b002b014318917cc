"""Captures what really reaches a quantum layer, in one process, without touching a loader."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.quantities.sample import LayerCall, Sample, choose, most_rows
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.forward_tap import listen, unlisten
from qmetric_lightning.recording.ledger import explain
from qmetric_lightning.task import find_targets

# Calls and values that may wait before they are thinned out, which bounds the memory held.
_WAITING_CALLS = 256
_WAITING_VALUES = 2**20


class Capture:
    """A sample of one layer's calls within the batches between `start` and `take`.

    Between batches a hook may call the layer on anything, such as the grid of a plot.
    """

    def __init__(self, layer: QuantumLayer, settings: Settings, rank: int, ranks: int) -> None:
        self._layer, self._settings = layer, settings
        self._rank, self._ranks = rank, ranks
        self._in_batch = False
        self.reset()

    def reset(self) -> None:
        self.first_call: LayerCall | None = None
        """Kept for its weights: training changes them, and averaging swaps them for validation."""
        self._rows_seen = 0
        self._clear()

    def _clear(self) -> None:
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor | None] = []
        self._kept_positions = torch.zeros(0, dtype=torch.long)
        self._waiting_rows = self._waiting_values = self._rows_offered = 0
        self._calls_in_batch = 0
        self._failure: str | None = None

    def start(self) -> None:
        listen(self._layer.module, self._note_call)

    def stop(self) -> None:
        unlisten(self._layer.module, self._note_call)

    def start_batch(self) -> None:
        self._in_batch = True

    def end_batch(self, batch: Any) -> None:
        """Pair the batch's targets with its rows, if it made one call with a row for each."""
        if self._calls_in_batch == 1 and self._inputs:
            with suppress(Exception):  # the verdict says what is wrong with `targets=`
                targets = find_targets(batch, self._settings.targets)
                if targets is not None and targets.numel() == len(self._inputs[-1]):
                    self._targets[-1] = targets.detach().flatten()
        self._calls_in_batch, self._in_batch = 0, False

    def take(self) -> Sample | str | None:
        """The sample so far, on the CPU; or why there is none; or None if there was no call."""
        if self._failure is not None or not self._inputs:
            return self._failure
        try:
            self._thin_out()
        except Exception as error:
            return explain(error)
        targets = self._targets[0]
        assert targets is not None
        parts = self._inputs[0].cpu(), self._outputs[0].cpu(), targets.cpu()
        sample = Sample(self._kept_positions, *parts, self._rows_offered)
        self._clear()
        return sample

    def _note_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], output: Any) -> None:
        if self._failure is not None or not self._in_batch:
            return
        try:
            inputs = self._layer.rows(args, kwargs)
            rows = inputs.shape[0]
            if rows == 0:
                return
            outputs = self._layer.output_rows(output, rows)
            if self._waiting_values >= _WAITING_VALUES or len(self._inputs) >= _WAITING_CALLS:
                self._thin_out()
            # Copies, since the model may go on to change either in place.
            self._inputs.append(inputs.clone())
            self._outputs.append(outputs.clone())
            self._targets.append(None)
            if self.first_call is None:
                self.first_call = LayerCall(
                    self._inputs[-1], self._outputs[-1], self._layer.weights()
                )
            self._waiting_rows += rows
            self._waiting_values += inputs.numel() + outputs.numel()
            self._rows_seen += rows
            self._rows_offered += rows
            self._calls_in_batch += 1
        except Exception as error:
            self._failure = explain(error)

    def _thin_out(self) -> None:
        if len({inputs.shape[1] for inputs in self._inputs}) > 1:
            raise NotMeasurableError(f"Layer {self._layer.name!r} gets inputs of different widths.")
        device = self._inputs[0].device
        targets = [
            torch.full((len(inputs),), math.nan, device=device) if known is None else known
            for inputs, known in zip(self._inputs, self._targets, strict=True)
        ]
        # A distributed sampler deals the rows out to the processes in turn.
        waiting = torch.arange(self._rows_seen - self._waiting_rows, self._rows_seen)
        positions = torch.cat([self._kept_positions, waiting * self._ranks + self._rank])
        columns = [torch.cat(parts) for parts in (self._inputs, self._outputs, targets)]
        count = most_rows(self._settings.max_samples, columns[0].shape[1] + columns[1].shape[1])
        if len(positions) > count:
            chosen = choose(positions, count, self._settings.seed)
            positions = positions[chosen]
            # Only CUDA keeps the source of such a copy alive until it is done.
            chosen = chosen.to(device, non_blocking=device.type == "cuda")
            columns = [column[chosen] for column in columns]
        self._inputs, self._outputs, self._targets = (
            [columns[0]],
            [columns[1]],
            [columns[2].float()],
        )
        self._kept_positions, self._waiting_rows, self._waiting_values = positions, 0, 0
