"""Times an engine on a case in a process of its own, so that thread pools and memory do not mix."""

import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from statistics import median
from threading import Event, Thread
from time import perf_counter
from timeit import timeit
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import pooch
import psutil
import torch

from benchmarks.engines import ENGINES, Step
from benchmarks.families import FAMILIES, Workload
from qmetric_lightning.simulator import compile_expectations

TIMED_SECONDS = 0.3
LONGEST_SECONDS = 400
LARGEST_BYTES = 12 * 2**30
_COMPILED = pooch.os_cache("qmetric-lightning") / "benchmark-jax"


class Case(NamedTuple):
    family: str
    qubits: int
    batch: int
    variant: str = ""
    reps: int | None = None

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.family, self.variant, f"{self.qubits} × {self.batch}")))

    def workload(self) -> Workload:
        depth = {} if self.reps is None else {"reps": self.reps}
        work = FAMILIES[self.family](self.qubits, self.batch, **depth)
        return replace(work, variant=self.variant)


class Timing(NamedTuple):
    first: float
    """Seconds to build the model and take one step, compiling included."""
    step: float
    peak_bytes: int
    gradients: np.ndarray


def median_seconds(step: Step) -> float:
    seconds: list[float] = []
    while sum(seconds) < TIMED_SECONDS or (len(seconds) < 3 and sum(seconds) < 3):
        start = perf_counter()
        step()
        seconds.append(perf_counter() - start)
    return median(seconds)


def _time_here(engine: str, case: Case) -> Timing:
    work, process, done = case.workload(), psutil.Process(), Event()
    sizes = [process.memory_info().rss]

    def watch_memory() -> None:
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)
            if sizes[-1] > LARGEST_BYTES:
                process.kill()

    Thread(target=watch_memory, daemon=True).start()
    if case.qubits > 3:  # there compiling is part of a target
        jax.config.update("jax_compilation_cache_dir", str(_COMPILED))
    start = perf_counter()
    step = ENGINES[engine](work)
    gradients = np.concatenate([np.ravel(np.asarray(part)) for part in step()])
    first = perf_counter() - start
    sizes.append(process.memory_info().rss)
    done.set()
    return Timing(first, median_seconds(step), max(sizes) - sizes[0], gradients)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """None if it runs out of time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.timing"])
    with context.Pool(1) as pool:
        try:
            return pool.apply_async(function, arguments).get(LONGEST_SECONDS)
        except multiprocessing.TimeoutError:
            return None


@cache
def measure(engine: str, case: Case) -> Timing | None:
    """None if the engine ran out of time or memory."""
    timing = in_own_process(_time_here, engine, case)
    found = f"{timing.step * 1e3:.4g} ms, after {timing.first:.1f} s" if timing else "gave up"
    print(f"{case}: {engine}: {found}", file=sys.stderr)
    return timing


def _time_python(case: Case) -> tuple[float, float]:
    work = case.workload()
    network, inputs = work.network(), torch.tensor(work.inputs)
    weights, by_output = torch.tensor(work.weights, requires_grad=True), torch.tensor(work.targets)
    circuit = network.circuit, network.input_params, network.weight_params
    program = compile_expectations(*circuit, observables=network.observables)

    class Empty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, *_: torch.empty_like(by_output))
        backward = staticmethod(lambda ctx, _: (None, torch.empty_like(weights)))

    def seconds(function: Callable[..., torch.Tensor]) -> float:
        def step() -> None:
            weights.grad = None
            function(inputs, weights).backward(by_output)

        return timeit(step, number=50) / 50

    with patch("qmetric_lightning.simulator.compiled.passes.compile_driver", lambda _: lambda _: 0):
        rounds = [(seconds(program), seconds(Empty.apply)) for _ in range(200)]
    return min(ours for ours, _ in rounds), min(empty for _, empty in rounds)


def measure_python(case: Case) -> tuple[float, float]:
    """Seconds of a program's step with its machine code left out, and of an empty Function's."""
    return in_own_process(_time_python, case)
