import random

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import (
    PauliEvolutionGate,
    XGate,
    efficient_su2,
    real_amplitudes,
)
from qiskit.circuit.random import random_circuit
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import (
    DensityMatrix,
    SparsePauliOp,
    Statevector,
    random_clifford,
    random_unitary,
    state_fidelity,
)
from qiskit.transpiler import CouplingMap
from qiskit_aer import AerSimulator
from qiskit_aer.noise import (
    NoiseModel,
    ReadoutError,
    amplitude_damping_error,
    depolarizing_error,
    pauli_error,
)
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.errors import MemoryBudgetError, NotMeasurableError
from qmetric_lightning.quantities.noise.noisy_fidelity import measure_qcf

DEFAULT = {1: depolarizing_error(0.001, 1), 2: depolarizing_error(0.01, 2)}


def evolved_fidelity(circuit, error_after=lambda gate: DEFAULT[len(gate.qubits)]):
    """The reference: quantum_info alone, one gate and one channel at a time."""
    state = DensityMatrix.from_int(0, 2**circuit.num_qubits)
    for gate in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in gate.qubits]
        state = state.evolve(gate.operation, qubits)
        if error := error_after(gate):
            state = state.evolve(error.to_quantumchannel(), qubits)
    return state_fidelity(Statevector(circuit), state)


def aer_fidelity(circuit, transpiled, model):
    """The reference for devices: Aer on the transpiled circuit, as its tutorials do it."""
    job = transpiled.copy()
    job.save_density_matrix(transpiled.layout.final_index_layout())
    result = AerSimulator(method="density_matrix", noise_model=model).run(job).result()
    return state_fidelity(Statevector(circuit), result.data()["density_matrix"])


def model_with(error, names, qubits=None):
    model = NoiseModel()
    if qubits is None:
        model.add_all_qubit_quantum_error(error, names)
    else:
        model.add_quantum_error(error, names, qubits)
    return model


def flip(probability):
    return pauli_error([("X", probability), ("I", 1 - probability)])


@pytest.fixture
def bound(case_study):
    circuit, inputs, weights = case_study
    values = [0.1, 0.2, 0.3, *np.arange(1, 13) / 10]
    return circuit.assign_parameters(dict(zip(inputs + weights, values, strict=True)))


@pytest.fixture(scope="module")
def line():
    return GenericBackendV2(5, coupling_map=CouplingMap.from_line(5), seed=1)


def test_default_noise_gives_the_reference_value(case_study):
    inputs, weights = torch.tensor([[0.1, 0.2, 0.3]]), torch.arange(1, 13) / 10
    estimate = measure_qcf(*case_study, inputs, weights)
    assert estimate.value == pytest.approx(0.8951276819, abs=1e-8)
    assert (estimate.standard_error, estimate.rows, estimate.trajectories) == (None, 1, None)


