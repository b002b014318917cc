"""Times a noisy training step against TensorCircuit: `python -m benchmarks.noise`.

The peer is `DMCircuit` under JAX's `jit` and `vmap`, with the faster of two contractors, and its
gradients must equal ours. By default only some cases are run; `--full` runs every family on 4 to 10
qubits. Set JAX_COMPILATION_CACHE_DIR to spare later runs the compiling.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
from itertools import product
from typing import Any

import jax
import numpy as np
import opt_einsum
import tensorcircuit as tc
from qiskit.quantum_info import SuperOp
from qiskit_aer.noise import NoiseModel, depolarizing_error, thermal_relaxation_error
from qiskit_machine_learning.connectors import TorchConnector

from benchmarks.engines import Step, _torch_step
from benchmarks.families import FAMILIES, Workload
from benchmarks.timing import LARGEST_BYTES, in_own_process, median_seconds
from qmetric_lightning import accelerate

BATCH = 32
_RELAXATION = thermal_relaxation_error(100, 80, 0.3)
ERRORS = {
    "depolarizing": {1: depolarizing_error(0.001, 1), 2: depolarizing_error(0.01, 2)},
    "relaxation": {1: thermal_relaxation_error(100, 80, 0.04), 2: _RELAXATION.expand(_RELAXATION)},
}
CONTRACTORS: dict[str, dict[str, Any]] = {
    "greedy": {"method": "greedy"},  # its default
    "random greedy": {  # on the wide cases it needs several times fewer operations
        "method": "custom_stateful",
        "optimizer": opt_einsum.RandomGreedy,
        "opt_conf": {"max_repeats": 64},
    },
}
QUICK = [
    *(("su2_circular", "depolarizing", qubits) for qubits in (4, 8, 10)),
    *((family, "relaxation", 4) for family in FAMILIES),
    ("controlled_rotations", "relaxation", 10),  # shallow, which suits the peer
]


def ours(work: Workload, noise: str) -> dict[str, Step]:
    names = {op.name: len(op.qubits) for op in work.ops}
    model = NoiseModel(basis_gates=list(names))
    for name, width in names.items():
        model.add_all_qubit_quantum_error(ERRORS[noise][width], name)
    layer = accelerate(TorchConnector(work.network(as_written=True), work.weights), noise=model)
    return {"ours": _torch_step(work, layer, layer.weight)}


def tensorcircuit(work: Workload, noise: str) -> dict[str, Step]:
    """A step for each contractor, unless it needs twice the operations of the other."""
    backend = tc.set_backend("jax")
    tc.set_dtype("complex64")
    channels = {n: SuperOp(error).data.astype(np.complex64) for n, error in ERRORS[noise].items()}

    def outputs(inputs: Any, weights: Any) -> Any:
        circuit, qubits = tc.DMCircuit(work.num_qubits), range(work.num_qubits)
        for op in work.ops:
            angle = dict(zip(["theta"], op.angle(inputs, weights), strict=False))
            # A gate and its channel as one tensor: that runs several times as fast as two.
            gate = getattr(tc.gates, op.name.replace("cx", "cnot"))(**angle).tensor
            gate = gate.reshape(2 ** len(op.qubits), -1)
            channel = channels[len(op.qubits)] @ jax.numpy.kron(gate, gate.conj())
            circuit.apply_superoperator(channel, *op.qubits)
        # With I spelt out: it would trace those qubits in any order, and so miss JAX's cache.
        strings = [
            [(tc.gates.z() if q in z else tc.gates.i(), [q]) for q in qubits] for z in work.outputs
        ]
        values = [circuit.expectation(*string, reuse=False) for string in strings]
        return backend.real(backend.stack(values))

    def loss(weights: Any, inputs: Any) -> Any:
        return ((jax.vmap(outputs, (0, None))(inputs, weights) - work.targets) ** 2).mean()

    arguments, lowered = (jax.numpy.asarray(work.weights), jax.numpy.asarray(work.inputs)), {}
    for name, options in CONTRACTORS.items():
        tc.set_contractor(**options, preprocessing=True)
        gradient = jax.jit(jax.grad(loss, (0, 1) if work.input_gradients else (0,)))
        lowered[name] = gradient.lower(*arguments)
    flops = {name: each.cost_analysis()["flops"] for name, each in lowered.items()}
    compiled = {
        n: each.compile() for n, each in lowered.items() if flops[n] < 2 * min(flops.values())
    }
    return {
        name: lambda each=each: jax.block_until_ready(each(*arguments))
        for name, each in compiled.items()
        if each.memory_analysis().temp_size_in_bytes <= LARGEST_BYTES
    }


def _time_here(engine: Any, family: str, noise: str, qubits: int) -> dict[str, Any]:
    """Each step's seconds and gradients."""
    found = {}
    for name, step in engine(FAMILIES[family](qubits, BATCH), noise).items():
        gradients = np.concatenate([np.ravel(np.asarray(part)) for part in step()])
        found[name] = median_seconds(step), gradients
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="compiles for about 20 minutes")
    parser.add_argument("--case", nargs=3, action="append", metavar=("FAMILY", "NOISE", "QUBITS"))
    options = parser.parse_args()
    os.environ["PYTHONHASHSEED"] = "0"  # for each case's process: the peer's search depends on it
    cases = options.case or (product(FAMILIES, ERRORS, (4, 6, 8, 10)) if options.full else QUICK)

    head = "Family", "Noise", "Qubits", "Ours, ms", "TensorCircuit, ms", "Its contractor", "Ratio"
    print("|", " | ".join(head), "| Wanted | Met |")
    print("| --- " * 9 + "|")
    missed = False
    for family, noise, qubits in cases:
        case = family, noise, int(qubits)
        seconds, gradients = in_own_process(_time_here, ours, *case)["ours"]
        peers = {}
        for name, found in (in_own_process(_time_here, tensorcircuit, *case) or {}).items():
            if not np.abs(found[1] - gradients).max() <= 1e-6 + 5e-3 * np.abs(gradients).max():
                sys.exit(f"The gradients differ on {family}, {noise}, {qubits} qubits.")
            peers[name] = found[0]
        wanted = 5 if (family, noise) == ("su2_circular", "depolarizing") else 2
        cells, is_met = ["did not finish", "", ""], False  # which leaves our gradients unchecked
        if best := min(peers, key=peers.__getitem__, default=None):
            ratio = peers[best] / seconds
            cells, is_met = [f"{peers[best] * 1e3:.4g}", best, f"{ratio:.1f}"], ratio >= wanted
        missed |= not is_met
        row = *map(str, case), f"{seconds * 1e3:.3g}", *cells, f"≥ {wanted}"
        print("|", " | ".join(row), "| yes |" if is_met else "| NO |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
