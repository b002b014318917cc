"""Where measurements enter the report, and where a failure to measure stops."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import SupportsFloat

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.report.report import Report

# Not `warnings`: under "-W error" a warning would end the run.
log = logging.getLogger("qmetric_lightning")


def explain(error: Exception) -> str:
    """The reason to give for a value that `error` cost us."""
    if isinstance(error, NotMeasurableError):
        return str(error)
    log.debug("A measurement failed", exc_info=error)
    return f"Measuring failed with {type(error).__name__}: {error}"


class Ledger:
    """Keeps a report's values, history and reasons consistent.

    An epoch can be measured several times, as with several validations or a checkpoint in the
    middle. The latest value replaces the others, so no epoch is ever doubled.
    """

    def __init__(self, report: Report, epoch: int = 0) -> None:
        self.report = report
        self.epoch = epoch
        self.changed: dict[str, float] = {}
        """The metrics recorded since the session last took them."""
        self.step_points: list[tuple[int, dict[str, float]]] = []
        self._unsaid: dict[str, list[str]] = {}
        self._said: set[str] = set()

    def key(self, metric: str, layer: str | None) -> str:
        return metric if layer is None else self.report.layer_key(metric, layer)

    def record(
        self, metric: str, value: SupportsFloat, layer: str | None = None, *, undefined: str
    ) -> None:
        """Enter this epoch's value, or if it is NaN the reason `undefined`."""
        key, number = self.key(metric, layer), float(value)
        if math.isnan(number):
            self.skip([metric], undefined, layer)
            return
        self.report.metrics[key] = self.changed[key] = number
        self.report.skipped.pop(key, None)
        self.trace(key, number)

    def trace(self, key: str, value: float) -> None:
        """Enter this epoch's value in the history alone."""
        self._drop_epoch(key)
        self.report.history.setdefault(key, []).append(value)
        self.report.epochs.setdefault(key, []).append(self.epoch)

    def skip(
        self, metrics: Iterable[str], reason: str, layer: str | None = None, *, say: bool = False
    ) -> None:
        """The metrics have no value now. With `say`, the user is told without waiting."""
        keys = [self.key(metric, layer) for metric in metrics]
        report = self.report
        for key in keys:
            report.skipped[key] = reason
            for values in (report.metrics, report.intervals, report.standard_errors, self.changed):
                values.pop(key, None)
            self._drop_epoch(key)
        unsaid = [key for key in keys or [reason] if key not in self._said]
        if say and unsaid:
            self._said.update(unsaid)
            self._unsaid.setdefault(reason, []).extend(unsaid if keys else [])

    def default(self, metrics: Iterable[str], reason: str, layer: str | None = None) -> None:
        """Give `reason` for those of the metrics that have neither a value nor a reason."""
        for metric in metrics:
            if (key := self.key(metric, layer)) not in self.report.metrics:
                self.report.skipped.setdefault(key, reason)

    @contextmanager
    def measuring(self, metrics: Iterable[str], layer: str | None = None) -> Iterator[None]:
        """Turn any failure inside into skipped metrics: watching a run never ends it."""
        try:
            yield
        except Exception as error:
            # A picture that cannot be had is not worth a message; a fault of ours is.
            say = bool(metrics) or not isinstance(error, NotMeasurableError)
            self.skip(metrics, explain(error), layer, say=say)

    def average_layers(self, metrics: Iterable[str]) -> None:
        """With several layers, give each metric the mean over the layers that have it."""
        report = self.report
        if len(report.layers) < 2:
            return
        for metric in metrics:
            keys = [report.layer_key(metric, layer) for layer in report.layers]
            values = [report.metrics[key] for key in keys if key in report.metrics]
            reasons = [report.skipped[key] for key in keys if key in report.skipped]
            if any(key in self.changed for key in keys):
                self.record(metric, fmean(values), undefined="The layers' values have no mean.")
            elif reasons and not values:
                self.skip([metric], reasons[0])

    def say_skipped(self) -> None:
        """Tell the user, in one message, what has newly turned out not to be measurable."""
        lines = [
            f"  {', '.join(keys) or 'Part of the report'}: {reason}"
            for reason, keys in self._unsaid.items()
        ]
        if lines:
            log.warning("QMetric skips the following, and the run goes on.\n%s", "\n".join(lines))
        self._unsaid = {}

    def _drop_epoch(self, key: str) -> None:
        epochs = self.report.epochs.get(key)
        while epochs and epochs[-1] >= self.epoch:
            epochs.pop()
            self.report.history[key].pop()
        if epochs == []:
            del self.report.epochs[key], self.report.history[key]