def test_rows_are_averaged_and_bound_by_parameter(case_study):
    circuit, inputs, weights = case_study
    rows, shared = torch.tensor([[0.1, 2.0, 0.7], [1.5, 0.2, 3.0]]).double(), torch.ones(12)
    expected = [
        evolved_fidelity(
            circuit.assign_parameters(
                dict(zip(inputs[::-1] + weights, row + [1.0] * 12, strict=True))
            )
        )
        for row in rows.tolist()
    ]
    estimate = measure_qcf(circuit, inputs[::-1], weights, rows, shared)
    assert estimate.value == pytest.approx(np.mean(expected))
    assert estimate.standard_error == pytest.approx(abs(expected[0] - expected[1]) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_every_gate_gets_the_default_noise_once(seed):
    circuit = random_circuit(3, 8, max_operands=2, seed=seed)
    assert measure_qcf(circuit).value == pytest.approx(evolved_fidelity(circuit))


def test_gates_that_cancel_swaps_and_labelled_gates_keep_their_noise():
    circuit = QuantumCircuit(2)
    circuit.h(0)
    circuit.cx(0, 1)
    circuit.cx(0, 1)
    circuit.swap(0, 1)
    circuit.x(0, label="mine")
    assert measure_qcf(circuit).value == pytest.approx(evolved_fidelity(circuit))
    error = depolarizing_error(0.1, 2)
    expected = evolved_fidelity(circuit, lambda gate: len(gate.qubits) == 2 and error)
    assert measure_qcf(circuit, noise=model_with(error, ["cx", "swap"])).value == pytest.approx(
        expected
    )


def test_a_wide_gate_is_as_noisy_as_its_decomposition():
    circuit = QuantumCircuit(3)
    circuit.h(2)
    circuit.ccx(2, 0, 1)
    assert measure_qcf(circuit).value == pytest.approx(evolved_fidelity(circuit.decompose("ccx")))


def test_nesting_barriers_and_final_measurements_change_nothing(bound):
    circuit = QuantumCircuit(3)
    circuit.append(bound.to_gate(), range(3))
    circuit.delay(100, 0)
    circuit.measure_all()
    assert measure_qcf(circuit).value == pytest.approx(0.8951276819)


def unusual_circuits():
    circuits = [QuantumCircuit(3) for _ in range(6)]
    with circuits[5].box():
        circuits[5].h(1)
        circuits[5].cx(1, 2)
    circuits[0].unitary(random_unitary(8, seed=0), [2, 0, 1])
    circuits[1].append(random_clifford(2, seed=0), [2, 0])
    circuits[2].initialize(np.arange(8) / 140**0.5)
    circuits[3].h([0, 1])
    circuits[3].append(XGate().control(2, annotated=True), range(3))
    circuits[4].append(PauliEvolutionGate(SparsePauliOp(["XXI", "IZZ", "YIX"]), 0.7), range(3))
    return [*circuits, raw_feature_vector(8)]


@pytest.mark.slow
@pytest.mark.parametrize("circuit", unusual_circuits())
def test_aer_runs_the_same_circuit_as_the_ideal_state_comes_from(circuit):
    rows = torch.arange(1.0, circuit.num_parameters + 1)[None]
    faint = model_with(depolarizing_error(1e-6, 1), ["rz", "sx"])
    assert 0.999 < measure_qcf(circuit, list(circuit.parameters), (), rows, noise=faint).value < 1
    assert 0.5 < measure_qcf(circuit, list(circuit.parameters), (), rows).value < 0.999


def test_the_circuit_is_translated_into_the_models_basis(bound):
    error = amplitude_damping_error(0.02)
    model = model_with(error, ["sx"])
    native = transpile(bound, basis_gates=model.basis_gates, optimization_level=0)
    expected = evolved_fidelity(native, lambda gate: gate.name == "sx" and error)
    assert expected < 0.9
    for noise in (model, AerSimulator(noise_model=model)):
        assert measure_qcf(bound, noise=noise).value == pytest.approx(expected)


def test_noise_on_a_gate_that_aers_density_method_lacks():
    circuit = QuantumCircuit(2)
    circuit.h(0)
    circuit.cry(0.4, 0, 1)
    error = depolarizing_error(0.2, 2)
    assert measure_qcf(circuit, noise=model_with(error, ["cry"])).value == pytest.approx(0.85)


def test_noise_attaches_by_label_even_inside_a_nested_gate():
    inner = QuantumCircuit(1)
    inner.x(0, label="noisy")
    inner.x(0)
    circuit = QuantumCircuit(2)
    circuit.append(inner.to_gate(), [1])
    assert measure_qcf(circuit, noise=model_with(flip(0.25), ["noisy"])).value == pytest.approx(
        0.75
    )


def test_local_noise_stays_on_its_qubit_when_others_are_idle():
    circuit = QuantumCircuit(30)
    circuit.x([7, 22])
    model = model_with(flip(0.1), ["x"], [22])
    model.add_quantum_error(flip(0.4), ["x"], [1])
    assert measure_qcf(circuit, noise=model).value == pytest.approx(0.9)
    sampled = measure_qcf(circuit, noise=model, trajectories=1000)
    assert sampled.value == pytest.approx(0.9, abs=4 * sampled.standard_error)


def test_the_gates_that_a_model_misses_are_counted():
    circuit = QuantumCircuit(3)
    circuit.cx(0, [1, 2])
    estimate = measure_qcf(circuit, noise=model_with(depolarizing_error(0.2, 2), ["cx"], [0, 1]))
    assert (estimate.gates, estimate.noisy_gates) == (2, 1)


def test_noise_on_unitaries_reaches_the_users_own_and_no_other_gate():
    circuit = QuantumCircuit(1)
    circuit.x(0)
    circuit.unitary(np.eye(2), 0, label="idle")
    estimate = measure_qcf(circuit, noise=model_with(flip(0.25), ["unitary"]))
    assert estimate.value == pytest.approx(0.75)


def readout_only():
    model = NoiseModel()
    model.add_all_qubit_readout_error(ReadoutError([[0.9, 0.1], [0.1, 0.9]]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    [
        NoiseModel(),
        AerSimulator(),
        BasicSimulator(),
        readout_only(),
        model_with(flip(0.1), ["measure"]),
        model_with(flip(0.1), ["id"]),
        model_with(flip(0.1), ["sx"], [5]),
        model_with(depolarizing_error(0.1, 2), ["cz"]),
        model_with(depolarizing_error(0.1, 2), ["cx"], [2, 0]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no QubitProperties")
@pytest.mark.parametrize("idle", [False, True])
def test_noise_that_touches_no_gate_is_not_a_perfect_score(bound, noise, idle):
    if idle:
        bound.delay(16, 0)
    bound.measure_all()
    with pytest.raises(NotMeasurableError, match="touches no gate"):
        measure_qcf(bound, noise=noise)


@pytest.mark.slow
def test_a_backend_gives_what_aer_gives_after_routing(bound, line):
    bound.cx(0, 2)
    routed = transpile(bound, line, seed_transpiler=0)
    model = NoiseModel.from_backend(line)
    expected = aer_fidelity(bound, routed, model)
    assert routed.layout.final_index_layout() != [0, 1, 2]
    assert measure_qcf(bound, noise=line).value == pytest.approx(expected)
    assert measure_qcf(bound, noise=AerSimulator.from_backend(line)).value == pytest.approx(
        expected
    )
    assert measure_qcf(routed, noise=model).value == pytest.approx(expected)
    assert "transpiling" in measure_qcf(bound, noise=line).noise
    assert "transpiling" not in measure_qcf(routed, noise=line).noise


def test_a_backends_qubits_relax_during_delays(line):
    circuit = QuantumCircuit(1)
    circuit.x(0)
    circuit.delay(round(line.qubit_properties(0).t1 / line.dt), 0)
    for noise in (line, NoiseModel.from_backend(line)):
        assert measure_qcf(circuit, noise=noise).value == pytest.approx(1 / np.e, abs=1e-3)


@pytest.mark.slow
def test_ancillas_on_the_route_are_traced_out(bound, line):
    routed = transpile(
        bound, line, initial_layout=[4, 0, 2], optimization_level=0, seed_transpiler=0
    )
    expected = aer_fidelity(bound, routed, NoiseModel.from_backend(line))
    assert measure_qcf(routed, noise=line).value == pytest.approx(expected)
    sampled = measure_qcf(routed, noise=line, trajectories=400)
    assert sampled.value == pytest.approx(expected, abs=4 * sampled.standard_error)


@pytest.mark.slow
def test_a_small_circuit_on_a_127_qubit_device_is_exact(bound):
    device = GenericBackendV2(127, coupling_map=CouplingMap.from_line(127), seed=1)
    routed = transpile(bound, device, initial_layout=[101, 99, 100], seed_transpiler=0)
    estimate = measure_qcf(routed, noise=device)
    assert estimate.trajectories is None
    assert 0.8 < estimate.value < 0.999
    compact = QuantumCircuit(3)
    for gate in routed.data:
        compact.append(gate.operation, [routed.find_bit(qubit).index - 99 for qubit in gate.qubits])
    assert measure_qcf(routed).value == pytest.approx(evolved_fidelity(compact))


def test_a_circuit_wider_than_the_backend_is_refused(line):
    with pytest.raises(NotMeasurableError, match="cannot be translated"):
        measure_qcf(random_circuit(6, 1, seed=0), noise=line)


def test_a_delay_of_unknown_length_is_refused(line):
    circuit = QuantumCircuit(1)
    circuit.delay(circuit.add_stretch("gap"), 0)
    with pytest.raises(NotMeasurableError, match="cannot be translated"):
        measure_qcf(circuit, noise=line)


@pytest.mark.slow
def test_trajectories_scatter_as_their_standard_error_says():
    circuit = QuantumCircuit(1)
    circuit.x(0)
    model = model_with(flip(0.3), ["x"])
    runs = [measure_qcf(circuit, noise=model, trajectories=100, seed=seed) for seed in range(30)]
    values = [run.value for run in runs]
    assert np.mean(values) == pytest.approx(0.7, abs=0.03)
    assert np.std(values) == pytest.approx(np.mean([run.standard_error for run in runs]), rel=0.35)
    assert measure_qcf(circuit, noise=model, trajectories=100, seed=0) == runs[0]


def test_trajectories_that_meet_no_error_do_not_claim_to_be_exact(bound):
    estimate = measure_qcf(bound, noise=model_with(flip(1e-8), ["sx"]), trajectories=50)
    assert estimate.value == pytest.approx(1)
    assert estimate.standard_error > 0.01


def test_a_density_matrix_over_the_budget_gives_way_to_trajectories():
    circuit = real_amplitudes(6, reps=1).assign_parameters(np.arange(12))
    estimate = measure_qcf(circuit, memory_budget=2**17)
    assert estimate.trajectories >= 1000
    assert estimate.value == pytest.approx(
        evolved_fidelity(circuit), abs=4 * estimate.standard_error
    )


@pytest.mark.parametrize(
    ("width", "error", "reason"),
    [(22, NotMeasurableError, "too long"), (40, MemoryBudgetError, "GiB")],
)
def test_a_circuit_out_of_reach_is_refused(width, error, reason):
    circuit = efficient_su2(width)
    with pytest.raises(error, match=reason):
        measure_qcf(circuit, (), list(circuit.parameters), None, torch.ones(8 * width))


@pytest.mark.parametrize("instruction", ["reset", "measure"])
def test_a_collapse_in_mid_circuit_is_refused(instruction):
    circuit = QuantumCircuit(1, 1)
    circuit.h(0)
    circuit.reset(0) if instruction == "reset" else circuit.measure(0, 0)
    circuit.h(0)
    with pytest.raises(NotMeasurableError):
        measure_qcf(circuit)


@pytest.mark.parametrize("rows", [[[np.nan]], [[2.0]], [[0.5], [2.0]]])
def test_angles_that_are_not_finite_are_refused(rows):
    x = Parameter("x")
    circuit = QuantumCircuit(1)
    circuit.ry(x.arcsin(), 0)
    with pytest.raises(NotMeasurableError, match="not finite"):
        measure_qcf(circuit, [x], (), torch.tensor(rows))


def test_wrong_arguments_are_named(case_study, bound):
    with pytest.raises(ValueError, match="noise must be"):
        measure_qcf(bound, noise=0.01)
    with pytest.raises(ValueError, match=r"inputs must have shape \(rows, 3\)"):
        measure_qcf(*case_study, torch.ones(4, 2), torch.ones(12))


def test_no_global_generator_or_thread_count_is_touched(bound, line):
    def globals_now():
        numpy_state = np.random.get_state()
        streams = torch.get_rng_state().tolist(), numpy_state[1].tolist(), numpy_state[2]
        return streams, random.getstate(), torch.get_num_threads()

    before = globals_now()
    measure_qcf(bound, noise=line)
    measure_qcf(bound, trajectories=10)
    assert globals_now() == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_trajectories_under_pauli_noise_agree_with_the_density_matrix(seed):
    names = ["rx", "ry", "p", "h", "sx", "cx", "cz", "rzx", "rzz", "ecr"]
    circuit = transpile(random_circuit(3, 6, seed=seed), basis_gates=names, optimization_level=0)
    model = model_with(pauli_error([("X", 0.002), ("Y", 0.01), ("I", 0.988)]), names[:5])
    model.add_all_qubit_quantum_error(pauli_error([("ZX", 0.03), ("II", 0.97)]), names[5:])
    sampled = measure_qcf(circuit, noise=model, trajectories=3000)
    exact = measure_qcf(circuit, noise=model).value
    assert sampled.value == pytest.approx(exact, abs=3.5 * sampled.standard_error)
