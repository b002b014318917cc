"""Each of the kernel's paths against Qiskit, with its thresholds lowered to fit small circuits."""

import platform
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector, random_pauli_list
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.simulator import (
    compile_expectations,
    compile_probabilities,
    compile_states,
    openmp,
)
from qmetric_lightning.simulator.compiled import compiled_executor
from qmetric_lightning.simulator.compiled.machine_code import (
    Processor,
    Target,
    optimised,
    this_processor,
)
from qmetric_lightning.simulator.compiled.steps import write_step
from qmetric_lightning.simulator.kernel import kernel_method, kernel_tables, ordering, sweep_steps
from tests.simulator.circuits import qiskit_states, random_circuit, random_values

HOST = this_processor()
LESSER = {
    "avx2": Processor(HOST.triple, "haswell", "+avx2,+fma"),
    "ssse3": Processor(HOST.triple, "core2", "+ssse3"),  # which moves bytes, as ARM does
    "sse2": Processor(HOST.triple, "x86-64", "+sse2"),
}


def small_blocks(patch):
    patch.setattr(kernel_tables, "BLOCK_BYTES", 2**10)
    patch.setattr(kernel_tables, "_CACHED_BYTES", 2**12)
    patch.setattr(ordering, "_WINDOW", 23)


def threads(patch):
    small_blocks(patch)
    patch.setattr(torch, "get_num_threads", lambda: 3)
    patch.setattr(kernel_method, "MICROSECONDS_TO_START", 1e-9)


def own_threads(patch):
    threads(patch)
    patch.setattr(openmp, "run_in_parallel", None)


def no_room_for_states(patch):
    threads(patch)
    passes = kernel_method.KernelPasses
    patch.setattr(
        kernel_method,
        "KernelPasses",
        lambda *given: passes(*given[:-1], given[-1]._replace(keeps_states=False)),
    )


def lesser(feature, patch):
    if platform.machine() != "x86_64" or f"+{feature}" not in HOST.features.split(","):
        pytest.skip(f"needs {feature}")
    small_blocks(patch)
    patch.setattr(compiled_executor, "this_processor", lambda: LESSER[feature])


PATHS = {
    "as it is": lambda patch: None,
    **{path.__name__: path for path in (small_blocks, threads, own_threads, no_room_for_states)},
    **{feature: partial(lesser, feature) for feature in LESSER},
}


@pytest.fixture(params=PATHS, scope="module")
def path(request):
    with pytest.MonkeyPatch.context() as patch:
        PATHS[request.param](patch)
        yield


def assert_matches_qiskit(circuit, seed, rows, states=qiskit_states):
    """All that can be read, in both precisions, and its slope in a random direction."""
    rng, n = np.random.default_rng(seed), circuit[0].num_qubits
    qubits = rng.permutation(n)[: rng.integers(1, n + 1)].tolist()
    observables = [
        SparsePauliOp(random_pauli_list(n, count, seed, phase=False), rng.normal(size=count))
        for count in (1, 30)
    ] + [SparsePauliOp("Z" * n)]
    readouts = {
        compile_states: lambda state: state.data,
        partial(compile_probabilities, qubits=qubits): lambda state: state.probabilities(qubits),
        partial(compile_expectations, observables=observables): lambda state: [
            state.expectation_value(observable).real for observable in observables
        ],
    }
    values, varied = random_values(seed, rows, *circuit[1:]), [[0], [1], [0, 1]][rng.integers(3)]
    moves = [torch.tensor(rng.normal(size=v.shape)) * (at in varied) for at, v in enumerate(values)]
    around = [
        states(*circuit, *(value + step * move for value, move in zip(values, moves, strict=True)))
        for step in (0, 1e-6, -1e-6)
    ]
    for compile_readout, read in readouts.items():
        expected, up, down = (np.array([read(state) for state in own]) for own in around)
        by_output = rng.normal(size=(*expected.shape, 2)) @ [1, 1j]
        by_output = by_output if np.iscomplexobj(expected) else by_output.real
        slope = np.vdot(by_output, up - down).real / 2e-6
        program = compile_readout(*circuit, method="kernel")
        for real, error in ((torch.float64, 1e-10), (torch.float32, 3e-5)):
            leaves = [
                v.to(real, copy=True).requires_grad_(at in varied) for at, v in enumerate(values)
            ]
            with torch.no_grad():
                np.testing.assert_allclose(program(*leaves), expected, atol=error)
            outputs = program(*leaves)
            np.testing.assert_allclose(outputs.detach(), expected, atol=error)
            outputs.backward(torch.tensor(by_output).to(outputs.dtype))
            found = sum(
                (leaves[at].grad * moves[at]).sum() for at in varied if leaves[at].grad is not None
            )
            assert found == pytest.approx(slope, rel=1e-6 + error, abs=1e-6 + 30 * error)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(1, 10), st.integers(0, 50), st.sampled_from([1, 2, 4]))
