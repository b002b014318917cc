from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import transpile
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit import library as lib
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, random_clifford, random_unitary
from qiskit.transpiler import CouplingMap
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.simulator import (
    METHODS,
    compile_expectations,
    compile_probabilities,
    compile_states,
)
from tests.simulator.circuits import (
    STANDARD_GATES,
    assert_states_match,
    entangled,
    qiskit_states,
    random_circuit,
    random_observables,
    random_values,
)

seeds = st.integers(0, 10**6)


@pytest.mark.slow
@pytest.mark.parametrize("name", STANDARD_GATES)
def test_every_standard_gate_with_inputs_and_with_weights(name):
    template = STANDARD_GATES[name]
    angles = list(ParameterVector("a", len(template.params)))
    circuit = entangled(4)
    circuit.append(template.base_class(*angles), [2, 0, 3, 1][: template.num_qubits])
    assert_states_match(circuit, angles, [])
    assert_states_match(circuit, [], angles)


@pytest.mark.slow
@settings(max_examples=40)
@given(seeds, st.integers(1, 11), st.integers(0, 60), st.sampled_from([1, 2, 5]))
def test_random_circuits(method, seed, num_qubits, length, rows):
    circuit, inputs, weights = random_circuit(seed, num_qubits, length)
    x, w = random_values(seed, rows, inputs, weights)
    states = qiskit_states(circuit, inputs, weights, x, w)
    observables = random_observables(seed, num_qubits)
    qubits = np.random.default_rng(seed).permutation(num_qubits)[: 1 + seed % 3].tolist()
    cases = {
        "states": (compile_states, [state.data for state in states]),
        "probabilities": (
            partial(compile_probabilities, qubits=qubits),
            [state.probabilities(qubits) for state in states],
        ),
        "expectations": (
            partial(compile_expectations, observables=observables),
            [[state.expectation_value(o).real for o in observables] for state in states],
        ),
    }
    for kind in sorted(METHODS[method].supports & cases.keys()):
        compile_kind, expected = cases[kind]
        program = compile_kind(circuit, inputs, weights, method=method)
        np.testing.assert_allclose(program(x, w), expected, atol=1e-10)
        np.testing.assert_allclose(program(x.float(), w.float()), expected, atol=2e-5)


def test_case_study_reference_value(method, case_study, device):
    program = compile_expectations(*case_study, method=method, observables=[SparsePauliOp("ZZZ")])
    values = torch.arange(1, 13, dtype=torch.float64, device=device) / 10
    assert program(values[None, :3], values).item() == pytest.approx(0.0820131597, abs=1e-10)


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: (np.pi - a) * (np.pi - b) * 2,
        lambda a, b: a / b - b**3 + 2**a + a**b,
        lambda a, b: a.arcsin() + a.arccos() * b.arctan(),
        lambda a, b: (a * b).cos().exp() + b.log() + a.tan(),
        lambda a, b: abs(a - b) + (a - 0.5).sign() * b.conjugate(),
        lambda a, b: abs(a.exp()) + (a - 5) ** 2 + b**0.5,
        lambda a, b: abs(a) + b,
    ],
)
def test_parameter_expressions(expression):
    a, b = ParameterVector("p", 2)
    circuit = entangled(2)
    circuit.rx(expression(a, b), 1)
    assert_states_match(circuit, [a], [b])
    assert_states_match(circuit, [a, b], [])


def custom_gate(angle, name="custom"):
    inner = QuantumCircuit(2, global_phase=angle / 3, name=name)
    inner.ry(angle, 0)
    inner.cx(0, 1)
    return inner.to_gate()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::scipy.sparse.SparseWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda a: lib.ZZFeatureMap(3),
        lambda a: lib.RealAmplitudes(3, reps=2),
        lambda a: lib.pauli_feature_map(3, paulis=["X", "YZ"]),
        lambda a: lib.excitation_preserving(3, mode="fsim", reps=1),
        lambda a: lib.qaoa_ansatz(SparsePauliOp(["ZZI", "IZZ"]), reps=2),
        lambda a: lib.QFTGate(4),
        lambda a: custom_gate(a, name="rx"),
        lambda a: custom_gate(a).control(2, annotated=False),
        lambda a: custom_gate(a).control(1, annotated=True),
        lambda a: lib.RYGate(a).control(3, ctrl_state="010", annotated=False),
        lambda a: lib.CXGate(ctrl_state=0),
        lambda a: lib.MCXGate(5),
        lambda a: lib.MCPhaseGate(a, 3),
        lambda a: lib.UnitaryGate(random_unitary(4, seed=2)).control(1, annotated=False),
        lambda a: lib.DiagonalGate(np.exp(1j * np.arange(8))),
        lambda a: lib.PermutationGate([2, 0, 1]),
        lambda a: lib.PauliEvolutionGate(SparsePauliOp(["XX", "YY"], [1, 0.3]), a),
        lambda a: lib.PauliEvolutionGate(SparsePauliOp(["XI", "ZZ"], [1, 0.3]), a),
    ],
)
def test_nested_library_and_custom_gates(build):
    operation = build(ParameterVector("a", 1)[0])
    circuit = entangled(6)
    circuit.append(operation, [4, 1, 5, 0, 2, 3][: operation.num_qubits])
    parameters = list(circuit.parameters)
    assert_states_match(circuit, parameters[1::2], parameters[::2], atol=1e-8)


def test_clifford_up_to_its_global_phase():
    circuit = entangled(3)
    circuit.append(random_clifford(3, seed=0), [1, 2, 0])
    (expected,) = qiskit_states(circuit, [], [], torch.zeros(1, 0), torch.zeros(0))
    assert abs(np.vdot(expected.data, compile_states(circuit)()[0].numpy())) == pytest.approx(1)


def test_amplitude_encoding_beside_an_initialised_qubit():
    encoding, ansatz = raw_feature_vector(4), lib.real_amplitudes(4, reps=1)
    circuit = QuantumCircuit(4)
    circuit.compose(encoding, [3, 1], inplace=True)
    circuit.initialize([0.6, 0.8j], 0)
    circuit.compose(ansatz, inplace=True)
    assert_states_match(circuit, list(encoding.parameters), list(ansatz.parameters))


def test_a_circuit_routed_on_127_qubits_gives_the_original_states(case_study):
    circuit, inputs, weights = case_study
    backend = GenericBackendV2(127, coupling_map=CouplingMap.from_line(127), noise_info=False)
    routed = transpile(
        circuit, backend, initial_layout=[70, 66, 68], optimization_level=1, seed_transpiler=0
    )
    x, w = random_values(0, 3, inputs, weights)
    expected = [state.data for state in qiskit_states(circuit, inputs, weights, x, w)]
    np.testing.assert_allclose(compile_states(routed, inputs, weights)(x, w), expected, atol=1e-10)


@pytest.mark.slow
def test_local_observables_of_a_shallow_circuit_too_wide_for_one_state():
    x = ParameterVector("x", 60)
    circuit = QuantumCircuit(60)
    for qubit in range(60):
        circuit.ry(x[qubit], qubit)
    for qubit in range(0, 60, 2):
        circuit.cx(qubit, qubit + 1)
    observables = [SparsePauliOp.from_sparse_list([("Z", [q], 1)], 60) for q in range(1, 60, 2)]
    values, _ = random_values(0, 4, x, [])
    torch.testing.assert_close(
        compile_expectations(circuit, x, observables=observables)(values),
        values[:, ::2].cos() * values[:, 1::2].cos(),
    )
