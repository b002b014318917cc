"""The recorder's pen: the only code that changes a record, and where a failure to measure stops."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.quantities.estimate import TOLERANCE, Estimate
from qmetric_lightning.quantities.quantity import Quantity
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.report.findings import diagnose, judge
from qmetric_lightning.report.privacy import shareable_text
from qmetric_lightning.report.record import Evidence, LayerRecord, Run
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import library_versions

# Not `warnings`: under "-W error" a warning would end the run.
log = logging.getLogger("qmetric_lightning")

_NOT_FINITE = "The layer's inputs, weights or outputs are not finite."
# Each of an estimate's fields, and the record's table for it.
_TABLES = {
    "value": "metrics",
    "interval": "intervals",
    "standard_error": "standard_errors",
    "reference": "references",
    "bound": "bounds",
    "rows": "rows",
}


def explain(error: Exception) -> str:
    """The reason to give for a value that `error` cost us."""
    if isinstance(error, NotMeasurableError):
        return shareable_text(str(error))
    log.debug("A measurement failed", exc_info=error)
    return shareable_text(f"Measuring failed with {type(error).__name__}: {error}")


class Ledger:
    """Keeps a record's values, history and reasons consistent.

    An epoch can be measured several times, as with several validations or a checkpoint in the
    middle. The latest value replaces the others, so no epoch is ever doubled.
    """

    def __init__(
        self, layers: Sequence[str], settings: Mapping[str, Any], earlier: Report | None = None
    ) -> None:
        report = self.report = earlier or Report()
        report.layers = {name: report.layers.get(name, LayerRecord()) for name in layers}
        report.settings, report.versions = dict(settings), library_versions()
        self.epoch = 0
        """That of what is entered. At 0, as for a circuit that is only inspected, no history."""
        self.new_steps = 0
        """Those that `count_steps` has yet to enter: changing the record would slow each step."""
        self.step_points: list[tuple[int, dict[str, float]]] = []
        """Values of single steps, which go to the loggers alone."""
        self._changes: dict[str, float] = {}
        self._evidence_of: dict[str, Snapshot] = {}
        self._unsaid: dict[str, list[str]] = {}
        self._said: set[str] = set()

    # The run and its layers

    @property
    def run(self) -> Run:
        assert self.report.run is not None
        return self.report.run

    def start_run(self, model: str, **facts: Any) -> None:
        if self.report.run is None:
            self.report.run, self.report.started = Run(model=model), datetime.now(UTC).isoformat()
        self.note_run(status="running", **facts)

    def note_run(self, **results: Any) -> None:
        self.run.update(results)

    def count_steps(self) -> None:
        if self.new_steps:
            self.run.steps, self.new_steps = self.run.steps + self.new_steps, 0

    def note_settings(self, **settings: Any) -> None:
        self.report.settings |= settings

    def note_layer(self, layer: str, **results: Any) -> None:
        self.report.layers[layer].update(results)

    def drop_unseen_layer(self, layer: str) -> None:
        """Leave out a layer beside others that never ran, and the keys that it caused."""
        report, record = self.report, self.report.layers.get(layer)
        if len(report.layers) < 2 or record is None or record.evidence or record.gradient_rms:
            return
        del report.layers[layer]
        tables = (*_TABLES.values(), "skipped", "history", "epochs")
        for table in (*(getattr(report, name) for name in tables), self._changes):
            for key in list(table):
                metric, _, owner = key.partition("/")
                if metric in CATALOG and owner and (owner == layer or len(report.layers) == 1):
                    value = table.pop(key)
                    if owner != layer:
                        table[metric] = value

    def trace_gradients(self, layer: str, components: list[float]) -> None:
        """Enter this epoch's row of the layer's gradient by weight."""
        record = self.report.layers[layer]
        while record.gradient_epochs and record.gradient_epochs[-1] >= self.epoch:
            record.gradient_epochs.pop()
            record.gradient_rms.pop()
        for row in record.gradient_rms:  # a bare QNode may have got another parameter since
            row += [math.nan] * (len(components) - len(row))
        record.gradient_epochs.append(self.epoch)
        record.gradient_rms.append(components)

    def diagnose(self) -> None:
        self.count_steps()
        with self.measuring([]):
            self.report.verdict = judge(self.report)
            self.report.findings = diagnose(self.report)

    # Metrics

    def key(self, metric: str, layer: str | None) -> str:
        return metric if layer is None else self.report.layer_key(metric, layer)

    def measure(self, quantity: Quantity, snapshot: Snapshot) -> None:
        """Enter what `quantity` finds in `snapshot`, or the reason why it finds nothing."""
        layer = snapshot.layer.name
        with self.measuring(quantity.keys, layer):
            found = quantity.measure(snapshot)
            for metric, estimate in found.estimates.items():
                if isinstance(estimate, str):
                    self.skip([metric], estimate, layer)
                else:
                    self.record(metric, estimate, layer)
            self.note_layer(layer, **found.details)
            if found.evidence:
                evidence = self.report.layers[layer].evidence
                if self._evidence_of.get(layer) is not snapshot:
                    self._evidence_of[layer] = snapshot
                    evidence.append(Evidence(epoch=snapshot.epoch))
                evidence[-1].update(found.evidence)

    def record(
        self, metric: str, found: Estimate, layer: str | None = None, undefined: str = _NOT_FINITE
    ) -> None:
        """Enter this epoch's value, or if it is NaN the reason `undefined`."""
        if math.isnan(found.value):
            self.skip([metric], undefined, layer)
            return
        key = self.key(metric, layer)
        self._forget(key)
        for part, table in _TABLES.items():
            if (value := getattr(found, part)) is not None:
                getattr(self.report, table)[key] = value
        self._changes[key] = found.value
        self.trace(key, found.value)

    def trace(self, key: str, value: float) -> None:
        """Enter this epoch's value in the history alone."""
        if self.epoch:
            self._drop_epoch(key)
            self.report.history.setdefault(key, []).append(value)
            self.report.epochs.setdefault(key, []).append(self.epoch)

    def skip(
        self, metrics: Iterable[str], reason: str, layer: str | None = None, *, say: bool = False
    ) -> None:
        """The metrics have no value now. With `say`, the user is told without waiting."""
        keys = [self.key(metric, layer) for metric in metrics]
        for key in keys:
            self._forget(key)
            self._drop_epoch(key)
            self.report.skipped[key] = reason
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
        for metric in metrics if len(report.layers) > 1 else ():
            keys = [report.layer_key(metric, layer) for layer in report.layers]
            known = [key for key in keys if key in report.metrics]
            reasons = [report.skipped[key] for key in keys if key in report.skipped]
            if any(key in self._changes for key in keys):
                mean = fmean(report.metrics[key] for key in known)
                ends = [report.bounds.get(key, [report.metrics[key]] * 2) for key in known]
                low, high = map(fmean, zip(*ends, strict=True))
                bound = (low, high) if max(mean - low, high - mean) > TOLERANCE * mean else None
                self.record(metric, Estimate(mean, bound=bound))
            elif reasons and not known:
                self.skip([metric], reasons[0])

    def take_changes(self) -> dict[str, float]:
        """The metrics that were recorded since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def say_skipped(self) -> None:
        """Tell the user, in one message, what has newly turned out not to be measurable."""
        lines = [
            f"  {', '.join(keys) or 'Part of the report'}: {reason}"
            for reason, keys in self._unsaid.items()
        ]
        if lines:
            log.warning("QMetric skips the following, and the run goes on.\n%s", "\n".join(lines))
        self._unsaid = {}

    def _forget(self, key: str) -> None:
        for table in (*_TABLES.values(), "skipped"):
            getattr(self.report, table).pop(key, None)
        self._changes.pop(key, None)

    def _drop_epoch(self, key: str) -> None:
        epochs = self.report.epochs.get(key)
        while epochs and epochs[-1] >= self.epoch:
            epochs.pop()
            self.report.history[key].pop()
        if epochs == []:
            del self.report.epochs[key], self.report.history[key]
