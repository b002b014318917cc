"""Expressibility against ansatz-search, and the plateau scan against lightning.qubit.

Run `python -m benchmarks.ansatz`, with the benchmark extra installed. Each side starts from the
circuit, gets the same random parameters, and must reach the same result.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import matmul
from typing import Any

import numpy as np
from qiskit.circuit.library import efficient_su2

from qmetric_lightning import expressibility_kl, plateau_scan
from qmetric_lightning.report.tables import Cell, Table, print_table

REPS = 3
PAIRS = 5000
DRAWS = 200
TARGET_RATIO = 5
# Single precision moves a few of the 5,000 fidelities across the edge of a bin.
KL_TOLERANCE = 2e-4
REPEAT_SECONDS = 1.0


def our_expressibility(qubits: int) -> float:
    return expressibility_kl(efficient_su2(qubits, reps=REPS), pairs=PAIRS).value


def ansatz_search_expressibility(qubits: int) -> float:
    """On its fastest backend, NumPy."""
    from ansatz_search import AnsatzSpec
    from ansatz_search.backends.numpy import NumpyCompiler
    from ansatz_search.metrics import Expressibility

    circuit = efficient_su2(qubits, reps=REPS)
    program = NumpyCompiler().compile(AnsatzSpec.from_qiskit(circuit))
    turns = np.random.default_rng(0).random((2 * PAIRS, circuit.num_parameters), dtype=np.float32)
    start = np.eye(1, 2**qubits, dtype=complex)
    return Expressibility(qubits).value_from_samples(program, math.tau * turns, start)


def our_scan(widths: range) -> list[float]:
    build = partial(efficient_su2, reps=REPS)
    return plateau_scan(build, widths, draws=DRAWS, progress=False).variances


def lightning_scan(widths: range) -> list[float]:
    """Adjoint derivatives straight from the device, which is faster than through a QNode."""
    import pennylane as qml

    def gates(angles: np.ndarray) -> Iterator[Any]:
        for depth, (ys, zs) in enumerate(angles.tolist()):
            for wire in reversed(range(len(ys) - 1)) if depth else ():
                yield qml.CNOT([wire, wire + 1])
            yield from (qml.RY(angle, wire) for wire, angle in enumerate(ys))
            yield from (qml.RZ(angle, wire) for wire, angle in enumerate(zs))

    variances = []
    for n in widths:
        device = qml.device("lightning.qubit", wires=n, c_dtype=np.complex64)
        cost = [qml.expval(reduce(matmul, map(qml.Z, range(n))))]
        draws = np.random.default_rng([0, n]).uniform(0, math.tau, (DRAWS, REPS + 1, 2, n))
        gradients = device.compute_derivatives(
            [qml.tape.QuantumScript(list(gates(angles)), cost) for angles in draws],
            qml.devices.ExecutionConfig(gradient_method="adjoint"),
        )
        variances.append(float(np.var(gradients, axis=0, ddof=1).mean()))
    return variances


def fastest(work: Callable[[], Any]) -> tuple[float, Any]:
    """The least time of the runs that fit in `REPEAT_SECONDS`, at least one, and the result."""
    times: list[float] = []
    while sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def race(name: str, ours: Callable, peer: Callable, size: Any, **tolerance: float) -> list[Cell]:
    (our_time, our_result), (peer_time, peer_result) = (
        fastest(partial(side, size)) for side in (ours, peer)
    )
    np.testing.assert_allclose(our_result, peer_result, err_msg=name, **tolerance)
    ratio = peer_time / our_time
    return [name, our_time, peer_time, ratio, "met" if ratio >= TARGET_RATIO else "missed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["expressibility", "scan"])
    only, rows = parser.parse_args().only, []
    if only != "scan":
        sides = our_expressibility, ansatz_search_expressibility
        for side in sides:
            side(2)  # imports are not timed
        for n in (4, 8, 10):
            name = f"Expressibility, {n} qubits (ansatz-search)"
            rows.append(race(name, *sides, n, atol=KL_TOLERANCE))
    if only != "expressibility":
        for scan in (our_scan, lightning_scan):
            scan(range(2, 4))
        name = "Scan, 2 to 14 qubits (lightning.qubit)"
        rows.append(race(name, our_scan, lightning_scan, range(2, 15), rtol=1e-3))
    columns = ["Work (peer)", "Ours, s", "Peer, s", "Ratio", f"{TARGET_RATIO}×"]
    print_table(Table(f"efficient_su2 with {REPS} repetitions", columns, rows))


if __name__ == "__main__":
    main()
