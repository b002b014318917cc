"""Samples what reaches each quantum layer, and measures the quantities that are due on it."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.progress_bar import LONG_COST, progress_bar
from qmetric_lightning.quantities.quantity import EVIDENCE, Quantity, Schedule, quantities_of
from qmetric_lightning.quantities.sample import Sample, merge
from qmetric_lightning.quantities.settings import Sampling
from qmetric_lightning.quantities.shared_work import KnownCircuits, SharedWork
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.recording.capture import Capture
from qmetric_lightning.recording.timetable import Timetable, cost_of, training_cost
from qmetric_lightning.recording.watcher import NO_QUANTUM_LAYER, BatchResult, Moment, Watcher

_Taken = dict[str, Sample | str | None]
"""By layer: its sample, why there is none, or None if it was not called."""

# After Ctrl-C or an exception, a quantity may take about a quarter of a second.
_HURRIED_COST = 2**28
_SAMPLING = Sampling(noisy_rows=128)
_BROKE_OFF = "It is costly, and the run broke off before it was measured on the last weights."


class LayerWatcher(Watcher):
    """Measures on validation inputs; on training inputs for a layer that validation never calls."""

    name = "layers"
    groups = ("Feature space", "Circuit")

    def open(self, groups: Collection[str]) -> None:
        self._quantities = quantities_of({*groups, EVIDENCE})
        followed = {key.partition("/")[0] for key in self.loop.followed}
        self._always = {
            each
            for each in self._quantities
            if each.schedule is Schedule.EPOCHS
            and (self.settings.every_epoch or followed.intersection(each.keys))
        }
        self.keys = [key for quantity in self._quantities for key in quantity.keys]
        where = self.settings, self.loop.rank, self.loop.ranks
        self._validation = {layer.name: Capture(layer, *where) for layer in self.layers}
        self._training = {layer.name: Capture(layer, *where) for layer in self.layers}
        self._circuits = KnownCircuits()
        self._shared: dict[str, SharedWork] = {}
        self._timetable = Timetable()
        self._validating = self._validated = False
        self._training_rows = self._training_steps = 0
        self._training_samples: dict[str, Sample] = {}
        self._last: dict[str, tuple[Snapshot, set[Quantity]]] = {}
        """By layer: its latest snapshot, and what has been measured on that."""
        self._last_epochs: dict[str, int] = {}
        self._watch_training()

    def start_epoch(self) -> None:
        self._training_samples, self._training_rows, self._training_steps = {}, 0, 0
        for capture in self._training.values():
            capture.reset()

    def follows_training(self) -> bool:
        return bool(self._training) or not self._timetable.training

    def start_batch(self, batch: Any) -> None:
        for capture in self._training.values():
            capture.start_batch()

    def end_batch(self, result: BatchResult) -> None:
        if not self._timetable.training:
            self._training_rows += batch_size(result.batch) * self.loop.ranks
            self._training_steps += 1
        for capture in self._training.values():
            capture.end_batch(result.batch)

    def start_validation(self) -> None:
        self._validating = True
        for capture in self._training.values():
            capture.stop()
        for capture in self._validation.values():
            capture.reset()
            capture.start()

    def start_validation_batch(self, batch: Any) -> None:
        for capture in self._validation.values():
            capture.start_batch()

    def end_validation_batch(self, batch: Any, loader: int) -> None:
        for capture in self._validation.values():
            capture.end_batch(batch)

    def end_validation_batches(self) -> None:
        self._validating, self._validated = False, True
        for name, capture in self._validation.items():
            capture.stop()
            if capture.first_call is not None:
                self._forget_training(name)
        self._watch_training()

    def share(self, moment: Moment) -> tuple[_Taken, _Taken]:
        # Half a validation, as at Ctrl-C, is no fair sample.
        validation = {} if self._validating else self._validation
        training = {} if moment is Moment.VALIDATION_END else self._training
        return (
            {name: capture.take() for name, capture in validation.items()},
            {name: capture.take() for name, capture in training.items()},
        )

    def record(self, shares: Sequence[tuple[_Taken, _Taken]], moment: Moment) -> None:
        snapshots = []
        for layer in self.layers:
            validation, training = (
                [taken for share in shares if (taken := share[source].get(layer.name)) is not None]
                for source in (0, 1)
            )
            if validation:
                self._forget_training(layer.name)
            if validation or (training and layer.name in self._training):
                with self.ledger.measuring(self.keys, layer.name), on_the_side():
                    snapshots.append(self._snapshot(layer, validation or training, moment))
        if not snapshots or moment is Moment.FAILURE:
            return
        if self._validated or not self.loop.validates:
            if not self._timetable.training:
                self._plan(snapshots)
            self._measure(self._quantities, snapshots)
        elif moment is Moment.EPOCH_END:
            # Validation is yet to come and the metrics wait for it. The early findings do not.
            self._measure([each for each in self._quantities if each.group == EVIDENCE], snapshots)

    def finish(self, hurried: bool) -> None:
        final_epoch = self.ledger.epoch
        # The last epochs may not have been validated.
        self.ledger.epoch = max(self._last_epochs.values(), default=final_epoch)
        snapshots = [snapshot for snapshot, _ in self._last.values()]
        self._measure(self._quantities, snapshots, last=True, hurried=hurried)
        for layer in self.layers:
            epoch, measured = self._last_epochs.get(layer.name), self._timetable.measured
            for quantity in self._quantities if epoch else ():
                # An earlier point of a curve must not pass for its last.
                is_stale = measured.get(layer.name, {}).get(quantity.name, epoch) != epoch
                if layer.name in self._last:  # an epoch may have several validations
                    is_stale = quantity not in self._last[layer.name][1]
                if is_stale and quantity.schedule is Schedule.EPOCHS:
                    metrics, key_of = self.ledger.report.metrics, self.ledger.key
                    valued = [key for key in quantity.keys if key_of(key, layer.name) in metrics]
                    self.ledger.skip(valued, _BROKE_OFF, layer.name)
            reason = _BROKE_OFF if epoch else f"Layer {layer.name!r} was not called in any step."
            self.ledger.default(self.keys, reason, layer.name)
        self.ledger.average_layers(self.keys)
        self.ledger.epoch = final_epoch
        self.ledger.default(self.keys, NO_QUANTUM_LAYER)

    def close(self) -> None:
        for capture in (*self._training.values(), *self._validation.values()):
            capture.stop()

    def state_dict(self) -> dict[str, Any]:
        # No sample is kept: checkpoints get published, and the inputs may be private.
        return {
            "validated": self._validated,
            "reached_in_validation": [n for n in self._validation if n not in self._training],
            "timetable": asdict(self._timetable),
            "last_epochs": dict(self._last_epochs),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._validated, self._last_epochs = state["validated"], dict(state["last_epochs"])
        self._timetable = Timetable(**deepcopy(state["timetable"]))
        for name in state["reached_in_validation"] if self.loop.validates else ():
            self._forget_training(name)

    def _watch_training(self) -> None:
        for capture in self._training.values() if self.loop.trains else ():
            capture.start()

    def _forget_training(self, name: str) -> None:
        if capture := self._training.pop(name, None):
            capture.stop()

    def _snapshot(self, layer: QuantumLayer, taken: list[Sample | str], moment: Moment) -> Snapshot:
        name, current = layer.name, layer.name not in self._training
        earlier, _ = self._last.pop(name, (None, None))
        samples = [sample for sample in taken if not isinstance(sample, str)]
        if len(samples) < len(taken):
            raise NotMeasurableError(next(reason for reason in taken if isinstance(reason, str)))
        if not current and name in self._training_samples:
            samples.append(self._training_samples[name])
        sample = merge(samples, self.settings.max_samples, self.settings.seed)
        if not current:
            self._training_samples[name] = sample
        first_call = (self._validation if current else self._training)[name].first_call
        trainable = None
        with suppress(NotMeasurableError):
            training = (p for p in layer.parameters() if p.requires_grad)
            trainable = sum(p.numel() - len(layer.unreached(p)) for p in training)
        if name not in self._shared:
            self._shared[name] = SharedWork()
            with suppress(Exception):  # each quantity says why there is no circuit
                self._shared[name] = self._circuits.work_on(layer.describe(sample.inputs))
        snapshot = Snapshot(
            layer,
            sample,
            (first_call.weights if current and first_call else layer.weights()).cpu(),
            # An exception may have left an optimizer toggled, and the others' weights frozen.
            earlier.trainable if earlier and moment is Moment.FAILURE else trainable,
            self.settings,
            _SAMPLING,
            epoch=self.ledger.epoch,
            current=current,
            first_call=first_call,
            shared=self._shared[name],
        )
        self._last[name], self._last_epochs[name] = (snapshot, set()), snapshot.epoch
        return snapshot

    def _plan(self, snapshots: Sequence[Snapshot]) -> None:
        epoch = self._training_rows, self._training_steps, self.ledger.run.trainable_parameters
        with on_the_side():
            self._timetable.plan(self._quantities, snapshots, training_cost(snapshots, *epoch))

    def _due(
        self, quantities: Sequence[Quantity], snapshot: Snapshot, last: bool
    ) -> list[Quantity]:
        left = (each for each in quantities if each not in self._last[snapshot.layer.name][1])
        is_due = self._timetable.is_due
        return [each for each in left if each in self._always or is_due(each, snapshot, last=last)]

    def _measure(
        self,
        quantities: Sequence[Quantity],
        snapshots: Sequence[Snapshot],
        *,
        last: bool = False,
        hurried: bool = False,
    ) -> None:
        due = {snapshot: self._due(quantities, snapshot, last) for snapshot in snapshots}
        if not any(due.values()):
            return
        with on_the_side():
            most = _HURRIED_COST if hurried else math.inf
            plans = {
                snapshot: {each: cost for each in own if (cost := cost_of(each, snapshot)) <= most}
                for snapshot, own in due.items()
            }
            total = sum(sum(costs.values()) for costs in plans.values())
            with progress_bar("Measuring the circuits", total, total > LONG_COST) as advance:
                for snapshot, costs in plans.items():
                    with self.ledger.measuring(self.keys, snapshot.layer.name):
                        for quantity, cost in costs.items():
                            self._measure_one(quantity, snapshot)
                            advance(cost)
                    snapshot.release()
        self.ledger.average_layers(self.keys)

    def _measure_one(self, quantity: Quantity, snapshot: Snapshot) -> None:
        if quantity.group != EVIDENCE:
            self._require_faithful(snapshot.layer)
        self.ledger.measure(quantity, snapshot)
        self._timetable.note(quantity, snapshot)
        self._last[snapshot.layer.name][1].add(quantity)

    def _require_faithful(self, layer: QuantumLayer) -> None:
        """Refuse a subclass whose own code changes what the circuit gets or gives."""
        evidence = self.ledger.report.layers[layer.name].evidence
        if layer.overrides_forward and any(
            e.outputs_differ and not e.device_noise for e in evidence
        ):
            raise NotMeasurableError(
                f"{type(layer.module).__name__}.forward does not return the circuit's outputs for "
                "the inputs that it gets. Hold the plain layer in your module instead of "
                "subclassing it, and transform its inputs and outputs there."
            )


@contextmanager
def on_the_side() -> Iterator[None]:
    """Measure apart from the caller's modes of inference, gradients and precision."""
    # What a program caches in inference mode could not enter a later backward pass.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
