"""The quantum Fisher information of a circuit, and the redundant parameters that it shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional.arguments import Values, as_real
from qmetric_lightning.functional.fisher import quantum_fisher_information
from qmetric_lightning.layers.any_circuit import example_arguments, layer_circuit
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.quantities.random_states import random_parameters
from qmetric_lightning.simulator import compile_states, logical_qubits

# Central differences need two simulations a parameter, where backward passes would need two an
# amplitude. At this step their truncation and their rounding are both near 1e-10.
_STEP = 2.0**-17
# An eigenvalue below either is 0: the solver's rounding, and the square of the differences' error.
_RELATIVE_ZERO = 1e-12
_ABSOLUTE_ZERO = 1e-16
_CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class FisherSpectrum:
    """The quantum Fisher information at one point."""

    parameters: list[str]
    """The name of each row of `matrix`."""
    matrix: Tensor
    eigenvalues: Tensor
    """Largest first. Those that are only rounding are 0."""

    @property
    def rank(self) -> int:
        """The number of independent directions in which the parameters move the state."""
        return int(self.eigenvalues.count_nonzero())

    @property
    def redundant(self) -> int:
        """How many parameters could be fixed without losing a direction."""
        return len(self.parameters) - self.rank


def fisher_spectrum(
    circuit: Any,
    values: Values | None = None,
    *,
    example: Any = (),
    parameters: Sequence[Parameter] | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> FisherSpectrum:
    """The quantum Fisher information matrix of the circuit's state, its spectrum and its rank.

    Args:
        circuit: A Qiskit circuit or network, or a PennyLane circuit.
        values: One for each of ``circuit.parameters``, in that order; for a network or PennyLane,
            the inputs and then the weights. By default uniform in [0, 2π): a random point has the
            largest rank that the circuit reaches.
        example: For PennyLane, the arguments of a call, whose shapes it needs.
        parameters: Those to differentiate by, such as the weights alone. By default all of a
            Qiskit circuit's, and the weights of any other.
        seed: Seeds the random point.
        memory_budget: In bytes.

    Raises:
        NotMeasurableError: The circuit has no free parameter, or cannot be simulated.
    """
    if isinstance(circuit, QuantumCircuit):
        order = list(circuit.parameters)
    else:
        layer = layer_circuit(circuit, *example_arguments(example))
        circuit, order = layer.circuit, [*layer.input_params, *layer.weight_params]
        parameters = (layer.weight_params or None) if parameters is None else parameters
    index = {parameter: at for at, parameter in enumerate(order)}
    varied = list(index if parameters is None else parameters)
    if not varied:
        raise NotMeasurableError("The circuit has no free parameters.")
    if len(index.keys() & set(varied)) < len(varied):
        raise ValueError("parameters must be parameters of the circuit, each listed once.")
    if values is None:
        drawn = dict(zip(circuit.parameters, random_parameters(circuit, 1, seed)[0], strict=True))
        values = [float(drawn.get(parameter, 0)) for parameter in order]
    point = as_real(values, "values")
    if point.shape != (len(index),):
        raise ValueError(
            f"values must hold one number for each of the circuit's {len(index)} parameters; "
            f"got shape {tuple(point.shape)}."
        )
    point, num_qubits = point.double(), len(logical_qubits(circuit))
    state_bytes = 16 * 2**num_qubits
    require_memory(
        len(varied) * (3 * state_bytes + 24 * len(index)),
        memory_budget,
        f"The Fisher matrix of {len(varied)} parameters on {num_qubits} qubits",
    )
    program = compile_states(circuit, list(index), memory_budget=memory_budget)
    columns = torch.tensor([index[parameter] for parameter in varied])
    steps = _STEP * torch.nn.functional.one_hot(columns, len(index)).to(point)
    derivatives = torch.cat(
        [
            (program(point + chunk) - program(point - chunk)) * (0.5 / _STEP)
            for chunk in steps.split(max(1, _CHUNK_BYTES // state_bytes))
        ]
    )
    matrix = quantum_fisher_information(program(point[None]), derivatives)
    if not matrix.isfinite().all():
        raise NotMeasurableError(
            "The state has no derivative at this point. Pass values at which all the circuit's "
            "angles are defined."
        )
    eigenvalues = torch.linalg.eigvalsh(matrix).flip(0)
    eigenvalues[eigenvalues < max(_RELATIVE_ZERO * float(eigenvalues[0]), _ABSOLUTE_ZERO)] = 0
    return FisherSpectrum([parameter.name for parameter in varied], matrix, eigenvalues)
