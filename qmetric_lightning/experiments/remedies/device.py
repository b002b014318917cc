"""Remedies for a layer that samples, and the trial that shows what its device's noise costs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lightning.pytorch import LightningModule

from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall
from qmetric_lightning.experiments.remedies.change import Change, Edit
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.output_noise import OutputNoise

_SHOTS = 1_000, 10_000, 100_000
_FEW_SHOTS = 300


def changes(anatomy: Anatomy) -> Iterator[Change]:
    sampling = [(call, noise) for call, noise in _noises(anatomy) if noise.is_sampled]
    if not sampling:
        return
    fewest = min(_shots_of(noise) for _, noise in sampling)
    sites = ", ".join(call.label for call, _ in sampling)
    sign = f"Sampling adds noise of up to {fewest**-0.5:.2g} to the values of {sites}."
    for shots in (shots for shots in _SHOTS if shots >= 4 * fewest):
        edits = [_more_shots(anatomy, call, noise, shots) for call, noise in sampling]
        yield Change(
            "shot_noise",
            "device",
            f"take {shots:,} shots",
            edits,
            (1 if fewest < _FEW_SHOTS else 2) + shots / max(_SHOTS),
            ["shots"],
            sign if fewest < _FEW_SHOTS else None,
            sampling[0][0].name,
        )


def without_noise(anatomy: Anatomy) -> Change | None:
    """No remedy, since a device cannot be told to be ideal, but evidence."""
    noisy = [(call, noise) for call, noise in _noises(anatomy) if noise.device]
    if not noisy:
        return None
    edits = [
        Edit("", "", partial(_set_noise, call, replace(noise, device=None, source=None)))
        for call, noise in noisy
    ]
    action = "leave out the device's noise"
    return Change("device_noise", "device", action, edits, 5, layer=noisy[0][0].name)


def _noises(anatomy: Anatomy) -> list[tuple[ModuleCall, OutputNoise]]:
    return [
        (call, call.module.engine.simulated(call.module.own_noise))
        for call in anatomy.quantum
        if isinstance(call.module, CircuitModule)
    ]


def _shots_of(noise: OutputNoise) -> float:
    precisions = [p**-2 for p in (noise.precision, noise.gradient_precision) if p]
    return min(*precisions, *filter(None, (noise.shots, noise.gradient_shots)), float("inf"))


def _more_shots(anatomy: Anatomy, call: ModuleCall, noise: OutputNoise, shots: int) -> Edit:
    precision = float(f"{shots**-0.5:.2g}")
    finer = replace(
        noise,
        shots=noise.shots and max(noise.shots, shots),
        gradient_shots=noise.gradient_shots and max(noise.gradient_shots, shots),
        precision=min(noise.precision, precision),
        gradient_precision=min(noise.gradient_precision, precision),
    )
    if call.name in anatomy.bench.accelerated:
        place, lines = "Among the arguments of accelerate", f"shots={shots},"
    elif call.name in anatomy.bench.wires:
        place, lines = f"On the QNode of {call.label}", f"qnode = qml.set_shots(qnode, {shots})"
    elif isinstance(call.module.quantum_circuit().readout, list):  # type: ignore[operator]
        place = f"For both the EstimatorQNN of {call.label} and its estimator"
        lines = f"default_precision={precision},"
    else:
        place, lines = f"For the sampler of {call.label}", f"default_shots={shots},"
    return Edit(place, lines, partial(_set_noise, call, finer))


def _set_noise(call: ModuleCall, noise: OutputNoise, model: LightningModule) -> None:
    module = model.get_submodule(call.name)
    assert isinstance(module, CircuitModule)
    module.own_noise = noise
    module.set_engine(module.engine)
