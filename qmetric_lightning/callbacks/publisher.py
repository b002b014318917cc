"""Hands values to the loggers, and to callbacks such as `EarlyStopping`."""

import math
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer

from qmetric_lightning.callbacks.ledger import log


class Publisher:
    """Writes under `<name>/<key>`.

    Not through `LightningModule.log`, which raises in half of the hooks that we need, rounds to
    float32, and costs more than most metrics do.
    """

    def __init__(self, trainer: Trainer, name: str) -> None:
        self._trainer = trainer
        self._name = name
        self._loggers = list(trainer.loggers)
        self._queued: dict[str, float] = {}

    def offer(self, values: Mapping[str, float]) -> None:
        """Let other callbacks monitor the values. None is NaN, which would stop the training."""
        if not values:
            return
        device = self._trainer.strategy.root_device
        precision = torch.float32 if device.type == "mps" else torch.float64
        tensors = torch.tensor(list(values.values()), dtype=precision, device=device).unbind()
        tags = (f"{self._name}/{key}" for key in values)
        self._trainer.callback_metrics.update(zip(tags, tensors, strict=True))

    def queue(self, values: Mapping[str, float], defined: Mapping[str, float]) -> None:
        """Keep the values for `log_queued`, and drop those that are no longer `defined`."""
        self._queued = {k: v for k, v in (self._queued | dict(values)).items() if k in defined}

    def log_queued(self, step: int) -> None:
        values, self._queued = self._queued, {}
        for key, value in list(values.items()):
            # TensorBoard stores float32, in which a plateau's BPI can be 0.
            if key.partition("/")[0] == "bpi" and 0 < value < math.inf:
                values[key.replace("bpi", "bpi_log10", 1)] = math.log10(value)
        self.log(values, step)

    def log(self, values: Mapping[str, float], step: int) -> None:
        if not values:
            return
        tagged = {f"{self._name}/{key}": value for key, value in values.items()}
        for logger in tuple(self._loggers):
            try:
                logger.log_metrics(tagged, step)
            except Exception as error:
                self._loggers.remove(logger)
                log.warning("QMetric stops logging to %s: %s", type(logger).__name__, error)
