import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from qiskit.quantum_info import partial_trace, purity, random_statevector
from scipy import stats

from qmetric_lightning.functional.haar_divergence import (
    FidelityBins,
    expressibility_kl,
    expressibility_kl_haar_bins,
)
from qmetric_lightning.functional.meyer_wallach import entangling_capability, meyer_wallach


@given(num_qubits=st.integers(1, 5), bins=st.integers(2, 100), seed=st.integers(0, 99))
def test_both_divergences_match_scipy(num_qubits, bins, seed):
    fidelities = np.random.default_rng(seed).beta(1, 4, size=300)
    haar, steps = stats.beta(1, 2**num_qubits - 1), np.linspace(0, 1, bins + 1)
    for function, edges in [
        (expressibility_kl, steps),
        (expressibility_kl_haar_bins, haar.ppf(steps)),
    ]:
        expected = stats.entropy(np.histogram(fidelities, edges)[0], -np.diff(haar.sf(edges)))
        assert function(torch.tensor(fidelities), num_qubits, bins) == pytest.approx(expected)


@pytest.mark.parametrize("num_qubits", [1, 4, 10, 30])
def test_a_constant_state_has_the_closed_form_at_any_width(num_qubits, device):
    ones = torch.full((9,), 1 + 1e-6, device=device)
    assert expressibility_kl(ones, num_qubits) == pytest.approx((2**num_qubits - 1) * math.log(75))
    assert expressibility_kl_haar_bins(ones, num_qubits) == pytest.approx(math.log(75))


def test_the_floor_on_haar_bins_is_the_chi_squared_mean():
    assert FidelityBins.of_equal_haar_mass(8).floor(5000) == pytest.approx(74 / 10_000, rel=0.05)


@pytest.mark.parametrize("function", [expressibility_kl, expressibility_kl_haar_bins])
def test_bad_fidelities(function):
    assert function(torch.zeros(0), 2).isnan()
    assert function(torch.tensor([0.5, math.nan]), 2).isnan()
    for arguments, message in [
        ((torch.tensor([0.5, 4.0]), 2), "Normalise"),
        ((torch.zeros(3, 4), 2), r"shape \(3, 4\)"),
        ((torch.zeros(3), 0), "num_qubits"),
        ((torch.zeros(3), 2, 1), "bins"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)


@given(num_qubits=st.integers(2, 5), seed=st.integers(0, 99))
def test_meyer_wallach_matches_qiskit(num_qubits, seed):
    state, qubits = random_statevector(2**num_qubits, seed=seed), set(range(num_qubits))
    purities = [purity(partial_trace(state, list(qubits - {kept}))).real for kept in qubits]
    expected = 2 * (1 - np.mean(purities))
    assert float(meyer_wallach(state.data)) == pytest.approx(expected)


def test_haar_states_have_the_closed_form(device):
    states = torch.randn(4000, 8, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    states /= states.norm(dim=1, keepdim=True)
    assert float(entangling_capability(states.to(device))) == pytest.approx(6 / 9, abs=0.01)


def test_bad_states():
    assert entangling_capability(torch.zeros(0, 4)).isnan()
    with pytest.raises(ValueError, match="length 1"):
        entangling_capability(torch.ones(2, 4))
    assert entangling_capability(torch.full((2, 4), math.nan)).isnan()
    with pytest.raises(ValueError, match=r"2\*\*qubits"):
        entangling_capability(torch.ones(2, 6))
