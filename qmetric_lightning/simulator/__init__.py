"""Compiles a Qiskit circuit into a batched, differentiable torch program.

`circuit` reads the circuit into jobs, and `simulation` hands each to a method: `stages`, `kernel`
or, with noise, `noisy`.
"""

from qmetric_lightning.simulator.circuit.instructions import (
    flatten,
    is_barrier,
    is_delay,
    is_gate,
    is_measurement,
    is_reset,
    logical_qubits,
    measured_qubits,
)
from qmetric_lightning.simulator.program import (
    Program,
    compile_angles,
    compile_expectations,
    compile_paulis,
    compile_probabilities,
    compile_states,
)
from qmetric_lightning.simulator.simulation import METHODS

__all__ = [
    "METHODS",
    "Program",
    "compile_angles",
    "compile_expectations",
    "compile_paulis",
    "compile_probabilities",
    "compile_states",
    "flatten",
    "is_barrier",
    "is_delay",
    "is_gate",
    "is_measurement",
    "is_reset",
    "logical_qubits",
    "measured_qubits",
]
