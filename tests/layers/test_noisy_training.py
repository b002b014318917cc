"""`accelerate(noise=...)`, against Aer."""

import copy
import pickle
from functools import reduce

import numpy as np
import pytest
import qiskit_ibm_runtime as runtime
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import efficient_su2
from qiskit.primitives import BackendEstimatorV2
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel, ReadoutError, pauli_error
from qiskit_aer.primitives import EstimatorV2
from qiskit_ibm_runtime.fake_provider import FakeCairoV2, FakeLimaV2, FakeManilaV2
from qiskit_machine_learning.neural_networks import SamplerQNN

from benchmarks.families import su2_circular
from qmetric_lightning import accelerate
from qmetric_lightning.errors import MemoryBudgetError, UnsupportedCircuitError
from tests.layers.noise_references import (
    CASE,
    X,
    aer_state,
    assert_matches,
    depolarizing,
    layer_of,
    random_model,
)
from tests.simulator.circuits import random_circuit, random_observables

pytestmark = pytest.mark.slow


def test_the_reference_gradients():
    work = su2_circular(4, 32)
    network = work.network()
    layer = layer_of((network.circuit, network.input_params, network.weight_params))
    layer.weight.data = torch.linspace(0, 3, 32)
    layer = accelerate(layer, noise=depolarizing())
    layer(torch.linspace(0, 1, 128).reshape(32, 4)).sum().backward()
    assert layer.weight.grad[:3].tolist() == pytest.approx([3.47993, 4.18647, 5.57056], abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_random_circuits_and_models(seed):
    names = {"rx": 1, "ry": 1, "p": 1, "h": 1, "cx": 2, "rzz": 2, "ccx": 3}
    circuit, inputs, weights = random_circuit(3 * seed, 3, 8)
    circuit = transpile(circuit, basis_gates=list(names), optimization_level=0)
    for at, parameter in enumerate(inputs + weights):
        circuit.ry(parameter, at % 3)
    circuit.ccx(2, 0, 1)
    roles, model = (circuit, inputs, weights), random_model(seed, names)
    observables = random_observables(3 + seed % 2 * 3, 3)
    own = EstimatorV2(options={"backend_options": {"noise_model": model}})
    layer = accelerate(
        layer_of(roles, observables=observables, estimator=own, input_gradients=True)
    )

    def reference(values):
        return [
            aer_state(circuit, values, model, range(3)).expectation_value(o) for o in observables
        ]

    assert_matches(layer, roles, reference, X[0, :2])


@pytest.mark.parametrize("kind", [FakeManilaV2, FakeLimaV2, FakeCairoV2])
def test_a_backend_with_its_routing_relaxation_and_readout(kind):
    device = kind()
    routed, model = transpile(CASE[0], device, seed_transpiler=0), NoiseModel.from_backend(device)
    places = routed.layout.final_index_layout()
    confusion = [model._local_readout_errors[place,].probabilities for place in places[::-1]]

    def reference(values):
        return aer_state(routed, values, model, places).probabilities() @ reduce(np.kron, confusion)

    layer = accelerate(layer_of(kind=SamplerQNN, input_gradients=True), noise=device)
    assert_matches(layer, CASE, reference, X[0])
    by_model = accelerate(layer_of(kind=SamplerQNN), noise=model)
    assert (by_model(X) - layer(X)).abs().max() < 0.03


def test_a_layer_on_a_fake_backend_keeps_its_noise_in_every_basis():
    device = FakeManilaV2()
    routed = transpile(CASE[0], device, seed_transpiler=1, scheduling_method="alap")
    strings = SparsePauliOp(["ZZI", "XIY", "III", "IIZ"], [1, 0.5, 0.2, -1]), SparsePauliOp("IYI")
    stock = layer_of(
        (routed, *CASE[1:]),
        observables=[each.apply_layout(routed.layout) for each in strings],
        estimator=BackendEstimatorV2(backend=device, options={"seed_simulator": 1}),
        default_precision=0.005,
    )
    real = stock(X[:1])
    torch.testing.assert_close(accelerate(stock)(X[:1]), real, atol=0.02, rtol=0)
    assert (accelerate(stock, ignore_noise=True)(X[:1]) - real).abs().max() > 0.04


def test_aers_estimator_has_no_readout_error_and_a_given_model_has():
    model = NoiseModel()
    model.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    stock = layer_of(estimator=EstimatorV2(options={"backend_options": {"noise_model": model}}))
    ideal = accelerate(layer_of())(X)
    torch.testing.assert_close(accelerate(stock)(X), ideal)
    torch.testing.assert_close(accelerate(stock, noise=model)(X), 0.8**3 * ideal)


def test_errors_on_resets_and_measurements():
    circuit, model = QuantumCircuit(1), NoiseModel()
    circuit.reset(0)
    circuit.ry(angle := Parameter("angle"), 0)
    for name, share in (("reset", 0.1), ("measure", 0.25)):
        model.add_all_qubit_quantum_error(pauli_error([("X", share), ("I", 1 - share)]), name)
    layer = accelerate(layer_of((circuit, [angle], [])), noise=model)
    torch.testing.assert_close(layer(X[:, :1]), 0.8 * 0.5 * X[:, :1].cos())


def test_hardware_is_refused_unless_the_user_chooses():
    class Hardware(FakeManilaV2.__mro__[2]):
        target, max_circuits, run = FakeManilaV2().target, None, None
        _default_options = classmethod(lambda cls: FakeManilaV2._default_options())

    stock = layer_of(estimator=BackendEstimatorV2(backend=Hardware()))
    with pytest.raises(UnsupportedCircuitError, match=r"hardware.*noise=backend.*ignore_noise"):
        accelerate(stock)
    torch.testing.assert_close(
        accelerate(stock, noise=Hardware())(X), accelerate(layer_of(), noise=FakeManilaV2())(X)
    )


def test_the_noise_survives_copies_and_a_second_call():
    layer = accelerate(layer_of(), noise=depolarizing(0.01, 0.1))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), accelerate(layer)):
        torch.testing.assert_close(twin(X), layer(X))
    torch.testing.assert_close(accelerate(layer, ignore_noise=True)(X), accelerate(layer_of())(X))


