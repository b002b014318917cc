"""Our idea of each primitive, held against the spread of its real outputs and gradients."""

import math

import numpy as np
import pytest
import qiskit_ibm_runtime as runtime
import torch
from qiskit import QuantumCircuit, primitives
from qiskit.circuit import Parameter
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer import AerSimulator
from qiskit_aer import primitives as aer
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_ibm_runtime import server_side
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from qiskit_machine_learning import gradients
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from qiskit_machine_learning.primitives import QMLEstimator, QMLSampler

from qmetric_lightning.layers.qiskit.networks import describe_network
from qmetric_lightning.layers.qiskit.primitives import network_noise
from qmetric_lightning.quantities.evidence import collect_evidence

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Options")

ROWS = 60
# Many primitives cannot be seeded. This is over five standard errors of a spread from 60 rows,
# and a misread precision or coefficient is off by a factor of three or more.
TOLERANCE = 0.5


def roles():
    """Its output is a fair coin at each weight, shifted or not."""
    x, w, circuit = Parameter("x"), Parameter("w"), QuantumCircuit(1)
    circuit.h(0)
    circuit.rz(x, 0)
    circuit.rz(w, 0)
    return {"circuit": circuit, "input_params": [x], "weight_params": [w]}


def estimating(estimator, asked=0.1, gradient=None):
    return EstimatorQNN(
        **roles(),
        observables=SparsePauliOp("Z", 4),
        estimator=estimator,
        default_precision=asked,
        gradient=gradient and gradient(estimator),
    )


def sampling(sampler, gradient=None):
    return SamplerQNN(**roles(), sampler=sampler, gradient=gradient)


def statevector(**options):
    return primitives.StatevectorEstimator(default_precision=0.5, **options)


def on_aer(kind, **options):
    return kind(AerSimulator(), options=options)


NETWORKS = {
    "qml": lambda: estimating(QMLEstimator()),
    "qml, sampled": lambda: estimating(QMLEstimator(default_precision=0.5)),
    "statevector": lambda: estimating(primitives.StatevectorEstimator()),
    "statevector, exact outputs": lambda: estimating(statevector(), 0.0),
    "statevector, its own precision": lambda: estimating(statevector(), None),
    "statevector, a fixed seed": lambda: estimating(statevector(seed=1)),
    "statevector, a generator": lambda: estimating(statevector(seed=np.random.default_rng(0))),
    "aer": lambda: estimating(aer.EstimatorV2()),
    "aer, its own precision": lambda: estimating(
        aer.EstimatorV2(options={"default_precision": 0.5}), None
    ),
    "aer, a fixed seed": lambda: estimating(
        aer.EstimatorV2(options={"default_precision": 0.5, "run_options": {"seed_simulator": 1}})
    ),
    "backend": lambda: estimating(primitives.BackendEstimatorV2(backend=AerSimulator())),
    "runtime": lambda: estimating(on_aer(runtime.EstimatorV2, default_precision=0.03)),
    "runtime, shots": lambda: estimating(on_aer(runtime.EstimatorV2, default_shots=64), None),
    "runtime, server side": lambda: estimating(on_aer(server_side.estimator.EstimatorV2)),
    "a gradient's own estimator": lambda: estimating(
        QMLEstimator(), gradient=lambda _: gradients.ParamShiftEstimatorGradient(statevector())
    ),
    "spsa": lambda: estimating(
        statevector(), gradient=lambda e: gradients.SPSAEstimatorGradient(e, 0.01, batch_size=4)
    ),
    "linear combination": lambda: estimating(
        statevector(), gradient=gradients.LinCombEstimatorGradient
    ),
    "qml sampler": lambda: sampling(QMLSampler()),
    "qml sampler, sampled": lambda: sampling(QMLSampler(shots=50)),
    "statevector sampler": lambda: sampling(primitives.StatevectorSampler(default_shots=50)),
    "aer sampler": lambda: sampling(aer.SamplerV2(default_shots=50)),
    "backend sampler": lambda: sampling(
        primitives.BackendSamplerV2(backend=AerSimulator(), options={"default_shots": 50})
    ),
    "runtime sampler": lambda: sampling(on_aer(runtime.SamplerV2, default_shots=50)),
    "runtime sampler, server side": lambda: sampling(on_aer(server_side.sampler.SamplerV2)),
    "a gradient's own sampler": lambda: sampling(
        QMLSampler(), gradients.ParamShiftSamplerGradient(QMLSampler(shots=50))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_the_expected_spread_is_the_measured_one(name):
    network, inputs, weights = NETWORKS[name](), np.linspace(0.1, 1, ROWS)[:, None], np.array([0.3])
    noise = network_noise(network)
    outputs, (_, slopes) = network.forward(inputs, weights), network.backward(inputs, weights)
    tensors = map(torch.tensor, (inputs, outputs, weights))
    evidence = collect_evidence(1, *tensors, describe_network(network), noise)
    assert noise.device is None
    if noise.precision or noise.shots:
        assert evidence.output_error == pytest.approx(evidence.explained_error, rel=TOLERANCE)
    else:
        assert evidence.output_error < 1e-9
    spread = math.sqrt((slopes**2).mean())  # the exact derivative is 0
    assert spread == pytest.approx(evidence.derivative_noise, rel=TOLERANCE, abs=1e-9)


def model():
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.5, 1), "h")
    return noise


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda m: estimating(aer.EstimatorV2(options={"backend_options": {"noise_model": m}})),
        lambda m: estimating(aer.EstimatorV2.from_backend(AerSimulator(noise_model=m))),
        lambda m: estimating(primitives.BackendEstimatorV2(backend=AerSimulator(noise_model=m))),
        lambda m: estimating(runtime.EstimatorV2(AerSimulator(noise_model=m))),
        lambda m: sampling(aer.SamplerV2.from_backend(AerSimulator(noise_model=m))),
        lambda m: sampling(aer.SamplerV2(options={"run_options": {"noise_model": m}})),
        lambda m: sampling(on_aer(server_side.sampler.SamplerV2, simulator={"noise_model": m})),
        lambda m: sampling(
            primitives.BackendSamplerV2(
                backend=AerSimulator(), options={"run_options": {"noise_model": m}}
            )
        ),
    ],
)
def test_a_noise_model_is_found_wherever_it_is_given(build):
    noise = network_noise(build(model()))
    assert "has a noise model" in noise.device
    assert noise.source == model()


@pytest.mark.slow
def test_a_device_is_its_own_noise_and_a_noiseless_simulator_has_none():
    device = FakeManilaV2()
    for network in (estimating(runtime.EstimatorV2(device)), sampling(runtime.SamplerV2(device))):
        assert network_noise(network).source is device
    for backend in (BasicSimulator(), GenericBackendV2(2, noise_info=False)):
        assert network_noise(sampling(primitives.BackendSamplerV2(backend=backend))).device is None


def test_an_unknown_primitive_is_not_taken_for_exact():
    class Mine(primitives.BaseEstimatorV2):
        def run(self, pubs, *, precision=None):
            raise AssertionError

    noise = network_noise(estimating(Mine()))
    assert "not known to be free of noise" in noise.device
    assert noise.source is None
