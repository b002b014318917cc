"""Joins all hyperparameters that a run registers with TensorBoard, whoever registers them.

TensorBoard shows only a run's first registration, and takes a folder's columns from the first run
that lists any. So Lightning's and the module's are held back, to be written once with ours, and no
columns are listed: TensorBoard then shows those of all runs.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any


class HeldRegistrations:
    """Stands in for the TensorBoard loggers' `log_hyperparams`, until `release`."""

    def __init__(self, loggers: Sequence[Any]) -> None:
        self.hyperparameters: dict[str, Any] = {}
        self._loggers = [logger for logger in loggers if "log_hyperparams" not in vars(logger)]
        for logger in self._loggers:
            logger.log_hyperparams = partial(self._register, logger)

    def release(self) -> None:
        for logger in self._loggers:
            del logger.log_hyperparams

    def _register(
        self, logger: Any, params: Any, metrics: Any = None, step: int | None = None
    ) -> None:
        # With no metrics, this only fills hparams.yaml.
        type(logger).log_hyperparams(logger, params, {})
        values = vars(params) if isinstance(params, Namespace) else params
        self.hyperparameters.update(values if isinstance(values, Mapping) else {})
        if metrics is not None:
            logger.log_metrics(
                metrics if isinstance(metrics, dict) else {"hp_metric": metrics}, step
            )
