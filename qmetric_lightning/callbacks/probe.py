"""What a session asks of each kind of measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.callbacks.ledger import Ledger
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.layers.layer import QuantumLayer

NO_QUANTUM_LAYER = "The model has no quantum layer. Name one with layers=[...] if it does."
NO_TRAINING = "Nothing was trained."


class Moment(Enum):
    """Why the processes bring their readings together."""

    VALIDATION_END = auto()
    EPOCH_END = auto()
    CHECKPOINT = auto()
    FAILURE = auto()


@dataclass(frozen=True)
class Context:
    """The run that a probe watches."""

    trainer: Trainer
    layers: Sequence[QuantumLayer]
    settings: Settings
    ledger: Ledger
    training: bool
    """False under `Trainer.validate` and `Trainer.test`."""


class Probe:
    """Takes readings in every process, and turns all of them into values in the first.

    No method may communicate with other processes. Any may raise: that skips `keys`.
    """

    name: str
    """Its entry in the checkpoint."""
    keys: Sequence[str] = ()
    by_layer = True
    """Whether, with several layers, each has its own value of each key."""

    def __init__(self, context: Context) -> None:
        self.trainer = context.trainer
        self.layers = context.layers
        self.settings = context.settings
        self.ledger = context.ledger
        self.training = context.training

    # In every process

    def start_epoch(self) -> None:
        """A new epoch's first batch is about to run. Not called for a resumed epoch."""

    def start_batch(self) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def end_batch(self, outputs: Any, batch: Any, step: int) -> None:
        """A training batch has run. `step` is its place on the loggers' x-axis."""

    def start_validation(self) -> None: ...

    def start_validation_batch(self) -> None: ...

    def end_validation_batch(self, batch: Any, loader: int) -> None: ...

    def end_validation_batches(self) -> None: ...

    def end_validation(self) -> None:
        """Validation is over, and the module has logged all that it will."""

    def share(self, moment: Moment) -> Any:
        """Hand over, picklable, what this process has read since the last call."""

    def close(self) -> None:
        """Let go of the model."""

    # In the first process

    def record(self, shares: Sequence[Any], moment: Moment) -> None:
        """Enter what all processes shared in the ledger."""

    def finish(self, hurried: bool) -> None:
        """Measure what belongs to the run as a whole. `hurried` after Ctrl-C or an exception."""

    def state_dict(self) -> dict[str, Any]:
        """What the report lacks to go on mid-epoch: plain values and tensors only."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
