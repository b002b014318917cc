import json
import pickle
from itertools import pairwise

import numpy as np
import pytest
from qiskit import transpile
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import (
    PauliEvolutionGate,
    XXPlusYYGate,
    efficient_su2,
    real_amplitudes,
    zz_feature_map,
)
from qiskit.quantum_info import Operator, SparsePauliOp

from qmetric_lightning import lie_dimension
from qmetric_lightning.errors import NotMeasurableError


def ansatz(n, singles, pairs, ring=False, shared=False):
    circuit = QuantumCircuit(n)
    edges = [*pairwise(range(n)), *[(n - 1, 0)] * ring]
    for gate in (*singles, *pairs):
        common = Parameter(f"θ_{gate}")
        for on in [(qubit,) for qubit in range(n)] if gate in singles else edges:
            getattr(circuit, gate)(common if shared else Parameter(f"θ_{gate}{on}"), *on)
    return circuit


def dense_dimension(circuit):
    """From the matrices U(0)† ∂U, for a circuit that uses each parameter in one gate."""
    zero = np.zeros(circuit.num_parameters)

    def unitary(values):
        return Operator(circuit.assign_parameters(values)).data

    size, start, basis = 2**circuit.num_qubits, unitary(zero).conj().T, []
    generators = []
    for step in np.eye(len(zero)) * 0.5:
        angles, vectors = np.linalg.eig(start @ unitary(step))
        generators.append(vectors * np.angle(angles) @ np.linalg.inv(vectors))
    waiting = [g - np.trace(g) / size * np.eye(size) for g in generators]
    for matrix in waiting:
        for _ in range(2):
            matrix = matrix - sum(np.vdot(known, matrix) * known for known in basis)
        if np.linalg.norm(matrix) > 1e-6:
            basis.append(matrix / np.linalg.norm(matrix))
            waiting += [basis[-1] @ g - g @ basis[-1] for g in generators]
    return len(basis)


@pytest.mark.parametrize("n", [3, 4, 5])
def test_the_published_algebras(n):
    assert lie_dimension(ansatz(n, ["rx"], ["rzz"])) == n * (2 * n - 1)
    assert lie_dimension(ansatz(n, ["rx"], ["rzz"], ring=True)) == 2 * n * (2 * n - 1)
    assert lie_dimension(ansatz(n, ["rx"], ["rzz"], shared=True)) == n**2
    assert lie_dimension(ansatz(n, ["rx"], ["rzz"], ring=True, shared=True)) == 3 * n - 1
    assert lie_dimension(ansatz(n, [], ["rxx", "ryy"])) == n * (n - 1)
    assert lie_dimension(ansatz(n, [], ["rxx", "ryy", "rzz"])) == 4 ** (n - 1) - (1 if n % 2 else 4)
    assert lie_dimension(ansatz(n, ["rx", "ry"], ["rzz"])) == 4**n - 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_fixed_gates_of_any_kind_turn_the_generators(seed):
    random, circuit = np.random.default_rng(seed), QuantumCircuit(3)
    for weight in ParameterVector("θ", random.integers(2, 5)):
        a, b, c = random.permutation(3).tolist()
        name, *arguments = [
            *[("rx", weight, a), ("ry", 2 * weight + 0.4, a), ("rzz", weight, a, b)],
            *[("crx", weight, a, b), ("append", XXPlusYYGate(weight, 0.3), [a, b])],
        ][random.integers(5)]
        getattr(circuit, name)(*arguments)
        fixed = [("t", a), ("h", b), ("cx", c, a), ("ry", 0.7, b), ("ccx", a, b, c), ("cs", a, c)]
        name, *arguments = fixed[random.integers(6)]
        getattr(circuit, name)(*arguments)
    assert lie_dimension(circuit) == dense_dimension(circuit)


def test_a_shared_weight_is_one_generator_however_its_gates_are_ordered():
    circuit, (beta, gamma) = QuantumCircuit(5), ParameterVector("θ", 2)
    for _ in range(2):
        for qubit in range(4):
            circuit.rzz(gamma, qubit, qubit + 1)
            circuit.rx(beta, qubit)
        circuit.rx(beta, 4)
    assert lie_dimension(circuit) == 25


def test_encoding_gates_do_not_count():
    encoding, ising = zz_feature_map(3, reps=1), ansatz(3, ["rx"], ["rzz"])
    first = lie_dimension(encoding.compose(ising))
    assert first == 15
    assert "between" not in " ".join(first.lead())
    assert "between" in " ".join(lie_dimension(ising.compose(encoding).compose(ising)).lead())


