"""Times each metric as a function and as a Metric: `python -m benchmarks.metrics`.

Every result is checked against the other way of computing it. The exit status is 1 if a target
is missed.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from time import perf_counter
from typing import Any

import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torchmetrics import Metric

from qmetric_lightning import functional, inspect_circuit, metrics
from qmetric_lightning.quantities.noise.noisy_fidelity import measure_qcf
from qmetric_lightning.quantities.random_states import measure_qce, random_parameters
from qmetric_lightning.simulator import compile_states

BATCH_SIZE = 32
USUAL_SAMPLES = 256
QCE_DRAWS = 2000
QCE_SPEEDUP_TARGET = 100
WIDE_SECONDS_TARGET = 1.0


@dataclass(frozen=True)
class Workload:
    """One metric on one input."""

    key: str
    size: str
    function: Callable[[], Any]
    build: Callable[[], Metric] | None = None
    updates: list[tuple[Any, ...]] | None = None

    def accumulate(self) -> Tensor:
        assert self.build
        assert self.updates
        metric = self.build()
        for arguments in self.updates:
            metric.update(*arguments)
        return metric.compute()


def best_time(call: Callable[[], Any], seconds: float = 0.1) -> tuple[float, Any]:
    """The shortest of at least two calls, or of as many as fit in `seconds`, and the result."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = perf_counter()
        result = call()
        times.append(perf_counter() - start)
    return min(times), result


def haar_states(count: int, n_qubits: int) -> Tensor:
    return torch.nn.functional.normalize(torch.randn(count, 2**n_qubits, dtype=torch.complex64))


def batched(key: str, size: str, build: Callable, *data: Tensor, **settings: Any) -> Workload:
    """The function on all of `data`, and the Metric on its batches."""
    function = partial(getattr(functional, key), *data, **settings)
    batches = list(zip(*(tensor.split(BATCH_SIZE) for tensor in data), strict=True))
    return Workload(key, size, function, partial(build, **settings), batches)


def feature_workloads(samples: int, n_qubits: int) -> Iterator[Workload]:
    size = f"{samples} samples, {n_qubits} qubits"
    features = haar_states(samples, n_qubits).abs().square()
    yield batched("edqfs", size, metrics.EDQFS, features)
    yield batched("fmcr", size, metrics.FMCR, features, input_dim=n_qubits)
    yield batched("qlad", size, metrics.QLAD, features)
    yield batched("qlad_across", size, metrics.QLADAcross, features)


def state_workloads(scale: int, n_qubits: int) -> Iterator[Workload]:
    samples, draws = scale * USUAL_SAMPLES, scale * QCE_DRAWS
    size, states = f"{samples} samples, {n_qubits} qubits", haar_states(samples, n_qubits)
    yield batched("eee", size, metrics.EEE, states)
    yield batched("qmi", size, metrics.QMI, states)
    drawn = haar_states(draws, n_qubits)
    yield batched("qce", f"{draws} states, {n_qubits} qubits", metrics.QCE, drawn)


def other_workloads(scale: int) -> Iterator[Workload]:
    samples, steps, epochs = scale * USUAL_SAMPLES, scale * 13, scale * 30
    size, states = f"{samples} samples, 3 qubits", haar_states(samples, 3)
    noisy = 0.9 * states[:, :, None] * states[:, None].conj() + 0.1 * torch.eye(8) / 8
    yield batched("qcf", size, metrics.QCF, states, noisy)

    feature_map = zz_feature_map(3, reps=1)
    program, inputs = compile_states(feature_map, feature_map.parameters), torch.rand(samples, 3)

    def layer(rows: Tensor) -> Tensor:
        return program(rows, None).real

    updates = [(layer, rows) for rows in inputs.split(BATCH_SIZE)]
    yield Workload("qos", size, partial(functional.qos, layer, inputs), metrics.QOS, updates)

    gradients = list(torch.randn(steps, 12))
    for key, build in (("qgn", metrics.QGN), ("bpi", metrics.BPI)):
        function = partial(mean_over_steps, getattr(functional, key), gradients)
        yield Workload(key, f"{steps} steps", function, build, [(step,) for step in gradients])

    train, val = torch.rand(2, epochs).tolist()
    yield Workload("tsi", f"{epochs} epochs", partial(functional.tsi, train, val))
    yield Workload("tei", f"{epochs} epochs", partial(functional.tei, val, 14))
    yield Workload("qlr", f"{scale * 33} gates", partial(functional.qlr, [1, 1, 2] * 11 * scale))
    yield Workload("qvc", f"{scale * 12} weights", partial(functional.qvc, scale * 12, 3, 21))
    seeds = torch.rand(2, scale * 10)
    for key in ("rqlsi", "rqtei"):
        yield Workload(key, f"{scale * 10} seeds", partial(getattr(functional, key), *seeds))


