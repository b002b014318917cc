"""A plain torch loop as the loop that a recorder watches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qmetric_lightning.recording.ledger import log
from qmetric_lightning.recording.loop import Loop

TAG_PREFIX = "qmetric"


class PlainLoop(Loop):
    """Logs to `writer`, a `SummaryWriter` or None, under the tags that the callback uses."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], scaler: Any, writer: Any
    ) -> None:
        # Whether it validates shows only when it does. No backward pass escapes the hooks.
        super().__init__(model, validates=False, scaler=scaler)
        self._optimizers, self._writer = optimizers, writer
        self._scores: dict[str, Tensor] = {}

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def how_to_log(self, key: str) -> str:
        return f"run.epoch({key}=...)" if key.isidentifier() else f"run.epoch(**{{{key!r}: ...}})"

    def logged(self) -> Mapping[str, Any]:
        return self._scores

    def note_scores(self, scores: Mapping[str, float], step: int) -> None:
        """The user's own values, which keep their names."""
        self._scores |= {key: torch.tensor(v, dtype=torch.float64) for key, v in scores.items()}
        self.write(scores, step)

    def log(self, values: Mapping[str, float], step: int, epoch: int) -> None:
        self.write({f"{TAG_PREFIX}/{key}": value for key, value in values.items()}, step)

    def write(self, values: Mapping[str, float], step: int) -> None:
        try:
            for tag, value in values.items() if self._writer else ():
                self._writer.add_scalar(tag, value, step)
        except Exception as error:
            self._writer = None
            log.warning("QMetric stops logging to TensorBoard: %s", error)
