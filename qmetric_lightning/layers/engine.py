"""The one place where an accelerated layer of any framework compiles its circuit."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import nn

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.layers.description import LayerCircuit, Outputs
from qmetric_lightning.layers.noise.draws import Draws
from qmetric_lightning.layers.noise.measurement import NoisyReadout, read_qubits
from qmetric_lightning.layers.noise.noisy_outputs import NoisyOutputs
from qmetric_lightning.layers.noise.own_channels import with_own_channels
from qmetric_lightning.layers.noise.running_circuit import RunningCircuit
from qmetric_lightning.layers.output_noise import (
    NO_NOISE,
    Noise,
    OutputNoise,
    describe_noise,
    require_noise,
)
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET


@dataclass(frozen=True)
class Engine:
    """What `accelerate` was asked for. Each accelerated layer keeps it, and is pickled with it."""

    memory_budget: int = DEFAULT_MEMORY_BUDGET
    method: str | None = None
    noise: Noise = None
    shots: int | Literal["own"] | None = None
    ignore_noise: bool = False
    trajectories: int | None = None
    draws: Draws | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        require_noise(self.noise)
        if self.shots not in (None, "own"):
            require_count(self.shots, "shots", 1)
        if self.trajectories is not None:
            require_count(self.trajectories, "trajectories", 2)
        if self.ignore_noise and self.noise is not None:
            raise ValueError("noise and ignore_noise=True contradict each other. Pass only one.")

    def __deepcopy__(self, copies: dict[int, Any]) -> "Engine":
        return replace(self, draws=deepcopy(self.draws, copies))

    @property
    def chooses_noise(self) -> bool:
        return self.noise is not None or bool(self.shots or self.ignore_noise or self.trajectories)

    def after(self, earlier: "Engine") -> "Engine":
        """For a layer that is accelerated again: what this does not choose stays."""
        chosen = self if self.chooses_noise else earlier
        if self.noise is None and not self.ignore_noise:
            chosen = replace(chosen, noise=earlier.noise, ignore_noise=earlier.ignore_noise)
        return replace(chosen, method=self.method or earlier.method)

    def attach(self, module: nn.Module) -> None:
        """Make `draws` part of the module, so that it follows its mode and its checkpoints."""
        module._modules.pop("draws", None)
        if self.draws is not None:
            module.add_module("draws", self.draws.train(module.training))

    def simulated(self, own: OutputNoise) -> OutputNoise:
        """The noise that is simulated for a layer which has `own`."""
        result = OutputNoise(shares_shots=own.shares_shots, shifts_inputs=own.shifts_inputs)
        if self.shots == "own":
            result = replace(own, device=None, source=None, is_hardware=False, measures=True)
        elif self.shots is not None:
            result = replace(result, shots=int(self.shots), gradient_shots=int(self.shots))
        if self.noise is not None:
            words = f"it is simulated under the {describe_noise(self.noise)}"
            return replace(result, device=words, source=self.noise, runs_as_written=False)
        if self.ignore_noise or own.device is None:
            return result
        if own.is_hardware or own.source is None:
            raise UnsupportedCircuitError(
                f"{own.device}. To train on a simulation of a device, call accelerate(model, "
                "noise=backend); on the ideal circuit, accelerate(model, ignore_noise=True)."
            )
        kept = "device", "source", "measures", "runs_as_written"
        return replace(result, **{name: getattr(own, name) for name in kept})

    def require_touched(self, running: RunningCircuit) -> None:
        """Noise that was asked for, and changes nothing, would pass for noise that is harmless."""
        if self.noise is not None and not running.has_noise:
            raise UnsupportedCircuitError(
                f"The {describe_noise(self.noise)} touches no gate or measurement of the circuit, "
                f"which runs as {', '.join(running.circuit.count_ops())}. Add errors for those."
            )

    def compile(self, circuit: LayerCircuit, own: OutputNoise = NO_NOISE) -> Outputs:
        noise = self.simulated(own)
        if noise.source is None and not noise.is_sampled:
            return circuit.compile_outputs(self.memory_budget, self.method)
        options = noise.shares_shots, self.trajectories, self.method, self.memory_budget
        running = running_circuit(circuit, noise)
        self.require_touched(running)
        measurement = NoisyReadout(running, circuit, *options)
        return NoisyOutputs(measurement, noise, self.draws or Draws(0))


def running_circuit(layer: LayerCircuit, noise: OutputNoise) -> RunningCircuit:
    """The layer's circuit as it runs under the noise."""
    if noise.source is None:
        return RunningCircuit.ideal(layer.circuit)
    if callable(noise.source):
        return with_own_channels(layer, noise.source)
    from qmetric_lightning.layers.noise.on_device import on_device

    return on_device(layer.circuit, noise, read_qubits(layer))
