"""What every monitor shares: Lightning's hooks, and where a run begins and ends."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.callbacks.spawned_report import SpawnedReport
from qmetric_lightning.callbacks.trainer_loop import TrainerLoop
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.loop import Loop
from qmetric_lightning.recording.outputs.presenter import Presenter
from qmetric_lightning.recording.outputs.run_files import is_trained
from qmetric_lightning.recording.recorder import Recorder, Status, check_arguments
from qmetric_lightning.recording.saved_state import SavedState, read_state
from qmetric_lightning.recording.watcher import Moment
from qmetric_lightning.report.migrations import DEFAULTS_OF_VERSION_1
from qmetric_lightning.report.report import Report

_MAY_BE_EMPTY = "allow_zero_length_dataloader_with_multiple_devices"


class RecordingCallback(Callback):
    """Records `groups` through a fit, or through a `validate` or `test` that no fit came before."""

    groups: Collection[str] = ()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._state_key = type(self).__qualname__ + settings.identity()
        self._spawned = SpawnedReport()
        self._report = Report()
        self._recorder: Recorder | None = None
        self._state: SavedState | None = None
        self._trained: int | None = None  # the id of the module that `_report` saw trained
        self._is_fitting = self._is_closing = False
        self._global_step = 0

    @property
    def report(self) -> Report:
        """The latest run's values, history and findings; while it runs, those so far."""
        if received := self._spawned.receive():
            self._report, self._trained = received, None
        return self._recorder.report if self._recorder else self._report

    # Where a run begins and ends

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if self._is_fitting and not (trainer.current_epoch and self._trained == id(pl_module)):
            self._state = None  # A checkpoint's state, if there is one, arrives after this.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_arguments(pl_module, self.settings)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = id(pl_module)
        self._begin(trainer, self._open_presenter(trainer, trains=True), trains=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.gather(Moment.EPOCH_END)
            self._end(trainer, "finished")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._state and self._trained != id(pl_module):
            # The checkpoint had nothing left to train, so no training hook ran.
            self._trained = id(pl_module)
            self._begin(trainer, None, trains=True)
            self._end(trainer, "finished")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._recorder:
            self._recorder.gather(Moment.FAILURE, alone=True)
            status: Status = "failed" if isinstance(exception, Exception) else "interrupted"
            self._end(trainer, status, alone=True)

    # Training

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder:
            step = self._next_step(trainer, self._recorder.loop)
            self._recorder.start_batch(trainer.current_epoch + 1, step, batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._recorder:
            self._recorder.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.after_backward()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._recorder:
            is_manual = self._recorder.loop.is_manual
            steps = trainer.global_step if is_manual else self._global_step
            self._recorder.before_step(optimizer, steps)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder:
            before, self._global_step = self._global_step, trainer.global_step
            stepped = self._global_step != before
            self._recorder.end_batch(batch, outputs, stepped, trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recorder:
            self._recorder.end_epoch()
            self._progressed(trainer, self._recorder)

    # Validation, and testing

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The report of a fit is not given up for a test of the same model.
        is_kept = is_trained(self._report) and self._trained in (id(pl_module), None)
        if not (self._recorder or trainer.sanity_checking or trainer.state.fn == "fit" or is_kept):
            check_arguments(pl_module, self.settings)
            self._begin(trainer, self._open_presenter(trainer, trains=False), trains=False)
        if self._recorder:
            self._recorder.start_validation()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *place: int, **loader: int
    ) -> None:
        if self._recorder:
            self._recorder.start_validation_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._recorder:
            self._recorder.end_validation_batch(batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Measure now: `EarlyStopping` may look at the end of validation, before our turn.
        if recorder := self._recorder:
            recorder.end_validation_batches()
            alone, trains = _may_skip_validation(trainer), recorder.loop.trains
            if not (alone and trains):
                log = not trains or _goes_by_steps(trainer)
                recorder.gather(Moment.VALIDATION_END, log=log, alone=alone)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if recorder := self._recorder:
            recorder.end_validation()
            if not recorder.loop.trains:
                self._end(trainer, "finished", alone=_may_skip_validation(trainer))
            elif _goes_by_steps(trainer):
                recorder.show_progress()
                self._progressed(trainer, recorder)

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    # Checkpoints

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        state = self._recorder.state() if self._recorder and self._is_training else self._state
        return state.to_dict() if state else {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Here, unlike in `state_dict`, every process is present to give its latest readings.
        if self._recorder and self._is_training:
            self._recorder.gather(Moment.CHECKPOINT, log=False)
            checkpoint.setdefault("callbacks", {})[self.state_key] = self.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A state's key leaves out the settings that were defaults when it was saved.
        key = type(self).__qualname__ + self.settings.identity(**DEFAULTS_OF_VERSION_1)
        states = checkpoint.get("callbacks", {})
        if states.get(key, {}).get("version") == 1:
            states.setdefault(self.state_key, states[key])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Evaluating a checkpoint does not rewind the fit, which may yet go on.
        if self._is_fitting or self._state is None:
            self._state, self._trained = read_state(state_dict), None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_report": self.report, "_recorder": None}

    # For subclasses

    def _name(self, trainer: Trainer) -> str:
        """The tags' prefix. A second monitor of one kind gets its own, or the curves would mix."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        same = [callback for callback in callbacks if type(callback) is type(self)]
        return f"qmetric{same.index(self) + 1}" if self in same[1:] else "qmetric"

    def _open_presenter(self, trainer: Trainer, *, trains: bool) -> Presenter | None:
        """What shows and saves the record of the run that begins."""

    def _progressed(self, trainer: Trainer, recorder: Recorder) -> None:
        """An epoch has ended, or a validation in a run that goes by steps."""

    @property
    def _is_training(self) -> bool:
        return bool(self._recorder and self._recorder.loop.trains and not self._is_closing)

    def _next_step(self, trainer: Trainer, loop: Loop) -> int:
        # Lightning's x-axis counts the batches that stepped. With manual optimization that is
        # every batch, while `global_step` counts each optimizer's steps.
        if not loop.is_manual:
            return self._global_step
        return trainer.fit_loop.epoch_loop.batch_progress.total.completed

    def _begin(self, trainer: Trainer, presenter: Presenter | None, *, trains: bool) -> None:
        self._global_step, self._is_closing = trainer.global_step, False
        loop = TrainerLoop(trainer, self._name(trainer), trains=trains)
        state, step = self._state if trains else None, max(self._next_step(trainer, loop) - 1, 0)
        self._recorder = Recorder(loop, self.settings, self.groups, state, presenter, step)

    def _end(self, trainer: Trainer, status: Status, *, alone: bool = False) -> None:
        assert self._recorder is not None
        if self._is_training:
            # Taken before the closing measurements, which a resumed run must not inherit.
            self._state = self._recorder.state()
        # The recorder stays until it is done, so that Ctrl-C in its last measurement finds it.
        self._is_closing = True
        self._report, self._recorder = self._recorder.finish(status, alone=alone), None
        if trainer.is_global_zero and trainer.strategy.launcher is not None:
            with suppress(OSError):
                self._spawned.send(self._report)


def _goes_by_steps(trainer: Trainer) -> bool:
    """Whether one epoch may be the whole run."""
    return trainer.check_val_every_n_epoch is None or trainer.num_training_batches == math.inf


def _may_skip_validation(trainer: Trainer) -> bool:
    """A process whose loader is empty skips validation, and would never join an exchange."""
    holders = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    return trainer.world_size > 1 and any(getattr(each, _MAY_BE_EMPTY, False) for each in holders)
