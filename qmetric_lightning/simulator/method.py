"""What a way to simulate declares, so that `simulation.METHODS` can choose among them."""

from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.differentiation import Executor


class Precision(NamedTuple):
    """Where a program runs, and in which floating-point type."""

    real: torch.dtype
    device: torch.device

    def tensor(self, array: np.ndarray) -> Tensor:
        """A real or complex constant."""
        dtype = self.real.to_complex() if np.iscomplexobj(array) else self.real
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=self.device)


class Method(Protocol):
    """A way to run one job. Any of its steps refuses by raising a `NotMeasurableError`."""

    supports: ClassVar[set[str]]
    """Kinds of measurand, `feature`s of gates, and types of device."""

    def __init__(self, job: SimulationJob, memory_budget: int) -> None:
        """Plan the job, and allocate nothing as large as a state."""

    def require_memory(self, real: torch.dtype, rows: int) -> None:
        """Refuse if a step on that many rows would exceed the budget."""

    def cost(self, rows: int) -> float:
        """Roughly the microseconds that 32 rows of such a training step take.

        If that is slow to find, add a quick `least_cost(rows)`. While another method costs less
        than that, this one is not asked.
        """

    def executor(self, precision: Precision) -> Executor:
        """Build what runs the job. This is called once for each precision and device."""
