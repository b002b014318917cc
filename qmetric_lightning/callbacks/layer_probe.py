"""Decides which inputs each layer is measured on, and when."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from qmetric_lightning.callbacks.capture import Capture
from qmetric_lightning.callbacks.circuit import CircuitMeasure
from qmetric_lightning.callbacks.evidence import EvidenceMeasure
from qmetric_lightning.callbacks.features import FeatureMeasure
from qmetric_lightning.callbacks.measure import Measure
from qmetric_lightning.callbacks.probe import NO_QUANTUM_LAYER, Context, Moment, Probe
from qmetric_lightning.callbacks.sample import Sample, merge
from qmetric_lightning.callbacks.snapshot import Programs, Snapshot
from qmetric_lightning.errors import NotMeasurableError

_Taken = dict[str, Sample | str | None]
"""By layer: its sample, why there is none, or None if it was not called."""


class LayerProbe(Probe):
    """Measures on validation inputs; on training inputs for a layer that validation never calls."""

    name = "layers"
    measures: Sequence[type[Measure]] = ()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings, trainer = self.settings, self.trainer
        self._evidence = EvidenceMeasure(self.ledger, settings)
        self._measures = [kind(self.ledger, settings) for kind in self.measures]
        self._programs = {
            layer.name: Programs(layer, settings.memory_budget) for layer in self.layers
        }
        where = settings.max_samples, settings.seed, trainer.global_rank, trainer.world_size
        self._validation = {layer.name: Capture(layer, *where) for layer in self.layers}
        self._training = {layer.name: Capture(layer, *where) for layer in self.layers}
        self._validating = False
        self._validated = False
        self._training_samples: dict[str, Sample] = {}
        self._last: dict[str, Snapshot] = {}
        if self.training:
            for capture in self._training.values():
                capture.start()

    def start_epoch(self) -> None:
        self._training_samples = {}
        for capture in self._training.values():
            capture.reset()

    def start_batch(self) -> None:
        for capture in self._training.values():
            capture.start_batch()

    def end_batch(self, outputs: Any, batch: Any, step: int) -> None:
        for capture in self._training.values():
            capture.end_batch(batch)

    def start_validation(self) -> None:
        self._validating = True
        for capture in self._training.values():
            capture.stop()
        for capture in self._validation.values():
            capture.reset()
            capture.start()

    def start_validation_batch(self) -> None:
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
        if self.training:
            for capture in self._training.values():
                capture.start()

    def share(self, moment: Moment) -> tuple[_Taken, _Taken]:
        # Half a validation, as at Ctrl-C, is no fair sample.
        validation = {} if self._validating else self._validation
        training = {} if moment is Moment.VALIDATION_END else self._training
        return (
            {name: capture.take() for name, capture in validation.items()},
            {name: capture.take() for name, capture in training.items()},
        )

    def record(self, shares: Sequence[tuple[_Taken, _Taken]], moment: Moment) -> None:
        measured = False
        for name in self._programs:
            validation, training = (
                [taken for share in shares if (taken := share[source].get(name)) is not None]
                for source in (0, 1)
            )
            if not (validation or training):
                continue
            measured = True
            with self.ledger.measuring(self.keys, name), _on_the_side():
                if validation:
                    self._forget_training(name)
                    self._measure(self._snapshot(name, validation, current=True))
                elif name in self._training:
                    self._record_training(name, training, moment)
        if measured:
            self.ledger.average_layers(self.keys)

    def finish(self, hurried: bool) -> None:
        final_epoch = self.ledger.epoch
        for name, snapshot in self._last.items():
            # The last epochs may not have been validated.
            self.ledger.epoch = snapshot.epoch
            with self.ledger.measuring(self.keys, name), _on_the_side():
                if not snapshot.is_measured:
                    self._measure(snapshot)
                self._evidence.at_end(snapshot, hurried=hurried)
                self._evidence.require_faithful(snapshot.layer)
                for measure in self._measures:
                    measure.at_end(snapshot, hurried=hurried)
            snapshot.release()
        for name in self._programs:
            self.ledger.default(self.keys, f"Layer {name!r} was not called in any step.", name)
        self.ledger.average_layers(self.keys)
        self.ledger.epoch = final_epoch
        self.ledger.default(self.keys, NO_QUANTUM_LAYER)

    def close(self) -> None:
        for capture in (*self._training.values(), *self._validation.values()):
            capture.stop()

    def state_dict(self) -> dict[str, Any]:
        # No sample is kept: checkpoints get published, and the inputs may be private.
        reached = [name for name in self._programs if name not in self._training]
        return {"validated": self._validated, "reached_in_validation": reached}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._validated = state["validated"]
        if self.trainer.enable_validation:
            for name in state["reached_in_validation"]:
                self._forget_training(name)

    def _forget_training(self, name: str) -> None:
        if capture := self._training.pop(name, None):
            capture.stop()

    def _record_training(self, name: str, taken: list[Sample | str], moment: Moment) -> None:
        earlier = [self._training_samples[name]] if name in self._training_samples else []
        snapshot = self._snapshot(name, [*earlier, *taken], current=False)
        self._training_samples[name] = snapshot.sample
        if self._validated or not self.trainer.enable_validation:
            self._measure(snapshot)
        elif moment is Moment.EPOCH_END:
            # Validation is yet to come and the metrics wait for it. The early findings do not.
            self._evidence.each_epoch(snapshot)

    def _snapshot(self, name: str, taken: list[Sample | str], *, current: bool) -> Snapshot:
        self._last.pop(name, None)
        samples = [sample for sample in taken if not isinstance(sample, str)]
        if len(samples) < len(taken):
            raise NotMeasurableError(next(reason for reason in taken if isinstance(reason, str)))
        sample = merge(samples, self.settings.max_samples, self.settings.seed)
        first_call = (self._validation if current else self._training)[name].first_call
        self._last[name] = Snapshot(
            self._programs[name],
            sample,
            first_call,
            self.ledger.epoch,
            self.settings,
            current=current,
        )
        return self._last[name]

    def _measure(self, snapshot: Snapshot) -> None:
        snapshot.is_measured = True
        self._evidence.each_epoch(snapshot)
        self._evidence.require_faithful(snapshot.layer)
        for measure in self._measures:
            measure.each_epoch(snapshot)
        snapshot.release()


class FeatureProbe(LayerProbe):
    measures, keys = (FeatureMeasure,), FeatureMeasure.keys


class CircuitProbe(LayerProbe):
    measures, keys = (CircuitMeasure,), CircuitMeasure.keys


class FeatureAndCircuitProbe(LayerProbe):
    """Both groups from one capture and one simulation."""

    measures = (FeatureMeasure, CircuitMeasure)
    keys = (*FeatureMeasure.keys, *CircuitMeasure.keys)


@contextmanager
def _on_the_side() -> Iterator[None]:
    # What a program caches in inference mode could not enter a later backward pass.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
