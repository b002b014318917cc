"""What watching adds to a training run: ``python -m benchmarks.overhead``.

All times are CPU time on one thread, for the bundled hybrid model with TensorBoard's files on.
Checkpoints and Lightning's progress bar are off and the batches are ready, which makes the epochs
shorter and so the ratios stricter. Runs with and without watching take turns.
"""

import argparse
import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from qiskit import QuantumCircuit
from qmetric_lightning.models.hybrid import HybridClassifier
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as criterion
from torch.utils.data import DataLoader

from qmetric_lightning import QMetric, watch
from qmetric_lightning.inquiry.trials import Trials
from qmetric_lightning.recording.recorder import Recorder
from qmetric_lightning.simulator.circuit.job import SimulationJob

EPOCH_QUBITS, EPOCH_RUNS = 7, {416: (100, 0.15), 4000: (30, 0.05)}
"""By training samples: the epochs of a run, and the share of an epoch that watching may add."""
FIRST_EPOCHS = 8
"""In these a cheap metric still gets a point in each."""
BATCH = 32
SHORT_RUNS = {"16 qubits": (16, 1, 2), "20 qubits": (20, 1, 25), "64 layers": (4, 64, 5)}
"""The qubits, the quantum layers, and the seconds that watching two epochs may add."""
SHORT_ROWS, SHORT_BATCH = 128, 8  # 32 steps, the fewest that get trials
SILENT_SECONDS = 2
QUIET: dict[str, Any] = {"verbose": False, "html": False, "trials": False}

Batches = list[tuple[Tensor, Tensor]]


class SideBySide(HybridClassifier):
    """Quantum layers with one circuit, each built on its own, under one head."""

    def __init__(self, qubits: int, layers: int) -> None:
        super().__init__(qubits)
        others = (HybridClassifier(qubits).quantum for _ in range(layers - 1))
        self.quantum, self.head = nn.ModuleList([self.quantum, *others]), nn.Linear(layers, 1)
        self.marks: list[float] = []

    def on_train_epoch_start(self) -> None:
        self.marks.append(time.process_time())

    def logits(self, inputs: Tensor) -> Tensor:
        return self.head(torch.cat([layer(inputs) for layer in self.quantum], dim=1))


def problem(
    qubits: int, layers: int, rows: Sequence[int], size: int = BATCH
) -> tuple[SideBySide, list[Batches]]:
    torch.manual_seed(0)
    inputs = [0.5 * torch.rand(count, qubits) for count in rows]
    sets = [zip(x.split(size), (x[:, 0] > 0.25).long().split(size), strict=True) for x in inputs]
    return SideBySide(qubits, layers), [list(each) for each in sets]


def fit(model: SideBySide, sets: list[Batches], epochs: int, callbacks: list[Callback]) -> float:
    off = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=callbacks,
            default_root_dir=folder,
            num_sanity_val_steps=0,
            **dict.fromkeys(off, False),
        )
        start = time.process_time()
        trainer.fit(model, *(DataLoader(each, batch_size=None) for each in sets))
        return time.process_time() - start


