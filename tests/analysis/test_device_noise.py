"""QCF on a device: its transpilation, its couplings, and its idle qubits."""

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_ibm_runtime.fake_provider import FakeCairoV2, FakeGuadalupeV2, FakeManilaV2
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.quantities.noise.noisy_fidelity import measure_qcf
from tests.analysis.test_noise import aer_fidelity, flip, model_with

pytestmark = pytest.mark.slow

CIRCUIT = zz_feature_map(4, reps=1).compose(real_amplitudes(4, reps=3))
VALUES = np.linspace(0.3, 6, CIRCUIT.num_parameters)
BOUND = CIRCUIT.assign_parameters(VALUES)


@pytest.fixture(scope="module")
def device():
    return GenericBackendV2(19, coupling_map=CouplingMap.from_heavy_hex(3), seed=1)


@pytest.mark.parametrize("seed", [0, 5])
def test_one_seeded_transpilation_of_the_unbound_circuit_serves_every_row(seed):
    device, rows = FakeManilaV2(), np.array([VALUES, VALUES[::-1]])
    routed, model = (
        transpile(CIRCUIT, device, seed_transpiler=seed),
        NoiseModel.from_backend(device),
    )
    expected = [
        aer_fidelity(CIRCUIT.assign_parameters(row), routed.assign_parameters(row), model)
        for row in rows
    ]
    parameters = list(CIRCUIT.parameters)
    estimate = measure_qcf(CIRCUIT, parameters, (), torch.tensor(rows), noise=device, seed=seed)
    assert estimate.value == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("kind", [FakeGuadalupeV2, FakeCairoV2])
def test_a_devices_noise_model_gives_about_what_the_device_gives(kind):
    device = kind()
    estimate = measure_qcf(BOUND, noise=NoiseModel.from_backend(device))
    assert 1 - estimate.value == pytest.approx(1 - measure_qcf(BOUND, noise=device).value, rel=0.15)
    assert "transpiling" in estimate.noise


def test_a_devices_noise_model_picks_no_better_qubits_than_its_transpilation(device):
    expected = measure_qcf(transpile(BOUND, device, seed_transpiler=0), noise=device).value
    found = measure_qcf(BOUND, noise=NoiseModel.from_backend(device)).value
    assert found == pytest.approx(expected, rel=0.03)


def test_a_devices_noise_model_refuses_a_wider_circuit():
    model = NoiseModel.from_backend(GenericBackendV2(3, seed=1))
    with pytest.raises(NotMeasurableError, match="cannot be translated"):
        measure_qcf(BOUND, noise=model)


def test_a_gate_off_the_listed_couplings_gets_their_noise():
    model, circuit = model_with(depolarizing_error(0.2, 2), ["cx"], [0, 1]), QuantumCircuit(2)
    circuit.h(1)
    circuit.cx(1, 0)
    assert measure_qcf(circuit, noise=model).value == pytest.approx(0.85)


def test_routing_avoids_a_broken_coupling():
    model, circuit = NoiseModel(), QuantumCircuit(3)
    for pair in CouplingMap.from_line(6).get_edges():
        model.add_quantum_error(depolarizing_error(1 if max(pair) < 4 else 0.01, 2), "cx", pair)
    circuit.h(0)
    circuit.cx(0, 2)
    circuit.cx(2, 1)
    assert measure_qcf(circuit, noise=model).value > 0.98


def test_qubits_that_only_wait_are_not_simulated(device):
    scheduled = transpile(BOUND, device, seed_transpiler=0, scheduling_method="alap")
    working, places = scheduled.copy_empty_like(), scheduled.layout.final_index_layout()
    for gate in scheduled.data:
        if scheduled.find_bit(gate.qubits[0]).index in places:
            working.append(gate)
    without_layout = QuantumCircuit(19).compose(scheduled)
    plain = measure_qcf(BOUND, noise=device).value
    first, second = (measure_qcf(each, noise=device) for each in (scheduled, without_layout))
    assert first.trajectories is second.trajectories is None
    assert first.value < plain
    assert first.value == pytest.approx(
        aer_fidelity(BOUND, working, NoiseModel.from_backend(device))
    )
    assert second.value == pytest.approx(first.value, abs=0.01)


def test_an_explicit_error_on_delays_reaches_a_qubit_that_only_waits():
    circuit = QuantumCircuit(2)
    circuit.x(0)
    circuit.delay(16, 1)
    assert measure_qcf(circuit, noise=model_with(flip(0.2), ["delay"])).value == pytest.approx(0.8)


def test_a_circuit_made_for_a_larger_device_is_moved(device):
    routed = transpile(BOUND, device, seed_transpiler=0, scheduling_method="alap")
    assert 0.5 < measure_qcf(routed, noise=FakeManilaV2()).value < 0.95


@pytest.mark.parametrize("noise", [None, GenericBackendV2(3, seed=1)])
def test_amplitudes_in_single_precision(noise):
    circuit, generator = raw_feature_vector(8), torch.Generator().manual_seed(0)
    rows = torch.nn.functional.normalize(torch.rand(4, 8, generator=generator))
    single, double = (
        measure_qcf(circuit, list(circuit.parameters), (), each, noise=noise).value
        for each in (rows, 3 * rows.double())
    )
    assert single == pytest.approx(double)
    assert 0.8 < single < 1
