"""What the recorder needs to know of the loop that it watches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

T = TypeVar("T")


@dataclass
class Loop:
    """As it is, one process that logs nothing. A subclass adapts a framework."""

    model: nn.Module
    trains: bool = True
    validates: bool = True
    is_manual: bool = False
    """Whether the user's code, and not a framework, runs the backward pass and the optimizers."""
    is_traceable: bool = False
    """Whether a batch is announced before it runs, so that its operations can be traced."""
    scaler: Any = None
    """The `GradScaler`, if there is one."""
    sharded_by: str | None = None
    """The strategy, if it is one that splits the gradient between processes."""
    rank: int = 0
    ranks: int = 1
    log_interval: int = 50
    """The steps between two logged values of a single step."""
    followed: Collection[str] = ()
    """The metrics that decide something, such as an early stop, and so must never be stale."""
    name: str | None = None
    """The model's, if not that of its class."""

    def optimizers(self) -> Sequence[Optimizer]:
        return ()

    def may_end_with(self, epoch: int) -> bool:
        """Whether the run could end in this epoch, from 1, without a failure or a surprise."""
        return True

    def unused_validation(self) -> Any:
        """One batch of validation rows that the model was given, but has no step for."""
        return None

    def logged(self) -> Mapping[str, Any]:
        """The latest value under each key that the user's code has logged."""
        return {}

    def how_to_log(self, key: str) -> str | None:
        """The call that gives an epoch's score, if the user has no other way to log one."""
        return None

    def hyperparameters(self) -> tuple[Any, Any]:
        """Those of the model, and those of the data."""
        return getattr(self.model, "hparams", {}), {}

    def gather(self, share: T) -> list[T]:
        """Every process's `share`. All of them must call this."""
        return [share]

    def broadcast(self, value: T) -> T:
        """The first process's `value`. All of them must call this."""
        return value

    def offer(self, values: Mapping[str, float]) -> None:
        """Let the loop's other parts read the latest metrics. None of them is NaN."""

    def log(self, values: Mapping[str, float], step: int, epoch: int) -> None:
        """Add a point to the curves of the metrics. `epoch` counts from 1; 0 is no training."""
