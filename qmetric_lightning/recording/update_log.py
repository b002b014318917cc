"""What the optimizers do to the weights, from a look at fewer and fewer of the steps."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qmetric_lightning.report.outcome import Updates

_FIRST_STEPS, _SPACING = 6, 1.4
_MOST_TENSORS, _MOST_VALUES = 32, 4096
# More than rounding, or averaging the weights, does between two epochs.
_JUMP = 0.3


class UpdateLog:
    """Follows the trainable weights, of a large model only some."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._parameters: dict[str, nn.Parameter] = {}
        self._start: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._at_epoch_end: dict[str, Tensor] = {}
        self._marked: list[tuple[Tensor, Tensor]] = []
        self._facts: dict[str, set[str]] = defaultdict(set)
        self._series: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._groups: dict[str, tuple[str, dict]] = {}
        self._rate_sums: dict[int, float] = defaultdict(float)
        self._steps, self._next_look = 0, 0.0
        self._has_stepped = self._is_fresh = False
        self._backward_passes = 0

    def start_batch(self) -> None:
        if self._at_epoch_end:
            self._note_jumps(self._at_epoch_end)
            self._at_epoch_end = {}
        self._is_fresh = True
        if self._steps < _FIRST_STEPS or self._steps >= self._next_look:
            named = self._model.named_parameters()
            ready = [(n, p) for n, p in named if p.requires_grad and not nn.parameter.is_lazy(p)]
            ready = [(n, p) for n, p in ready if p.numel() and not p.is_complex()]
            half = _MOST_TENSORS // 2
            self._parameters |= dict(ready[:half] + ready[-half:])
            self._before = {name: _values(p) for name, p in self._parameters.items()}
            self._start = self._before | self._start
            self._next_look = _SPACING * self._steps
        self._steps += 1

    def before_backward(self) -> None:
        if self._before and self._has_stepped:
            self._note_gradients("kept")
        if self._before and self._is_fresh:
            self._note_jumps(self._before)
        self._has_stepped = self._is_fresh = False

    def after_backward(self) -> None:
        if self._before:
            self._backward_passes += 1
            self._gradients = self._note_gradients("some") | self._gradients

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_fresh = False
        for group in optimizer.param_groups:
            self._rate_sums[id(group)] += float(group.get("lr", 0))
        if self._before:
            self._gradients = self._note_gradients("used") | self._gradients
            self._note_groups([optimizer])

    def end_batch(self, stepped: bool) -> None:
        self._has_stepped = stepped
        if not self._before:
            return
        for name, before in self._before.items() if stepped else ():
            change = _values(self._parameters[name]) - before
            if change.isfinite().all():
                self._series[name, "steps"].append(_rms(change))
            if name in self._gradients and change.any():
                cosine = torch.cosine_similarity(change, self._gradients[name], 0, 1e-30)
                self._series[name, "cosines"].append(float(cosine))
        if not stepped and self._steps > _FIRST_STEPS:
            self._next_look = 0  # The gradient is being accumulated.
        self._before, self._gradients = {}, {}

    def end_epoch(self, watched: Collection[int]) -> None:
        """Note the weights with these ids, to see whether the next epoch starts from them."""
        self._at_epoch_end = self._at_epoch_end or {
            name: _values(p) for name, p in self._parameters.items() if id(p) in watched
        }

    def mark(self) -> None:
        """Note the small tensors as they are now, for `has_jumped`."""
        small = (each for each in self._parameters.values() if each.numel() <= _MOST_VALUES)
        self._marked = [(each, each.detach().clone()) for each in small]

    @property
    def has_jumped(self) -> bool:
        return any(_is_jump(_values(now), _values(then)) for now, then in self._marked)

    def summary(
        self, stages: Mapping[int, str], optimizers: Sequence[Optimizer]
    ) -> dict[str, Updates]:
        """By stage, given that of each parameter's id."""
        self._note_groups(optimizers)
        members = defaultdict(list)
        for name, parameter in self._parameters.items():
            if id(parameter) in stages:
                members[stages[id(parameter)]].append(name)
        return {stage: self._updates(names) for stage, names in members.items()}

    def _updates(self, names: list[str]) -> Updates:
        facts = set().union(*(self._facts[name] for name in names))
        steps, cosines, jumps = (
            [value for name in names for value in self._series[name, kind]]
            for kind in ("steps", "cosines", "jumps")
        )
        start = torch.cat([self._start[name] for name in names])
        final = torch.cat([_values(self._parameters[name]) for name in names])
        updates = Updates(
            names=names,
            unoptimized=[name for name in names if name not in self._groups],
            gradient="some" if facts & {"some", "used"} else "zero" if "zero" in facts else "none",
            without_gradient=[name for name in names if not self._facts[name]],
            backward_passes=self._backward_passes,
            gradient_used="used" in facts,
            gradient_kept="kept" in facts,
            uphill=fmean(cosines) if cosines else None,
            step_size=sorted(steps)[3 * len(steps) // 4] if steps else None,
            moved=_rms(final - start),
            shrunk=_rms(final) / _rms(start) if start.any() else None,
            jumps=len(jumps),
        )
        if held := next((name for name in names if name in self._groups), None):
            updates.optimizer, group = self._groups[held]
            updates.rates = self._series[held, "rates"][0], float(group.get("lr", 0))
            updates.rate_sum = self._rate_sums[id(group)]
            updates.weight_decay = float(group.get("weight_decay", 0))
        return updates

    def _note_jumps(self, earlier: Mapping[str, Tensor]) -> None:
        for name, values in earlier.items():
            if _is_jump(_values(self._parameters[name]), values):
                self._series[name, "jumps"].append(1)

    def _note_gradients(self, fact: str) -> dict[str, Tensor]:
        found = {n: _values(p.grad) for n, p in self._parameters.items() if p.grad is not None}
        for name, gradient in found.items():
            self._facts[name].add(fact if gradient.any() else "zero")
        return found

    def _note_groups(self, optimizers: Sequence[Optimizer]) -> None:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for name in (names[id(p)] for p in group["params"] if id(p) in names):
                    self._groups[name] = type(optimizer).__name__, group
                    self._series[name, "rates"].append(float(group.get("lr", 0)))


def unlisted_weights(model: nn.Module, known: Collection[int]) -> list[str]:
    """The attributes, such as plain lists, whose weights got a gradient but are not `known`."""

    def weights_in(value: object) -> Iterator[Tensor]:
        if isinstance(value, list | tuple | dict):
            for item in islice(value.values() if isinstance(value, dict) else value, 64):
                yield from item.parameters() if isinstance(item, nn.Module) else ()
                yield from [item] if isinstance(item, nn.Parameter) else ()
        elif isinstance(value, Tensor) and value.is_leaf:
            yield value

    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if any(id(each) not in known and each.grad is not None for each in weights_in(value))
    ]


def _values(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    return flat[:: 1 + len(flat) // _MOST_VALUES].to("cpu", torch.float32, copy=True)


def _is_jump(now: Tensor, then: Tensor) -> bool:
    # A whole turn changes no angle.
    return not now.equal(then) and 2 * _rms(((now - then) / 2).sin()) > _JUMP


def _rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
