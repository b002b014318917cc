"""Reads the noise of a network's estimator or sampler, without running it.

The private attributes read here have no public counterpart. They are read with no default, so
that a test fails when one goes away.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from qiskit.primitives import (
    BackendEstimatorV2,
    BaseSamplerV2,
    StatevectorEstimator,
    StatevectorSampler,
)
from qiskit.providers import BackendV2
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_machine_learning import gradients
from qiskit_machine_learning.neural_networks import EstimatorQNN, NeuralNetwork, SamplerQNN
from qiskit_machine_learning.primitives import QMLEstimator, QMLSampler

from qmetric_lightning.layers.output_noise import PARAMETER_SHIFT_GAIN, OutputNoise
from qmetric_lightning.layers.qiskit.networks import is_accelerated

# What the runtime's server-side primitives use when their options are unset.
_RUNTIME_PRECISION, _RUNTIME_SHOTS, _LOCAL_RUNTIME_SHOTS = 2**-6, 4096, 1024
# These get a derivative from one run.
_SINGLE_RUN = gradients.LinCombEstimatorGradient, gradients.LinCombSamplerGradient


def network_noise(network: Any) -> OutputNoise:
    """The sampling and device noise of the network's primitive, and of its gradient's."""
    own = primitive_noise(network)
    return network.engine.simulated(own) if is_accelerated(network) else own


def primitive_noise(network: NeuralNetwork) -> OutputNoise:
    """As `network_noise`, even if the network no longer calls the primitive."""
    if isinstance(network, EstimatorQNN):
        primitive, for_gradients = network.estimator, network.gradient._estimator
        # The network passes its precision to the forward pass alone.
        precision, shots = _estimator_sampling(primitive, network.default_precision)
        gradient_precision, gradient_shots = _estimator_sampling(for_gradients, None)
        if _repeats_its_draw(for_gradients) and not isinstance(network.gradient, _SINGLE_RUN):
            gradient_precision = 0.0  # it cancels in the difference of two runs
    elif isinstance(network, SamplerQNN):
        primitive, precision, gradient_precision = network.sampler, 0.0, 0.0
        shots, gradient_shots = map(_sampler_shots, (primitive, network.gradient._sampler))
    else:
        return OutputNoise(device=f"{type(network).__name__} is an unknown kind of network")
    device, source = _device_noise(primitive)
    if device and (_mitigates(primitive, "zne") or _mitigates(primitive, "pec")):
        device, source = f"{device}, and mitigates the errors of its gates", None
    gain = _gain(network.gradient)
    noise = OutputNoise(precision, shots, device, source, gradient_precision, gradient_shots, gain)
    is_hardware = isinstance(source, BackendV2) and not _is_simulation(source)
    # The runtime's client-side primitives simulate a backend's target, as `noise=backend` does.
    is_from_target = _is_runtime(primitive, "executor") and isinstance(source, BackendV2)
    return replace(
        noise,
        is_hardware=is_hardware,
        runs_as_written=not is_from_target,
        measures=shots is not None and not _mitigates(primitive, "measure"),
        shifts_inputs=network.input_gradients,
    )


def _mitigates(primitive: Any, kind: str) -> bool:
    """Whether the runtime's client-side estimator applies this kind of error mitigation."""
    if not _is_runtime(primitive, "executor_estimator"):
        return False
    return bool(getattr(primitive.finalize_options().resilience, f"{kind}_mitigation"))


def _estimator_sampling(estimator: Any, asked: float | None) -> tuple[float, int | None]:
    """The added standard deviation, and the shots, of a job that asks for this precision."""
    if isinstance(estimator, QMLEstimator) and not estimator.default_precision:
        return 0.0, None  # whatever is asked
    if asked is None:
        if shots := _option(estimator, "default_shots"):
            return 0.0, shots
        asked = _option(estimator, "default_precision")
    if isinstance(estimator, BackendEstimatorV2) or _is_runtime(estimator):
        return 0.0, math.ceil(1 / (asked or _RUNTIME_PRECISION) ** 2)
    return asked or 0.0, None


