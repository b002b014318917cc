"""What `QMetric()` adds to a training run: ``python -m benchmarks.overhead``.

Epochs with and without the callback take turns within one fit of the bundled hybrid model with a
TensorBoard logger, so that the machine's drift cancels. Checkpoints and the progress bar are off,
which makes the epochs shorter and so the ratios stricter.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import torch
from lightning.pytorch import Callback, Trainer
from qmetric_lightning.models.hybrid import HybridClassifier
from rich.console import Console
from rich.table import Table
from torch.utils.data import DataLoader

from qmetric_lightning import QMetric

BATCH_SIZE = 32
TARGETS = {400: 0.25, 4000: 0.05}
"""By training samples, the share of an accelerated epoch that monitoring may add."""
STOCK_TARGET = 0.01
ONE_OFF_TARGET_SECONDS = 2.0
FEWEST_EPOCHS = 7


class EpochClock(Callback):
    """The time from each epoch's start to the next one's, so that every hook is inside."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_epoch_start(self, *args: object) -> None:
        self.starts.append(time.perf_counter())

    def steady_epochs(self) -> list[float]:
        """All but the first, which holds the one-off work, and the last, which has no end."""
        return [end - start for start, end in pairwise(self.starts[1:])]


class TakeTurns(Callback):
    """Takes `monitor` out of every second epoch, and ends the fit after about `seconds`."""

    def __init__(self, monitor: Callback, seconds: float) -> None:
        self.monitor, self.seconds, self.start = monitor, seconds, 0.0

    def on_train_epoch_start(self, trainer: Trainer, *args: object) -> None:
        epoch = trainer.current_epoch
        others = [callback for callback in trainer.callbacks if callback is not self.monitor]
        trainer.callbacks = others if epoch % 2 else [*others, self.monitor]
        if epoch == 1:
            self.start = time.perf_counter()
        elif epoch > FEWEST_EPOCHS and epoch % 2 == 0:
            trainer.should_stop = time.perf_counter() - self.start > self.seconds


def batches(samples: int, qubits: int) -> DataLoader:
    """Ready batches: collating rows one by one would pad the epochs."""
    inputs = 0.5 * torch.rand(samples, qubits)
    classes = (inputs[:, 0] > 0.25).long()
    pairs = zip(inputs.split(BATCH_SIZE), classes.split(BATCH_SIZE), strict=True)
    return DataLoader(list(pairs), batch_size=None)


def fit(
    qubits: int,
    samples: int,
    epochs: int,
    callbacks: Sequence[Callback],
    engine: str = "accelerated",
) -> tuple[float, list[float]]:
    """The seconds of the whole fit, and of each steady epoch."""
    torch.manual_seed(0)
    model, clock = HybridClassifier(qubits, engine=engine), EpochClock()
    loaders = batches(samples, qubits), batches(samples // 4, qubits)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[clock, *callbacks],
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(model, *loaders)
        return time.perf_counter() - start, clock.steady_epochs()


def epoch_seconds(qubits: int, samples: int, seconds: float) -> tuple[float, float]:
    """The median epoch without the callback, and the median of what it adds to its neighbours."""
    monitor = QMetric(verbose=False, html=False)
    _, epochs = fit(qubits, samples, -1, [TakeTurns(monitor, seconds), monitor])
    plain, watched = epochs[::2], epochs[1::2]
    added = [
        during - (before + after) / 2
        for during, (before, after) in zip(watched, pairwise(plain), strict=False)
    ]
    return median(plain), median(added)


def one_off_seconds() -> float:
    """What the case study's first monitored fit takes beyond its epochs, imports included."""
    fit(3, 400, 2, [])
    plain, plain_epochs = fit(3, 400, 30, [])
    watched, epochs = fit(3, 400, 30, [QMetric(verbose=False)])
    return watched - plain - 30 * (median(epochs) - median(plain_epochs))


def stock_epoch_seconds() -> float:
    """An epoch of 400 samples on the stock connector, scaled up from one of 64."""
    return fit(3, 64, 3, [], "qiskit")[1][0] * 400 / 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--qubits", type=int, nargs="+", default=[3, 8, 12])
    parser.add_argument("--samples", type=int, nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=15, help="for each row")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    console = Console()
    console.print(f"One-off: {one_off_seconds():.2f} s (target {ONE_OFF_TARGET_SECONDS:g} s)")
    table = Table("Engine", "Qubits", "Samples", "Epoch, ms", "Added, ms", "Added", "Target")
    for qubits in options.qubits:
        for samples in options.samples:
            epoch, added = epoch_seconds(qubits, samples, options.seconds)
            rows = [("accelerated", epoch, TARGETS[samples])]
            if (qubits, samples) == (3, 400):
                # The callback's work is the same on both engines, and lost in the stock's noise.
                rows.append(("stock", stock_epoch_seconds(), STOCK_TARGET))
            for engine, seconds, target in rows:
                times = f"{1e3 * seconds:.1f}", f"{1e3 * added:.1f}"
                shares = f"{added / seconds:.2%}", f"{target:.0%}"
                table.add_row(engine, str(qubits), str(samples), *times, *shares)
    console.print(table)


if __name__ == "__main__":
    main()
