import math

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.transpiler import CouplingMap
from scipy import stats

from qmetric_lightning import entangling_capability, expressibility_kl, measure_expressibility
from qmetric_lightning.errors import MemoryBudgetError, NotMeasurableError


def published_circuit(number):
    """A four-qubit, one-layer circuit of Sim, Johnson and Aspuru-Guzik (2019)."""
    circuit, angles = QuantumCircuit(4), iter(ParameterVector("θ", 11))
    chain = [(3, 2), (2, 1), (1, 0)]

    def rotate(*gates):
        for gate in gates:
            for qubit in range(4):
                gate(next(angles), qubit)

    if number <= 3:
        rotate(circuit.rx, circuit.rz)
        for pair in chain if number == 2 else ():
            circuit.cx(*pair)
        for pair in chain if number == 3 else ():
            circuit.crz(next(angles), *pair)
    elif number == 9:
        circuit.h(range(4))
        circuit.cz(*zip(*chain, strict=True))
        rotate(circuit.rx)
    else:
        rotate(circuit.ry)
        circuit.cz(*zip(*chain, (0, 3), strict=True))
        rotate(circuit.ry)
    return circuit


def one_rotation(gate, angle=lambda x: x):
    circuit = QuantumCircuit(1)
    getattr(circuit, gate)(angle(Parameter("x")), 0)
    return circuit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "divergence", "entanglement"),
    [(1, 0.30, 0), (2, 0.29, 0.621), (3, 0.24, 0.17), (9, 0.68, 1), (10, 0.23, 0.375)],
)
def test_the_published_circuits(number, divergence, entanglement):
    estimates = measure_expressibility(published_circuit(number)).estimates
    assert estimates["expressibility_kl"].value == pytest.approx(divergence, abs=0.045)
    assert estimates["entangling_capability"].value == pytest.approx(entanglement, abs=0.012)


def test_product_states_have_exactly_no_entanglement():
    assert entangling_capability(published_circuit(1)).interval == (0, 0)


@pytest.mark.parametrize("bound", [False, True])
def test_a_circuit_that_ignores_its_parameters(bound):
    circuit = QuantumCircuit(3)
    circuit.rz(0.3 if bound else Parameter("x"), 0)
    assert float(expressibility_kl(circuit, pairs=50)) == pytest.approx(7 * math.log(75))


def test_a_deep_circuit_scores_as_haar_states_do():
    estimates = measure_expressibility(efficient_su2(3, reps=12)).estimates
    divergence, entanglement = list(estimates.values())[1:]
    assert divergence.interval[0] == 0
    assert divergence.value == pytest.approx(divergence.reference, rel=0.5)
    assert entanglement.reference == 6 / 9
    assert entanglement.interval[0] < 6 / 9 < entanglement.interval[1]


@pytest.mark.slow
def test_the_interval_covers_the_true_divergence():
    # One RY gives the fidelity cos²(δ/2), which follows the arcsine law; Haar's is uniform.
    truth = stats.entropy(np.diff(stats.arcsine.cdf(np.linspace(0, 1, 76))), np.ones(75))
    circuit = one_rotation("ry")
    intervals = [expressibility_kl(circuit, pairs=2000, seed=seed).interval for seed in range(100)]
    assert sum(low <= truth <= high for low, high in intervals) >= 90
    assert max(high - low for low, high in intervals) < truth / 2


@pytest.mark.slow
def test_only_haar_bins_tell_wide_circuits_apart():
    real, general = (
        measure_expressibility(build(10, reps=12), pairs=400, bins=20).estimates
        for build in (real_amplitudes, efficient_su2)
    )
    assert real["expressibility_kl"].value < 1e-6
    key = "expressibility_kl_haar_bins"
    assert real[key].interval[0] > general[key].interval[1]


def test_the_seed_alone_decides_the_values(case_study):
    circuit, random_state, done = case_study[0], torch.get_rng_state(), []
    whole = measure_expressibility(circuit, pairs=301)
    chunked = measure_expressibility(
        circuit, pairs=301, memory_budget=10**5, on_progress=done.append
    )
    assert len(done) > 1
    assert sum(done) == sum(whole.counts) == 301
    assert chunked.haar_bin_counts == whole.haar_bin_counts
    assert measure_expressibility(circuit, pairs=301, seed=1).counts != whole.counts
    assert list(whole.estimates.values()) == [
        expressibility_kl(circuit, pairs=301),
        expressibility_kl(circuit, pairs=301, haar_bins=True),
        entangling_capability(circuit, draws=301),
    ]
    assert torch.equal(random_state, torch.get_rng_state())


def test_a_transpiled_circuit_keeps_its_own_width(case_study):
    on_device = transpile(
        case_study[0],
        coupling_map=CouplingMap.from_line(60),
        basis_gates=["rz", "sx", "cx"],
        seed_transpiler=0,
    )
    for measure in (expressibility_kl, entangling_capability):
        assert float(measure(on_device)) == pytest.approx(float(measure(case_study[0])), abs=1e-3)


def test_what_cannot_be_measured_says_why():
    with pytest.raises(MemoryBudgetError, match="40 qubits"):
        expressibility_kl(real_amplitudes(40))
    with pytest.raises(NotMeasurableError, match="undefined"):
        expressibility_kl(one_rotation("ry", Parameter.arcsin))
    with pytest.raises(ValueError, match="at least 2"):
        expressibility_kl(real_amplitudes(2), pairs=0)
    with pytest.raises(TypeError, match="functional"):
        entangling_capability(torch.ones(2, 4))
