"""One quantum layer on a device: its outputs under parts of the noise, and what it costs there."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.engine import Engine, running_circuit
from qmetric_lightning.layers.noise.measurement import NoisyReadout, Rng, read_qubits
from qmetric_lightning.layers.noise.noisy_outputs import sample
from qmetric_lightning.layers.noise.placed_gates import assemble, encodes_amplitudes, unroll
from qmetric_lightning.layers.noise.running_circuit import RunningCircuit
from qmetric_lightning.layers.output_noise import Noise, OutputNoise
from qmetric_lightning.report.outlook import LayerCost

_USUAL_REPETITION_DELAY = 250e-6
_REMEMBERED_CALLS = 64


class DeviceLayer:
    """The layer under `noise` or, for None, under its `own`.

    Attributes:
        causes: Those of "gates", "routing" and "readout" that bring it errors.
    """

    def __init__(
        self, circuit: LayerCircuit, own: OutputNoise, noise: Noise, memory_budget: int
    ) -> None:
        self.circuit, self._memory_budget = circuit, memory_budget
        if noise is None and own.device and own.source is None:
            raise NotMeasurableError(
                f"The layer's noise cannot be read: {own.device}. Pass a backend."
            )
        engine = Engine(noise=noise)
        self.noise = engine.simulated(replace(own, is_hardware=False))
        self._device = None
        if self.noise.source is None or callable(self.noise.source):
            self._running = running_circuit(circuit, self.noise)
        else:
            from qmetric_lightning.layers.noise.on_device import OnDevice

            self._device = OnDevice(circuit.circuit, self.noise, read_qubits(circuit))
            self._running = self._device.running
        engine.require_touched(self._running)
        found = {
            "gates": replace(self._running, misreadings={}).has_noise,
            "routing": self._device and self._device.is_routed,
            "readout": any(self._running.misreadings.values()),
        }
        self.causes = {cause for cause, is_there in found.items() if is_there}

    @property
    def row_work(self) -> int:
        """The entries of a density matrix, times the gates and channels."""
        return (1 + len(self._running.circuit.data)) * 4**self._running.circuit.num_qubits

    @cached_property
    def _unrouted(self) -> RunningCircuit:
        return self._device.unrouted() if self._device and self._device.is_routed else self._running

    def measurement(self, gates: float, readout: float, routed: bool) -> NoisyReadout:
        """With the gates' and the readout's errors so many times as strong."""
        running = RunningCircuit.ideal(self.circuit.circuit)
        if gates or readout:
            running = self._running if routed else self._unrouted
            running = running if gates == readout == 1 else running.scaled(gates, readout)
        options = self.noise.shares_shots, None, None, self._memory_budget
        return NoisyReadout(running, self.circuit, *options)

    def cost(self, ideal: "SampledLayer", rows: int) -> LayerCost:
        """`ideal` has seen one pass over `rows` of the model's, with gradients."""
        circuit, device = self.circuit.circuit, self._device
        if encodes_amplitudes(circuit):  # whose gates are those of a row with no special form
            numbers = {each: 1 + at**0.5 for at, each in enumerate(self.circuit.input_params)}
            circuit = circuit.assign_parameters(numbers, strict=False)
        gates = device.gates if device else list(unroll(circuit))
        pairs, unrouted = (
            sum(len(gate.qubits) > 1 for gate in each)
            for each in (gates, device.unrouted_gates if device else gates)
        )
        gates = [gate for gate in gates if gate.noise_name != "delay"]
        qubits = {qubit for gate in gates for qubit in gate.qubits}
        angles = self._running.with_free_angles()[1].values()
        moved = ideal.differentiated
        if moved and (shifts_inputs := self.noise.shifts_inputs) is not None:
            moved = {
                *self.circuit.weight_params,
                *(self.circuit.input_params if shifts_inputs else ()),
            }
        shifted = sum(not moved.isdisjoint(angle.parameters) for angle in angles)
        settings = [s for s in ideal.measurement.settings if any(term.paulis for term in s)]
        circuits = max(1, len(settings)) * ideal.rows / rows
        delay = getattr(self.noise.source, "default_rep_delay", None) or _USUAL_REPETITION_DELAY
        return LayerCost(
            qubits=len(qubits),
            depth=assemble(gates, max(qubits, default=0) + 1).depth(),
            two_qubit_gates=pairs,
            routing_gates=max(pairs - unrouted, 0),
            circuits=circuits,
            training_circuits=circuits * (1 + 2 * shifted),
            shot_seconds=delay + ((device and device.seconds()) or 0),
        )


class SampledLayer:
    """A layer's `Outputs` with so many `shots`, or 0 for exact ones.

    Inputs that come again, as they do when only the shots are drawn anew, are simulated once.

    Attributes:
        rows: How many it has been given.
        differentiated: The parameters by which a gradient has been wanted.
    """

    def __init__(self, measurement: NoisyReadout, rng: Rng) -> None:
        self.measurement, self.shots, self.rows, self._rng = measurement, 0, 0, rng
        self.differentiated: set[Any] = set()
        self._known: dict[Any, Any] = {}

    def __call__(self, inputs: Any, weights: Any) -> Tensor:
        measurement, layer, self.rows = (
            self.measurement,
            self.measurement.layer,
            self.rows + len(inputs),
        )
        given = inputs.cpu().double(), weights.cpu().double(), self._rng
        if torch.is_grad_enabled():
            for tensor, parameters in (
                (inputs, layer.input_params),
                (weights, layer.weight_params),
            ):
                self.differentiated.update(parameters if tensor.requires_grad else ())
        values = tuple(each.detach().numpy().tobytes() for each in given[:2])

        def remembered(simulate: Any) -> Any:
            if len(self._known) > _REMEMBERED_CALLS or torch.is_grad_enabled():
                self._known.clear()
            if (key := (simulate, len(inputs), values)) not in self._known:
                self._known[key] = simulate(*given)
            return self._known[key]

        outputs = remembered(measurement.means)
        if self.shots:
            drawn = sample(remembered(measurement.distributions), self.shots, self._rng)
            outputs = outputs + (torch.as_tensor(drawn).reshape(outputs.shape) - outputs).detach()
        return outputs.to(weights, copy=True)
