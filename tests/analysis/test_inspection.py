import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning import inspect_circuit, load_report
from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.errors import MemoryBudgetError
from qmetric_lightning.layers.parameter_roles import assign_roles
from qmetric_lightning.quantities.random_states import measure_qce
from qmetric_lightning.report.storage import save_report

CIRCUIT_KEYS = {key for key, info in CATALOG.items() if info.group == "Circuit"} - {"vee"}
QUICK = {"draws": 20, "pairs": 20}


@pytest.fixture
def point(case_study):
    _, inputs, weights = case_study
    return dict(zip(inputs + weights, [0.1, 0.2, 0.3, *np.arange(1, 13) / 10], strict=True))


@pytest.mark.slow
def test_the_case_study_gives_the_papers_table(case_study, tmp_path):
    report = inspect_circuit(case_study[0])
    assert set(report.metrics) == CIRCUIT_KEYS
    assert not report.skipped
    assert report.metrics["qlr"] == pytest.approx(21 / 33)
    assert report.metrics["qvc"] == pytest.approx(12 / 63)
    assert report.metrics["qce"] == pytest.approx(0.9376, abs=3e-4)
    assert report.references["qce"] == 0.9375
    assert report.metrics["eee"] == pytest.approx(0.75, abs=0.02)
    assert report.metrics["qmi"] == pytest.approx(2 * report.metrics["eee"])
    assert set(report.intervals) == CIRCUIT_KEYS - {"qlr", "qvc"}
    assert all(low < report.metrics[key] < high for key, (low, high) in report.intervals.items())
    assert report.settings["draws"] == 2000
    assert report.settings["input_params"] == ["x[0]", "x[1]", "x[2]"]
    assert report.settings["roles_guessed_from_names"]
    assert load_report(save_report(report, tmp_path)) == report


def test_a_bound_circuit_gives_exact_values_and_skips_what_needs_parameters(case_study, point):
    report = inspect_circuit(case_study[0].assign_parameters(point))
    expected = {"qlr": 21 / 33, "eee": 0.8867559538, "qmi": 1.7735119077, "qcf": 0.8951276819}
    assert report.metrics == pytest.approx(expected, abs=1e-9)
    assert set(report.skipped) == CIRCUIT_KEYS - set(expected)
    assert not report.intervals
    assert report.layers["circuit"].pairwise_qmi[0][1] == pytest.approx(1.2908506324)


def test_values_fix_the_state_and_leave_the_other_metrics(case_study, point):
    report = inspect_circuit(case_study[0], values=point, subsystem=[1], other=[0], **QUICK)
    assert set(report.metrics) == CIRCUIT_KEYS
    expected = {"qvc": 12 / 63, "eee": 0.9253808211, "qmi": 1.2908506324, "qcf": 0.8951276819}
    assert {key: report.metrics[key] for key in expected} == pytest.approx(expected)


def test_values_may_be_given_by_vector_and_no_pairs_leave_expressibility_out(case_study):
    circuit = case_study[0]
    inputs, weights = circuit.parameters[0].vector, circuit.parameters[-1].vector
    values = {inputs: [0.1, 0.2, 0.3], weights: torch.arange(1, 13).double() / 10}
    report = inspect_circuit(circuit, values=values, draws=3, pairs=0)
    assert report.metrics["qcf"] == pytest.approx(0.8951276819)
    assert {*report.metrics, *report.skipped} == {"qce", "qcf", "qlr", "qvc", "eee", "qmi"}


def test_a_circuit_transpiled_for_127_qubits_is_measured_in_full(case_study, point):
    routed = transpile(
        case_study[0],
        basis_gates=["rz", "sx", "x", "cx"],
        coupling_map=CouplingMap.from_line(127),
        initial_layout=[101, 99, 100],
        seed_transpiler=0,
    )
    report = inspect_circuit(routed, values=point, **QUICK)
    assert set(report.metrics) == CIRCUIT_KEYS
    assert report.metrics["eee"] == pytest.approx(0.8867559538)
    assert report.metrics["qvc"] == pytest.approx(12 / (3 * routed.depth()))
    assert report.references["qce"] == 0.9375
    assert len(report.layers["circuit"].drawing.splitlines()) < 20


def test_forty_qubits_get_the_structural_metrics_and_reasons():
    report = inspect_circuit(real_amplitudes(40, reps=1))
    assert report.metrics == pytest.approx({"qlr": 80 / 119, "qvc": 80 / (40 * 41)})
    assert set(report.skipped) == CIRCUIT_KEYS - {"qlr", "qvc"}
    assert "memory budget" in report.skipped["qce"]


def test_structure_ignores_nesting_barriers_delays_and_measurements(case_study):
    circuit = QuantumCircuit(3, global_phase=0.3)
    circuit.append(case_study[0].to_gate(), range(3))
    circuit.delay(10, 0)
    circuit.measure_all()
    metrics = inspect_circuit(circuit, draws=3, pairs=0).metrics
    assert (metrics["qlr"], metrics["qvc"]) == pytest.approx((21 / 33, 12 / 63))


