"""One watched run: its events come in as calls, and its record comes out."""

import math
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from qmetric_lightning.functional.entanglement import split_qubits
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.curve_watcher import CurveWatcher
from qmetric_lightning.recording.gradient_watcher import GradientWatcher
from qmetric_lightning.recording.hyperparameters import plain_items
from qmetric_lightning.recording.layer_watcher import LayerWatcher
from qmetric_lightning.recording.ledger import Ledger, explain
from qmetric_lightning.recording.loop import Loop
from qmetric_lightning.recording.outputs.presenter import Presenter
from qmetric_lightning.recording.saved_state import SavedState
from qmetric_lightning.recording.speed_watcher import SpeedWatcher
from qmetric_lightning.recording.verdict_watcher import VerdictWatcher
from qmetric_lightning.recording.watcher import BatchResult, Moment, Watcher
from qmetric_lightning.recording.wiring_watcher import WiringWatcher
from qmetric_lightning.report.report import Report
from qmetric_lightning.simulator import logical_qubits

Status = Literal["finished", "interrupted", "failed"]

_WATCHERS = (
    GradientWatcher,
    WiringWatcher,
    CurveWatcher,
    LayerWatcher,
    SpeedWatcher,
    VerdictWatcher,
)
ALL_GROUPS = frozenset(group for watcher in _WATCHERS for group in watcher.groups)


def check_arguments(model: nn.Module, settings: Settings) -> None:
    """Refuse layer names and qubits that the model does not have."""
    layers = find_quantum_layers(model, settings.layers)
    for layer in layers if settings.subsystem is not None else ():
        try:
            qubits = len(logical_qubits(layer.describe().circuit))
        except Exception:
            continue  # Some circuits need inputs to be read. Any other cause is told later.
        if qubits > 1:
            split_qubits(qubits, settings.subsystem)


