"""QGN and BPI: the size of the quantum parameters' gradient."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning import functional
from qmetric_lightning.callbacks.gradient_reader import GradientReader
from qmetric_lightning.callbacks.probe import NO_QUANTUM_LAYER, NO_TRAINING, Context, Moment, Probe
from qmetric_lightning.callbacks.step_buffer import StepBuffer
from qmetric_lightning.errors import NotMeasurableError

_SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
_ALL_LAYERS = ""

_Tag = tuple[int, tuple[int, ...]]
"""A step's place on the x-axis, and the parameters whose gradient it consumed."""


@dataclass
class _Totals:
    """One layer's sums over the epoch's finite steps."""

    squares: list[float]
    """Of each component."""
    counts: list[int]
    """The steps that used each component."""
    steps: int = 0
    qgn: float = 0.0
    bpi: float = 0.0


class GradientProbe(Probe):
    """Sums each epoch's steps. DDP gives all processes one gradient, so only the first reads."""

    name = "gradients"
    keys = ("qgn", "bpi")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        unique = {id(p): p for layer in self.layers for p in layer.parameters()}
        self._parameters = list(unique.values())
        position = {key: index for index, key in enumerate(unique)}
        ends = accumulate((p.numel() for p in self._parameters), initial=0)
        self._columns = [range(start, end) for start, end in pairwise(ends)]
        self._members = {
            layer.name: [position[id(p)] for p in layer.parameters()] for layer in self.layers
        }
        if len(self.layers) > 1:
            self._members[_ALL_LAYERS] = list(position.values())
        self._reader: GradientReader | None = None
        self._buffer: StepBuffer[_Tag] = StepBuffer()
        self._totals: dict[str, _Totals] = {}
        self._has_news = False
        if self.training and self._parameters and self.trainer.is_global_zero:
            strategy = type(self.trainer.strategy)
            if _SHARDING_STRATEGIES & {kind.__name__ for kind in strategy.__mro__}:
                raise NotMeasurableError(f"{strategy.__name__} splits the gradient up. Use DDP.")
            self._reader = GradientReader(self.trainer, self._parameters)

    def start_epoch(self) -> None:
        self._totals = {}

    def after_backward(self) -> None:
        if self._reader:
            self._reader.after_backward()

    def before_step(self, optimizer: Optimizer) -> None:
        if self._reader:
            self._reader.before_step(optimizer)

    def end_batch(self, outputs: Any, batch: Any, step: int) -> None:
        if self._reader:
            for gradient, consumed in self._reader.end_batch():
                for block, tags in self._buffer.append(gradient, (step, consumed)):
                    self._add_block(block, tags)

    def record(self, shares: Sequence[Any], moment: Moment) -> None:
        for block, tags in self._buffer.drain():
            self._add_block(block, tags)
        if not self._has_news:
            return
        self._has_news = False
        undefined = "No step of the last epoch had a finite gradient."
        for name, totals in self._totals.items():
            for key in self.keys:
                mean = getattr(totals, key) / totals.steps if totals.steps else math.nan
                self.ledger.record(key, mean, name or None, undefined=undefined)
            if name and totals.steps:
                self._record_components(name, totals)

    def finish(self, hurried: bool) -> None:
        for name, members in self._members.items():
            self.ledger.default(self.keys, self._why_unmeasured(members), name or None)
        self.ledger.default(self.keys, NO_QUANTUM_LAYER)

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        return {"totals": {name: asdict(totals) for name, totals in self._totals.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = {name: _Totals(**totals) for name, totals in state["totals"].items()}

    def _add_block(self, block: Tensor, tags: list[_Tag]) -> None:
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
        self, name: str, block: Tensor, consumed: tuple[int, ...]
    ) -> list[tuple[float, float] | None]:
        """Add the steps to one layer's totals. Gives each one's QGN and BPI, if it has them."""
        members = self._members[name]
        used = [member in consumed for member in members for _ in self._columns[member]]
        if not any(used):
            return []
        parts = [block[:, self._columns[m].start : self._columns[m].stop] for m in members]
        gradients = torch.cat(parts, dim=1)
        measured = gradients if all(used) else gradients[:, used]
        bpi = partial(functional.bpi, per_component=self.settings.bpi_per_component)
        norms, squares = (torch.vmap(f)(measured).tolist() for f in (functional.qgn, bpi))
        scaled = block.shape[1] > self._columns[-1].stop
        overflowed = block[:, -1].tolist() if scaled else [0] * len(block)
        counted = [math.isfinite(n) and not o for n, o in zip(norms, overflowed, strict=True)]
        values = [(n, s) if ok else None for n, s, ok in zip(norms, squares, counted, strict=True)]

        empty = _Totals([0.0] * len(used), [0] * len(used))
        totals, steps = self._totals.setdefault(name, empty), sum(counted)
        totals.steps += steps
        for norm, square in filter(None, values):
            totals.qgn += norm
            totals.bpi += square
        if name:
            finite = gradients if all(counted) else gradients[counted]
            totals.squares = list(map(add, totals.squares, finite.square().sum(0).tolist()))
            totals.counts = [n + steps * u for n, u in zip(totals.counts, used, strict=True)]
            record, overflows = self.ledger.report.layers[name], int(sum(overflowed))
            record.overflow_steps += overflows
            record.non_finite_steps += len(block) - steps - overflows
        return values

    def _is_logged(self, step: int) -> bool:
        # All of the first interval, or a short run would have no points.
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return bool(interval) and (step < interval or (step + 1) % interval == 0)

    def _record_components(self, name: str, totals: _Totals) -> None:
        record = self.ledger.report.layers[name]
        if not record.weight_names:
            layer = next(layer for layer in self.layers if layer.name == name)
            record.weight_names = layer.weight_names()
        while record.gradient_epochs and record.gradient_epochs[-1] >= self.ledger.epoch:
            record.gradient_epochs.pop()
            record.gradient_rms.pop()
        record.gradient_epochs.append(self.ledger.epoch)
        sums = zip(totals.squares, totals.counts, strict=True)
        record.gradient_rms.append([math.sqrt(total / n) if n else math.nan for total, n in sums])

    def _why_unmeasured(self, members: list[int]) -> str:
        parameters = [self._parameters[member] for member in members]
        if not self.training:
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
