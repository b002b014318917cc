import math

import numpy as np
import pytest
import torch
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit.transpiler import CouplingMap

from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.quantities.evidence import collect_evidence

X, W = ParameterVector("x", 1), ParameterVector("w", 3)
INPUTS = torch.linspace(0, 1, 101, dtype=torch.float64)[:, None]
WEIGHTS = torch.tensor([0.3, 0.5, 0.7], dtype=torch.float64)


def cosine_layer(readout=None):
    """<Z> on qubit 0 is cos(x + w0); w1 commutes with Z, and w2 acts on another qubit."""
    circuit = QuantumCircuit(2)
    circuit.ry(X[0], 0)
    circuit.ry(W[0], 0)
    circuit.rz(W[1], 0)
    circuit.rx(W[2], 1)
    return LayerCircuit(circuit, list(X), list(W), readout or [SparsePauliOp("IZ")])


def test_closed_forms(device):
    outputs = torch.cos(INPUTS + 0.3)
    tensors = (each.to(device) for each in (INPUTS, outputs + 0.25, WEIGHTS))
    evidence = collect_evidence(1, *tensors, cosine_layer())
    assert evidence.angle_span == pytest.approx(1 / math.tau)
    assert evidence.central_angle_span == pytest.approx(0.9 / math.tau)
    assert evidence.output_spread == pytest.approx(outputs.std(correction=0).item())
    assert evidence.output_error == pytest.approx(0.25)
    assert evidence.dead_weights == ["w[1]", "w[2]"]


@pytest.mark.parametrize("factor", [1e-9, 1.0, 1e6])
def test_sensitivity_ignores_an_observables_scale_and_constant(factor):
    layer = cosine_layer([factor * SparsePauliOp(["IZ", "II"], [1, 50])])
    evidence = collect_evidence(1, INPUTS[:1], None, WEIGHTS, layer)
    assert evidence.sensitivity == pytest.approx(math.sin(0.3))
    assert evidence.dead_weights == ["w[1]", "w[2]"]


def test_a_sum_of_local_terms_is_not_taken_for_a_plateau():
    weights = ParameterVector("w", 12)
    circuit = QuantumCircuit(12)
    for qubit, weight in enumerate(weights):
        circuit.ry(weight, qubit)
    total_z = SparsePauliOp.from_sparse_list([("Z", [qubit], 1) for qubit in range(12)], 12)
    layer = LayerCircuit(circuit, [], list(weights), [total_z])
    evidence = collect_evidence(1, torch.empty(1, 0), None, torch.ones(12), layer)
    assert evidence.sensitivity == pytest.approx(math.sin(1) / math.sqrt(12))
    assert evidence.rows == 0


def test_a_weight_at_a_stationary_point_is_not_dead():
    evidence = collect_evidence(1, INPUTS[:1], None, torch.zeros(3), cosine_layer())
    assert evidence.sensitivity == pytest.approx(0, abs=1e-12)
    assert evidence.typical_sensitivity > 0.3
    assert "w[0]" not in evidence.dead_weights


def test_sampling_noise_of_probabilities_matches_sampled_ones():
    ones = torch.sin((INPUTS + 0.3) / 2).square().numpy()
    sampled = np.random.default_rng(0).binomial(100, ones) / 100
    outputs = torch.tensor(np.hstack([1 - sampled, sampled]))
    layer = cosine_layer(Outcomes([0]))
    noise = OutputNoise(shots=100, gradient_shots=100)
    evidence = collect_evidence(1, INPUTS, outputs, WEIGHTS, layer, noise)
    assert evidence.output_error == pytest.approx(evidence.explained_error, rel=0.2)
    assert evidence.derivative_noise == pytest.approx(evidence.output_error / 2**0.5, rel=0.2)


def test_the_suggested_range_unwraps_the_case_study(case_study):
    circuit, inputs, weights = case_study
    layer = LayerCircuit(circuit, inputs, weights, [SparsePauliOp("ZZZ")])
    rows = torch.tensor(np.random.default_rng(0).normal(0, 3, (50, 3)))
    values = torch.linspace(0.1, 1.2, 12, dtype=torch.float64)
    states = [
        Statevector(circuit.assign_parameters([*row, *values.tolist()])) for row in rows.tolist()
    ]
    outputs = torch.tensor([state.expectation_value(layer.readout[0]).real for state in states])
    evidence = collect_evidence(1, rows, outputs, values, layer)
    shifted = math.pi - rows
    angles = 2 * shifted[:, [0, 0, 1]] * shifted[:, [1, 2, 2]]
    assert evidence.angle_span == pytest.approx(np.ptp(angles.numpy(), axis=0).max() / math.tau)
    assert evidence.suggested_input_range == (0, 0.5)
    assert evidence.output_error < 1e-6


def test_works_in_inference_mode_and_leaves_the_random_stream_alone():
    expected = collect_evidence(1, INPUTS, None, WEIGHTS, cosine_layer())
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert collect_evidence(1, INPUTS * 1, None, WEIGHTS * 1, cosine_layer()) == expected
    assert torch.equal(state, torch.get_rng_state())


def test_what_cannot_be_measured_is_left_out():
    too_wide = collect_evidence(1, INPUTS, None, WEIGHTS, cosine_layer(), memory_budget=1)
    assert too_wide.angle_span == pytest.approx(1 / math.tau)
    assert too_wide.sensitivity is None
    diverged = collect_evidence(1, INPUTS, None, WEIGHTS * math.nan, cosine_layer())
    assert (diverged.output_spread, diverged.dead_weights) == (None, [])
    assert collect_evidence(1, INPUTS[:0], INPUTS[:0]).output_spread is None


@pytest.mark.parametrize("constant", [0.0, 3.0])
def test_a_layer_with_no_circuit_still_shows_collapse(constant):
    assert collect_evidence(1, INPUTS, torch.full((101, 2), constant)).output_spread < 1e-12


@pytest.mark.parametrize("applied", [False, True])
def test_an_observable_that_ignores_the_layout_reads_stray_qubits(applied):
    plain = cosine_layer()
    width = plain.circuit.num_qubits
    routed = transpile(
        plain.circuit,
        coupling_map=CouplingMap.from_full(width + 1),
        initial_layout=list(range(1, width + 1)),
    )
    observable = SparsePauliOp("Z" * width).apply_layout(
        routed.layout if applied else None, width + 1
    )
    layer = LayerCircuit(routed, plain.input_params, plain.weight_params, [observable])
    assert collect_evidence(1, INPUTS, None, WEIGHTS, layer).stray_qubits == (
        [] if applied else [0]
    )


def test_noisy_outputs_may_have_exact_gradients():
    evidence = collect_evidence(1, INPUTS, None, WEIGHTS, cosine_layer(), OutputNoise(precision=2))
    assert (evidence.output_noise, evidence.derivative_noise) == (2, 0)
