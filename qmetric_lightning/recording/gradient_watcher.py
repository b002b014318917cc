"""QGN and BPI: the size of the quantum parameters' gradient."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.pennylane.bare_qnode import BareQNodeLayer
from qmetric_lightning.metrics import BPI, QGN
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.recording.gradient_reader import GradientReader
from qmetric_lightning.recording.step_buffer import StepBuffer
from qmetric_lightning.recording.watcher import (
    NO_QUANTUM_LAYER,
    NO_TRAINING,
    BatchResult,
    Moment,
    Watcher,
)

_ALL_LAYERS = ""

_Tag = tuple[int, tuple[int, ...]]
"""A step's place on the x-axis, and the parameters whose gradient it consumed."""


@dataclass
class _ComponentSums:
    """One layer's sums over the epoch's finite steps."""

    squares: list[float]
    """Of each component."""
    counts: list[int]
    """The steps that used each component."""


class GradientWatcher(Watcher):
    """Sums each epoch's steps. DDP gives all processes one gradient, so only the first reads."""

    name = "gradients"
    _reader: GradientReader | None = None
    groups = ("Gradients",)
    keys = ("qgn", "bpi")

    def open(self, groups: Collection[str]) -> None:
        self._buffer: StepBuffer[_Tag] = StepBuffer()
        self._totals: dict[str, _ComponentSums] = {}
        self._has_news = False
        self._find_parameters()
        per_component = self.settings.bpi_per_component
        self._metrics = {name: (QGN(), BPI(per_component=per_component)) for name in self._members}

    def _find_parameters(self) -> None:
        weights = {}
        for layer in self.layers:
            with self.ledger.measuring(self.keys, layer.name):
                weights[layer.name] = layer.parameters()
        unique = {id(p): p for parameters in weights.values() for p in parameters}
        self._parameters = list(unique.values())
        position = {key: index for index, key in enumerate(unique)}
        ends = accumulate((p.numel() for p in self._parameters), initial=0)
        self._columns = [range(start, end) for start, end in pairwise(ends)]
        self._members = {name: [position[id(p)] for p in own] for name, own in weights.items()}
        if len(weights) < len(self.layers):
            self.ledger.default(self.keys, "One layer does not show which weights are quantum.")
        elif len(self.layers) > 1:
            self._members[_ALL_LAYERS] = list(position.values())
        self._bare = [layer for layer in self.layers if isinstance(layer, BareQNodeLayer)]
        if self.loop.trains and self._parameters and self.loop.rank == 0:
            if strategy := self.loop.sharded_by:
                raise NotMeasurableError(f"{strategy} splits the gradient up. Use DDP.")
            self._reader = GradientReader(self.loop, self._parameters)

    def start_epoch(self) -> None:
        self._totals = {}
        for metrics in self._metrics.values():
            for metric in metrics:
                metric.reset()

    def after_backward(self) -> None:
        # A bare QNode's parameters show only when it is called.
        if self._bare and any(len(e.parameters()) > len(self._members[e.name]) for e in self._bare):
            for block, tags in self._buffer.drain():
                self._add_block(block, tags)
            self.close()
            self._buffer = StepBuffer()
            self._find_parameters()
        if self._reader:
            self._reader.after_backward()

    def before_step(self, optimizer: Optimizer, steps_done: int) -> None:
        if self._reader:
            self._reader.before_step(optimizer, steps_done)

    def end_batch(self, result: BatchResult) -> None:
        if self._reader:
            for gradient, consumed in self._reader.end_batch():
                for block, tags in self._buffer.append(gradient, (result.step, consumed)):
                    self._add_block(block, tags)

    def record(self, shares: Sequence[Any], moment: Moment) -> None:
        for block, tags in self._buffer.drain():
            self._add_block(block, tags)
        if not self._has_news:
            return
        self._has_news = False
        undefined = "No step of the last epoch had a finite gradient."
        for name, totals in self._totals.items():
            for metric in self._metrics[name]:
                total, steps = metric.totals
                mean = Estimate(total / steps if steps else math.nan)
                self.ledger.record(metric.key, mean, name or None, undefined)
            if name and steps:
                self._record_components(name, totals)

    def finish(self, hurried: bool) -> None:
        for name, members in self._members.items():
            self.ledger.default(self.keys, self._why_unmeasured(members), name or None)
        self.ledger.default(self.keys, NO_QUANTUM_LAYER)

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        state = {name: asdict(totals) for name, totals in self._totals.items()}
        for name, totals in state.items():
            for metric in self._metrics[name]:
                totals[metric.key], totals["steps"] = metric.totals
        return {"totals": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, totals in state["totals"].items():
            self._totals[name] = _ComponentSums(totals["squares"], totals["counts"])
            for metric in self._metrics[name]:
                metric.totals = totals[metric.key], totals["steps"]

    def _add_block(self, block: np.ndarray, tags: list[_Tag]) -> None:
        self._has_news = True
        rows_by_consumed = defaultdict(list)
        for row, (_, consumed) in enumerate(tags):
            rows_by_consumed[consumed].append(row)
        points: dict[int, dict[str, float]] = defaultdict(dict)
        for consumed, rows in rows_by_consumed.items():
            part = block if len(rows) == len(block) else block[rows]
            for name in self._members:
                for row, values in zip(rows, self._add_steps(name, part, consumed), strict=False):
                    if values and self._is_logged(step := tags[row][0]):
                        for key, value in zip(self.keys, values, strict=True):
                            points[step][self.ledger.key(f"{key}_step", name or None)] = value
        self.ledger.step_points += sorted(points.items())

    def _add_steps(
        self, name: str, block: np.ndarray, consumed: tuple[int, ...]
    ) -> list[tuple[float, float] | None]:
        """Add the steps to one layer's totals. Gives each one's QGN and BPI, if it has them."""
        members = self._members[name]
        used = [is_used for member in members for is_used in self._used(name, member, consumed)]
        if not any(used):
            return []
        gradients = block[:, [column for member in members for column in self._columns[member]]]
        measured = gradients if all(used) else gradients[:, used]
        scaled = block.shape[1] > self._columns[-1].stop
        overflowed = block[:, -1] != 0 if scaled else np.zeros(len(block), bool)
        counted = np.isfinite(np.einsum("ij,ij->i", measured, measured)) & ~overflowed
        steps = torch.from_numpy(measured[counted])
        pairs = zip(*(metric.add_steps(steps) for metric in self._metrics[name]), strict=True)
        values = [next(pairs) if is_counted else None for is_counted in counted.tolist()]

        totals = self._totals.setdefault(name, _ComponentSums([], []))
        if name:
            squares = np.einsum("ij,ij->j", *[gradients[counted]] * 2).tolist()
            totals.squares = list(map(sum, zip_longest(totals.squares, squares, fillvalue=0.0)))
            counts = zip_longest(totals.counts, used, fillvalue=0)
            totals.counts = [count + len(steps) * is_used for count, is_used in counts]
        if name and len(steps) < len(block):
            record, overflows = self.ledger.report.layers[name], int(overflowed.sum())
            self.ledger.note_layer(
                name,
                overflow_steps=record.overflow_steps + overflows,
                non_finite_steps=record.non_finite_steps + len(block) - len(steps) - overflows,
            )
        return values

    def _used(self, name: str, member: int, consumed: tuple[int, ...]) -> list[bool]:
        """Whether each of a parameter's values is quantum, and had its gradient consumed."""
        parameter, own = self._parameters[member], self._members
        layers = (each for each in self.layers if name in (each.name, _ALL_LAYERS))
        left_out = set.intersection(
            *(e.unreached(parameter) for e in layers if member in own[e.name])
        )
        return [member in consumed and at not in left_out for at in range(parameter.numel())]

    def _is_logged(self, step: int) -> bool:
        # All of the first interval, or a short run would have no points.
        interval = self.loop.log_interval
        return bool(interval) and (step < interval or (step + 1) % interval == 0)

    def _record_components(self, name: str, totals: _ComponentSums) -> None:
        if len(self.ledger.report.layers[name].weight_names) < len(totals.counts):
            layer = next(layer for layer in self.layers if layer.name == name)
            self.ledger.note_layer(name, weight_names=layer.weight_names())
        sums = zip(totals.squares, totals.counts, strict=True)
        self.ledger.trace_gradients(name, [math.sqrt(s / n) if n else math.nan for s, n in sums])

    def _why_unmeasured(self, members: list[int]) -> str:
        parameters = [self._parameters[member] for member in members]
        if not self.loop.trains:
            return NO_TRAINING
        if not any(parameter.numel() for parameter in parameters):
            return "The quantum layer has no weights."
        if not any(parameter.requires_grad for parameter in parameters):
            return "The quantum weights are frozen."
        return (
            "No optimizer step was seen to use a gradient of the quantum weights. They may be in "
            "no optimizer, or play no part in the loss. With manual optimization, use "
            "self.manual_backward() and the optimizers that self.optimizers() gives."
        )
