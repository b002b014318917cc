import numpy as np
import pytest
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import Operator, SparsePauliOp, Statevector

from qmetric_lightning.errors import MemoryBudgetError, UnsupportedCircuitError
from qmetric_lightning.memory import require_memory
from qmetric_lightning.simulator import (
    METHODS,
    compile_expectations,
    compile_states,
)
from qmetric_lightning.simulator.circuit.channel import Channel
from qmetric_lightning.simulator.circuit.gates import Phase
from tests.simulator.circuits import entangled, random_circuit, random_values

ZZZ = [SparsePauliOp("ZZZ")]


@pytest.fixture
def built(monkeypatch):
    """The names of the methods that were asked for an executor."""
    names = []
    for name, method in METHODS.items():

        def executor(self, precision, name=name, original=method.executor):
            names.append(name)
            return original(self, precision)

        monkeypatch.setattr(method, "executor", executor)
    return names


def test_the_named_method_runs(method, built, case_study):
    compile_expectations(*case_study, observables=ZZZ, method=method)(
        *random_values(0, 2, *case_study[1:])
    )
    assert built == [method]


def test_the_cheapest_runs_while_it_has_the_memory(built, case_study, monkeypatch):
    def room_for_ten_rows(self, real, rows):
        require_memory(rows, 10, f"Running {rows} rows")

    monkeypatch.setattr(METHODS["kernel"], "require_memory", room_for_ten_rows)
    program = compile_expectations(*case_study, observables=ZZZ)
    x, w = random_values(0, 20, *case_study[1:])
    torch.testing.assert_close(program(x[:2], w), program(x, w)[:2])
    assert built == ["kernel", "stages"]
    with pytest.raises(MemoryBudgetError, match="Running 20 rows"):
        compile_expectations(*case_study, observables=ZZZ, method="kernel")(x, w)


def test_a_method_that_cannot_run_the_job_says_why(case_study):
    with pytest.raises(ValueError, match=r"one of .*'stages'.* but is 'fast'"):
        compile_states(*case_study, method="fast")
    with pytest.raises(UnsupportedCircuitError, match="'density' does not support states"):
        compile_states(*case_study, method="density")
    with pytest.raises(UnsupportedCircuitError, match="nor a Clifford gate"):
        compile_states(entangled(3), method="kernel")


def test_each_method_checks_its_own_memory():
    """Clifford gates do not grow the kernel's state, so it runs what the stages cannot hold."""
    angle, circuit = Parameter("angle"), QuantumCircuit(40)
    circuit.ry(angle, 0)
    circuit.cx(range(39), range(1, 40))
    observables, x = [SparsePauliOp("X" * 40)], torch.tensor([[0.3], [2.0]])
    torch.testing.assert_close(
        compile_expectations(circuit, [angle], observables=observables)(x), x.sin()
    )
    with pytest.raises(MemoryBudgetError, match="Simulating 40 qubits"):
        compile_expectations(circuit, [angle], observables=observables, method="stages")


@pytest.mark.parametrize("width", [40, 100])
def test_when_all_refuse_the_general_method_gives_the_reason(width):
    circuit = real_amplitudes(width, reps=1)
    with pytest.raises(MemoryBudgetError, match=f"Simulating {width} qubits"):
        compile_expectations(circuit, circuit.parameters, observables=[SparsePauliOp("X" * width)])


class GateByGate:
    """A whole method, as the manual describes it. It gives no gradients."""

    supports = frozenset({"states", "gates", "cpu"})

    def __init__(self, job, memory_budget):
        self.job, self.memory_budget = job, memory_budget

    def require_memory(self, real, rows):
        require_memory(32 * rows * 2**self.job.num_qubits, self.memory_budget, "Gate by gate")

    def cost(self, rows):
        return 3200 * len(self.job.gates)

    def executor(self, precision):
        return self

    def forward(self, per_row, shared, amplitudes, wanted):
        return torch.tensor(np.array([self.state(own, shared) for own in per_row])), None

    def state(self, own, shared):
        job, state = self.job, Statevector.from_int(0, 2**self.job.num_qubits)
        for gate in job.gates:
            if isinstance(gate, Phase):
                angle = 1.0
                if gate in job.angles:
                    table, terms = (job.per_row, own) if gate.per_row else (job.shared, shared)
                    angle = table.linear_map([job.angles[gate]], own.device)(terms[:, None]).item()
                matrix = np.diag(np.exp(1j * angle * gate.generator))
            else:
                matrix = gate.matrix
            state = state.evolve(Operator(matrix), list(gate.qubits))
        return state.data


def test_a_new_method_takes_one_class_and_one_line(monkeypatch):
    monkeypatch.setitem(METHODS, "gate by gate", GateByGate)
    circuit = random_circuit(0, 3, 20)
    values = random_values(0, 2, *circuit[1:])
    torch.testing.assert_close(
        compile_states(*circuit, method="gate by gate")(*values), compile_states(*circuit)(*values)
    )


def test_no_ideal_method_ignores_a_channel():
    circuit = QuantumCircuit(3)
    circuit.append(Channel(np.diag([1, 0.5, 0.5, 0.5])), [0])
    assert compile_expectations(circuit, observables=ZZZ)().item() == 0.5
    with pytest.raises(UnsupportedCircuitError, match="does not support noise"):
        compile_expectations(circuit, observables=ZZZ, method="stages")
