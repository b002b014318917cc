"""Keeps rows with their targets and predictions, scores them, and inquires into a failure."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.device_outlook import device_outlook
from qmetric_lightning.inquiry.inquire import bypass_score, inquire, score_loss
from qmetric_lightning.inquiry.rows import (
    Rows,
    are_samples,
    field_key,
    input_key,
    read_rows,
    read_task,
)
from qmetric_lightning.inquiry.scores import require_final_outputs, score_run
from qmetric_lightning.inquiry.subject import Circuit, Subject
from qmetric_lightning.inquiry.traced_step import TracedStep, read_step
from qmetric_lightning.inquiry.trials import own_generator
from qmetric_lightning.quantities.shared_work import KnownCircuits
from qmetric_lightning.recording.announced_batch import AnnouncedBatch
from qmetric_lightning.recording.batch_listener import BatchListener
from qmetric_lightning.recording.layer_watcher import on_the_side
from qmetric_lightning.recording.ledger import explain
from qmetric_lightning.recording.row_store import RowStore
from qmetric_lightning.recording.update_log import UpdateLog
from qmetric_lightning.recording.watcher import BatchResult, Moment, Watcher
from qmetric_lightning.task import batch_fields, find_targets
from qmetric_lightning.task.targets import target_path

_TRACED_ATTEMPTS = 4
# A shorter run only checks that the code works, and needs no trial to explain its score.
_FEWEST_STEPS = 5
_SHORT_EPOCHS, _FEWEST_STEPS_IN_THOSE = 2, 32
_POINTED_TO, _MODEL_INPUT = "targets", "model input"


class VerdictWatcher(Watcher):
    """Works in the first process alone, whose rows are a fair sample. It stores none of them."""

    name = "verdict"
    groups = ("Verdict",)
    _listener: BatchListener | None = None

    def open(self, groups: Collection[str]) -> None:
        self._training, self._earlier, self._validation = RowStore(), RowStore(), RowStore()
        self._validating = RowStore()
        self._updates = UpdateLog(self.loop.model)
        self._step: TracedStep | None = None
        self._target: str | None = None
        self._wanted: set[str] = set()
        self._stages: dict[int, str] = {}
        self._start: dict[str, Tensor] = {}
        self._quantum: set[int] = set()
        self._announced = AnnouncedBatch()
        self._batches = self._optimizer_steps = self._validated_after = 0
        self._is_kept, self._is_resumed = False, self.ledger.run.steps > 0
        self.ledger.note_run(scores=None, trials={}, signal={}, updates={}, unscored=None)
        if self.loop.rank == 0:
            self._listener = BatchListener(self.loop.model, self.layers)
            self._note_weights()

    def start_epoch(self) -> None:
        self._earlier, self._training = self._training, self._training.successor()

    def announce_batch(self, batch: Any) -> None:
        self._announced = AnnouncedBatch(batch)

    def start_batch(self) -> None:
        if listener := self._listener:
            self._updates.start_batch()
            self._batches, self._optimizer_steps = self._batches + 1, 0
            trace = self._step is None and self._batches <= _TRACED_ATTEMPTS and listener.can_trace
            trace = trace and self.loop.is_traceable
            self._is_kept = self._training.wants_next() or trace
            if self._is_kept:
                self._announced.copy()
                listener.start(trace=trace)

    def before_backward(self, loss: Tensor | None) -> None:
        self._updates.before_backward()

    def after_backward(self) -> None:
        self._updates.after_backward()

    def before_step(self, optimizer: Optimizer, steps_done: int) -> None:
        self._optimizer_steps += 1
        self._updates.before_step(optimizer)

    def end_batch(self, result: BatchResult) -> None:
        self._keep(self._training, result.batch)
        self._updates.end_batch(self._optimizer_steps > 0)

    def start_validation(self) -> None:
        self._validating = RowStore()
        self._updates.end_epoch(self._quantum)  # before the module's own hooks for the epoch's end

    def start_validation_batch(self) -> None:
        self._is_kept = bool(self._listener) and self._validating.wants_next()
        if self._listener and self._is_kept:
            self._announced.copy()
            self._listener.start()

    def end_validation_batch(self, batch: Any, loader: int) -> None:
        self._keep(self._validating if loader == 0 else RowStore(), batch)

    def end_validation_batches(self) -> None:
        self._validation, self._validated_after = self._validating, self._batches

    def share(self, moment: Moment) -> None:
        if moment is Moment.EPOCH_END:
            self._updates.end_epoch(self._quantum)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self.ledger.note_run(unscored=reason)

    def finish(self, hurried: bool) -> None:
        with on_the_side(), own_generator(self.settings.seed):
            try:
                self._note_wiring()
                self._judge(hurried)
            except Exception as error:
                self.ledger.note_run(unscored=explain(error))

    def _keep(self, store: RowStore, batch: Any) -> None:
        listener = self._listener
        if not (listener and self._is_kept):
            return
        listener.stop()
        self._is_kept, fields = False, batch_fields(batch)
        if self.settings.targets is not None:
            targets = find_targets(batch, self.settings.targets)
            assert targets is not None
            fields = {p: t for p, t in fields.items() if t is not targets} | {_POINTED_TO: targets}
        # A plain loop shows only its targets.
        inputs = listener.model_input if len(fields) < 2 else None
        is_bare = inputs is not None and inputs.ndim and (not fields or target_path(fields))
        if inputs is not None and is_bare and all(len(inputs) == len(f) for f in fields.values()):
            fields = {_MODEL_INPUT: inputs} | fields
        rows = next(iter(fields.values())).shape[0] if fields else 1
        fields = {path: field for path, field in fields.items() if field.shape[0] == rows}
        if self._step is None and self._batches <= _TRACED_ATTEMPTS:
            self._read_roles(listener, fields, rows)
        if _POINTED_TO in fields:  # a plain loop may give them in some steps only
            self._target = _POINTED_TO
        columns = {field_key(path): self._announced.take(field) for path, field in fields.items()}
        if rows:
            store.add(columns | listener.columns(rows, self._wanted), rows, self._batches)
        listener.calls = []

    def _note_weights(self) -> None:
        """A bare QNode shows its weights only once it has been called."""
        for layer in self.layers:
            with suppress(NotMeasurableError):
                self._quantum |= set(map(id, layer.parameters()))
                if len(weights := layer.weights().cpu()) != len(
                    self._start.get(layer.name, ())
                ) or not len(weights):
                    self._start[layer.name] = weights

    def _read_roles(self, listener: BatchListener, fields: dict[str, Tensor], rows: int) -> None:
        is_certain, model = _POINTED_TO in fields, self.loop.model
        self._target = _POINTED_TO if is_certain else target_path(fields)
        self._note_weights()
        stage = "front" if self.layers else "head"
        modules, layers = dict(model.named_modules()), {layer.name for layer in self.layers}
        for name, _, _ in listener.calls:
            stage = "head" if name in layers else stage
            if name and name in modules:
                self._stages = {id(p): stage for p in modules[name].parameters()} | self._stages
        tracer, listener.tracer = listener.tracer, None
        if tracer and tracer.loss and not tracer.has_failed:
            nodes = {tracer.node(field): path for path, field in fields.items()}
            held = [*model.buffers(), *(v for m in model.modules() for v in vars(m).values())]
            state = set(map(id, held))
            step = read_step(
                tracer.loss, nodes, rows, self._target, is_certain=is_certain, state=state
            )
            self._step, self._target = step, step.target_field
            self._stages |= {id(n.tensor): step.stage_of(n) for n in step.nodes if n.is_parameter}
            self._wanted = {node.modules[end] for node in step.anchors for end in (0, -1)}
        if listener.calls and (self._step or self._batches >= _TRACED_ATTEMPTS):
            ends = (
                listener.calls[end][0] for end in ((0, -1) if _MODEL_INPUT in fields else (-1,))
            )
            listener.keep_only({"", *ends, *(key.rpartition("#")[0] for key in self._wanted)})

    def _note_wiring(self) -> None:
        stages = {key: "head" if stage == "loss" else stage for key, stage in self._stages.items()}
        stages |= dict.fromkeys(self._quantum, "circuit")
        updates = self._updates.summary(stages, self.loop.optimizers())
        for each in updates.values() if self._is_resumed else ():
            each.moved = each.shrunk = each.rate_sum = None  # The start was not seen.
        self.ledger.note_run(updates=updates)
        if step := self._step:
            groups = (group for each in self.loop.optimizers() for group in each.param_groups)
            known = [*self.loop.model.parameters(), *(p for each in groups for p in each["params"])]
            self.ledger.note_run(traced=step.describe(set(map(id, known))))

    def _rows(self, store: RowStore) -> Rows | None:
        return read_rows(store.columns(), self._target, self._step) if store.rows else None

    def _judge(self, hurried: bool) -> None:
        # The last epoch may have been cut short.
        store = self._earlier if self._training.rows < self._earlier.rows / 2 else self._training
        training, validation = self._rows(store), self._rows(self._validation)
        sets = [rows for rows in (training, validation) if rows]
        if not sets:
            raise NotMeasurableError("No batch ran.")
        self.ledger.note_run(non_finite=_non_finite(sets, [layer.name for layer in self.layers]))
        subject, seed = Subject(sets[0], sets[0], None, self._step), self.settings.seed
        labelled = [rows for rows in sets if rows.targets.numel()]
        is_bare = bool(self.layers) and "head" not in self.ledger.run.updates
        if self._step and labelled and is_bare and are_samples(sets[0]):
            labelled, subject.step = [], replace(self._step, prediction=None, target=None)
        if labelled:
            subject.task = read_task(labelled, self._step)
            validation = validation if validation and validation.targets.numel() else None
            scores = score_run(subject.task, training, validation, self._logged_accuracy())
            subject.scored = validation if validation and scores.source == "validation" else sets[0]
            is_current = self._validated_after == self._batches
            subject.is_validated = is_current and scores.source == "validation"
        elif len(self.loop.optimizers()) > 1:
            raise NotMeasurableError("There are no targets, and several losses may compete.")
        else:
            subject.circuits = self._circuits(sets[0])
            scores = score_loss(subject, seed)
        if self._step is None and self.loop.trains and scores.outcome != "learned":
            require_final_outputs(subject.task, subject.scored, scores)
        self.ledger.note_run(scores=scores)
        if hurried:
            return
        with suppress(Exception):
            self.ledger.note_run(bypass=bypass_score(subject, seed))
        if self.settings.noise is not None and self.layers:
            self._forecast(subject, store.offered_rows)
        if scores.outcome in ("partly", "not_learned"):
            subject.circuits = subject.circuits or self._circuits(sets[0])
            is_short = self.ledger.epoch <= _SHORT_EPOCHS
            fewest = _FEWEST_STEPS_IN_THOSE if is_short else _FEWEST_STEPS
            is_smoke_test = self.loop.trains and self._batches < fewest
            trials = self.settings.trials and not is_smoke_test
            for layer, results in inquire(subject, scores, seed, trials, explain):
                if layer is None:
                    self.ledger.note_run(**results)
                else:
                    self.ledger.note_layer(layer, **results)

    def _forecast(self, subject: Subject, training_rows: int) -> None:
        try:
            subject.circuits = subject.circuits or self._circuits(subject.training)
            own = {layer.name: layer.configured_noise() for layer in self.layers}
            outlook = device_outlook(subject, own, self.settings, training_rows)
            summary = {"summary": " ".join(outlook.lead())}
            self.ledger.note_run(forecast=outlook.model_dump(mode="json") | summary)
        except Exception as error:
            self.ledger.note_run(no_forecast=explain(error))

    def _circuits(self, rows: Rows) -> dict[str, Circuit]:
        circuits, known = {}, KnownCircuits()
        for layer in self.layers:
            with suppress(NotMeasurableError):
                inputs = rows.columns.get(input_key(layer.name))
                described = layer.describe(None if inputs is None else inputs.flatten(0, -2))
                final = layer.weights().cpu().double()
                trains = any(parameter.requires_grad for parameter in layer.parameters())
                start = self._start.get(layer.name, final).double()
                shared = known.work_on(described)
                circuits[layer.name] = Circuit(
                    shared.first or described, start, final, trains, shared
                )
        return circuits

    def _logged_accuracy(self) -> float | None:
        run, history = self.ledger.run, self.ledger.report.history
        key = (run.score_key or "").lower()
        if "acc" not in key or "train" in key or "top" in key:
            return None
        values = history.get(run.score_key or "", [])
        return values[-1] / (100 if max(values) > 1.001 else 1) if values else None


def _non_finite(sets: list[Rows], layers: list[str]) -> str | None:
    """The first stage with values that are not finite in rows where earlier ones are."""
    for rows in sets:
        if not all(torch.isfinite(part).all() for part in (rows.inputs, rows.targets)):
            return "data"
    inputs = sets[0].joined([input_key(name) for name in layers[:1]])
    return None if inputs is None or inputs.isfinite().all() else "front"
