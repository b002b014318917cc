"""The Lightning side of every monitor: its hooks, and where a run begins and ends."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from qmetric_lightning.callbacks.checkpoint import State, read_state
from qmetric_lightning.callbacks.handover import Handover
from qmetric_lightning.callbacks.probe import Context, Moment, Probe
from qmetric_lightning.callbacks.run_record import open_ledger
from qmetric_lightning.callbacks.session import Session, Status
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.functional.entanglement import split_qubits
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.report.report import Report
from qmetric_lightning.simulator import logical_qubits


class Monitor(Callback):
    """Runs `probes` through a fit, or through a `validate` or `test` that no fit came before."""

    probes: Sequence[type[Probe]] = ()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._state_key = type(self).__qualname__ + settings.identity()
        self._handover = Handover()
        self._report = Report()
        self._session: Session | None = None
        self._state: State | None = None
        self._trained: int | None = None  # the id of the module that `_report` saw trained

    @property
    def report(self) -> Report:
        """The latest run's values, history and findings; while it runs, those so far."""
        if received := self._handover.receive():
            self._report, self._trained = received, None
        return self._session.ledger.report if self._session else self._report

    # Where a run begins and ends

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not (trainer.current_epoch and self._trained == id(pl_module)):
            self._state = None  # A checkpoint's state, if there is one, arrives after this.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_arguments(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = id(pl_module)
        self._begin(trainer, training=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.gather(Moment.EPOCH_END, log=True)
            self._end("finished")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._state and self._trained != id(pl_module):
            # The checkpoint had nothing left to train, so no training hook ran.
            self.on_train_start(trainer, pl_module)
            self._close("finished")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._session:
            self._session.gather(Moment.FAILURE, log=True, alone=True)
            self._end("failed" if isinstance(exception, Exception) else "interrupted")

    # Training

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.start_batch()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._session:
            self._session.tell("before_backward", loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.tell("after_backward")

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._session:
            self._session.tell("before_step", optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.end_batch(outputs, batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session and self._session.ledger.epoch:
            self._session.end_epoch()
            self._progressed(self._session)

    # Validation, and testing

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._session and not trainer.sanity_checking and trainer.state.fn != "fit":
            run = self._report.run
            # The report of a fit is not given up for a test of the same model.
            if not (run and (run.epochs or run.steps) and self._trained in (id(pl_module), None)):
                self._check_arguments(pl_module)
                self._begin(trainer, training=False)
        if self._session:
            self._session.tell("start_validation")

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._session:
            self._session.tell("start_validation_batch")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._session:
            self._session.tell("end_validation_batch", batch, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._session:
            self._session.end_validation_batches()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._session:
            return
        self._session.tell("end_validation")
        if not self._session.training:
            self._end("finished")
        elif self._session.counts_steps:
            self._progressed(self._session)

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
        state = self._session.state() if self._session and self._session.training else self._state
        return state.to_dict() if state else {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Here, unlike in `state_dict`, every process is present to give its latest readings.
        if self._session and self._session.training:
            self._session.gather(Moment.CHECKPOINT, log=False)
            checkpoint.setdefault("callbacks", {})[self.state_key] = self.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state, self._trained = read_state(state_dict), None

    def __getstate__(self) -> dict[str, Any]:
        report = self.report
        return vars(self) | {"_report": report, "_session": None}

    # For subclasses

    def _name(self, trainer: Trainer) -> str:
        """The tags' prefix. A second monitor of one kind gets its own, or the curves would mix."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        same = [callback for callback in callbacks if type(callback) is type(self)]
        return f"qmetric{same.index(self) + 1}" if self in same[1:] else "qmetric"

    def _progressed(self, session: Session) -> None:
        """An epoch has ended, or a validation in a run that goes by steps."""

    def _ended(self, session: Session) -> None:
        """The report is complete."""

    def _check_arguments(self, module: LightningModule) -> None:
        """Refuse layer names and qubits that the model does not have."""
        layers = find_quantum_layers(module, self.settings.layers)
        for layer in layers if self.settings.subsystem is not None else ():
            try:
                qubits = len(logical_qubits(layer.describe().circuit))
            except Exception:
                continue  # Some circuits need inputs to be read. Any other cause is told later.
            if qubits > 1:
                split_qubits(qubits, self.settings.subsystem)

    def _begin(self, trainer: Trainer, *, training: bool) -> None:
        layers = find_quantum_layers(trainer.lightning_module, self.settings.layers)
        state = self._state if training else None
        ledger = open_ledger(trainer, layers, self.settings, state)
        if not training:
            ledger.epoch = 1
        context = Context(trainer, layers, self.settings, ledger, training)
        self._session = Session(context, self.probes, state, self._name(trainer))

    def _close(self, status: Status) -> Session:
        session, self._session = self._session, None
        assert session is not None
        if session.training:
            # Taken before the closing measurements, which a resumed run must not inherit.
            self._state = session.state()
        self._report = session.finish(status)
        return session

    def _end(self, status: Status) -> None:
        session = self._close(status)
        if session.trainer.is_global_zero and session.trainer.strategy.launcher is not None:
            with suppress(OSError):
                self._handover.send(self._report)
        self._ended(session)
