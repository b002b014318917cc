"""The one place where an accelerated layer of any framework compiles its circuit."""

from dataclasses import dataclass

from qmetric_lightning.layers.description import LayerCircuit, Outputs
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET


@dataclass(frozen=True)
class Engine:
    """What `accelerate` was asked for. Each accelerated layer keeps it, and is pickled with it."""

    memory_budget: int = DEFAULT_MEMORY_BUDGET
    method: str | None = None

    def compile(self, circuit: LayerCircuit) -> Outputs:
        return circuit.compile_outputs(self.memory_budget, self.method)