def test_random_circuits(path, seed, num_qubits, length, rows):
    assert_matches_qiskit(random_circuit(seed, num_qubits, length), seed, rows)


@pytest.mark.slow
@pytest.mark.parametrize(("num_qubits", "rows"), [(3, 37), (5, 17), (9, 1)])
def test_products_of_inputs_and_weights(path, num_qubits, rows):
    circuit, ansatz = zz_feature_map(num_qubits, reps=1), efficient_su2(num_qubits, reps=2)
    x, w = list(circuit.parameters), list(ansatz.parameters)
    circuit.compose(ansatz, inplace=True)
    circuit.rx(x[0] * w[1] + x[1] ** 2, 0)
    circuit.p((w[0] - 1) * (w[2] + w[0]), 1)
    assert_matches_qiskit((circuit, x, w), num_qubits, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoded", "rows", "ansatz"), [([2, 0], 19, efficient_su2), (range(9), 2, real_amplitudes)]
)
def test_amplitude_encoding(path, encoded, rows, ansatz):
    encoding, layers = raw_feature_vector(2 ** len(encoded)), ansatz(len(encoded) + 1, reps=1)
    circuit = QuantumCircuit(layers.num_qubits).compose(encoding, encoded).compose(layers)
    places = sum((np.arange(2 ** len(encoded)) >> at & 1) << q for at, q in enumerate(encoded))

    def states(circuit, inputs, weights, x, w):
        starts = np.zeros((len(x), 2**layers.num_qubits))
        starts[:, places] = x / x.norm(dim=1, keepdim=True)
        return [Statevector(start).evolve(layers.assign_parameters(w.tolist())) for start in starts]

    assert_matches_qiskit((circuit, encoding.parameters, layers.parameters), rows, rows, states)


@pytest.mark.slow
def test_a_state_that_outgrows_the_caches():
    ansatz = efficient_su2(17, entanglement="circular", reps=2)
    w = random_values(0, 1, [], ansatz.parameters)[1].float()
    state = Statevector(ansatz.assign_parameters(w.tolist()))
    found = compile_states(ansatz, (), ansatz.parameters, method="kernel")(None, w)
    np.testing.assert_allclose(found[0], state.data, atol=1e-7)
    found.mul_(2)  # the caller may write to it
    marginal = compile_probabilities(ansatz, (), ansatz.parameters, qubits=[3], method="kernel")
    np.testing.assert_allclose(marginal(None, w)[0], state.probabilities([3]), atol=2e-6)


def test_values_may_be_overwritten_before_the_backward_pass():
    x, w = ParameterVector("x", 1), ParameterVector("w", 1)
    circuit = QuantumCircuit(1)
    circuit.ry(x[0] * w[0], 0)
    program = compile_expectations(circuit, x, w, observables=[SparsePauliOp("Z")], method="kernel")
    rows, weights = torch.tensor([[0.5]]), torch.tensor([3.0], requires_grad=True)
    outputs = program(rows, weights)
    rows.zero_(), weights.data.zero_()
    assert torch.autograd.grad(outputs, weights)[0].item() == pytest.approx(-0.5 * np.sin(1.5))


@pytest.mark.slow
@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
@pytest.mark.parametrize("is_double", [False, True])
def test_the_sweeps_compile_to_arm_vector_instructions(triple, is_double):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    processor = Processor(triple, "generic", "")
    try:
        machine = processor.machine()
    except RuntimeError:
        pytest.skip("this llvmlite compiles only for its own kind of CPU")
    code = optimised(write_step(sweep_steps.undo, Target(processor, is_double)), machine)
    assembly = machine.emit_assembly(code)
    assert "tbl" in assembly
    assert "fmla" in assembly
