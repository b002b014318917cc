"""What the recorder asks of each part that watches one side of a run."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.ledger import Ledger
from qmetric_lightning.recording.loop import Loop

NO_QUANTUM_LAYER = "The model has no quantum layer. Name one with layers=[...] if it does."
NO_TRAINING = "Nothing was trained."


class Moment(Enum):
    """Why the processes bring their readings together."""

    VALIDATION_END = auto()
    EPOCH_END = auto()
    CHECKPOINT = auto()
    FAILURE = auto()


class BatchResult(NamedTuple):
    """A training batch that has run."""

    batch: Any
    loss: Any
    """What the user's code returned: a tensor, a dictionary with a "loss", or None."""
    step: int
    """Its place on the loggers' x-axis."""
    loss_factor: int = 1
    """What the loop has divided the loss by, in order to accumulate batches."""


class Watcher:
    """Takes readings in every process, and turns all of them into values in the first.

    No method may communicate with other processes. Any may raise: that skips `keys`.
    """

    name: str
    """Its entry in the checkpoint."""
    groups: Collection[str]
    """A recorder of any of these groups of metrics uses it."""
    keys: Sequence[str] = ()
    by_layer = True
    """Whether, with several layers, each has its own value of each key."""

    def __init__(
        self, loop: Loop, layers: Sequence[QuantumLayer], settings: Settings, ledger: Ledger
    ) -> None:
        self.loop, self.layers, self.settings, self.ledger = loop, layers, settings, ledger

    # In every process

    def open(self, groups: Collection[str]) -> None:
        """Get ready to record `groups`."""

    def start_epoch(self) -> None:
        """A new epoch's first batch is about to run. Not called for a resumed epoch."""

    def follows_training(self) -> bool:
        """Whether it needs the events of the training batches in the epoch that has begun."""
        return True

    def start_batch(self, batch: Any) -> None:
        """`batch` is None unless the loop shows it before it runs."""

    def before_backward(self, loss: Tensor | None) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer, steps_done: int) -> None: ...

    def end_batch(self, result: BatchResult) -> None: ...

    def start_validation(self) -> None: ...

    def start_validation_batch(self, batch: Any) -> None: ...

    def end_validation_batch(self, batch: Any, loader: int) -> None: ...

    def end_validation_batches(self) -> None: ...

    def end_validation(self) -> None:
        """Validation is over, and the user's code has logged all that it will."""

    def share(self, moment: Moment) -> Any:
        """Hand over, picklable, what this process has read since the last call."""

    def close(self) -> None:
        """Let go of the model."""

    def give_up(self, reason: str) -> None:
        """Enter `reason` in the place of all that this watcher would have found."""
        self.ledger.skip(self.keys, reason, say=True)
        for layer in self.ledger.report.layers if self.by_layer else ():
            self.ledger.skip(self.keys, reason, layer)

    # In the first process

    def record(self, shares: Sequence[Any], moment: Moment) -> None:
        """Enter what all processes shared in the ledger."""

    def finish(self, hurried: bool) -> None:
        """Measure what belongs to the run as a whole. `hurried` after Ctrl-C or an exception."""

    def state_dict(self) -> dict[str, Any]:
        """What the record lacks to go on mid-epoch, as plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
