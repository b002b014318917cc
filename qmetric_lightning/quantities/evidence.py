"""The measurements on a layer that only the findings need."""

import math
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit, Outcomes, Outputs
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.quantities.shared_work import SharedWork
from qmetric_lightning.report.record import Evidence
from qmetric_lightning.simulator import compile_angles, logical_qubits

# One backward pass with random signs estimates every weight's squared derivative at once. Four
# such probes of a few rows give the order of magnitude, which is all that the rules use.
_PROBES = 4
_PROBE_ROWS = 4
# Rounding in double precision leaves 1e-16; the flattest plateau that fits in memory, 1e-10.
_DEAD_DERIVATIVE = 1e-13
# The relative error of an output in bfloat16, the coarsest type that a layer may run in.
_ROUNDING = 2.5e-3
# Round upper ends for the suggested input range, and the turns that it may cover: less than one,
# so that the two ends of the data stay apart.
_RANGE_ENDS = (3, 2, 1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
_SUGGESTED_TURNS = 0.95
# Pauli terms on at most this many qubits count as local.
_LOCAL_QUBITS = 4


class _Probe:
    def __init__(self, program: Outputs, seed: int, shared: SharedWork) -> None:
        self.program, self._shared = program, shared
        self.generator = torch.Generator().manual_seed(seed)

    def squared_derivatives(self, rows: Tensor, weights: Tensor, size: Tensor) -> Tensor:
        """An unbiased estimate for each weight, summed over a row's outputs."""
        signs = 2.0 * torch.randint(2, (len(rows), len(size)), generator=self.generator) - 1
        arguments = rows, weights, signs / size
        key = blake2b(b"".join(each.numpy().tobytes() for each in arguments)).digest()
        return self._shared.once(key, lambda: self._gradient(*arguments)) ** 2 / len(rows)

    def _gradient(self, rows: Tensor, weights: Tensor, factors: Tensor) -> Tensor:
        weights = weights.clone().requires_grad_()
        with torch.enable_grad():
            total = (factors * self.program(rows, weights).reshape(len(rows), -1)).sum()
        if not total.requires_grad:  # no weight lies in the light cone
            return torch.zeros_like(weights)
        return torch.autograd.grad(total, weights, materialize_grads=True)[0]


def collect_evidence(
    epoch: int,
    inputs: Tensor,
    outputs: Tensor | None,
    weights: Tensor | None = None,
    circuit: LayerCircuit | None = None,
    noise: OutputNoise | None = None,
    *,
    program: Outputs | None = None,
    angles: Outputs | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
    shared: SharedWork | None = None,
) -> Evidence:
    """Measure what the findings need to know about one layer, for `LayerRecord.evidence`.

    Nothing is needed every epoch. Call this in the first measured epoch, and once more on the
    last sample when training has ended. It costs one simulation of the sample and eight backward
    passes of four rows, draws from no global generator, and works in inference mode. What the
    simulator cannot do is left out of the result.

    Args:
        epoch: The epoch of the sample, from 1.
        inputs: (rows, n_in), as they reached the layer; (1, 0) if it takes none.
        outputs: (rows, ...), what the real layer returned for `inputs` at exactly `weights`.
            None if the weights have changed since, as they do between training batches.
        weights: (W,), in the order of ``circuit.weight_params``.
        circuit: None for a layer that has none; then only the spreads are measured.
        noise: The sampling noise of the layer's primitive.
        program: ``circuit.compile_outputs()``, if it is at hand.
        angles: Likewise, the result of `compile_angles`.
        shared: Keeps the derivatives at random weights, which the same inputs give again.
    """
    # Copies made outside inference mode can enter a backward pass.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        inputs = _in_double(inputs)
        if not inputs.isfinite().all() or len(inputs) == 0:
            return Evidence(epoch=epoch)
        real = None if outputs is None else _in_double(outputs).reshape(len(inputs), -1)
        fields = _input_fields(inputs)
        if real is not None and real.isfinite().all():
            fields["output_spread"] = _spread(real / _row_norm(real)) if real.any() else 0.0
        if circuit is not None:
            fields["stray_qubits"] = _stray_qubits(circuit)
        weights = _in_double(torch.empty(0) if weights is None else weights)
        if circuit is not None and weights.isfinite().all():
            with suppress(NotMeasurableError):
                parts = circuit.circuit, circuit.input_params, circuit.weight_params
                fields |= _angle_fields(angles or compile_angles(*parts), inputs, weights)
            with suppress(NotMeasurableError):
                program = program or circuit.compile_outputs(memory_budget)
                probe = _Probe(program, seed, shared or SharedWork())
                fields |= _output_fields(
                    circuit, probe, noise or OutputNoise(), inputs, real, weights
                )
    return Evidence(epoch=epoch, **fields)


def _in_double(values: Tensor) -> Tensor:
    dense = values.detach().to_dense()
    return dense.cpu().to(torch.float64, copy=True)


def _input_fields(inputs: Tensor) -> dict[str, Any]:
    if inputs.numel() == 0:
        return {}
    return {
        "rows": len(inputs),
        "input_range": (inputs.min().item(), inputs.max().item()),
        "input_spread": inputs.std(0, correction=0).max().item(),
    }


def _stray_qubits(circuit: LayerCircuit) -> list[int]:
    """The qubits of a transpiled circuit that an observable reads, and that are not the user's."""
    if isinstance(circuit.readout, Outcomes) or circuit.circuit.layout is None:
        return []
    read = {
        int(qubit)
        for observable in circuit.readout
        for qubit in (observable.paulis.x | observable.paulis.z).nonzero()[1]
    }
    return sorted(read - set(logical_qubits(circuit.circuit)))


def _angle_fields(angles_of: Outputs, inputs: Tensor, weights: Tensor) -> dict[str, Any]:
    if inputs.numel() == 0:
        return {}
    turns = angles_of(inputs, weights) / math.tau
    if turns.numel() == 0 or not turns.isfinite().all():
        return {}
    low, high = turns.quantile(turns.new_tensor([0.05, 0.95]), dim=0)
    fields: dict[str, Any] = {
        "angle_span": _widest_span(turns),
        "central_angle_span": (high - low).max().item(),
    }
    if fields["angle_span"] > 1:
        shifted = inputs - inputs.amin(0)
        unit = (shifted / shifted.amax(0)).nan_to_num()
        for end in _RANGE_ENDS:
            if _widest_span(angles_of(end * unit, weights) / math.tau) <= _SUGGESTED_TURNS:
                return fields | {"suggested_input_range": (0.0, end)}
    return fields


def _widest_span(turns: Tensor) -> float:
    return (turns.amax(0) - turns.amin(0)).max().item()


def _output_fields(
    circuit: LayerCircuit,
    probe: _Probe,
    noise: OutputNoise,
    inputs: Tensor,
    real: Tensor | None,
    weights: Tensor,
) -> dict[str, Any]:
    with torch.no_grad():
        exact = probe.program(inputs, weights).reshape(len(inputs), -1)
    if not exact.isfinite().all():
        return {}
    size, one_shot = _size_and_shot_deviation(circuit, exact)
    deviation = one_shot / math.sqrt(noise.shots) if noise.shots else noise.precision
    gradient_deviation = noise.gradient_precision
    if noise.gradient_shots:
        gradient_deviation = one_shot / math.sqrt(noise.gradient_shots)
    equal_shots = max(1, round(gradient_deviation**-2)) if gradient_deviation else None
    fields: dict[str, Any] = {
        "output_spread": _spread(exact / size),
        "output_noise": (deviation / size).norm().item(),
        "probabilities": exact.shape[1] if isinstance(circuit.readout, Outcomes) else None,
        "derivative_noise": gradient_deviation * noise.gradient_gain,
        "shots": noise.gradient_shots or equal_shots,
        "device_noise": noise.device,
    }
    if real is not None and real.shape == exact.shape and real.isfinite().all():
        rounding = _ROUNDING * max(_rms(exact), _rms(size) / math.sqrt(exact.shape[1]))
        fields["output_error"] = _rms(real - exact)
        fields["explained_error"] = math.hypot(deviation, rounding)
    if len(weights):
        fields |= _weight_fields(circuit, probe, inputs, weights, size)
    return fields


def _size_and_shot_deviation(circuit: LayerCircuit, exact: Tensor) -> tuple[Tensor, float]:
    """The size that each output column can have, and an output's RMS deviation in one shot."""
    if isinstance(circuit.readout, Outcomes):
        # Probabilities shrink as outcomes multiply, so they are set against their own length.
        variance = (exact * (1 - exact)).clamp(min=0).mean()
        return _row_norm(exact).expand(exact.shape[1]), variance.sqrt().item()
    sizes, variances = [], []
    for observable in circuit.readout:
        qubits = (observable.paulis.x | observable.paulis.z).sum(axis=1)
        coefficients = abs(observable.coeffs) * (qubits > 0)
        # A Hamiltonian's local terms vary independently; a projector's many wide ones add up.
        is_local = qubits <= _LOCAL_QUBITS
        size = math.hypot(*coefficients[is_local]) + float(coefficients[~is_local].sum())
        sizes.append(size or 1.0)
        variances.append(float((coefficients**2).sum()))
    return exact.new_tensor(sizes), math.sqrt(sum(variances) / len(variances))


def _weight_fields(
    circuit: LayerCircuit, probe: _Probe, inputs: Tensor, weights: Tensor, size: Tensor
) -> dict[str, Any]:
    generator = probe.generator
    present, typical = torch.zeros_like(weights), torch.zeros_like(weights)
    for _ in range(_PROBES):
        rows = inputs[torch.randperm(len(inputs), generator=generator)[:_PROBE_ROWS]]
        drawn = math.tau * torch.rand(len(weights), generator=generator, dtype=torch.float64)
        present += probe.squared_derivatives(rows, weights, size) / _PROBES
        typical += probe.squared_derivatives(rows, drawn, size) / _PROBES
    if not (present + typical).isfinite().all():
        return {}
    is_dead = (present + typical).sqrt() < _DEAD_DERIVATIVE
    names = [str(parameter) for parameter in circuit.weight_params]
    fields: dict[str, Any] = {
        "weight_count": len(names),
        "dead_weights": [name for name, dead in zip(names, is_dead, strict=True) if dead],
    }
    if is_dead.all():
        return fields
    sensitivity, typical_sensitivity = (_rms(each[~is_dead].sqrt()) for each in (present, typical))
    return fields | {
        "sensitivity": sensitivity,
        "typical_sensitivity": typical_sensitivity,
        "derivative": max(sensitivity, typical_sensitivity) * _rms(size) / math.sqrt(len(size)),
    }


def _spread(relative: Tensor) -> float:
    return relative.std(0, correction=0).norm().item()


def _row_norm(values: Tensor) -> Tensor:
    return values.square().sum(1).mean().sqrt()


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()
