"""Times a training step against the peers: `python -m benchmarks.training`.

Each engine runs each case in a process of its own, so that thread pools and memory do not mix.
A peer's gradients must equal ours. The exit status is 1 if they do not, or a target is missed.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from statistics import median
from threading import Event, Thread
from time import perf_counter
from typing import NamedTuple

import numpy as np
import psutil
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.engines import ENGINES
from benchmarks.families import FAMILIES, Workload, zz_real_amplitudes

PAPER = "zz_real_amplitudes"
CASE_STUDY_STEPS = 30 * 13
TIMED_SECONDS = 0.5
LONGEST_SECONDS = 120
LARGEST_BYTES = 12 * 2**30
# Beyond these many amplitudes in a batch, an engine takes minutes or more memory than that.
REACH = {
    "stock": 2**8,
    "default.qubit": 2**17,
    "lightning.qubit": 2**21,
    "Qulacs": 2**21,
    "TensorCircuit": 2**21,
}


class Timing(NamedTuple):
    first: float
    """Seconds to build the model and take one step, compiling included."""
    step: float
    peak_bytes: int
    gradients: np.ndarray


def _time_here(engine: str, work: Workload) -> Timing:
    process, done = psutil.Process(), Event()
    sizes = [process.memory_info().rss]

    def watch_memory() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)
            if sizes[-1] > LARGEST_BYTES:
                process.kill()

    Thread(target=watch_memory, daemon=True).start()
    start = perf_counter()
    step = ENGINES[engine](work)
    gradients = np.concatenate([np.ravel(np.asarray(part)) for part in step()])
    first = perf_counter() - start
    sizes.append(process.memory_info().rss)
    done.set()
    seconds: list[float] = []
    while sum(seconds) < TIMED_SECONDS or (len(seconds) < 3 and sum(seconds) < 3):
        start = perf_counter()
        step()
        seconds.append(perf_counter() - start)
    return Timing(first, median(seconds), max(sizes) - sizes[0], gradients)


def _time_case(engine: str, family: str, qubits: int, batch: int, reps: int | None) -> Timing:
    build = FAMILIES[family] if reps is None else partial(zz_real_amplitudes, reps=reps)
    return _time_here(engine, build(qubits, batch))


@cache
def measure(
    engine: str, family: str, qubits: int, batch: int, reps: int | None = None
) -> Timing | None:
    """None if the engine ran out of time or memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.engines"])
    with context.Pool(1) as pool:
        try:
            case = engine, family, qubits, batch, reps
            return pool.apply_async(_time_case, case).get(LONGEST_SECONDS)
        except multiprocessing.TimeoutError:
            return None


def _entrants(family: str, qubits: int, batch: int) -> Iterator[str]:
    for engine in ENGINES:
        if engine == "ours, CUDA" and not torch.cuda.is_available():
            continue
        if engine == "TensorCircuit, light cone" and family != "shallow_local":
            continue
        if engine == "stock" and (family, batch) != (PAPER, 32):
            continue
        if 2**qubits * batch <= REACH.get(engine, float("inf")):
            yield engine


def compare(family: str, qubits: int, batch: int) -> dict[str, Timing]:
    """The timing of each engine that finishes the case."""
    engines = _entrants(family, qubits, batch)
    timings = {name: t for name in engines if (t := measure(name, family, qubits, batch))}
    ours = timings["ours"].gradients
    for name, timing in timings.items():
        if np.abs(timing.gradients - ours).max() > 1e-6 + 5e-3 * np.abs(ours).max():
            sys.exit(f"{name}'s gradients differ from ours on {family}, {qubits} qubits.")
    return timings


def lead(timings: dict[str, Timing]) -> tuple[str, float]:
    """The fastest peer, and how many times as long as ours its step takes."""
    peers = {name: t.step for name, t in timings.items() if not name.startswith("ours")}
    fastest = min(peers, key=peers.__getitem__, default="")
    return fastest, peers.get(fastest, float("nan")) / timings["ours"].step


def targets(results: dict[tuple[str, int, int], dict[str, Timing]]) -> Iterator[tuple]:
    """Each target's name, measured value and allowed range."""
    for (family, qubits, batch), timings in results.items():
        if batch == 32 and 8 <= qubits <= 16:
            least = 5 if family == PAPER and qubits in (12, 16) else 2
            yield f"{family}, {qubits} qubits: fastest peer / ours", lead(timings)[1], least, None
    if small := results.get((PAPER, 3, 32)):
        ours, jax = small["ours"], small["TensorCircuit"]
        yield "3 qubits: stock / ours", small["stock"].step / ours.step, 1500, None
        yield "3 qubits: default.qubit / ours", small["default.qubit"].step / ours.step, 10, None
        runs = [timing.first + CASE_STUDY_STEPS * timing.step for timing in (ours, jax)]
        yield (
            "3 qubits, 30 epochs with compiling: ours / TensorCircuit",
            runs[0] / runs[1],
            None,
            0.5,
        )
    if wide := results.get((PAPER, 16, 32)):
        deep, wider = measure("ours", PAPER, 16, 32, 30), measure("ours", PAPER, 20, 32)
        ratio = deep.peak_bytes / wide["ours"].peak_bytes
        yield "16 qubits: peak memory at 30 repetitions / at 3", ratio, None, 1.5
        yield "20 qubits: peak GB", wider.peak_bytes / 1e9, None, 4
        long = measure("ours", PAPER, 8, 1, 60)  # 1,008 gates
        yield "1,000 gates: seconds to build, compile and step", long.first, None, 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--qubits", nargs="+", type=int, default=[3, 8, 12, 16])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 512])
    options = parser.parse_args()

    console, results = Console(width=200), {}
    for case in product(options.families, options.qubits, options.batches):
        print(*case, file=sys.stderr)
        results[case] = compare(*case)
    engines = [name for name in ENGINES if any(name in timings for timings in results.values())]
    table = Table(
        "Family",
        "Qubits",
        "Batch",
        *engines,
        "Fastest peer / ours",
        "Peak MB: ours, that peer",
        title="Milliseconds a step",
        box=box.MARKDOWN,
    )
    for case, timings in results.items():
        fastest, ratio = lead(timings)
        steps = [f"{timings[e].step * 1e3:.4g}" if e in timings else "" for e in engines]
        peaks = [f"{timings[e].peak_bytes / 1e6:.0f}" for e in ("ours", fastest) if e]
        table.add_row(*map(str, case), *steps, f"{ratio:.1f}" if fastest else "", ", ".join(peaks))
    console.print(table)

    table, missed = Table("Target", "Measured", "Wanted", "Met", box=box.MARKDOWN), False
    for name, value, least, most in targets(results):
        is_met = value >= least if most is None else value <= most
        wanted = f"≥ {least}" if most is None else f"≤ {most}"
        table.add_row(name, f"{value:.4g}", wanted, "yes" if is_met else "NO")
        missed |= not is_met
    console.print(table)
    sys.exit(missed)


if __name__ == "__main__":
    main()
