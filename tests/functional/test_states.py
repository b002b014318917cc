import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from qiskit import quantum_info as qi

from qmetric_lightning import functional as F


def haar_states(count, n_qubits, seed=0):
    generator = np.random.default_rng(seed)
    return np.array([qi.random_statevector(2**n_qubits, generator).data for _ in range(count)])


def qiskit_entropy(state, kept):
    state = qi.Statevector(state)
    return qi.entropy(qi.partial_trace(state, sorted(set(range(state.num_qubits)) - set(kept))))


def qiskit_information(state, first, second):
    joint = qiskit_entropy(state, [*first, *second])
    return qiskit_entropy(state, first) + qiskit_entropy(state, second) - joint


def self_fidelity(states):
    return F.qcf(states, states)


ALL = [F.qce, F.eee, F.qmi, self_fidelity]


@pytest.fixture
def state(case_study):
    circuit, inputs, weights = case_study
    values = dict(zip(inputs + weights, [0.1, 0.2, 0.3, *np.arange(1, 13) / 10], strict=True))
    return qi.Statevector(circuit.assign_parameters(values))


def test_the_case_study_gives_the_reference_values(state):
    assert state.expectation_value(qi.Pauli("ZZZ")) == pytest.approx(0.0820131597, abs=1e-10)
    entropies = [float(F.eee(state, [qubit])) for qubit in range(3)]
    assert entropies == pytest.approx([0.8867559538, 0.9253808211, 0.5212861426], abs=1e-10)
    assert float(F.eee(state)) == entropies[0]
    assert float(F.qmi(state)) == pytest.approx(1.7735119077, abs=1e-10)
    assert float(F.qmi(state, [0], [1])) == pytest.approx(1.2908506324, abs=1e-10)


@given(st.permutations(range(5)), st.integers(1, 4), st.integers(1, 4), st.integers(0, 1000))
def test_entropies_match_qiskit(order, size, other_size, seed):
    states, first, second = haar_states(2, 5, seed), order[:size], order[size : size + other_size]
    entropy, information = F.eee_and_qmi(states, first, second)
    assert float(entropy) == pytest.approx(np.mean([qiskit_entropy(s, first) for s in states]))
    expected = np.mean([qiskit_information(s, first, second) for s in states])
    assert float(information) == pytest.approx(expected)


def test_the_pairwise_matrix_matches_qiskit(device):
    states = haar_states(2, 4)
    expected = np.zeros((4, 4))
    for i, j in combinations(range(4), 2):
        expected[i, j] = expected[j, i] = np.mean([qiskit_information(s, [i], [j]) for s in states])
    assert F.pairwise_qmi(torch.tensor(states, device=device)).cpu().numpy() == pytest.approx(
        expected
    )


def test_a_product_state_in_single_precision_has_no_entropy():
    product = torch.tensor(np.kron(haar_states(1, 3), haar_states(1, 3, seed=1))).cfloat()
    assert F.eee(product) == 0
    assert F.qmi(product, [0], [5]) == 0


def test_the_entropy_comes_from_the_smaller_side():
    ghz = torch.zeros(2**19)
    ghz[0] = ghz[-1] = 0.5**0.5
    # The subsystem's own density matrix would take 1 TB.
    assert float(F.eee(ghz, range(18))) == pytest.approx(1)


@pytest.mark.parametrize(("count", "n_qubits"), [(2, 1), (30, 2), (5, 6), (300, 7)])
def test_qce_is_the_sum_over_pairs(count, n_qubits):
    states = haar_states(count, n_qubits)
    pair_sum = sum(abs(np.vdot(a, b)) ** 2 for a, b in combinations(states, 2))
    assert 1 - float(F.qce(states)) == pytest.approx(pair_sum / (count * (count - 1)))


@pytest.mark.slow
def test_qce_of_equal_and_of_haar_states():
    assert float(F.qce(haar_states(1, 2).repeat(2**18, axis=0))) == pytest.approx(0.5)
    assert float(F.qce(haar_states(1000, 3))) == pytest.approx(float(F.haar_qce(3)), abs=2e-4)


@given(st.integers(0, 1000))
def test_qcf_matches_qiskit(seed):
    ideal, pure = haar_states(2, 2, seed), haar_states(2, 2, seed + 1)
    mixed = [qi.random_density_matrix(4, seed=seed + index).data for index in range(2)]
    for noisy in (mixed, pure):
        expected = list(map(qi.state_fidelity, ideal, noisy))
        assert float(F.qcf(ideal, noisy)) == pytest.approx(np.mean(expected))
        assert float(F.qcf(ideal[0], noisy[0])) == pytest.approx(expected[0])


@pytest.mark.parametrize("metric", ALL)
@pytest.mark.parametrize(
    "states",
    [
        [],
        torch.empty(0, 4),
        [[1, 0, 0, 0], [math.nan, 0, 0, 0]],
        [[1, 0, 0, 0], [math.inf, 0, 0, 0]],
    ],
)
def test_empty_and_non_finite_states_give_nan(metric, states):
    assert metric(states).isnan()


def test_other_undefined_cases_give_nan():
    assert F.qce([1, 0]).isnan()
    assert F.eee([1, 0]).isnan()
    assert F.qmi([1, 0]).isnan()
    assert F.qcf([1, 0], [[1, math.nan], [0, 0]]).isnan()
    assert F.pairwise_qmi([math.nan, 0, 0, 0])[0, 1].isnan()
    assert F.pairwise_qmi(torch.empty(0, 4))[0, 1].isnan()


@pytest.mark.parametrize("metric", [*ALL, F.pairwise_qmi])
@pytest.mark.parametrize(
    ("states", "message"),
    [
        (torch.ones(2, 4), "length 1; got 2"),
        (torch.zeros(2, 4), "length 1; got 0"),
        (torch.full((2, 4), 0.25), "length 1"),
        (torch.eye(3), r"2\*\*qubits"),
        (torch.ones(2, 4, 4), r"2\*\*qubits"),
        (1.0, r"2\*\*qubits"),
    ],
)
def test_unnormalised_and_wrongly_shaped_states_are_refused(metric, states, message):
    with pytest.raises(ValueError, match=message):
        metric(states)


def test_wrong_density_matrices_are_refused():
    with pytest.raises(ValueError, match="trace 1"):
        F.qcf([1, 0], torch.eye(2))
    with pytest.raises(ValueError, match="noisy must have shape"):
        F.qcf([1, 0], torch.eye(4) / 4)


@pytest.mark.parametrize("subsystem", [[], [3], [-1], [0, 0], [0.5], [0, 1, 2], 1])
def test_a_wrong_subsystem_is_refused(state, subsystem):
    with pytest.raises(ValueError, match="subsystem must"):
        F.eee(state, subsystem)


@pytest.mark.parametrize("metric", ALL)
def test_rounding_of_the_norm_and_the_memory_layout_change_nothing(metric, device):
    states = torch.tensor(haar_states(4, 3), device=device)
    expected = float(metric(states))
    for variant in (states * 1.0005, states.conj(), states.T.contiguous().T):
        assert float(metric(variant)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_wide_cut_has_the_entropy_of_its_singular_values(dtype):
    state = torch.randn(128, 128, dtype=dtype, generator=torch.Generator().manual_seed(0))
    state /= state.norm()
    shares = torch.linalg.svdvals(state).square()
    assert float(F.eee(state.flatten())) == pytest.approx(-float(shares @ shares.log2()))
