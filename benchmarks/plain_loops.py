"""The cost of `watch` beside `QMetric`, of `examine`, and of refusing broken OpenQASM 3.

python benchmarks/plain_loops.py

Each time is CPU time on one thread. An epoch's is the median, and the rest is paid once a run.
"""

import logging
import statistics
import time
import warnings
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from qmetric_lightning.models import HybridClassifier
from torch.nn.functional import binary_cross_entropy_with_logits as criterion
from torch.utils.data import DataLoader

from qmetric_lightning import QMetric, examine, watch
from qmetric_lightning.analysis.circuit_files import MOST_QASM3_CHARACTERS, parse_circuits

EPOCHS = 12
SIZES = [(4, 416), (4, 4000), (10, 416), (14, 416)]
QUIET = {"verbose": False, "html": False}
REFUSAL_SECONDS = 2


def problem(qubits: int, rows: int) -> tuple[HybridClassifier, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    inputs = 2 * torch.rand(rows, qubits) - 1
    options = {"encoding": "angle", "readout": "z", "ansatz_reps": 1, "learning_rate": 0.1}
    return HybridClassifier(qubits, **options), inputs, (inputs[:, -1] > 0).float()


def timed(marks: list[float]) -> tuple[float, float]:
    """The median epoch, and all that the run took besides."""
    epoch = statistics.median(end - start for start, end in pairwise(marks))
    return epoch, time.process_time() - marks[0] - EPOCHS * epoch


def plain(qubits: int, rows: int, is_watched: bool) -> tuple[float, float, torch.Tensor]:
    model, inputs, targets = problem(qubits, rows)
    optimizer, marks = model.configure_optimizers(), []
    idle = Mock(step=lambda *_, **__: None)
    with watch(model, optimizer, False, **QUIET) if is_watched else nullcontext(idle) as run:
        for _ in range(EPOCHS):
            marks.append(time.process_time())
            for x, y in zip(inputs.split(32), targets.split(32), strict=True):
                optimizer.zero_grad()
                loss = criterion(model.logits(x)[:, 0], y)
                loss.backward()
                optimizer.step()
                run.step(loss, targets=y)
            run.epoch()
    return *timed(marks), model.quantum.weight.detach()


def in_trainer(qubits: int, rows: int, is_watched: bool) -> float:
    model, inputs, targets = problem(qubits, rows)
    marks: list[float] = []
    clock = LambdaCallback(on_train_epoch_start=lambda *_: marks.append(time.process_time()))
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with TemporaryDirectory() as folder:
        trainer = Trainer(
            max_epochs=EPOCHS,
            callbacks=[clock, *[QMetric(**QUIET)] * is_watched],
            default_root_dir=folder,
            accelerator="cpu",
            **dict.fromkeys(off, False),
        )
        batches = list(zip(inputs.split(32), targets.split(32), strict=True))
        trainer.fit(model, DataLoader(batches, batch_size=None))
    return timed(marks)[0]


def print_watching() -> None:
    print("| Qubits | Rows | Epoch, ms | `watch` adds | `QMetric` adds | Once, s | Same run |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    plain(2, 32, True)  # imports and compiles
    for size in SIZES:
        (bare, _, stock), (epoch, once, weights) = plain(*size, False), plain(*size, True)
        added = in_trainer(*size, True) - in_trainer(*size, False)
        times = " | ".join(f"{1000 * each:.1f}" for each in (bare, epoch - bare, added))
        same = "yes" if torch.equal(stock, weights) else "NO"
        print(f"| {size[0]} | {size[1]:,} | {times} | {once:.1f} | {same} |")


def print_examining() -> None:
    print("\n| Qubits | Rows | `examine` of an untrained model, s |\n| --- | --- | --- |")
    for qubits, rows in [(4, 400), (4, 40_000), (10, 400), (16, 400)]:
        arguments, start = problem(qubits, rows), time.process_time()
        examine(*arguments)
        print(f"| {qubits} | {rows:,} | {time.process_time() - start:.1f} |")


def print_refusing() -> None:
    print(f"\n| OpenQASM 3 characters | Late error, s | Within {REFUSAL_SECONDS} s |")
    print("| --- | --- | --- |")
    head, line = (
        'OPENQASM 3;\ninclude "stdgates.inc";\nqubit[2] q;\n',
        "rx(0.5*pi) q[0];\ncx q[0], q[1];\n",
    )
    for size in (MOST_QASM3_CHARACTERS // 10, MOST_QASM3_CHARACTERS - 100):
        text, start = head + line * (size // len(line)) + "h q[0] x;", time.process_time()
        with suppress(ValueError):
            parse_circuits(text.encode(), Path("late.qasm"))
            raise AssertionError("the error was not found")
        seconds = time.process_time() - start
        print(f"| {len(text):,} | {seconds:.2f} | {'yes' if seconds < REFUSAL_SECONDS else 'NO'} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "qmetric_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    print_watching()
    print_examining()
    print_refusing()
