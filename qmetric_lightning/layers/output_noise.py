"""The noise that a quantum layer runs under, whichever framework it was written in."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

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


class Channels(Protocol):
    """Noise that is part of the circuit."""

    @property
    def readout_error(self) -> float:
        """How often each measured bit is flipped."""

    def __call__(self, inputs: Tensor, weights: Tensor, measured: bool = False) -> CircuitPair:
        """For one row and the flat weights; if `measured`, with the measurements' channels too."""


Noise: TypeAlias = "NoiseModel | BackendV2 | None"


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
        is_hardware: Whether `source` is a real device, and not itself a simulation.
        runs_as_written: Whether a noise model meets the gates with no translation into its own.
        measures: Whether measurements' errors apply. Aer's estimator reads the state itself.
        shares_shots: Whether observables that commute are read from the same shots.
        shifts_inputs: Whether a backward pass runs circuits for the inputs besides those for all
            weights, needed or not. None if it runs only those that are needed.
    """

    precision: float = 0.0
    shots: int | None = None
    device: str | None = None
    source: "NoiseModel | BackendV2 | Channels | None" = field(default=None, compare=False)
    gradient_precision: float = 0.0
    gradient_shots: int | None = None
    gradient_gain: float = PARAMETER_SHIFT_GAIN
    is_hardware: bool = field(default=False, compare=False)
    runs_as_written: bool = field(default=True, compare=False)
    measures: bool = field(default=True, compare=False)
    shares_shots: bool = field(default=False, compare=False)
    shifts_inputs: bool | None = field(default=None, compare=False)

    def __deepcopy__(self, copies: dict[int, Any]) -> "OutputNoise":
        return self

    @property
    def is_sampled(self) -> bool:
        """Whether the outputs or the gradients scatter."""
        return any((self.precision, self.shots, self.gradient_precision, self.gradient_shots))


NO_NOISE = OutputNoise()


def require_noise(noise: object) -> None:
    """Refuse a value that is no `Noise`."""
    if noise is None or isinstance(noise, BackendV2):
        return
    from qiskit_aer.noise import NoiseModel

    if not isinstance(noise, NoiseModel):
        raise ValueError(
            "noise must be a qiskit_aer.noise.NoiseModel, a Qiskit backend or None; "
            f"got {type(noise).__name__}"
        )


def describe_noise(noise: Noise) -> str:
    """A few words on `noise`, for a report's settings."""
    if noise is None:
        return "default depolarizing"
    if isinstance(noise, BackendV2):
        return f"backend {noise.name}"
    return f"noise model on {', '.join(noise.noise_instructions) or 'nothing'}"
