"""Times a noisy training step against TensorCircuit: `python -m benchmarks.noise`.

The peer is `DMCircuit` under JAX's `jit` and `vmap`, and its gradients must equal ours. By default
only the cases that it compiles quickly are run; `--full` runs every family on 4 to 10 qubits.
The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import sys
from itertools import product
from statistics import median
from time import perf_counter
from typing import Any

import jax
import numpy as np
import tensorcircuit as tc
from qiskit.quantum_info import SuperOp
from qiskit_aer.noise import NoiseModel, depolarizing_error, thermal_relaxation_error
from qiskit_machine_learning.connectors import TorchConnector

from benchmarks.engines import Step, _torch_step
from benchmarks.families import FAMILIES, Workload
from qmetric_lightning import accelerate

BATCH, TIMED_SECONDS = 32, 0.3
# Beyond these the peer takes minutes to compile, or more memory than a laptop has.
LONGEST_SECONDS, LARGEST_BYTES = 300, 12 * 2**30
_RELAXATION = thermal_relaxation_error(100, 80, 0.3)
ERRORS = {
    "depolarizing": {1: depolarizing_error(0.001, 1), 2: depolarizing_error(0.01, 2)},
    "relaxation": {1: thermal_relaxation_error(100, 80, 0.04), 2: _RELAXATION.expand(_RELAXATION)},
}
QUICK = [
    *(("su2_circular", "depolarizing", qubits) for qubits in (4, 8, 10)),
    *((family, "relaxation", 4) for family in FAMILIES),
    ("controlled_rotations", "relaxation", 10),  # shallow, which suits the peer
]


def ours(work: Workload, noise: str) -> Step:
    names = {op.name: len(op.qubits) for op in work.ops}
    model = NoiseModel(basis_gates=list(names))
    for name, width in names.items():
        model.add_all_qubit_quantum_error(ERRORS[noise][width], name)
    layer = accelerate(TorchConnector(work.network(as_written=True), work.weights), noise=model)
    return _torch_step(work, layer, layer.weight)


def tensorcircuit(work: Workload, noise: str) -> Step:
    backend = tc.set_backend("jax")
    tc.set_dtype("complex64")
    channels = {n: SuperOp(error).data.astype(np.complex64) for n, error in ERRORS[noise].items()}

    def outputs(inputs: Any, weights: Any) -> Any:
        circuit = tc.DMCircuit(work.num_qubits)
        for op in work.ops:
            angle = dict(zip(["theta"], op.angle(inputs, weights), strict=False))
            # A gate and its channel as one tensor: that runs several times as fast as two.
            gate = getattr(tc.gates, op.name.replace("cx", "cnot"))(**angle).tensor
            gate = gate.reshape(2 ** len(op.qubits), -1)
            channel = channels[len(op.qubits)] @ jax.numpy.kron(gate, gate.conj())
            circuit.apply_superoperator(channel, *op.qubits)
        values = [circuit.expectation_ps(z=list(z), reuse=False) for z in work.outputs]
        return backend.real(backend.stack(values))

    def loss(weights: Any, inputs: Any) -> Any:
        return ((jax.vmap(outputs, (0, None))(inputs, weights) - work.targets) ** 2).mean()

    gradient = jax.jit(jax.grad(loss, (0, 1) if work.input_gradients else (0,)))
    arguments = jax.numpy.asarray(work.weights), jax.numpy.asarray(work.inputs)
    compiled = gradient.lower(*arguments).compile()
    if compiled.memory_analysis().temp_size_in_bytes > LARGEST_BYTES:
        raise MemoryError
    return lambda: jax.block_until_ready(compiled(*arguments))


def _time_here(engine: Any, family: str, noise: str, qubits: int) -> tuple[float, np.ndarray]:
    step = engine(FAMILIES[family](qubits, BATCH), noise)
    gradients = np.concatenate([np.ravel(np.asarray(part)) for part in step()])
    seconds: list[float] = []
    while sum(seconds) < TIMED_SECONDS:
        start = perf_counter()
        step()
        seconds.append(perf_counter() - start)
    return median(seconds), gradients


def measure(*case: Any) -> tuple[float, np.ndarray] | None:
    """In a process of its own, so that thread pools do not mix. None if out of time or memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.engines"])
    with context.Pool(1) as pool:
        try:
            return pool.apply_async(_time_here, case).get(LONGEST_SECONDS)
        except (multiprocessing.TimeoutError, MemoryError):
            return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="takes about an hour")
    parser.add_argument("--case", nargs=3, action="append", metavar=("FAMILY", "NOISE", "QUBITS"))
    options = parser.parse_args()
    cases = options.case or (product(FAMILIES, ERRORS, (4, 6, 8, 10)) if options.full else QUICK)

    print("| Family | Noise | Qubits | Ours, ms | TensorCircuit, ms | Ratio | Wanted | Met |")
    print("| --- " * 8 + "|")
    missed = False
    for family, noise, qubits in cases:
        mine, peer = (
            measure(engine, family, noise, int(qubits)) for engine in (ours, tensorcircuit)
        )
        wanted = 5 if (family, noise) == ("su2_circular", "depolarizing") else 2
        cells = ["did not finish", "", f"≥ {wanted}", ""]
        if peer:
            if np.abs(peer[1] - mine[1]).max() > 1e-6 + 5e-3 * np.abs(mine[1]).max():
                sys.exit(f"The gradients differ on {family}, {noise}, {qubits} qubits.")
            ratio = peer[0] / mine[0]
            missed |= ratio < wanted
            cells = [
                f"{peer[0] * 1e3:.3g}",
                f"{ratio:.1f}",
                cells[2],
                "NO" if ratio < wanted else "yes",
            ]
        print(
            "|",
            " | ".join([family, noise, str(qubits), f"{mine[0] * 1e3:.3g}", *cells]),
            "|",
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