def test_trajectories_scatter_around_the_exact_values_as_they_say():
    model = random_model(1, {"h": 1, "ry": 1, "cx": 2})
    options = {"observables": [SparsePauliOp("IIZ"), SparsePauliOp("XZI")]}
    exact = accelerate(layer_of(**options), noise=model)
    sampled = accelerate(layer_of(**options), noise=model, trajectories=400, seed=0)
    values = [layer(X[:1].expand(40, -1)) for layer in (exact, sampled)]
    error = sampled.draws.standard_error
    assert (values[1] - values[0]).square().mean().sqrt().item() == pytest.approx(error, rel=0.3)
    assert (values[1] - values[0]).mean(0).abs().max() < 4 * error / 40**0.5
    for value in values:
        value.mean(0).sum().backward()
    torch.testing.assert_close(sampled.weight.grad, exact.weight.grad, atol=0.02, rtol=0)


def test_wide_circuits_are_exact_in_a_light_cone_and_sampled_beyond():
    x, ansatz = ParameterVector("x", 13), efficient_su2(13, reps=1, entanglement="linear")
    circuit = QuantumCircuit(13)
    for qubit in range(13):
        circuit.ry(x[qubit], qubit)
    roles, rows = (circuit.compose(ansatz), list(x), list(ansatz.parameters)), torch.ones(2, 13)
    for string, is_exact in (("I" * 12 + "Z", True), ("Z" + "I" * 12, False)):
        stock = layer_of(roles, observables=SparsePauliOp(string))
        layer = accelerate(stock, noise=depolarizing(1e-9, 1e-9))
        torch.testing.assert_close(layer(rows), accelerate(stock)(rows), atol=1e-4, rtol=0)
        assert (layer.draws.standard_error is None) == is_exact
    with pytest.raises(MemoryBudgetError):
        accelerate(stock, noise=depolarizing(), memory_budget=2**16)


def test_wrong_arguments_fail_before_anything_changes():
    for options, words in (
        ({"noise": 0.01}, "noise must be"),
        ({"shots": 0}, "shots must be"),
        ({"shots": 10.5}, "shots must be"),
        ({"shots": 10, "seed": -1}, "seed must be"),
        ({"noise": depolarizing(), "ignore_noise": True}, "contradict"),
        ({"noise": depolarizing(), "method": "stages"}, "does not support noise"),
        ({"noise": NoiseModel()}, "touches no gate"),
    ):
        with pytest.raises(ValueError, match=words):
            accelerate(layer_of(), **options)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_the_runtimes_estimator_keeps_its_own_readout_and_its_mitigation(level):
    device = FakeLimaV2()
    routed = transpile(CASE[0], device, initial_layout=[4, 3, 1], seed_transpiler=0)
    layer = layer_of(
        (routed, *CASE[1:]),
        observables=[SparsePauliOp(each).apply_layout(routed.layout) for each in ("XYZ", "YII")],
        estimator=runtime.EstimatorV2(device, options={"resilience_level": level}),
        default_precision=0.004,
    )
    if level == 2:
        with pytest.raises(ValueError, match="mitigates"):
            accelerate(layer)
    else:
        torch.testing.assert_close(accelerate(layer)(X[0]), layer(X[0]), atol=0.025, rtol=0)
