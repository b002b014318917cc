from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector
from torch.utils.checkpoint import checkpoint

from qmetric_lightning.simulator import (
    METHODS,
    compile_expectations,
    compile_probabilities,
    compile_states,
)
from tests.simulator.circuits import random_circuit, random_observables, random_values


def assert_gradients_match_differences(program, x, w):
    """The forward pass is checked against Qiskit, so its differences are a fair reference."""
    assert torch.autograd.gradcheck(program, (x, w), fast_mode=True, atol=1e-7, rtol=1e-5)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 11), st.integers(0, 60), st.sampled_from([1, 2, 5]))
def test_random_circuits(method, seed, num_qubits, length, rows):
    circuit = random_circuit(seed, num_qubits, length)
    x, w = random_values(seed, rows, *circuit[1:])
    x.requires_grad_(seed % 2 == 0), w.requires_grad_(seed % 4 != 0)
    compilers = {
        "states": compile_states,
        "probabilities": partial(compile_probabilities, qubits=range(num_qubits)[::-2]),
        "expectations": partial(
            compile_expectations, observables=random_observables(seed, num_qubits)
        ),
    }
    for kind in sorted(METHODS[method].supports & compilers.keys()):
        program = compilers[kind](*circuit, method=method)
        assert_gradients_match_differences(program, x, w)


def test_closed_form(method, device):
    x, w = ParameterVector("x", 3), ParameterVector("w", 3)
    circuit = QuantumCircuit(3)
    for qubit in range(3):
        circuit.rx(x[qubit] * w[qubit], qubit)
    values = [v.to(device).requires_grad_() for v in random_values(0, 4, x, w)]
    program = compile_expectations(circuit, x, w, method=method, observables=[SparsePauliOp("ZZZ")])
    torch.testing.assert_close(
        torch.autograd.grad(program(*values).sum(), values),
        torch.autograd.grad((values[0] * values[1]).cos().prod(1).sum(), values),
    )


def test_amplitude_encoding():
    encoding, ansatz = raw_feature_vector(8), efficient_su2(3, reps=1)
    parameters = encoding.parameters, ansatz.parameters
    x, w = random_values(0, 3, *parameters)
    program = compile_probabilities(encoding.compose(ansatz), *parameters)
    assert_gradients_match_differences(program, x.requires_grad_(), w.requires_grad_())


@pytest.mark.slow
@pytest.mark.parametrize("rows_of_memory", [12, 40, 70, 120, 300])
@pytest.mark.parametrize("ansatz", [real_amplitudes, efficient_su2])
def test_chunking_undoing_and_recomputing_change_nothing(ansatz, rows_of_memory, device):
    encoding, layers = zz_feature_map(9, reps=2), ansatz(9, reps=3)
    circuit = encoding.compose(layers), encoding.parameters, layers.parameters
    values = [v.to(device).requires_grad_() for v in random_values(0, 13, *circuit[1:])]

    def run(**budget):
        outputs = compile_expectations(
            *circuit, observables=[SparsePauliOp("Z" * 9)], method="stages", **budget
        )(*values)
        return outputs, torch.autograd.grad(outputs.square().sum(), values)

    torch.testing.assert_close(run(memory_budget=(rows_of_memory + 4) * 2**9 * 16), run())


def test_calls_in_flight_do_not_share_memory(method, case_study):
    program = compile_expectations(*case_study, method=method, observables=[SparsePauliOp("XYZ")])
    x, w = random_values(0, 6, *case_study[1:])
    with torch.inference_mode():
        program(x[:3], w)
    w.requires_grad_()
    first, second = program(x[:3], w), program(x[3:], w)
    loss = first[:, 0].sum() + second[:, 0].sum()
    expected = torch.autograd.grad(program(x, w)[:, 0].sum(), w)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, w, retain_graph=True), expected)


def test_activation_checkpointing_and_offloading(case_study):
    program = compile_probabilities(*case_study)
    x, w = random_values(0, 4, *case_study[1:])
    w.requires_grad_()
    expected = torch.autograd.grad(program(x, w)[:, 0].sum(), w)
    with torch.autograd.graph.save_on_cpu():
        offloaded = program(x, w)
    for outputs in (offloaded, checkpoint(program, x, w, use_reentrant=False)):
        torch.testing.assert_close(torch.autograd.grad(outputs[:, 0].sum(), w), expected)


def test_autocast_does_not_lower_the_precision(method, case_study, device):
    program = compile_expectations(*case_study, method=method, observables=[SparsePauliOp("ZZZ")])
    x, w = (v.float().to(device).requires_grad_() for v in random_values(0, 4, *case_study[1:]))

    def run():
        outputs = program(x, w)
        return outputs, torch.autograd.grad(outputs.sum(), (x, w))

    with torch.autocast(device, torch.bfloat16):
        mixed = run()
    torch.testing.assert_close(mixed, run(), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 8, 9, 37])
def test_the_kernels_threads_change_no_bit(rows):
    circuit = random_circuit(1, 9, 80)
    program = compile_expectations(*circuit, observables=random_observables(3, 9), method="kernel")
    values = [v.float().requires_grad_() for v in random_values(0, rows, *circuit[1:])]

    def run(threads):
        torch.set_num_threads(threads)
        outputs = program(*values)
        return outputs, torch.autograd.grad(outputs.square().sum(), values)

    torch.testing.assert_close(run(3), run(1), rtol=0, atol=0)