def test_one_qubit_has_no_entanglement_to_measure():
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("a"), 0)
    report = inspect_circuit(circuit, pairs=20)
    assert {"eee", "qmi"} <= set(report.skipped)
    # The mean of cos²((a - b) / 2) is 1/2.
    assert report.metrics["qce"] == pytest.approx(0.75, abs=2e-3)


def test_a_circuit_without_gates_has_no_ratio_and_no_perfect_fidelity():
    assert inspect_circuit(QuantumCircuit(2)).metrics == {"eee": 0, "qmi": 0}


def test_a_reset_in_mid_circuit_leaves_the_structural_metrics():
    circuit = real_amplitudes(2, reps=1)
    circuit.reset(0)
    circuit.h(0)
    report = inspect_circuit(circuit)
    assert set(report.metrics) == {"qlr", "qvc"}
    assert "resets" in report.skipped["qcf"]


@pytest.mark.slow
def test_amplitude_encoding_gets_the_state_metrics():
    report = inspect_circuit(raw_feature_vector(4).compose(real_amplitudes(2)), **QUICK)
    assert set(report.metrics) >= CIRCUIT_KEYS - {"qlr", "qvc"}


def test_a_noise_model_that_touches_no_gate_is_reported_as_that(case_study):
    report = inspect_circuit(case_study[0], noise=NoiseModel(), **QUICK)
    assert "qcf" not in report.metrics
    assert "touches no gate" in report.skipped["qcf"]


def test_the_seed_alone_decides_and_the_circuit_is_left_as_it_was():
    circuit = efficient_su2(2, reps=1)
    before, state = circuit.copy(), torch.get_rng_state()
    first, again, other = (inspect_circuit(circuit, seed=seed, **QUICK) for seed in (1, 1, 2))
    assert first.metrics == again.metrics
    assert first.metrics["qce"] != other.metrics["qce"]
    assert circuit == before
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"subsystem": [3]}, "from 0 to 2"),
        ({"subsystem": [0], "other": [0]}, "share no qubit"),
        ({"input_params": ["y"]}, "not a free parameter"),
        ({"input_params": "x", "weight_params": ["x[1]"]}, "share no parameter"),
        ({"values": [0.1]}, "values"),
        ({"values": {"y": 0.1}}, "values"),
        ({"values": [np.nan] * 15}, "values"),
        ({"noise": "ibm"}, "noise must be"),
        ({"draws": 1}, "draws must be"),
        ({"seed": None}, "seed must be"),
    ],
)
def test_a_wrong_argument_is_an_error_and_not_a_skipped_metric(case_study, arguments, message):
    with pytest.raises(ValueError, match=message):
        inspect_circuit(case_study[0], **arguments)


def test_only_circuits_are_taken():
    with pytest.raises(TypeError, match="QuantumCircuit"):
        inspect_circuit("circuit.qasm")
    with pytest.raises(ValueError, match="at least one qubit"):
        inspect_circuit(QuantumCircuit())


def test_inputs_are_told_by_the_first_word_of_their_name():
    inputs = ["X", "data[3]", "in_0", "input1", "x", "x10", "x_1"]
    weights = ["init", "theta_x", "w0", "xi", "θ[0]"]
    circuit = QuantumCircuit(1)
    for name in inputs + weights:
        circuit.rx(Parameter(name), 0)
    roles = assign_roles(circuit)
    assert sorted(map(str, roles.inputs)) == inputs
    assert sorted(map(str, roles.weights)) == weights


def test_the_roles_can_be_set(case_study):
    circuit, inputs, weights = case_study
    assert len(assign_roles(circuit, input_params=[]).weights) == 15
    assert assign_roles(circuit, weight_params="x").inputs == weights
    frozen = inspect_circuit(circuit, input_params=inputs, weight_params=weights[:3], **QUICK)
    assert frozen.metrics["qvc"] == pytest.approx(3 / 63)
    assert not frozen.settings["roles_guessed_from_names"]


def test_qce_scatters_as_its_standard_error_says():
    circuit = QuantumCircuit(2)
    for qubit, angle in enumerate(ParameterVector("a", 2)):
        circuit.rx(angle / 4, qubit)
    runs = [measure_qce(circuit, draws=50, seed=seed) for seed in range(60)]
    values = [run.value for run in runs]
    assert np.mean(values) == pytest.approx(1 - (0.5 + 4 / np.pi**2) ** 2 / 2, abs=5e-3)
    assert np.std(values) == pytest.approx(np.mean([run.standard_error for run in runs]), rel=0.3)


def test_qce_takes_fewer_draws_to_stay_within_the_budget():
    circuit = efficient_su2(8, reps=2)
    estimate = measure_qce(circuit, memory_budget=2**21)
    assert 8 < estimate.rows < 2**21 / (16 * 2**8)
    assert estimate.value == pytest.approx(estimate.reference, abs=5e-4)
    with pytest.raises(MemoryBudgetError):
        measure_qce(circuit, draws=2000, memory_budget=2**21)
