import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap

from qmetric_lightning import plateau_scan
from qmetric_lightning.analysis.decay import fit_decay
from qmetric_lightning.errors import MemoryBudgetError

WIDTHS = [2, 4, 6, 8]


def rotations(n, gate="rx"):
    circuit = QuantumCircuit(n)
    for qubit, angle in enumerate(ParameterVector("θ", n)):
        getattr(circuit, gate)(angle, qubit)
    return circuit


def global_cost(n):
    """1 - P(0…0)."""
    return SparsePauliOp.from_operator(np.diag(np.arange(2**n) > 0).astype(float))


def local_cost(n):
    """1 - the mean of P(qubit = 0)."""
    terms = [("Z", [qubit], -1 / (2 * n)) for qubit in range(n)]
    return SparsePauliOp.from_sparse_list([("", [], 0.5), *terms], n)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observable", "variance", "verdict", "decay"),
    [
        (global_cost, lambda n: (3 / 8) ** (n - 1) / 8, "exponential", 3 / 8),
        (None, lambda n: 2.0**-n, "exponential", 1 / 2),
        (local_cost, lambda n: 1 / (8 * n**2), "not_exponential", None),
    ],
)
def test_the_closed_forms(observable, variance, verdict, decay):
    scan = plateau_scan(rotations, WIDTHS, observable=observable)
    assert scan.variances == pytest.approx([variance(n) for n in WIDTHS], rel=0.1)
    assert scan.verdict == verdict
    assert str(scan).startswith(verdict)
    if decay:
        assert scan.decay_per_qubit == pytest.approx(decay, abs=0.01)
        assert scan.decay_interval[0] < decay < scan.decay_interval[1]


@pytest.mark.slow
def test_a_deep_circuit_has_a_plateau_under_a_local_cost_and_a_shallow_one_has_none():
    def verdict(reps):
        def build(n):
            return efficient_su2(n, reps=reps(n), entanglement="pairwise")

        return plateau_scan(build, WIDTHS, lambda n: SparsePauliOp("I" * (n - 1) + "Z")).verdict

    assert verdict(lambda n: 4 * n) == "exponential"
    assert verdict(lambda n: 1) == "not_exponential"


def test_the_variance_is_about_the_mean_under_any_initial_distribution():
    drawn = {}

    def initial(generator, shape):
        drawn.setdefault(shape[1], []).append(generator.normal(1, 0.1, shape))
        return drawn[shape[1]][-1]

    with torch.inference_mode():
        scan = plateau_scan(rotations, [3, 1], local_cost, draws=450, initial=initial)
    gradients = [np.sin(np.concatenate(drawn[n])) / (2 * n) for n in (3, 1)]
    expected = [gradient.var(axis=0, ddof=1).mean() for gradient in gradients]
    assert scan.variances == pytest.approx(expected, rel=1e-4)
    assert (scan.draws, scan.verdict) == ([450, 450], "inconclusive")


def test_gradients_below_single_precision_are_measured_and_zero_is_zero():
    tiny = plateau_scan(
        rotations, [1, 2], local_cost, initial=lambda rng, shape: rng.normal(1, 1e-9, shape)
    )
    assert tiny.variances[0] == pytest.approx((1e-9 * math.cos(1) / 2) ** 2, rel=0.1, abs=0)
    flat = plateau_scan(lambda n: rotations(n, "rz"), WIDTHS)
    assert flat.variances == [0] * 4
    assert math.isnan(flat.decay_per_qubit)
    assert str(flat).startswith("inconclusive. At 2 qubits the gradient does not vary")


def test_the_seed_alone_decides_and_a_layout_changes_nothing():
    def on_device(n):
        line = CouplingMap.from_line(30)
        return transpile(real_amplitudes(n), coupling_map=line, initial_layout=range(9, 9 + n))

    def variances(build=real_amplitudes, **options):
        return plateau_scan(build, [2, 5], local_cost, draws=20, **options).variances

    random_state = torch.get_rng_state()
    assert variances(on_device) == pytest.approx(variances(), rel=1e-4)
    assert variances(memory_budget=2**15) == pytest.approx(variances(), rel=1e-4)
    assert variances(seed=1) != variances()
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.slow
@given(
    power=st.floats(0, 4),
    offset=st.floats(0, 3),
    factor=st.floats(0.2, 0.7),
    noise=st.sampled_from([0.01, 0.05]),
    seed=st.integers(0, 99),
)
def test_the_verdict_is_never_the_wrong_one(power, offset, factor, noise, seed):
    n = np.arange(2, 13, 2)
    scatter = np.random.default_rng(seed).normal(1, noise, len(n))
    polynomial, exponential = (n + offset) ** -power * scatter, n**-power * factor**n * scatter
    assert fit_decay(n, polynomial, noise * polynomial).verdict != "exponential"
    assert fit_decay(n, exponential, noise * exponential).verdict == "exponential"


def test_too_little_evidence_is_inconclusive():
    scan = plateau_scan(rotations, [5, 6, 7], draws=20)
    assert scan.verdict == "inconclusive"
    assert "more widths" in str(scan)


def test_the_plot_shows_the_variances_and_the_fit():
    scan, ax = plateau_scan(rotations, WIDTHS, draws=50), Figure().subplots()
    assert scan.plot(ax) is ax.figure
    points, fit = (line.get_ydata() for line in ax.lines)
    assert list(points) == scan.variances
    assert fit[1] / fit[0] == pytest.approx(scan.decay_per_qubit**2)
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"qubits": 4}, ValueError, "two or more"),
        ({"qubits": [2, 2, 3]}, ValueError, "different"),
        ({"qubits": [0, 2]}, ValueError, "at least 1"),
        ({"qubits": [2, 40], "build": real_amplitudes}, MemoryBudgetError, "40 qubits"),
        ({"build": QuantumCircuit}, ValueError, "free parameters"),
        ({"observable": SparsePauliOp("Z")}, TypeError, "functions of the width"),
        ({"observable": lambda n: SparsePauliOp("Z")}, ValueError, "observables act on"),
        ({"draws": 1}, ValueError, "draws"),
        ({"initial": lambda rng, shape: [0.0]}, ValueError, "must return shape"),
        ({"initial": lambda rng, shape: np.full(shape, np.nan)}, ValueError, "not finite"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        plateau_scan(**{"build": rotations, "qubits": [2, 3], **arguments})