def _sampler_shots(sampler: Any) -> int | None:
    if isinstance(sampler, QMLSampler):
        return sampler.options.default_shots  # None when exact, unlike its default_shots
    shots = _option(sampler, "default_shots")
    if shots is None and _is_runtime(sampler):
        return _RUNTIME_SHOTS if hasattr(sampler.backend(), "service") else _LOCAL_RUNTIME_SHOTS
    return shots


def _option(primitive: Any, name: str) -> Any:
    """A number that is the primitive's attribute or one of its options; None if it is unset."""
    value = getattr(primitive, name, getattr(getattr(primitive, "options", None), name, None))
    return value if isinstance(value, int | float | np.number) else None


def _repeats_its_draw(estimator: Any) -> bool:
    """Whether a fixed seed adds the same number to each circuit's result."""
    if isinstance(estimator, StatevectorEstimator):
        return isinstance(estimator.seed, int | np.integer)
    return _run_options(estimator).get("seed_simulator") is not None


def _gain(gradient: Any) -> float:
    if isinstance(gradient, gradients.SPSAEstimatorGradient | gradients.SPSASamplerGradient):
        return PARAMETER_SHIFT_GAIN / gradient._epsilon / math.sqrt(gradient._batch_size)
    return 1.0 if isinstance(gradient, _SINGLE_RUN) else PARAMETER_SHIFT_GAIN


def _device_noise(primitive: Any) -> tuple[str | None, Any]:
    """Why the primitive's results may be biased, and that noise if it can be read."""
    if isinstance(primitive, StatevectorEstimator | StatevectorSampler):
        return None, None
    from qiskit_aer import AerSimulator

    name, backend = type(primitive).__name__, _backend(primitive)
    unknown = f"{name} runs on hardware, or on a backend that is not known to be free of noise"
    simulator_options = getattr(getattr(primitive, "options", None), "simulator", None)
    if not isinstance(backend, BackendV2):
        return unknown, None
    if getattr(simulator_options, "layer_noise_model", None):
        return f"{name} has a noise model for whole layers of gates", None
    run_options = _run_options(primitive)
    # In local mode the runtime passes this option on for a sampler, and not for an estimator.
    model = getattr(simulator_options, "noise_model", None)
    if model and isinstance(primitive, BaseSamplerV2):
        run_options = {"noise_model": model}
    if "noise_model" in run_options:
        source = model = run_options["noise_model"]
    elif isinstance(backend, AerSimulator):
        model = backend.options.noise_model
        source = model if backend.coupling_map is None else backend
    elif isinstance(backend, BasicSimulator) or _is_generic_without_noise(backend):
        return None, None
    elif _is_simulation(backend):
        return f"{name} runs on the simulated device {backend.name}", backend
    else:
        return unknown, backend
    if model is None or model.is_ideal():
        return None, None
    return f"{name} has a noise model", source


def _backend(primitive: Any) -> Any:
    from qiskit_aer.primitives import EstimatorV2, SamplerV2

    if isinstance(primitive, EstimatorV2 | SamplerV2):
        return primitive._backend  # `from_backend` leaves no trace in the options
    backend = getattr(primitive, "backend", None)
    return backend() if callable(backend) else backend


def _run_options(primitive: Any) -> dict[str, Any]:
    return getattr(getattr(primitive, "options", None), "run_options", None) or {}


def _is_simulation(backend: BackendV2) -> bool:
    kinds = {kind.__name__ for kind in type(backend).mro()}
    return not kinds.isdisjoint({"AerSimulator", "FakeBackendV2", "GenericBackendV2"})


def _is_generic_without_noise(backend: BackendV2) -> bool:
    return isinstance(backend, GenericBackendV2) and not any(
        properties and properties.error
        for places in backend.target.values()
        for properties in places.values()
    )


def _is_runtime(primitive: Any, package: str = "") -> bool:
    modules = (kind.__module__ for kind in type(primitive).mro())
    return any(module.startswith(f"qiskit_ibm_runtime.{package}") for module in modules)
