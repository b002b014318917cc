"""What an inquiry has to work on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from qmetric_lightning.inquiry.rows import Rows, field_key, input_key
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.layers.description import (
    LayerCircuit,
    Outcomes,
    Outputs,
    outputs_of_any_shape,
)
from qmetric_lightning.quantities.shared_work import SharedWork
from qmetric_lightning.quantities.snapshot import simulation_work
from qmetric_lightning.simulator import logical_qubits
from qmetric_lightning.task import Task

T = TypeVar("T")
DIAGONALISED_QUBITS, _MOST_OBSERVABLES = 8, 64
# With fewer, the samples are a poor picture of their distribution.
_DRAWS_OF_EACH = 10


@dataclass(frozen=True)
class Circuit:
    """A quantum layer's circuit, with its weights in double precision."""

    described: LayerCircuit
    start: Tensor
    final: Tensor
    trains: bool = True
    shared: SharedWork = field(default_factory=SharedWork)
    parameters: Sequence[Tensor] = ()
    """The model's own tensors, if the weights are their values in this order."""

    def once(self, make: Callable[[LayerCircuit], T]) -> T:
        """`make(self.described)`, worked out once for all layers that have this very circuit."""
        described = self.described  # kept with the result, so that its id is not used again
        return self.shared.once((make, id(described)), lambda: (make(described), described))[0]

    @cached_property
    def program(self) -> Outputs:
        return self.once(LayerCircuit.compile_outputs)

    @cached_property
    def row_work(self) -> int:
        return self.once(_row_work)

    @cached_property
    def qubits(self) -> int:
        return len(logical_qubits(self.described.circuit))

    def random_weights(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return math.tau * torch.rand(len(self.start), generator=generator).double()

    def outputs(self, inputs: Tensor | None, weights: Tensor) -> Tensor:
        """(..., *shape) for inputs (..., inputs), as the layer gives them."""
        width = len(self.described.input_params)
        inputs = weights.new_zeros(0) if inputs is None else inputs if width else inputs[..., :0]
        return outputs_of_any_shape(self.program, width, inputs, weights)

    def run(self, inputs: Tensor, seed: int | None) -> Tensor:
        """(rows, outputs) at the final weights, or at the random ones of `seed`."""
        weights = self.final if seed is None else self.random_weights(seed)
        rows = inputs.reshape(len(inputs), -1, len(self.described.input_params) or 1)
        return self.outputs(rows, weights).reshape(len(inputs), -1)


def _row_work(described: LayerCircuit) -> int:
    return simulation_work(described.circuit)


@dataclass
class Subject:
    """A model at the end of its run."""

    training: Rows
    scored: Rows
    """The rows of the verdict: those of validation, if there are any."""
    task: Task | None
    """None for a loss without targets."""
    step: TracedStep | None
    circuits: dict[str, Circuit] = field(default_factory=dict)
    """By layer, in the order in which they run."""
    is_validated: bool = False
    """Whether `scored` is of a validation at the final weights."""
    is_noisy: bool = False
    """Whether a circuit ran under a device's noise, in a run without targets."""

    @property
    def can_be_ideal(self) -> bool:
        """Without targets, whether some circuit is sure to give the outputs that the loss wants."""
        return self.is_eigenproblem or self.wanted_distribution is not None

    @property
    def wanted_distribution(self) -> Tensor | None:
        """What the loss holds that of one circuit with no inputs against: fixed, or as samples."""
        if self.step is None or len(self.step.layers) != 1 or not self._has_one_state:
            return None
        (layer,), (circuit,) = self.step.layers, self.circuits.values()
        outcomes = layer.shape[-1] if isinstance(circuit.described.readout, Outcomes) else 0
        for node in self.step.loss_nodes if outcomes else ():
            if node in self.step.fields:
                drawn = self.training.columns[field_key(self.step.fields[node])]
                is_index = drawn.dtype == torch.long and drawn.shape[1:].numel() == 1
                is_index = is_index and bool(0 <= drawn.min() < drawn.max() < outcomes)
                if is_index and len(drawn) >= _DRAWS_OF_EACH * len(drawn.unique()):
                    return drawn.flatten().bincount(minlength=outcomes).double() / len(drawn)
            elif node.tensor is not None and not (node.is_parameter or node.tensor.is_complex()):
                held = node.tensor.detach().cpu().double().flatten()
                if len(held) == outcomes and held.min() >= 0 and abs(held.sum() - 1) < 1e-3:
                    return held
        return None

    @property
    def is_eigenproblem(self) -> bool:
        """Whether one small state is all that is measured: the inputs never change."""
        circuit = next(iter(self.circuits.values()))
        readout = circuit.described.readout
        if isinstance(readout, Outcomes) or len(readout) > _MOST_OBSERVABLES:
            return False
        is_small = circuit.described.circuit.num_qubits == circuit.qubits <= DIAGONALISED_QUBITS
        return is_small and self._has_one_state

    @property
    def _has_one_state(self) -> bool:
        name, *others = self.circuits
        inputs = self.scored.columns.get(input_key(name), self.scored.inputs)
        return not (others or inputs.flatten(0, -2).diff(dim=0).any())
