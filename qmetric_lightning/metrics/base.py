"""What every Metric class shares, and the state of those that are a plain mean."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric


class PreciseMetric(Metric):
    """A Metric whose state stays in double precision, whatever its parent is cast to.

    Subclasses replace state tensors and never change them in place: a `reset()` during validation
    makes them inference tensors, which refuse that.
    """

    key: ClassVar[str]
    """The metric's key in the catalog."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return its own value. If the batch is refused, nothing changes."""
        # TorchMetrics empties the state for the batch, lists in place. An error would leave it so,
        # and in a collection other metrics may share the lists.
        before = dict(vars(self))
        for name, state in self.metric_state.items():
            if isinstance(state, list):
                setattr(self, name, state.copy())
        try:
            value = super().forward(*args, **kwargs)
            self._condense()
        except Exception:
            vars(self).update(before)
            raise
        return value

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw one value or a sequence of them, by default `compute()`. Returns (figure, axes)."""
        return self._plot(val, ax)

    def _condense(self) -> None:
        """Shrink list states, which `forward` extends behind the back of `update`."""

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> Module:
        # Every cast and move of a parent module arrives here. Follow the moves only, except to
        # MPS, which has no float64.
        probe = fn(torch.zeros(1, device=self.device))
        device = torch.device("cpu") if probe.is_mps else probe.device
        return super()._apply(lambda tensor: tensor.to(device), exclude_state)


class AveragedMetric(PreciseMetric):
    """A mean over all updates, in two numbers of state. NaN until there is something to average.

    Args:
        settings: Each value that changes what `update` adds.
    """

    def __init__(self, *settings: object, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # MetricCollection updates only one of the metrics whose states have equal names and, after
        # the first batch, nearly equal values. This name is equal only where that is right.
        self._state_name = "_".join(map(str, (self.key, *settings, "sum"))).replace(".", "_")
        self.add_state(self._state_name, torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        """The value over every update since the last reset, on all ranks."""
        total, count = getattr(self, self._state_name)
        return total / count

    @property
    def totals(self) -> tuple[float, float]:
        """This process's sum and count, as plain numbers that a checkpoint can hold."""
        total, count = getattr(self, self._state_name).tolist()
        return total, count

    @totals.setter
    def totals(self, totals: tuple[float, float]) -> None:
        self.reset()
        self._add_sum(torch.tensor(totals, dtype=torch.float64))

    def _add_mean(self, mean: Tensor, count: int) -> None:
        if count:
            self._add_sum(torch.stack([mean * count, torch.full_like(mean, count)]))

    def _add_sum(self, total_and_count: Tensor) -> None:
        state = getattr(self, self._state_name)
        setattr(self, self._state_name, state + total_and_count.to(state.device))
