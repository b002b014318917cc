"""A Lightning Trainer as the loop that a recorder watches."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from qmetric_lightning.recording.ledger import log
from qmetric_lightning.recording.loop import Loop, T

_SHARDING_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")
_BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_UNUSED_ROWS = 384


def is_a(value: object, *names: str) -> bool:
    """`isinstance` by name, which holds in both of Lightning's namespaces."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _may_stop(callback: object) -> bool:
    """Any callback may, but for those that are known only to show or to save."""
    if is_a(callback, "RecordingCallback"):
        return getattr(callback, "stop_on_plateau", False)
    return not is_a(callback, "ProgressBar", "ModelSummary", "Checkpoint", "LearningRateMonitor")


def _is_plain(dataset: object) -> bool:
    """Whether reading it runs none of the user's code."""
    if type(dataset) is Subset:
        return _is_plain(dataset.dataset)
    return type(dataset) in (TensorDataset, list)


def log_folder(trainer: Trainer) -> str:
    """The run's own folder. With MLflow, `trainer.log_dir` is one folder for all runs."""
    for logger in trainer.loggers:
        if isinstance(folder := getattr(logger, "log_dir", None), str):
            return folder
    if trainer.logger is None:
        return trainer.default_root_dir
    # This is where Lightning puts such a run's checkpoints.
    logger = trainer.logger
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return posixpath.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


class TrainerLoop(Loop):
    """Logs under `<name>/<key>`.

    Not through `LightningModule.log`, which raises in half of the hooks that we need, rounds to
    float32, and costs more than most metrics do.
    """

    # The Trainer sets most of its attributes where a type checker does not see them.
    def __init__(self, trainer: Any, name: str, *, trains: bool) -> None:
        strategy, prefix = trainer.strategy, f"{name}/"
        monitored = (str(getattr(callback, "monitor", "")) for callback in trainer.callbacks)
        schedulers = (str(config.monitor) for config in trainer.lr_scheduler_configs)
        super().__init__(
            trainer.lightning_module,
            trains=trains,
            validates=trainer.enable_validation,
            is_manual=not trainer.lightning_module.automatic_optimization,
            is_traceable=True,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            sharded_by=type(strategy).__name__ if is_a(strategy, *_SHARDING_STRATEGIES) else None,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            log_interval=trainer.log_every_n_steps,
            followed=[k.removeprefix(prefix) for k in (*monitored, *schedulers) if prefix in k],
        )
        self._trainer, self._prefix, self._loggers = trainer, prefix, list(trainer.loggers)
        self._is_distributed = self.ranks > 1 and dist.is_initialized()

    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    def may_end_with(self, epoch: int) -> bool:
        trainer = self._trainer
        is_counted = trainer.max_steps < 0 and epoch < (trainer.max_epochs or 0)
        return not is_counted or any(map(_may_stop, trainer.callbacks))

    def unused_validation(self) -> Any:
        trainer = self._trainer
        # Lightning sets up no loader for a module without the step, so only its source has it.
        loader = trainer.fit_loop.epoch_loop.val_loop._data_source.instance
        is_unused = trainer.limit_val_batches and not trainer.enable_validation
        if not (is_unused and isinstance(loader, DataLoader) and _is_plain(loader.dataset)):
            return None
        hooks = (getattr(type(self.model), name).__qualname__ for name in _BATCH_HOOKS)
        if loader.collate_fn is not default_collate or not all("DataHooks" in h for h in hooks):
            return None
        count = len(loader.dataset)  # type: ignore[arg-type]
        places = torch.linspace(0, count - 1, min(count, _UNUSED_ROWS)).long().tolist()
        return default_collate([loader.dataset[place] for place in places])

    def logged(self) -> Mapping[str, Any]:
        return self._trainer.callback_metrics

    def hyperparameters(self) -> tuple[Any, Any]:
        return self.model.hparams, getattr(self._trainer.datamodule, "hparams", {})

    def gather(self, share: T) -> list[T]:
        shares = [share]
        if self._is_distributed:
            shares *= self.ranks
            dist.all_gather_object(shares, share)
        return shares

    def broadcast(self, value: T) -> T:
        return self._trainer.strategy.broadcast(value) if self._is_distributed else value

    def offer(self, values: Mapping[str, float]) -> None:
        if not values:
            return
        device = self._trainer.strategy.root_device
        precision = torch.float32 if device.type == "mps" else torch.float64
        tensors = torch.tensor(list(values.values()), dtype=precision, device=device).unbind()
        tags = (self._prefix + key for key in values)
        self._trainer.callback_metrics.update(zip(tags, tensors, strict=True))

    def log(self, values: Mapping[str, float], step: int, epoch: int) -> None:
        tagged = {self._prefix + key: value for key, value in values.items()}
        # Lightning counts from 0, and has counted on by the time of an epoch's last values.
        row = tagged | {"epoch": epoch - 1 if epoch else self._trainer.current_epoch}
        for logger in tuple(self._loggers) if values else ():
            try:
                # Each call is a row of a CSV file. Elsewhere the epoch is a curve of Lightning's.
                logger.log_metrics(row if is_a(logger, "CSVLogger") else tagged, step)
            except Exception as error:
                self._loggers.remove(logger)
                log.warning("QMetric stops logging to %s: %s", type(logger).__name__, error)
