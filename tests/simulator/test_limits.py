import pickle

import numpy as np
import pytest
import torch
from qiskit import transpile
from qiskit.circuit import Gate, Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap

from qmetric_lightning.errors import MemoryBudgetError, UnsupportedCircuitError
from qmetric_lightning.simulator import (
    compile_angles,
    compile_expectations,
    compile_probabilities,
    compile_states,
    flatten,
)
from tests.simulator.circuits import qiskit_states, random_values


def _conditional(circuit):
    with circuit.if_test((0, 1)):
        circuit.x(1)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda c: (c.measure(0, 0), c.cx(0, 1)), "measures a qubit and then"),
        (lambda c: c.reset(0), "resets a qubit"),
        (lambda c: c.initialize([0, 1], 0), "resets a qubit"),
        (_conditional, "control flow"),
        (lambda c: c.append(Gate("opaque", 1, []), [0]), "'opaque' cannot be written"),
    ],
)
def test_a_circuit_without_one_final_state_is_refused(spoil, reason):
    circuit = QuantumCircuit(2, 1)
    circuit.h(0)
    spoil(circuit)
    with pytest.raises(UnsupportedCircuitError, match=reason):
        compile_states(circuit)


def test_an_ancilla_left_entangled_is_refused():
    circuit = QuantumCircuit(1)
    circuit.h(0)
    routed = transpile(circuit, coupling_map=CouplingMap.from_line(2), initial_layout=[0])
    routed.cx(0, 1)
    with pytest.raises(UnsupportedCircuitError, match="outside the circuit's layout"):
        compile_states(routed)


@pytest.mark.parametrize("width", [40, 1100])
def test_a_wide_circuit_is_refused_before_anything_is_allocated(width):
    circuit = real_amplitudes(width, reps=1)
    with pytest.raises(MemoryBudgetError, match=f"Simulating {width} qubits needs"):
        compile_probabilities(circuit, (), circuit.parameters)


def test_a_result_beyond_the_budget_is_refused(case_study):
    program = compile_states(*case_study, memory_budget=2**16)
    with pytest.raises(MemoryBudgetError, match="2000 × 8"):
        program(torch.zeros(2000, 3), torch.zeros(12))


def test_wrong_arguments_are_named(case_study):
    circuit, inputs, weights = case_study
    with pytest.raises(ValueError, match=r"fails for x\[2\]"):
        compile_states(circuit, inputs[:2], weights)
    with pytest.raises(ValueError, match=r"\(rows, 3\).*received \(4, 2\)"):
        compile_states(*case_study)(torch.zeros(4, 2), torch.zeros(12))
    with pytest.raises(UnsupportedCircuitError, match="apply_layout"):
        compile_expectations(*case_study, observables=[SparsePauliOp("ZZ")])
    with pytest.raises(UnsupportedCircuitError, match="not Hermitian"):
        compile_expectations(*case_study, observables=[SparsePauliOp("ZZZ", 1j)])


def test_empty_batches_and_rows_that_are_not_finite(method, case_study):
    program = compile_expectations(*case_study, method=method, observables=[SparsePauliOp("ZZZ")])
    x, w = random_values(0, 3, *case_study[1:])
    nothing = program(x[:0], w.requires_grad_())
    assert nothing.shape == (0, 1)
    assert not torch.autograd.grad(nothing.sum(), w)[0].any()
    x[0, 0], x[2, 1] = torch.nan, torch.inf
    assert program(x, w).isnan().flatten().tolist() == [True, False, True]


def test_angles_of_many_turns_keep_single_precision(method, case_study):
    observable = SparsePauliOp("ZZZ")
    x, w = (v.float() for v in random_values(0, 3, *case_study[1:]))
    x = 255 * x
    expected = [s.expectation_value(observable).real for s in qiskit_states(*case_study, x, w)]
    program = compile_expectations(*case_study, method=method, observables=[observable])
    np.testing.assert_allclose(program(x, w)[:, 0], expected, atol=5e-6)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(program))(x, w)[:, 0], expected, atol=5e-6)


def test_angles_are_those_that_depend_on_an_input():
    x, w = Parameter("x"), Parameter("w")
    circuit = QuantumCircuit(1, global_phase=x)
    circuit.rx(3 * x, 0)
    circuit.ry(w, 0)
    circuit.p(x * w, 0)
    angles = compile_angles(circuit, [x], [w])(torch.tensor([[1.0], [20.0]]), torch.tensor([0.5]))
    assert angles.tolist() == [[3.0, 0.5], [60.0, 10.0]]


def test_flatten_keeps_the_gates_alone(case_study):
    circuit = QuantumCircuit(3)
    circuit.append(case_study[0], range(3))
    circuit.measure_all()
    assert flatten(circuit).count_ops() == {"ry": 12, "cx": 12, "p": 6, "h": 3}
