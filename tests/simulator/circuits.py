"""Random circuits, and Qiskit's own results for them."""

import numpy as np
import torch
from qiskit.circuit import Gate, ParameterVector, QuantumCircuit
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import SparsePauliOp, Statevector, random_unitary

from qmetric_lightning.simulator import compile_states

STANDARD_GATES = {
    name: gate for name, gate in get_standard_gate_name_mapping().items() if isinstance(gate, Gate)
}
COMMON_GATES = ["rx", "ry", "rz", "p", "h", "x", "cx", "cx", "cz", "swap", "crx", "rzz"]


def random_circuit(seed, num_qubits, length):
    """A circuit of standard gates whose angles mix constants, 2 inputs and 3 weights."""
    rng = np.random.default_rng(seed)
    x, w = ParameterVector("x", 2), ParameterVector("w", 3)
    angles = [*x, *w, *w, 0.7, 2 * w[0] - 1, w[1] * w[2], x[0] * w[1] + w[2], (x[0] * x[1]).sin()]
    names = [list(STANDARD_GATES), COMMON_GATES, ["ry", "cx", "h", "cz"]][seed % 3]
    names = [name for name in names if STANDARD_GATES[name].num_qubits <= num_qubits]
    circuit = QuantumCircuit(num_qubits)
    for name in rng.choice(names, length):
        template = STANDARD_GATES[name]
        gate = template.base_class(*(angles[rng.integers(len(angles))] for _ in template.params))
        qubits = rng.permutation(num_qubits)[: gate.num_qubits].tolist()
        circuit.append(gate, qubits)
    return circuit, list(x), list(w)


def random_observables(seed, num_qubits):
    rng = np.random.default_rng(seed)
    return [
        SparsePauliOp(
            ["".join(rng.choice(list(letters), num_qubits)) for _ in range(3)], rng.normal(size=3)
        )
        for letters in [["IIIZ"], ["IZ", "IIXYZ"], ["IIIIIIXYZ", "IIIIIZ", "XY"]][seed // 3 % 3]
    ]


def random_values(seed, rows, inputs, weights):
    rng = np.random.default_rng(seed)
    return (
        torch.tensor(rng.uniform(0.1, 0.9, (rows, len(inputs)))),
        torch.tensor(rng.uniform(0.1, 3, len(weights))),
    )


def qiskit_states(circuit, inputs, weights, x, w):
    return [
        Statevector(
            circuit.assign_parameters(
                dict(zip([*inputs, *weights], [*row, *w.tolist()], strict=True)), strict=False
            )
        )
        for row in x.tolist()
    ]


def assert_states_match(circuit, inputs, weights, rows=3, atol=1e-10):
    x, w = random_values(0, rows, inputs, weights)
    expected = [state.data for state in qiskit_states(circuit, inputs, weights, x, w)]
    np.testing.assert_allclose(compile_states(circuit, inputs, weights)(x, w), expected, atol=atol)


def entangled(num_qubits):
    circuit = QuantumCircuit(num_qubits)
    circuit.unitary(random_unitary(2**num_qubits, seed=1), range(num_qubits))
    return circuit
