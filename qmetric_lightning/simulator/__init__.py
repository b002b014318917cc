"""Compiles a Qiskit circuit into a batched, differentiable torch program.

The path: `instructions` opens nested gates, `gates` lowers them to a few kinds, `light_cone` drops
those that cannot reach the readout, `schedule` groups the rest into stages (`blocks`, `phases`,
`permutations`), and `stage_executor` runs the stages forward and, for gradients, backward.
Small expectation values on a CPU take a shorter way: `rotations`, and the compiled `kernel`.
"""

from qmetric_lightning.simulator.circuit.instructions import (
    flatten,
    logical_qubits,
    measured_qubits,
)
from qmetric_lightning.simulator.program import (
    Program,
    compile_angles,
    compile_expectations,
    compile_probabilities,
    compile_states,
)

__all__ = [
    "Program",
    "compile_angles",
    "compile_expectations",
    "compile_probabilities",
    "compile_states",
    "flatten",
    "logical_qubits",
    "measured_qubits",
]
