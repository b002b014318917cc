"""The noise that a quantum layer runs under, whichever framework it was written in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutputNoise:
    """How a layer's real outputs differ from its circuit's exact ones.

    Args:
        precision: The standard deviation of an estimated expectation value.
        shots: The samples behind each estimated distribution.
        device: Why the outputs may be biased: a noise model, hardware or an unknown primitive.
    """

    precision: float = 0.0
    shots: int | None = None
    device: str | None = None
