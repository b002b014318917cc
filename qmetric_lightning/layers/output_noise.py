"""The noise that a quantum layer runs under, whichever framework it was written in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from qiskit import QuantumCircuit
from qiskit.providers import BackendV2
from torch import Tensor

if TYPE_CHECKING:
    from qiskit_aer.noise import NoiseModel

PARAMETER_SHIFT_GAIN = 1 / math.sqrt(2)
"""A derivative is half the difference of two runs."""


class CircuitPair(NamedTuple):
    """A bound circuit as it is meant, and as it runs, with `kraus` instructions for channels."""

    ideal: QuantumCircuit
    noisy: QuantumCircuit


Channels: TypeAlias = Callable[[Tensor, Tensor], CircuitPair]
"""Noise that is part of the circuit: gives the pair for one row of inputs and the flat weights."""


@dataclass(frozen=True)
class OutputNoise:
    """How a layer's real outputs and gradients differ from its circuit's exact ones.

    Args:
        precision: The standard deviation added to each output, whatever its observable.
        shots: The samples behind each output. Their noise grows with the observable.
        device: Why the outputs may be biased: a noise model, hardware or an unknown primitive.
        source: That noise, in a form that can be simulated. None if there is none, or, when
            `device` is set, if it cannot be read.
        gradient_precision: As `precision`, for the runs behind a derivative.
        gradient_shots: As `shots`, for those runs.
        gradient_gain: A derivative's standard deviation over that of one such run.
    """

    precision: float = 0.0
    shots: int | None = None
    device: str | None = None
    source: "NoiseModel | BackendV2 | Channels | None" = field(default=None, compare=False)
    gradient_precision: float = 0.0
    gradient_shots: int | None = None
    gradient_gain: float = PARAMETER_SHIFT_GAIN

    @property
    def is_sampled(self) -> bool:
        """Whether the outputs or the gradients scatter."""
        return any((self.precision, self.shots, self.gradient_precision, self.gradient_shots))
