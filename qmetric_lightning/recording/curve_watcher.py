"""TSI and TEI: how steadily and how soon the model learns."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from qmetric_lightning import functional
from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.recording import logged_key
from qmetric_lightning.recording.curve_reader import (
    EPOCH,
    RETURNED,
    STEPS,
    VALIDATION,
    CurveReader,
    Sums,
)
from qmetric_lightning.recording.logged_key import LoggedKey
from qmetric_lightning.recording.watcher import NO_TRAINING, BatchResult, Moment, Watcher

# Lightning averages in float32.
_SAME_LOSS = 1e-5


class CurveWatcher(Watcher):
    """Keeps each epoch's training loss, validation loss and score in the report's history."""

    name = "dynamics"
    groups = ("Curves",)
    keys = ("tsi", "tei")
    by_layer = False

    def open(self, groups: Collection[str]) -> None:
        self._run = self.ledger.run
        self._curves = {
            "train_loss": LoggedKey(self.settings.train_loss, logged_key.TRAIN_LOSS),
            "val_loss": LoggedKey(self.settings.val_loss, logged_key.VAL_LOSS),
            "score": LoggedKey(self.settings.monitor, logged_key.VAL_ACCURACY),
        }
        self._reader = CurveReader(self.loop, self._curves)
        self._sums: Sums = {}
        self._whole_epoch = self._epoch_is_over = False
        self._validated = False
        self._first_epoch = 0
        self._logged: list[str] = []

    def start_epoch(self) -> None:
        self._sums, self._whole_epoch, self._epoch_is_over = {}, True, False
        self._first_epoch = self._first_epoch or self.ledger.epoch
        self._reader.start_epoch()
        if self._logged and (self._validated or not self.loop.validates):
            # A mistyped key is worth knowing of before the run is over.
            for name, metric in (("train_loss", "tsi"), ("val_loss", "tsi"), ("score", "tei")):
                if self._curves[name].named_by_user and not self._curves[name].seen:
                    self.ledger.skip([metric], self._why_missing(name), say=True)

    def before_backward(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._reader.before_backward(loss)

    def end_batch(self, result: BatchResult) -> None:
        self._reader.end_batch(result)

    def start_validation(self) -> None:
        self._reader.start_validation()

    def end_validation_batch(self, batch: Any, loader: int) -> None:
        self._reader.end_validation_batch(batch, loader)

    def end_validation(self) -> None:
        self._validated = True
        if self.loop.trains:
            self._reader.end_validation()

    def share(self, moment: Moment) -> tuple[Sums, int]:
        # A checkpoint at the epoch's end comes after the module's own hook, which may log more.
        self._epoch_is_over |= moment is Moment.EPOCH_END
        if self._epoch_is_over and moment in (Moment.EPOCH_END, Moment.CHECKPOINT):
            self._reader.end_epoch()
            self._logged = list(self.loop.logged())
        return self._reader.take()

    def record(self, shares: Sequence[tuple[Sums, int]], moment: Moment) -> None:
        sources = {source for sums, _ in shares for source in sums}
        for source in sources:
            parts = [sums[source] for sums, _ in shares if source in sums]
            if source in self._sums and not source.endswith((EPOCH, VALIDATION)):
                parts.append(self._sums[source])
            self._sums[source] = [sum(column) for column in zip(*parts, strict=True)]
        if steps := max(count for _, count in shares):
            self.ledger.note_run(non_finite_loss_steps=self._run.non_finite_loss_steps + steps)
        if not sources:
            return
        if (loss := self._train_loss()) is not None:
            self.ledger.trace("train_loss", loss)
        if (loss := self._logged_value("val_loss")) is not None:
            self.ledger.trace("val_loss", loss)
        if (score := self._logged_value("score")) is not None:
            self._trace_score(score)

    def finish(self, hurried: bool) -> None:
        if not self.loop.trains:
            self.ledger.skip(self.keys, NO_TRAINING)
            return
        with self.ledger.measuring(["tsi"]):
            self._record_tsi()
        with self.ledger.measuring(["tei"]):
            self._record_tei()

    def state_dict(self) -> dict[str, Any]:
        return {"sums": dict(self._sums), "first_epoch": self._first_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums, self._first_epoch = dict(state["sums"]), state["first_epoch"]

    def _mean(self, source: str) -> float | None:
        total, weight = self._sums.get(source, (0.0, 0.0))
        return total / weight if weight else None

    def _logged_value(self, name: str) -> float | None:
        # After a resume in mid-epoch, Lightning's own mean covers the remaining batches only.
        order = (EPOCH, STEPS) if self._whole_epoch else (STEPS, EPOCH)
        means = (self._mean(name + suffix) for suffix in (VALIDATION, *order))
        return next((mean for mean in means if mean is not None), None)

    def _train_loss(self) -> float | None:
        returned, logged = self._mean(RETURNED), self._logged_value("train_loss")
        if self._curves["train_loss"].named_by_user or returned is None:
            return logged
        # A logged loss may leave out a penalty, as the validation loss does, so it comes first.
        partial = not self._whole_epoch and "train_loss" + STEPS not in self._sums
        if logged is None or partial or self._reader.reevaluates:
            return returned
        return returned if math.isclose(returned, logged, rel_tol=_SAME_LOSS) else logged

    def _trace_score(self, score: float) -> None:
        key, run, threshold = self._curves["score"], self._run, self.settings.threshold
        # An accuracy above 1 is in percent, and would pass 0.9 at once.
        if key.is_usual and score > 1 + _SAME_LOSS and threshold <= 1:
            threshold *= 100
        elif run.score_threshold is not None:
            threshold = run.score_threshold
        name, mode = run.score_key or key.name or "score", self.settings.mode
        self.ledger.note_run(score_key=name, score_mode=mode, score_threshold=threshold)
        self.ledger.trace(name, score)

    def _curve(self, key: str) -> dict[int, float]:
        report = self.ledger.report
        return dict(zip(report.epochs.get(key, ()), report.history.get(key, ()), strict=True))

    def _record_tsi(self) -> None:
        train, val = self._curve("train_loss"), self._curve("val_loss")
        if not (train and val):
            self.ledger.skip(["tsi"], self._why_missing("val_loss" if train else "train_loss"))
            return
        epochs = [epoch for epoch in val if epoch in train]
        losses = [train[epoch] for epoch in epochs], [val[epoch] for epoch in epochs]
        undefined = "In the last epochs the training loss is constant, or a loss is not finite."
        if len(epochs) < 2:
            undefined = "It takes at least two validated epochs."
        value = functional.tsi(*losses, self.settings.tail)
        self.ledger.record("tsi", Estimate(float(value)), undefined=undefined)

    def _record_tei(self) -> None:
        run = self._run
        if run.score_key is None or run.score_threshold is None:
            self.ledger.skip(["tei"], self._why_missing("score"))
        elif self._first_epoch > 1:
            reason = f"The epochs before epoch {self._first_epoch} were not monitored."
            self.ledger.skip(["tei"], reason)
        else:
            scores = self._curve(run.score_key)
            value = functional.tei(
                list(scores.values()),
                run.trainable_parameters,
                run.score_threshold,
                run.score_mode,
                epochs=list(scores),
            )
            undefined = f"{run.score_key} is never a number, or nothing is trainable."
            self.ledger.record("tei", Estimate(float(value)), undefined=undefined)

    def _why_missing(self, name: str) -> str:
        key = self._curves[name]
        what, argument = {
            "train_loss": ("training loss", "train_loss=..."),
            "val_loss": ("validation loss", "val_loss=..."),
            "score": ("validation accuracy", "monitor=..., threshold=... and mode=..."),
        }[name]
        call = self.loop.how_to_log(key.name or ("val_acc" if name == "score" else name))
        if call and (name == "score" or (name == "val_loss" and key.name)):
            other = f" To follow another value, also set {argument}" * (key.name is None)
            return f"No {key.name or what} was given. Pass it with {call}.{other}"
        if key.name is None and name != "train_loss" and not self._validated:
            remedy = f" To follow another value, set {argument}" if name == "score" else ""
            return f"No validation ran.{remedy}"
        return key.why_missing(what, argument, self._logged)