class Recorder:
    """Calls the watchers, contains their failures, and is alone in talking to other processes.

    Every process reaches each exchange whatever has failed in it, so none is left waiting.

    Args:
        groups: The groups of metrics to record.
        state: That of an earlier recorder, to go on from.
        presenter: Shows and saves the record as it grows.
        step: The latest training batch's place on the loggers' x-axis.
    """

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        groups: Collection[str] = ALL_GROUPS,
        state: SavedState | None = None,
        presenter: Presenter | None = None,
        step: int = 0,
    ) -> None:
        self.loop, self._presenter, self._step = loop, presenter, step
        layers = self.layers = find_quantum_layers(loop.model, settings.layers)
        for layer in layers:
            layer.attach()
        earlier = state.read_report() if state else None
        self._ledger = ledger = Ledger([layer.name for layer in layers], settings.plain(), earlier)
        ledger.epoch = state.epoch if state else int(not loop.trains)
        seed = os.environ.get("PL_GLOBAL_SEED", "")
        model, data = map(plain_items, loop.hyperparameters())
        ledger.start_run(
            loop.name or type(loop.model).__name__,
            seed=int(seed) if seed.isdecimal() else None,
            trainable_parameters=_count_trainable(loop.model),
            hyperparameters=model,
            data_hyperparameters=data,
        )
        self._unlogged: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        kinds = [kind for kind in _WATCHERS if not set(kind.groups).isdisjoint(groups)]
        self._watchers: list[Watcher] = [kind(loop, layers, settings, ledger) for kind in kinds]
        self._following = self._watchers
        self._listening: dict[Callable[..., None], list[Any]] = {}
        self._each(lambda watcher: watcher.open(groups))
        if state:
            saved = state.watchers
            self._each(lambda w: w.load_state_dict(saved[w.name]) if w.name in saved else None)
        loop.offer(self.report.metrics)

    @property
    def report(self) -> Report:
        """The record so far."""
        self._ledger.count_steps()
        return self._ledger.report

    def note_run(self, **results: Any) -> None:
        """Enter results about the whole run that no watcher measures."""
        self._ledger.note_run(**results)

    # Training

    def start_batch(self, epoch: int, step: int, batch: Any = None) -> None:
        """A batch of `epoch`, counted from 1, is about to run at `step` of the loggers' x-axis.

        Give `batch` if it is known by now, since the user's code may change it in place.
        """
        # A resumed run can begin an epoch with neither its start nor the last one's end.
        if epoch != self._ledger.epoch:
            if self._ledger.epoch:
                # This also takes in what the user's code logged after our `end_epoch`.
                self.gather(Moment.EPOCH_END)
            self._ledger.epoch = epoch
            self._ledger.note_run(epochs=epoch - 1)
            self._each(lambda watcher: watcher.start_epoch())
            following = [watcher for watcher in self._watchers if watcher.follows_training()]
            if following != self._following:
                self._following, self._listening = following, {}
        self._tell(Watcher.start_batch, batch)
        self._step = step

    def before_backward(self, loss: Tensor | None) -> None:
        self._tell(Watcher.before_backward, loss)

    def after_backward(self) -> None:
        self._tell(Watcher.after_backward)

    def before_step(self, optimizer: Optimizer, steps_done: int) -> None:
        """`optimizer` is about to use the gradient. All optimizers have made `steps_done`."""
        self._tell(Watcher.before_step, optimizer, steps_done)

    def end_batch(self, batch: Any, loss: Any, stepped: bool, loss_factor: int = 1) -> None:
        """The batch has run, and an optimizer `stepped` or not. See `BatchResult`."""
        self._tell(Watcher.end_batch, BatchResult(batch, loss, self._step, loss_factor))
        self._ledger.new_steps += stepped
        if self._ledger.step_points:
            self._log_step_points()

    def end_epoch(self) -> None:
        if self._ledger.epoch:
            self._ledger.note_run(epochs=self._ledger.epoch)
            self.gather(Moment.EPOCH_END)
            self.show_progress()

    # Validation

    def start_validation(self) -> None:
        self._each(lambda watcher: watcher.start_validation())

    def start_validation_batch(self, batch: Any = None) -> None:
        self._each(lambda watcher: watcher.start_validation_batch(batch))

    def end_validation_batch(self, batch: Any, loader: int = 0) -> None:
        self._each(lambda watcher: watcher.end_validation_batch(batch, loader))

    def end_validation_batches(self) -> None:
        self._each(lambda watcher: watcher.end_validation_batches())

    def end_validation(self) -> None:
        self._each(lambda watcher: watcher.end_validation())

    # Results

    def gather(self, moment: Moment, *, log: bool = True, alone: bool = False) -> None:
        """Turn all processes' readings into values. `alone` if the others may be gone."""
        self._ledger.count_steps()
        shares: dict[str, Any] = {}
        self._each(lambda watcher: shares.update({watcher.name: watcher.share(moment)}))
        own = shares, self._failures
        everyone = [own] if alone else self.loop.gather(own)
        for watcher in self._watchers:
            if reasons := [
                failed[watcher.name] for _, failed in everyone if watcher.name in failed
            ]:
                self._retire(watcher, reasons[0])
        if self.loop.rank == 0:
            self._each(lambda each: each.record([part[each.name] for part, _ in everyone], moment))
        self._publish(log=log, alone=alone)

    def diagnose(self) -> Report:
        """The record so far, with its findings."""
        self._ledger.diagnose()
        return self.report

    def is_on_plateau(self) -> bool:
        """Whether a barren plateau is confirmed."""
        found = ((each.code, each.severity) for each in self.diagnose().findings)
        return ("barren_plateau", "warning") in found

    def show_progress(self) -> None:
        if self._presenter and self._presenter.is_due():
            self._presenter.update(self.diagnose(), self._step)

    def finish(self, status: Status, *, alone: bool = False) -> Report:
        """Complete the record. Call `gather` first. If this is interrupted, call it again."""
        self._each(lambda watcher: watcher.close())
        for layer in self.layers:
            layer.detach()
        if self.loop.rank == 0:
            with self._ledger.measuring([]):
                self._ledger.note_run(trainable_parameters=_count_trainable(self.loop.model))
            if self._presenter:
                # The last measurements can take long enough to be killed in.
                self._presenter.save(self.report)
            self._each(lambda watcher: watcher.finish(hurried=status != "finished"))
            for layer in self.layers:
                if layer.is_guess:
                    self._ledger.drop_unseen_layer(layer.name)
        self._ledger.note_run(status=status)
        self._ledger.diagnose()
        self._publish(log=True, alone=alone)
        report = self.report if alone else self.loop.broadcast(self.report)
        if presenter := self._presenter:
            self._presenter = None
            presenter.close(report, self._step)
        return report

    def state(self) -> SavedState | None:
        with self._ledger.measuring([]):
            watchers = {watcher.name: watcher.state_dict() for watcher in self._watchers}
            return SavedState(self.report.model_dump_json(), self._ledger.epoch, watchers)
        return None

    def _each(self, call: Callable[[Watcher], object]) -> None:
        for watcher in self._watchers:
            try:
                call(watcher)
            except Exception as error:
                self._retire(watcher, explain(error))

    def _tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """As `_each` for an event of every training batch, which most watchers do not act on."""
        if (methods := self._listening.get(event)) is None:
            own = (getattr(watcher, event.__name__) for watcher in self._following)
            methods = self._listening[event] = [each for each in own if each.__func__ is not event]
        for method in methods:
            try:
                method(*arguments)
            except Exception as error:
                self._retire(method.__self__, explain(error))

    def _retire(self, watcher: Watcher, reason: str) -> None:
        """Go on without a watcher."""
        self._failures[watcher.name] = reason
        self._watchers = [other for other in self._watchers if other is not watcher]
        self._following, self._listening = self._watchers, {}
        with suppress(Exception):
            watcher.close()
        watcher.give_up(reason)

    def _publish(self, *, log: bool, alone: bool) -> None:
        values = self._ledger.take_changes()
        values = values if alone else self.loop.broadcast(values)
        self.loop.offer(values)
        if self.loop.rank == 0:
            self._log_step_points()
            self._unlogged |= values
            if log and self._unlogged:
                points = _curve_points(self._unlogged, self.report)
                self.loop.log(points, self._step, self._ledger.epoch)
                self._unlogged = {}
            self._ledger.say_skipped()

    def _log_step_points(self) -> None:
        points, self._ledger.step_points = self._ledger.step_points, []
        for step, values in points:
            self.loop.log(values, step, self._ledger.epoch)


def _curve_points(values: dict[str, float], report: Report) -> dict[str, float]:
    """What to log for the metrics' latest `values`, of which some may no longer be defined."""
    points = {}
    for key, value in values.items():
        if key not in report.metrics:
            continue
        metric, slash, layer = key.partition("/")
        low, high = report.bounds.get(key, (math.nan, math.nan))
        # A curve has no room for a footnote, so a bound gets a name of its own.
        if high == math.inf:
            metric, value = f"{metric}_at_least", low
        elif low == 0:
            metric, value = f"{metric}_at_most", high
        points[metric + slash + layer] = value
        # TensorBoard stores float32, in which a plateau's BPI can be 0.
        if metric == "bpi" and 0 < value < math.inf:
            points[f"bpi_log10{slash}{layer}"] = math.log10(value)
    return points


def _count_trainable(model: nn.Module) -> int:
    ready = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    return sum(parameter.numel() for parameter in ready if parameter.requires_grad)
