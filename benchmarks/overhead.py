"""What watching adds to a training run: ``python -m benchmarks.overhead``.

All times are CPU time on one thread, for the bundled hybrid model with TensorBoard's files on.
Checkpoints and Lightning's progress bar are off and the batches are ready, which makes the epochs
shorter and so the ratios stricter.
"""

import argparse
import logging
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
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

EPOCH_QUBITS, EPOCH_TARGETS = 7, {416: 0.15, 4000: 0.05}
"""By training samples, the share of an epoch that watching may add."""
BATCH = 32
TURN = 10
"""The epochs of one turn with or without watching. Some metrics are not measured in each."""
SHORT_RUNS = {"16 qubits": (16, 1, 2), "20 qubits": (20, 1, 25), "64 layers": (4, 64, 5)}
"""The qubits, the quantum layers, and the seconds that watching two epochs may add."""
SHORT_ROWS, SHORT_BATCH = 128, 8  # 32 steps, the fewest that get trials
SILENT_SECONDS = 2

Batches = list[tuple[Tensor, Tensor]]


class SideBySide(HybridClassifier):
    """Quantum layers with one circuit, each built on its own, under one head."""

    def __init__(self, qubits: int, layers: int) -> None:
        super().__init__(qubits)
        others = (HybridClassifier(qubits).quantum for _ in range(layers - 1))
        self.quantum, self.head = nn.ModuleList([self.quantum, *others]), nn.Linear(layers, 1)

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


def trainer_turns(samples: int, seconds: float) -> list[float]:
    """The times at which turns begin within one fit. The callback is in for the even ones."""
    monitor, marks = QMetric(verbose=False, html=False, trials=False), []

    def take_turns(trainer: Trainer, _: object) -> None:
        turn, epoch = divmod(trainer.current_epoch, TURN)
        if epoch == 0:
            marks.append(time.process_time())
            others = [each for each in trainer.callbacks if each is not monitor]
            trainer.callbacks = others if turn % 2 else [*others, monitor]
            trainer.should_stop = is_enough(marks, seconds)

    turns = LambdaCallback(on_train_epoch_start=take_turns)
    fit(*problem(EPOCH_QUBITS, 1, (samples, samples // 4)), -1, [turns, monitor])
    return marks


def plain_turns(samples: int, seconds: float) -> list[float]:
    """Likewise for `watch`: a watched model takes turns with its twin."""
    twins = [problem(EPOCH_QUBITS, 1, (samples, samples // 4)) for _ in range(2)]
    optimizers, marks = [model.configure_optimizers() for model, _ in twins], [time.process_time()]
    options = {"verbose": False, "html": False, "trials": False}
    with (
        TemporaryDirectory() as folder,
        watch(twins[0][0], optimizers[0], folder, **options) as run,
    ):
        while not is_enough(marks, seconds):
            at = (len(marks) - 1) % 2
            for _ in range(TURN):
                plain_epoch(*twins[at], optimizers[at], None if at else run)
            marks.append(time.process_time())
    return marks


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


def is_enough(marks: list[float], seconds: float) -> bool:
    return len(marks) >= 5 and len(marks) % 2 == 1 and marks[-1] - marks[1] > seconds


def epoch_seconds(marks: list[float]) -> tuple[float, float]:
    """The mean epoch unwatched, and what watching adds. The first turn holds the one-off work."""
    turns = torch.tensor(marks, dtype=torch.float64).diff()[1:] / TURN
    plain, watched = turns[::2], turns[1::2]
    return median(plain.tolist()), median((watched - (plain[:-1] + plain[1:]) / 2).tolist())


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


def print_epochs(seconds: float) -> None:
    for name, turns in {"QMetric()": trainer_turns, "watch": plain_turns}.items():
        for samples, target in EPOCH_TARGETS.items():
            epoch, added = epoch_seconds(turns(samples, seconds))
            case = f"`{name}`, an epoch of {samples:,} samples on {EPOCH_QUBITS} qubits"
            times = f"{1e3 * added:.1f} ms on {1e3 * epoch:.1f} ms"
            times += f", or {1e3 * added * BATCH / samples:.2f} ms a training step"
            print_row(
                case, f"{added / epoch:.0%}: {times}", f"{target:.0%}", added <= target * epoch
            )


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
    parser.add_argument("--seconds", type=float, default=6, help="for each row of epochs; 0: none")
    options = parser.parse_args()
    for name in ("lightning.pytorch", "qmetric_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    print("| Case | Added | Target | Result |\n| --- | --- | --- | --- |")
    first, again = (short_run(3, 1, trials=False).seconds["watching"] for _ in range(2))
    print_row("Two epochs, 3 qubits", f"{again:.1f} s")
    print_row("… more in a process's first run, which loads libraries", f"{first - again:.1f} s")
    if options.seconds:
        print_epochs(options.seconds)
    for name in options.runs:
        print_short_run(name)


if __name__ == "__main__":
    main()
