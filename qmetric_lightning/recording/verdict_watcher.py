"""Keeps rows with their targets and predictions, for the judgement at the end of the run."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rows import field_key
from qmetric_lightning.inquiry.step_roles import read_steps, state_of
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.inquiry.trials import own_generator
from qmetric_lightning.recording.batch_listener import BatchListener
from qmetric_lightning.recording.judgement import Judgement
from qmetric_lightning.recording.kept_rows import KeptRows
from qmetric_lightning.recording.layer_watcher import on_the_side
from qmetric_lightning.recording.ledger import explain
from qmetric_lightning.recording.row_store import RowStore
from qmetric_lightning.recording.update_log import UpdateLog, unlisted_weights
from qmetric_lightning.recording.watcher import BatchResult, Moment, Watcher
from qmetric_lightning.task import batch_fields, find_targets
from qmetric_lightning.task.targets import target_path

_TRACED_ATTEMPTS = 4
_POINTED_TO, _MODEL_INPUT = "targets", "model input"
# What an earlier end of a resumed run may have noted, and a later one may not get to.
_LATE_CLUES = ("replayed", "input_shift", "lone_target", "mixes_rows", "ignores_pairing")


class VerdictWatcher(Watcher):
    """Works in the first process alone, whose rows are a fair sample. It stores none of them."""

    name = "verdict"
    groups = ("Verdict",)
    _listener: BatchListener | None = None

    def open(self, groups: Collection[str]) -> None:
        self._training, self._earlier, self._validation = RowStore(), RowStore(), RowStore()
        self._validating = RowStore()
        self._updates = UpdateLog(self.loop.model)
        self._heads: list[TracedStep] = []
        self._attempts = _TRACED_ATTEMPTS
        self._target: str | None = None
        self._wanted: set[str] = set()
        self._stages: dict[int, str] = {}
        self._start: dict[str, Tensor] = {}
        self._quantum: set[int] = set()
        self._early_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._batches = self._optimizer_steps = self._validated_after = 0
        self._is_kept, self._is_resumed = False, self.ledger.run.steps > 0
        self.ledger.note_run(scores=None, trials={}, signal={}, updates={}, unscored=None)
        self.ledger.note_run(damage={}, goal={}, **dict.fromkeys(_LATE_CLUES))
        if self.loop.rank == 0:
            self._listener = BatchListener(self.loop.model, self.layers)
            self._note_weights()

    def start_epoch(self) -> None:
        # Only the last epoch's predictions count. A few others give rows to a run that breaks off.
        epoch = self.ledger.epoch
        is_rare = epoch.bit_count() == 1 or self._batches < _TRACED_ATTEMPTS
        if is_rare or not self._validation.rows or self.loop.may_end_with(epoch):
            self._earlier, self._training = self._training, self._training.successor()
        else:
            self._training.is_stale = True
        self._listen(not self._training.is_stale)
        # A step may change as the run goes on, by a warm-up or a schedule.
        is_first_end = not self.loop.may_end_with(epoch - 1)
        if self._heads and self.loop.may_end_with(epoch) and (is_rare or is_first_end):
            self._attempts = 1

    def start_batch(self, batch: Any) -> None:
        if listener := self._listener:
            self._updates.start_batch()
            self._batches, self._optimizer_steps = self._batches + 1, 0
            if not self._training.is_stale:
                trace = self._attempts > 0 and listener.can_trace and self.loop.is_traceable
                if self._training.wants_next() or trace:
                    self._begin_keeping(listener, batch, trace)
                    if not self._validation.rows:
                        self._updates.mark()

    def before_backward(self, loss: Tensor | None) -> None:
        self._updates.before_backward()

    def after_backward(self) -> None:
        self._updates.after_backward()

    def before_step(self, optimizer: Optimizer, steps_done: int) -> None:
        self._optimizer_steps += 1
        self._updates.before_step(optimizer)

    def end_batch(self, result: BatchResult) -> None:
        if self._is_kept:
            self._keep(self._training, result.batch, reads_roles := self._attempts > 0)
            for step in self._heads if reads_roles else ():
                step.factor = result.loss_factor
        self._updates.end_batch(self._optimizer_steps > 0)

    def start_validation(self) -> None:
        self._validating = RowStore()
        self._listen(True)
        self._updates.mark()
        self._updates.end_epoch(self._quantum)  # before the module's own hooks for the epoch's end

    def start_validation_batch(self, batch: Any) -> None:
        if self._listener and self._validating.wants_next():
            self._begin_keeping(self._listener, batch, trace=False)

    def end_validation_batch(self, batch: Any, loader: int) -> None:
        if self._is_kept:
            self._keep(self._validating if loader == 0 else RowStore(), batch)

    def end_validation_batches(self) -> None:
        self._validation, self._validated_after = self._validating, self._batches
        self._listen(not self._training.is_stale)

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

    def _listen(self, is_needed: bool) -> None:
        if self._listener:
            self._listener.attach(is_needed)

    def _begin_keeping(self, listener: BatchListener, batch: Any, trace: bool) -> None:
        # Users recode labels in place. Holding each field keeps its id taken.
        fields = batch_fields(batch).values()
        self._is_kept, self._early_copies = True, {id(f): (f, _copy(f)) for f in fields}
        listener.start(trace=trace)

    def _keep(self, store: RowStore, batch: Any, reads_roles: bool = False) -> None:
        listener, early = self._listener, self._early_copies
        assert listener is not None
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
        if reads_roles or (self._attempts and not self._heads):
            self._attempts -= reads_roles
            self._read_roles(listener, fields, rows)
        if _POINTED_TO in fields:  # a plain loop may give them in some steps only
            self._target = _POINTED_TO
        columns = {
            field_key(path): early[id(field)][1] if id(field) in early else _copy(field)
            for path, field in fields.items()
        }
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
        guess = _POINTED_TO if is_certain else target_path(fields)
        self._target = self._target if self._heads else guess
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
            self._heads = read_steps(
                tracer.loss, nodes, rows, guess, is_certain=is_certain, state=state_of(model)
            )
            self._attempts = 0
            step, anchors = self._heads[0], [node for head in self._heads for node in head.anchors]
            self._target = step.target_field
            self._stages |= {id(n.tensor): step.stage_of(n) for n in step.nodes if n.is_parameter}
            self._wanted = {node.modules[end] for node in anchors for end in (0, -1)}
        if listener.calls and not self._attempts:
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
        self.ledger.note_run(unlisted=unlisted_weights(self.loop.model, self._known_weights()))

    def _known_weights(self) -> set[int]:
        groups = (group for each in self.loop.optimizers() for group in each.param_groups)
        held = [*self.loop.model.parameters(), *(p for each in groups for p in each["params"])]
        return set(map(id, held))

    def _judge(self, hurried: bool) -> None:
        # The last epoch may have been cut short.
        store = self._earlier if self._training.rows < self._earlier.rows / 2 else self._training
        kept = KeptRows(store, self._validation, self._heads, self._target)
        sets, clues = kept.judged_sets(self.loop.logged(), self._known_weights())
        self.ledger.note_run(**clues)
        run = self.loop, self.layers, self.settings, self.ledger, sets.step, self._start
        is_current = self._validated_after == self._batches
        length = self._batches, store.offered_rows
        Judgement(*run, *length, is_current, self._updates.has_jumped).make(sets, hurried)


def _copy(field: Tensor) -> Tensor:
    return (field.detach() if field.requires_grad else field).clone()
