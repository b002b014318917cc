"""What a quantum layer computes, whichever framework it was written in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from torch import Tensor

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET, require_memory
from qmetric_lightning.simulator import compile_expectations, compile_probabilities

Outputs = Callable[[Tensor | None, Tensor | None], Tensor]
"""Maps inputs `(rows, inputs)` and flat weights to a value for each row."""


@dataclass(frozen=True)
class Outcomes:
    """A layer whose outputs are the probabilities of measurement outcomes.

    Args:
        qubits: The measured qubits. Bit `i` of an outcome is the value of `qubits[i]`.
        columns: For each outcome, the flat output column that it adds to. By default its own.
        shape: The shape of one sample's output. By default one column per outcome.
    """

    qubits: Sequence[int]
    columns: Sequence[int] | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class CallConvention:
    """How a module hands over its circuit's outputs.

    Args:
        shape: That of one sample's output. By default, or if the sizes differ, the readout's own.
        stacked: Whether the first dimension of `shape` comes before those of the batch.
        dtype: A fixed one, or that of the inputs or of the weights.
        sparse: Whether the outputs are a sparse tensor.
        input_gradients: Whether the layers before get a gradient.
    """

    shape: tuple[int, ...] | None = None
    stacked: bool = False
    dtype: torch.dtype | Literal["inputs", "weights"] = "weights"
    sparse: bool = False
    input_gradients: bool = True


@dataclass(frozen=True)
class LayerCircuit:
    """A layer's circuit, the meaning of its parameters, and what is read from its final state."""

    circuit: QuantumCircuit
    input_params: Sequence[Parameter]
    weight_params: Sequence[Parameter]
    readout: Sequence[SparsePauliOp] | Outcomes

    def compile_outputs(
        self, memory_budget: int = DEFAULT_MEMORY_BUDGET, method: str | None = None
    ) -> Outputs:
        """The exact outputs, `(rows, *shape)`, of inputs `(rows, inputs)` and flat weights."""
        circuit = self.circuit, self.input_params, self.weight_params
        if not isinstance(self.readout, Outcomes):
            return compile_expectations(
                *circuit, observables=self.readout, memory_budget=memory_budget, method=method
            )
        probabilities = compile_probabilities(
            *circuit, qubits=self.readout.qubits, memory_budget=memory_budget, method=method
        )
        interpret = Interpreter(self.readout, memory_budget)
        return lambda inputs, weights: interpret(probabilities(inputs, weights))


def outputs_of_any_shape(outputs: Outputs, width: int, inputs: Tensor, weights: Tensor) -> Tensor:
    """`(..., *shape)` for inputs `(..., width)`, in the weights' precision."""
    if inputs.ndim == 0 or inputs.shape[-1] != width:
        raise ValueError(
            f"The quantum layer takes {width} inputs in the last dimension, "
            f"but received shape {tuple(inputs.shape)}."
        )
    if inputs.dtype != weights.dtype:
        inputs = inputs.to(torch.promote_types(weights.dtype, torch.float32))
    if inputs.ndim == 2:
        result = outputs(inputs, weights)
    else:
        leading = inputs.shape[:-1]
        result = outputs(inputs.reshape(prod(leading), width), weights)
        result = result.reshape(*leading, *result.shape[1:])
    # Half precision is simulated in single.
    return result if result.dtype == weights.dtype else result.to(weights.dtype)


class Interpreter:
    """Turns outcomes' probabilities `(..., outcomes)` into a layer's outputs `(..., *shape)`."""

    def __init__(self, outcomes: Outcomes, memory_budget: int) -> None:
        own_columns = torch.arange(2 ** len(outcomes.qubits))
        columns = own_columns if outcomes.columns is None else torch.tensor(list(outcomes.columns))
        self.shape = outcomes.shape or (int(columns.max()) + 1,)
        self.width = prod(self.shape)
        require_memory(8 * self.width, memory_budget, f"An output of shape {self.shape}")
        if len(columns) != len(own_columns) or columns.min() < 0 or columns.max() >= self.width:
            raise UnsupportedCircuitError(
                f"Each of the {len(own_columns)} outcomes needs a column within the output shape "
                f"{self.shape}, but {len(columns)} columns from {int(columns.min())} to "
                f"{int(columns.max())} were given."
            )
        is_identity = self.width == len(columns) and torch.equal(columns, own_columns)
        self.columns = None if is_identity else columns

    def __call__(self, outputs: Tensor) -> Tensor:
        if self.columns is not None:
            totals = outputs.new_zeros(*outputs.shape[:-1], self.width)
            outputs = totals.index_add(-1, self.columns.to(outputs.device), outputs)
        return outputs.unflatten(-1, self.shape)
