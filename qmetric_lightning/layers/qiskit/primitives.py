"""Reads the noise of a network's estimator or sampler, without running it."""

from typing import Any

from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.providers.basic_provider import BasicSimulator
from qiskit_machine_learning.neural_networks import EstimatorQNN, NeuralNetwork, SamplerQNN
from qiskit_machine_learning.primitives import QMLEstimator, QMLSampler

from qmetric_lightning.layers.output_noise import OutputNoise


def network_noise(network: NeuralNetwork) -> OutputNoise:
    """The sampling and device noise of the network's primitive."""
    if isinstance(network, EstimatorQNN):
        estimator = network.estimator
        # This estimator ignores the precision that the network asks for.
        is_exact = isinstance(estimator, QMLEstimator) and not estimator.default_precision
        precision = 0.0 if is_exact else network.default_precision or 0.0
        return OutputNoise(precision=precision, device=_device_noise(estimator))
    if isinstance(network, SamplerQNN):
        sampler = network.sampler
        has_options = isinstance(sampler, QMLSampler) or not hasattr(sampler, "default_shots")
        settings = getattr(sampler, "options", None) if has_options else sampler
        shots = getattr(settings, "default_shots", None)
        return OutputNoise(
            shots=shots if isinstance(shots, int) else None, device=_device_noise(sampler)
        )
    return OutputNoise(device=f"{type(network).__name__} is an unknown kind of network")


def _device_noise(primitive: Any) -> str | None:
    if isinstance(primitive, StatevectorEstimator | StatevectorSampler):
        return None
    # Aer's primitives have no public way to their simulator.
    backend = getattr(primitive, "backend", None) or getattr(primitive, "_backend", None)
    if isinstance(backend, BasicSimulator):
        return None
    from qiskit_aer import AerSimulator

    name = type(primitive).__name__
    if not isinstance(backend, AerSimulator):
        return f"{name} runs on hardware, or on a backend that is not known to be free of noise"
    run_options = getattr(primitive.options, "run_options", {})
    noise_model = run_options.get("noise_model", backend.options.noise_model)
    return None if noise_model is None or noise_model.is_ideal() else f"{name} has a noise model"