def mean_over_steps(function: Callable[[Tensor], Tensor], gradients: list[Tensor]) -> Tensor:
    return torch.stack([function(step) for step in gradients]).mean()


def time_workloads(console: Console) -> bool:
    """Print every workload's times. True if the wide spectra meet their target."""
    workloads = [
        workload
        for scale in (1, 10)
        for n_qubits in (3, 8)
        for group in (
            feature_workloads(scale * USUAL_SAMPLES, n_qubits),
            state_workloads(scale, n_qubits),
        )
        for workload in group
    ]
    workloads += [*other_workloads(1), *other_workloads(10)]
    wide = list(feature_workloads(USUAL_SAMPLES, 16))
    table = Table("Metric", "Input", "Function, ms", f"Metric in batches of {BATCH_SIZE}, ms")
    slowest_wide = 0.0
    for workload in sorted(workloads + wide, key=lambda workload: workload.key):
        seconds, value = best_time(workload.function)
        times = [seconds]
        if workload.build:
            seconds, accumulated = best_time(workload.accumulate)
            torch.testing.assert_close(accumulated, value, rtol=1e-5, atol=0)
            times.append(seconds)
        table.add_row(workload.key, workload.size, *(f"{1000 * time:.3g}" for time in times))
        if workload.key in ("edqfs", "fmcr") and workload.size == wide[0].size:
            slowest_wide = max(slowest_wide, *times)
    console.print(table)
    console.print(f"EDQFS and FMCR at 16 qubits: {slowest_wide:.2f} s (target: under 1 s)")
    return slowest_wide < WIDE_SECONDS_TARGET


def time_case_study(console: Console) -> bool:
    """Print the times of the measurements that start from a circuit. True if QCE is fast enough."""
    circuit = zz_feature_map(3, reps=1).compose(real_amplitudes(3, reps=3))
    draws = random_parameters(circuit, QCE_DRAWS, seed=0)

    start = perf_counter()
    states = [Statevector(circuit.assign_parameters(row)) for row in draws.numpy()]
    state_seconds = perf_counter() - start
    pair_sum = sum(abs(first.inner(second)) ** 2 for first, second in combinations(states, 2))
    loop_seconds = perf_counter() - start
    seconds, estimate = best_time(partial(measure_qce, circuit, draws=QCE_DRAWS, seed=0))
    torch.testing.assert_close(estimate.value, 1 - pair_sum / (QCE_DRAWS * (QCE_DRAWS - 1)))
    console.print(
        f"QCE of the case study, compiling included: {1000 * seconds:.3g} ms. A Statevector loop "
        f"takes {loop_seconds / seconds:.0f}× as long (target: {QCE_SPEEDUP_TARGET}×), and "
        f"{state_seconds / seconds:.0f}× for its {QCE_DRAWS} states alone."
    )
    for name, call in (
        ("QCF on 32 rows", partial(measure_qcf, circuit, circuit.parameters, inputs=draws[:32])),
        ("inspect_circuit", partial(inspect_circuit, circuit)),
    ):
        console.print(f"{name}: {1000 * best_time(call)[0]:.3g} ms")
    return loop_seconds / seconds >= QCE_SPEEDUP_TARGET


def main() -> int:
    torch.manual_seed(0)
    console = Console(highlight=False)
    console.print(f"torch {torch.__version__} on the CPU, {torch.get_num_threads()} threads")
    return 0 if all([time_workloads(console), time_case_study(console)]) else 1


if __name__ == "__main__":
    sys.exit(main())
