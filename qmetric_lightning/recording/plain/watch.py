"""`watch`: what `QMetric` does for a Trainer, for a plain torch loop."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.outputs.boards import Boards
from qmetric_lightning.recording.outputs.presenter import Presenter
from qmetric_lightning.recording.outputs.run_files import RunFiles
from qmetric_lightning.recording.plain.feeder import Feeder
from qmetric_lightning.recording.plain.plain_loop import TAG_PREFIX, PlainLoop
from qmetric_lightning.recording.recorder import Recorder, Status, check_arguments
from qmetric_lightning.report.report import Report


class WatchedRun:
    """What `watch` yields: the loop tells it what hooks cannot see."""

    def __init__(
        self, loop: PlainLoop, recorder: Recorder, steps_per_epoch: int | None, stops: bool
    ) -> None:
        self._recorder, self._stops = recorder, stops
        self._feeder: Feeder | None = Feeder(loop, recorder, steps_per_epoch, self._judge)
        self.should_stop = False
        """Under `stop_on_plateau`, whether a barren plateau is confirmed."""

    @property
    def report(self) -> Report:
        """The run's values, history and findings; while it runs, those so far."""
        return self._recorder.report

    def step(self, loss: Tensor | float, targets: Any = None) -> None:
        """Give a training batch's loss, unscaled, anywhere between its forward pass and the next.

        Args:
            targets: The batch's, one for each row. The verdict and many findings need them.
        """
        self._live().step(_as_loss(loss), _as_targets(targets))

    def validate(self, loss: Tensor | float | None = None, targets: Any = None) -> None:
        """Say that the forward passes since the last call were a validation's."""
        self._live().validate(None if loss is None else _as_loss(loss), _as_targets(targets))

    def epoch(self, **scores: Tensor | float) -> None:
        """End an epoch, with any of its scores, such as `val_loss=` and `val_acc=`."""
        self._live().end_epoch({key: _as_loss(v, key).item() for key, v in scores.items()})

    def _live(self) -> Feeder:
        if self._feeder is None:
            raise RuntimeError("The run has ended. Keep the loop inside `with watch(...) as run:`.")
        return self._feeder

    def _judge(self) -> None:
        self.should_stop |= self._stops and self._recorder.is_on_plateau()

    def _end(self, status: Status) -> None:
        feeder, self._feeder = self._live(), None
        try:
            feeder.end_run(broke_off=status != "finished")
            self._recorder.finish("failed" if feeder.has_failed else status)
        except KeyboardInterrupt:  # in the last measurements
            feeder.release()
            self._recorder.finish("interrupted")
            raise


@contextmanager
def watch(
    model: nn.Module | Iterable[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer],
    log_dir: str | os.PathLike[str] | Literal[False] | None = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
    steps_per_epoch: int | None = None,
    stop_on_plateau: bool = False,
    verbose: bool = True,
    html: bool = True,
    **settings: Any,
) -> Iterator[WatchedRun]:
    """Measure and diagnose the training inside the `with` block, and change nothing in it.

    Args:
        model: The model, or its parts in the order in which they run.
        optimizer: The optimizer, or several.
        log_dir: The folder for TensorBoard's events, `qmetric.json` and `qmetric.html`. By default
            a new `qmetric_logs/version_N`. False writes nothing.
        scaler: The loop's `GradScaler`. It is found at its first step, so this only adds the
            overflows before that to their count.
        steps_per_epoch: Ends an epoch after so many optimizer steps; 0 leaves that to
            `run.epoch()`. By default it is 1 while every step gets the same inputs, and else 0.
        stop_on_plateau: Whether to set `run.should_stop` on a confirmed barren plateau.
        verbose: Whether to print the findings and the summary.
        html: Whether to draw the figures, for `qmetric.html` and TensorBoard.
        settings: Any other argument of `QMetric`, such as `layers` or `monitor`.
    """
    if not isinstance(model, nn.Module):
        model = nn.ModuleList(_all_of(model, nn.Module, "model"))
    optimizers = _all_of(optimizer, Optimizer, "optimizer")
    if steps_per_epoch is not None and not steps_per_epoch >= 0:
        raise ValueError(f"steps_per_epoch must be None or at least 0; got {steps_per_epoch!r}")
    if "targets" in settings:
        raise ValueError("watch sees no batches. Give the targets to run.step(loss, targets=y).")
    checked = Settings(**settings)
    check_arguments(model, checked)
    is_first = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    with ExitStack() as stack:
        writer = files = None
        if log_dir is not False and is_first:
            from torch.utils.tensorboard import SummaryWriter

            folder = _new_folder() if log_dir is None else os.path.expanduser(log_dir)
            writer, files = stack.enter_context(SummaryWriter(folder)), RunFiles(folder, TAG_PREFIX)
        boards = Boards([writer] if writer else [], TAG_PREFIX, {})
        presenter = Presenter(
            (lambda: files) if files else None, boards, verbose=verbose and is_first, html=html
        )
        stack.callback(presenter.print_summary)
        loop = PlainLoop(model, optimizers, scaler, writer)
        recorder = Recorder(loop, checked, presenter=presenter)
        run = WatchedRun(loop, recorder, steps_per_epoch, stop_on_plateau)
        try:
            yield run
        except BaseException as error:
            run._end("failed" if isinstance(error, Exception) else "interrupted")
            raise
        run._end("finished")


def _all_of(value: Any, kind: type, name: str) -> list[Any]:
    values = list(value) if isinstance(value, Iterable) else [value]
    if not values or not all(isinstance(each, kind) for each in values):
        raise TypeError(
            f"{name} must be a torch {kind.__name__}, or a list of them; got {type(value).__name__}"
        )
    return values


def _new_folder() -> str:
    versions = (Path("qmetric_logs", f"version_{number}").absolute() for number in count())
    while True:
        with suppress(FileExistsError):  # made exclusively, since runs may start at once
            (folder := next(versions)).mkdir(parents=True)
            return str(folder)


def _as_loss(value: Any, name: str = "loss") -> Tensor:
    """A copy, since a loop may go on to divide or add to its loss in place."""
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(value, Tensor):
            copy = value.detach().clone()
            return copy.reshape(()) if copy.ndim else copy
        return torch.tensor(float(value), dtype=torch.float64)
    got = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
    raise ValueError(f"{name} must be one number, such as the batch's mean; got {got[:60]}")


def _as_targets(targets: Any) -> Tensor | None:
    if targets is None or (isinstance(targets, Tensor) and targets.ndim):
        return targets
    try:
        return torch.atleast_1d(torch.as_tensor(targets))
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"targets must be a tensor or an array of numbers; got {type(targets).__name__}"
        ) from None