def trainer_marks(samples: int, epochs: int, is_watched: bool, stops: bool = False) -> list[float]:
    """The times at which the epochs of a run begin."""
    model, sets = problem(EPOCH_QUBITS, 1, (samples, samples // 4))
    callbacks: list[Callback] = [EarlyStopping("val_loss", patience=epochs)] if stops else []
    fit(model, sets, epochs + 1, callbacks + [QMetric(**QUIET)] * is_watched)
    return model.marks


def plain_marks(samples: int, epochs: int, is_watched: bool) -> list[float]:
    model, sets = problem(EPOCH_QUBITS, 1, (samples, samples // 4))
    optimizer = model.configure_optimizers()
    with (
        TemporaryDirectory() as folder,
        watch(model, optimizer, folder, **QUIET) if is_watched else nullcontext() as run,
    ):
        for _ in range(epochs + 1):
            model.on_train_epoch_start()
            plain_epoch(model, sets, optimizer, run)
    return model.marks


def plain_epoch(model: SideBySide, sets: list[Batches], optimizer: Any, run: Any) -> None:
    for batches, trains in zip(sets, (True, False), strict=True):
        for inputs, targets in batches:
            with torch.set_grad_enabled(trains):
                loss = criterion(model.logits(inputs)[:, 0], targets.float())
            if trains:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if run:
                (run.step if trains else run.validate)(loss, targets=targets)
    if run:
        run.epoch()


def epoch_seconds(marks: Callable[[bool], list[float]], repeats: int) -> np.ndarray:
    """(2, epochs): each epoch's least time, unwatched and watched. The first is one-off work."""
    runs = [[np.diff(marks(is_watched)) for is_watched in (False, True)] for _ in range(repeats)]
    return np.min(runs, axis=0)[:, 1:]


class Audit:
    """Where the recorder's time goes, but for what it adds within the steps."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.longest_silence = 0.0
        self._open: Counter[str] = Counter()
        self._since = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        events = ("__init__", "gather", "show_progress", "finish")
        followed = [(Recorder, name, "watching", 1, -1) for name in events] + [
            (Trials, "run", "trials", 1, -1),
            (Progress, "__enter__", "bar", 1, 0),
            (Progress, "__exit__", "bar", 0, -1),
            (SimulationJob, "__init__", "compiling", 0, 0),
            (QuantumCircuit, "draw", "drawing", 0, 0),
        ]
        with ExitStack() as stack:
            for owner, name, *how in followed:
                stack.enter_context(patch.object(owner, name, self._wrap(vars(owner)[name], *how)))
            yield

    def _wrap(self, method: Callable, kind: str, before: int, after: int) -> Callable:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self.calls[kind] += not self._open["trials"]
            self._mark(kind, before)
            try:
                return method(*args, **kwargs)
            finally:
                self._mark(kind, after)

        return wrapped

    def _mark(self, kind: str, change: int) -> None:
        if change:
            spent = (now := time.process_time()) - self._since
            self.seconds.update(dict.fromkeys(+self._open, spent))
            if self._open["watching"] and not self._open["bar"]:
                self.longest_silence = max(self.longest_silence, spent)
            self._open[kind] += change
            self._since = now


def short_run(qubits: int, layers: int, trials: bool = True) -> Audit:
    parts, audit = problem(qubits, layers, [SHORT_ROWS] * 2, SHORT_BATCH), Audit()
    with audit.running():
        fit(*parts, 2, [QMetric(verbose=False, trials=trials)])
    return audit


def print_row(case: str, measured: str, target: str = "", is_met: bool = False) -> None:
    result = target and ("met" if is_met else "missed")
    print(f"| {case} | {measured} | {target} | {result} |", flush=True)


def print_epochs(repeats: int) -> None:
    ways = {
        "`QMetric()`": trainer_marks,
        "… beside `EarlyStopping`": partial(trainer_marks, stops=True),
        "`watch`": plain_marks,
    }
    for samples, (epochs, target) in EPOCH_RUNS.items():
        for name, marks in ways.items():
            seconds = epoch_seconds(partial(marks, samples, epochs), repeats)
            parts = {f"epochs 2 to {epochs}": seconds}
            if marks is trainer_marks:
                parts[f"epochs 2 to {FIRST_EPOCHS}"] = seconds[:, : FIRST_EPOCHS - 1]
            for span, part in parts.items():
                epoch, watched = 1e3 * part.mean(1)
                share = watched / epoch - 1
                times = f"{share:.0%}: {watched - epoch:.1f} ms on {epoch:.1f} ms"
                wanted = "" if marks is plain_marks else f"{target:.0%}"
                print_row(f"{name}, {samples:,} samples, {span}", times, wanted, share <= target)


def print_short_run(name: str) -> None:
    qubits, layers, target = SHORT_RUNS[name]
    audit = short_run(qubits, layers)
    added = audit.seconds["watching"] - (trials := audit.seconds["trials"])
    print_row(f"Two epochs, {name}", f"{added:.1f} s", f"{target} s", added <= target)
    allowed = 5 if qubits <= 8 else 20
    print_row(
        "… trials, from 32 steps on", f"{trials:.1f} s more", f"{allowed} s", trials <= allowed
    )
    silence = audit.longest_silence
    case = "… the longest wait without a progress bar"
    print_row(case, f"{silence:.1f} s", f"{SILENT_SECONDS} s", silence <= SILENT_SECONDS)
    if layers > 1:
        one = short_run(qubits, 1, trials=False)
        for kind in ("compiling", "drawing"):
            calls, most = audit.calls[kind], one.calls[kind]
            print_row(f"… calls for {kind}", str(calls), f"{most}, as for one layer", calls <= most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=SHORT_RUNS, default=list(SHORT_RUNS))
    parser.add_argument("--repeats", type=int, default=4, help="of each run of epochs; 0: none")
    options = parser.parse_args()
    for name in ("lightning.pytorch", "qmetric_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    print("| Case | Added | Target | Result |\n| --- | --- | --- | --- |")
    first, again = (short_run(3, 1, trials=False).seconds["watching"] for _ in range(2))
    print_row("Two epochs, 3 qubits", f"{again:.1f} s")
    print_row("… more in a process's first run, which loads libraries", f"{first - again:.1f} s")
    if options.repeats:
        print_epochs(options.repeats)
    for name in options.runs:
        print_short_run(name)


if __name__ == "__main__":
    main()