@pytest.mark.slow
def test_a_wide_polynomial_algebra_is_exact_and_an_exponential_one_a_bound():
    assert lie_dimension(ansatz(50, ["rx"], ["rzz"])) == 4950
    assert lie_dimension(ansatz(12, ["rx"], ["rzz"], shared=True)) == 144
    for circuit in (efficient_su2(30), ansatz(12, ["rx", "ry"], ["rzz"], shared=True)):
        bound = lie_dimension(circuit, limit=500)
        assert not bound.is_exact
        assert repr(bound) == f"{bound}" == f"at least {int(bound)}"
        assert "lower bound" in str(bound)


def test_it_is_a_whole_number():
    dimension = lie_dimension(real_amplitudes(3, reps=3))
    assert (dimension + 1, dimension < 29, float(dimension), f"{dimension}") == (29, True, 28, "28")
    assert json.dumps(dimension) == "28"
    assert len(range(dimension)) == 28
    assert str(pickle.loads(pickle.dumps(dimension))) == str(dimension)


def test_a_bound_circuit_is_refused():
    with pytest.raises(NotMeasurableError, match="unbound"):
        lie_dimension(real_amplitudes(2, reps=1).assign_parameters([1, 2, 3, 4]))


def test_an_angle_that_was_rounded_in_a_file_is_still_a_half_turn():
    circuit = QuantumCircuit(1)
    for weight in ParameterVector("θ", 2):
        circuit.rx(weight, 0)
        circuit.rz(3.1415927, 0)
    assert lie_dimension(circuit) == 1


def test_weights_count_inside_any_function():
    circuit, x, w = QuantumCircuit(2), Parameter("x"), ParameterVector("w", 2)
    circuit.ry((x - 1).log(), 1)
    circuit.rx((w[0] - 1).log(), 0)
    circuit.rz(w[1] * x, 0)
    assert lie_dimension(circuit) == 3


def triangle(angle):
    """Hops between three qubits, whose phases add up to 0 on the way round."""
    circuit = QuantumCircuit(3)
    for multiple, pair in [(1, [0, 1]), (3, [1, 2]), (-4, [2, 0])]:
        circuit.append(XXPlusYYGate(Parameter(f"θ{pair}"), multiple * angle), pair)
    return circuit


@pytest.mark.slow
@pytest.mark.parametrize("angle", [0.3, 1.2345, np.pi / 4 - 0.1])
def test_related_fixed_angles_stay_related(angle):
    dimension = lie_dimension(circuit := triangle(angle))
    assert dimension == dense_dimension(circuit) == lie_dimension(triangle(0))
    assert dimension.is_exact


def test_what_may_hide_a_relation_gives_an_upper_bound():
    chain = QuantumCircuit(3)
    terms = SparsePauliOp(["IXX", "IYY", "IZZ", "XXI", "YYI", "ZZI"])
    chain.append(PauliEvolutionGate(terms, Parameter("θ")), range(3))
    twice, weight = QuantumCircuit(2), Parameter("θ")
    twice.rx(weight, [0, 1, 0])
    twice.t(0)
    twice.rx(weight, 1)
    for circuit in (triangle(2**0.5), chain, twice):
        bound = lie_dimension(circuit)
        assert (bound.is_exact, bound.is_upper_bound) == (False, True)
        assert repr(bound) == f"at most {int(bound)}"
        assert "upper bound" in str(bound)
    circuit = ansatz(2, ["rx", "ry"], ["rzz"])
    circuit.rz(2**0.5, 0)
    circuit.rx(Parameter("last"), 0)
    assert repr(lie_dimension(circuit)) == "15"  # the gates before that angle make them all


def test_only_the_ratio_of_a_shared_weights_factors_matters():
    circuit = QuantumCircuit(2)
    for weight, scale in zip(ParameterVector("θ", 2), (np.pi, 1), strict=True):
        circuit.rx(scale * weight, 0)
        circuit.rx(3 * scale * weight, 1)
    assert repr(lie_dimension(circuit)) == "1"


@pytest.mark.parametrize("reused", [False, True])
def test_layers_of_shared_weights_survive_the_transpilers_order(reused):
    circuit, weights = QuantumCircuit(3), ParameterVector("θ", 3)
    for layer, gate in enumerate([circuit.rx, circuit.ry, circuit.rx]):
        gate(weights[layer % 2 if reused else layer], range(3))
        circuit.rz(0.3, range(3))
    transpiled = transpile(circuit, basis_gates=["rx", "ry", "rz"], optimization_level=0)
    assert lie_dimension(transpiled) == lie_dimension(circuit) == 3  # all qubits turn as one
