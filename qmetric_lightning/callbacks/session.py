"""One watched run: readings go from the probes, through the ledger, to the loggers."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch.distributed as dist

from qmetric_lightning.callbacks.checkpoint import State
from qmetric_lightning.callbacks.ledger import explain
from qmetric_lightning.callbacks.probe import Context, Moment, Probe
from qmetric_lightning.callbacks.publisher import Publisher
from qmetric_lightning.callbacks.run_record import count_trainable
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.report import Report

Status = Literal["finished", "interrupted", "failed"]

_MAY_BE_EMPTY = "allow_zero_length_dataloader_with_multiple_devices"


class Session:
    """Calls the probes, contains their failures, and is alone in talking to other processes.

    Every process reaches each exchange whatever has failed in it, so none is left waiting.
    """

    def __init__(
        self, context: Context, kinds: Sequence[type[Probe]], state: State | None, name: str
    ) -> None:
        self.trainer, self.ledger, self.training = context.trainer, context.ledger, context.training
        assert self.ledger.report.run is not None
        self._run = self.ledger.report.run
        self.name = name
        self._publisher = Publisher(self.trainer, name)
        self._kinds = {kind.name: kind for kind in kinds}
        self._probes: list[Probe] = []
        self._handlers: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        self._failures: dict[str, str] = {}
        self._distributed = self.trainer.world_size > 1 and dist.is_initialized()
        self._automatic = self.trainer.lightning_module.automatic_optimization
        self._global_step = self.trainer.global_step
        self.step = max(self._next_step() - 1, 0)
        """The latest training batch's place on the loggers' x-axis."""
        for kind in kinds:
            try:
                self._probes.append(probe := kind(context))
                if state and kind.name in state.probes:
                    probe.load_state_dict(state.probes[kind.name])
            except Exception as error:
                self._retire(kind.name, explain(error))
        self._publisher.offer(self.ledger.report.metrics)

    def tell(self, event: str, *args: Any) -> None:
        """Call the method `event` of every probe that has one."""
        if event not in self._handlers:
            ignored = getattr(Probe, event)
            self._handlers[event] = [
                (probe.name, getattr(probe, event))
                for probe in self._probes
                if getattr(type(probe), event) is not ignored
            ]
        for name, handler in self._handlers[event]:
            try:
                handler(*args)
            except Exception as error:
                self._retire(name, explain(error))

    def start_batch(self) -> None:
        # A resumed run can begin an epoch with neither its start hook nor the last one's end hook.
        epoch = self.trainer.current_epoch + 1
        if epoch != self.ledger.epoch:
            if self.ledger.epoch:
                # This also takes in what the module logged after our `on_train_epoch_end`.
                self.gather(Moment.EPOCH_END, log=True)
            self.ledger.epoch, self._run.epochs = epoch, epoch - 1
            self.tell("start_epoch")
        self.tell("start_batch")
        self.step = self._next_step()

    def end_batch(self, outputs: Any, batch: Any) -> None:
        self.tell("end_batch", outputs, batch, self.step)
        if (global_step := self.trainer.global_step) != self._global_step:
            self._global_step = global_step
            self._run.steps += 1
        if self.ledger.step_points:
            self._log_step_points()

    def end_epoch(self) -> None:
        self._run.epochs = self.ledger.epoch
        self.gather(Moment.EPOCH_END, log=True)

    @property
    def counts_steps(self) -> bool:
        """Whether the run goes by steps, so that an epoch may be all of it."""
        trainer = self.trainer
        return trainer.check_val_every_n_epoch is None or trainer.num_training_batches == math.inf

    def end_validation_batches(self) -> None:
        """Measure now: `EarlyStopping` may look at the end of validation, before our turn."""
        self.tell("end_validation_batches")
        holders = self.trainer.lightning_module, self.trainer.datamodule  # type: ignore[attr-defined]
        # A process whose loader is empty skips validation, and would never join the exchange.
        if self._distributed and any(getattr(holder, _MAY_BE_EMPTY, False) for holder in holders):
            if self.training:
                return
            self._distributed = False
        self.gather(Moment.VALIDATION_END, log=not self.training or self.counts_steps)

    def gather(self, moment: Moment, *, log: bool, alone: bool = False) -> None:
        """Turn all processes' readings into values. `alone` if the others may be gone."""
        together = self._distributed and not alone
        shares = {}
        for probe in self._probes:
            try:
                shares[probe.name] = probe.share(moment)
            except Exception as error:
                self._retire(probe.name, explain(error))
        everyone: list[Any] = [(shares, self._failures)]
        if together:
            everyone *= self.trainer.world_size
            dist.all_gather_object(everyone, (shares, self._failures))
        for _, failures in everyone:
            for name in failures.keys() - self._failures.keys():
                self._retire(name, failures[name])
        if self.trainer.is_global_zero:
            for probe in self._probes:
                try:
                    probe.record([shared[probe.name] for shared, _ in everyone], moment)
                except Exception as error:
                    self._retire(probe.name, explain(error))
        self._publish(log=log, together=together)

    def finish(self, status: Status) -> Report:
        """Complete the report. Call `gather` first."""
        together = self._distributed and status == "finished"
        self._run.status = status
        self.tell("close")
        if self.trainer.is_global_zero:
            with self.ledger.measuring([]):
                self._run.trainable_parameters = count_trainable(self.trainer.lightning_module)
            self.tell("finish", status != "finished")
            with self.ledger.measuring([]):
                self.ledger.report.findings = diagnose(self.ledger.report)
        self._publish(log=True, together=together)
        return (
            self.trainer.strategy.broadcast(self.ledger.report) if together else self.ledger.report
        )

    def state(self) -> State | None:
        with self.ledger.measuring([]):
            probes = {probe.name: probe.state_dict() for probe in self._probes}
            return State(self.ledger.report.model_dump_json(), self.ledger.epoch, probes)
        return None

    def _next_step(self) -> int:
        # Lightning's x-axis counts the batches that stepped. With manual optimization that is
        # every batch, while `global_step` counts each optimizer's steps.
        if self._automatic:
            return self._global_step
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.completed

    def _publish(self, *, log: bool, together: bool) -> None:
        values, self.ledger.changed = self.ledger.changed, {}
        if together:
            values = self.trainer.strategy.broadcast(values)
        self._publisher.offer(values)
        if self.trainer.is_global_zero:
            self._log_step_points()
            self._publisher.queue(values, self.ledger.report.metrics)
            if log:
                self._publisher.log_queued(self.step)
            self.ledger.say_skipped()

    def _log_step_points(self) -> None:
        points, self.ledger.step_points = self.ledger.step_points, []
        for step, values in points:
            self._publisher.log(values, step)

    def _retire(self, name: str, reason: str) -> None:
        """Go on without a probe."""
        self._failures[name] = reason
        for probe in self._probes:
            if probe.name == name:
                with suppress(Exception):
                    probe.close()
        self._probes = [probe for probe in self._probes if probe.name != name]
        self._handlers = {}
        keys, layers = self._kinds[name].keys, self.ledger.report.layers
        self.ledger.skip(keys, reason, say=True)
        if self._kinds[name].by_layer:
            for layer in layers:
                self.ledger.skip(keys, reason, layer)
