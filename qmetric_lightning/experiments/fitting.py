"""Trains a copy of a LightningModule with its own loss and optimizer, and shows nothing."""

import io
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from qmetric_lightning.layers.isolation import isolated_copy

# A module that overrides no other method of Lightning's needs no Trainer.
_PLAIN_METHODS = {
    *("forward", "training_step", "validation_step", "test_step", "predict_step"),
    *("configure_optimizers", "configure_model", "setup", "prepare_data"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"),
    *("on_save_checkpoint", "on_load_checkpoint"),
}
_SHAPING = (
    *("EarlyStopping", "BaseFinetuning", "GradientAccumulationScheduler", "ModelPruning"),
    "StochasticWeightAveraging",
)


def fit(
    model: LightningModule, train: Iterable[Any], val: Iterable[Any] | None, **options: Any
) -> LightningModule:
    """A trained copy of `model`, with the weights that ``Trainer(**options).fit`` would give.

    On a small model the Trainer takes most of the time, so a plain loop stands in for it unless
    the module or the options need more. `train` is iterated once for each epoch.
    """
    hooks = {name for name in vars(model) | own_methods(model) if not name.startswith("_")}
    hooks = {name for name in hooks if callable(getattr(LightningModule, name, None))}
    with quietly():
        if (
            model.automatic_optimization
            and hooks <= _PLAIN_METHODS
            and set(options) <= {"max_epochs", "gradient_clip_val"}
        ):
            try:
                return _plain_fit(isolated_copy(model), train, **options)
            except _NeedsTrainerError:
                pass
        return _trainer_fit(isolated_copy(model), train, val, options)


def new_trainer(model: LightningModule, **options: Any) -> Trainer:
    """A Trainer of the module's own Lightning package that writes and shows nothing."""
    package = _package(model)
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar"), False)
    return package.Trainer(
        **{"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0} | quiet | options,
        enable_model_summary=False,
        logger=import_module(f"{package.__name__}.loggers.logger").DummyLogger(),
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what the user's code and Lightning print, warn of or log."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextmanager
def overridden(model: LightningModule, **attributes: Any) -> Iterator[None]:
    """Give the instance these attributes for a while."""
    own = vars(model)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a method that is to do nothing."""


def optimizers_of(configured: Any) -> tuple[list[torch.optim.Optimizer], list[dict[str, Any]]]:
    """The optimizers and the schedulers' settings, in any form of `configure_optimizers`."""
    if isinstance(configured, list | tuple):
        parts = [optimizers_of(part) for part in configured]
        return [o for part in parts for o in part[0]], [s for part in parts for s in part[1]]
    if isinstance(configured, torch.optim.Optimizer):
        return [configured], []
    if isinstance(configured, dict) and "optimizer" in configured:
        return [configured["optimizer"]], optimizers_of(configured.get("lr_scheduler"))[1]
    if configured is None:
        return [], []
    return [], [configured if isinstance(configured, dict) else {"scheduler": configured}]


class _NeedsTrainerError(BaseException):
    """No `Exception`, which the user's code might catch."""


class _NoTrainer:
    def __getattr__(self, name: str) -> Any:
        raise _NeedsTrainerError


def _plain_fit(
    model: LightningModule,
    train: Iterable[Any],
    max_epochs: int,
    gradient_clip_val: float | None = None,
) -> LightningModule:
    loss_of = step_loss(model.training_step)

    def closure() -> Any:
        loss = loss_of(batch, index)
        optimizer.zero_grad()
        if loss is not None:
            loss.backward()
        if gradient_clip_val:
            weights = [p for group in optimizer.param_groups for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(weights, gradient_clip_val)
        return loss

    def advance(interval: str, count: int) -> None:
        for setting in schedules:
            due = count % setting.get("frequency", 1) == 0
            if due and setting.get("interval", "epoch") == interval:
                setting["scheduler"].step()

    with overridden(model, _trainer=_NoTrainer(), log=ignore, log_dict=ignore), torch.enable_grad():
        optimizers, schedules = optimizers_of(model.configure_optimizers())
        watches = torch.optim.lr_scheduler.ReduceLROnPlateau
        if len(optimizers) != 1 or any(isinstance(s["scheduler"], watches) for s in schedules):
            raise _NeedsTrainerError
        (optimizer,) = optimizers
        for epoch in range(max_epochs):
            for index, batch in enumerate(train):  # noqa: B007 (the closure reads them)
                optimizer.step(closure)
                advance("step", index + 1)
            advance("epoch", epoch + 1)
    return model


def _trainer_fit(
    model: LightningModule, train: Iterable[Any], val: Iterable[Any] | None, options: dict[str, Any]
) -> LightningModule:
    if hasattr(train, "rewind"):  # the plain loop may have begun
        train.rewind()
    callbacks = own_callbacks(model)[0]
    # These have run once. Again, they might put the user's device back in the simulator's place.
    done = dict.fromkeys({"setup", "configure_model", "prepare_data"} & {*own_methods(model)})
    with (
        tempfile.TemporaryDirectory() as folder,
        overridden(
            model,
            _trainer=None,
            configure_callbacks=lambda: callbacks,
            **dict.fromkeys(done, ignore),
        ),
    ):
        trainer = new_trainer(model, default_root_dir=folder, **options)
        trainer.fit(model, train, val if "validation_step" in own_methods(model) else None)
    model.trainer = None  # also for the LightningModules inside it
    return model


def own_callbacks(model: LightningModule) -> tuple[list[Any], list[Any]]:
    """Those that shape the training, and those that might but may also write or send something."""
    listed: Any = model.configure_callbacks()
    stock = _package(model).callbacks
    listed = listed if isinstance(listed, list | tuple) else [listed] if listed else []
    shaping = [c for c in listed if isinstance(c, tuple(getattr(stock, n) for n in _SHAPING))]
    known = stock.__name__, "qmetric_lightning"
    others = [c for c in listed if c not in shaping and not type(c).__module__.startswith(known)]
    return shaping, others


def step_loss(step: Callable[..., Any]) -> Callable[[Any, int], Any]:
    """The loss of a module's step, in any of its forms, for a batch and its number."""
    arguments = min(len(signature(step).parameters), 2)

    def loss(batch: Any, index: int) -> Any:
        result = step(*(batch, index)[:arguments])
        return result.get("loss") if isinstance(result, dict) else result

    return loss


def own_methods(model: LightningModule) -> dict[str, Any]:
    """What the module's classes define beyond Lightning's."""
    stock = _package(model).LightningModule.__mro__
    return {
        k: v for kind in type(model).__mro__ if kind not in stock for k, v in vars(kind).items()
    }


def _package(model: LightningModule) -> Any:
    is_current = isinstance(model, LightningModule)
    return sys.modules["lightning.pytorch" if is_current else "pytorch_lightning"]
