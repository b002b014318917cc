"""Instructions count for what they are, whatever they are called."""

import numpy as np
import pytest
import torch
from qiskit.circuit import (
    AnnotatedOperation,
    ControlModifier,
    Gate,
    InverseModifier,
    Parameter,
    ParameterVector,
    PowerModifier,
    QuantumCircuit,
)
from qiskit.circuit import library as lib
from qiskit.quantum_info import SparsePauliOp, random_unitary
from qiskit.synthesis import MatrixExponential, QDrift

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator import (
    compile_states,
    flatten,
    is_barrier,
    is_delay,
    is_gate,
    is_measurement,
    is_reset,
    logical_qubits,
    measured_qubits,
)
from tests.simulator.circuits import STANDARD_GATES, assert_states_match, entangled

NAMES = [
    *("measure", "reset", "barrier", "delay", "box", "if_else", "for_loop", "break_loop"),
    *("ParameterizedInitialize", "initialize", "unitary", "PauliEvolution", "x", "u", "rx", "cx"),
]
ANGLE = Parameter("angle")


def block(name):
    inner = QuantumCircuit(1, name=name, global_phase=ANGLE / 3)
    inner.h(0)
    inner.ry(ANGLE, 0)
    return inner


def assert_acts_as_in_qiskit(operation):
    circuit = entangled(5)
    circuit.append(operation, [3, 0, 4, 1, 2][: operation.num_qubits])
    circuit.h(3)
    assert_states_match(circuit, [], list(circuit.parameters), rows=1, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_block_is_run_whatever_its_name(name):
    # Qiskit's own results go by some of these names, so the reference has a harmless one.
    def states(name, wrap):
        circuit = entangled(2)
        operation = wrap(block(name))
        circuit.append(operation, range(operation.num_qubits))
        circuit.h(0)
        return compile_states(circuit, [ANGLE])(torch.tensor([[0.4]]))

    for wrap in (QuantumCircuit.to_instruction, lambda b: b.to_gate().control(annotated=True)):
        torch.testing.assert_close(states(name, wrap), states("harmless", wrap))

    wide = QuantumCircuit(30)
    wide.append(block(name), [7])
    assert is_gate(wide.data[0])
    assert logical_qubits(wide) == [7]
    assert flatten(wide).count_ops() == {"h": 1, "ry": 1}


@pytest.mark.parametrize("name", NAMES)
def test_a_gate_without_a_definition_is_refused_whatever_its_name(name):
    circuit = QuantumCircuit(1)
    circuit.append(Gate(name, 1, []), [0])
    with pytest.raises(UnsupportedCircuitError, match="no definition"):
        compile_states(circuit)


def test_each_predicate_knows_its_own_instruction():
    circuit = QuantumCircuit(1, 1)
    circuit.measure(0, 0), circuit.reset(0), circuit.delay(5), circuit.barrier(), circuit.x(0)
    predicates = is_measurement, is_reset, is_delay, is_barrier, is_gate
    for items in (circuit.data, [item.operation for item in circuit.data]):
        np.testing.assert_equal(
            [[holds(item) for item in items] for holds in predicates], np.eye(5)
        )


def test_measurements_are_found_in_a_box_and_in_a_block_named_measure():
    inner, circuit = QuantumCircuit(2, 1, name="measure"), QuantumCircuit(3, 2)
    inner.measure(1, 0)
    circuit.append(inner, [0, 1], [1])
    with circuit.box():
        circuit.measure(2, 0)
    assert measured_qubits(circuit) == {1: 1, 0: 2}


def evolution(terms=("XI", "ZZ", "II"), time=ANGLE, **options):
    return lib.PauliEvolutionGate(SparsePauliOp(terms, [1, 0.7, 0.2]), time, **options)


def nested(gate):
    circuit = QuantumCircuit(gate.num_qubits, global_phase=0.3)
    circuit.append(gate, circuit.qubits)
    circuit.sx(0)
    return circuit.to_gate()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseWarning")
@pytest.mark.parametrize(
    "base",
    [
        evolution(),
        evolution(time=0.8),
        evolution(("XX", "YY", "II")),
        nested(evolution()),
        lib.UnitaryGate(random_unitary(4, seed=3)),
    ],
)
@pytest.mark.parametrize(
    "modifiers",
    [
        [],
        [ControlModifier(1)],
        [InverseModifier(), ControlModifier(2, ctrl_state=1)],
        [ControlModifier(1, ctrl_state=0), PowerModifier(-2), ControlModifier(1)],
    ],
)
def test_annotated_operations(base, modifiers):
    assert_acts_as_in_qiskit(AnnotatedOperation(base, modifiers))


@pytest.mark.slow
@pytest.mark.parametrize("name", STANDARD_GATES)
def test_annotated_standard_gates(name):
    template = STANDARD_GATES[name]
    gate = template.base_class(*ParameterVector("a", len(template.params)))
    controls = ControlModifier(min(2, 5 - gate.num_qubits), ctrl_state=1)
    assert_acts_as_in_qiskit(AnnotatedOperation(gate, [InverseModifier(), controls]))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseWarning")
def test_a_fractional_power_is_exact_or_refused():
    assert_acts_as_in_qiskit(AnnotatedOperation(evolution(time=3.0), PowerModifier(0.3)))
    with pytest.raises(UnsupportedCircuitError, match="fractional power"):
        assert_acts_as_in_qiskit(AnnotatedOperation(evolution(), PowerModifier(0.3)))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseWarning")
@pytest.mark.parametrize("synthesis", [QDrift(seed=0), MatrixExponential()])
def test_an_evolution_is_exact_whatever_its_synthesis(synthesis):
    assert_acts_as_in_qiskit(evolution(("XX", "YY", "ZZ"), synthesis=synthesis))
