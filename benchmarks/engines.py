"""A training step in each framework, on its best settings.

Each engine turns a workload into a function that returns the loss's gradient by the weights and,
if the workload asks for it, by the inputs. For inference it returns the outputs.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial, reduce
from operator import iadd, mul
from typing import Any

import jax
import numpy as np
import pennylane as qml
import qulacs
import tensorcircuit as tc
import torch
from qiskit_machine_learning.connectors import TorchConnector

from benchmarks.families import Workload
from qmetric_lightning import accelerate
from qmetric_lightning.simulator import compile_states

Step = Callable[[], Sequence[Any]]

_PENNYLANE_GATES = {"h": qml.Hadamard, "cx": qml.CNOT, "rzz": qml.IsingZZ}
# TensorCircuit keeps a state for each gate, so it takes a larger batch in pieces.
_MOST_TAPED_AMPLITUDES = 2**23


def _big_endian(work: Workload) -> Workload:
    work = copy(work)
    if work.has_amplitudes:
        work.inputs = work.big_endian(work.inputs)
    if work.variant in ("SamplerQNN", "states"):
        work.targets = work.big_endian(work.targets)
    return work


def _torch_step(work: Workload, model: Callable[[Any], Any], weights: torch.Tensor) -> Step:
    inputs = torch.tensor(work.inputs, device=weights.device, requires_grad=work.input_gradients)
    targets = torch.tensor(work.targets, device=weights.device)
    leaves = [weights, inputs] if work.input_gradients else [weights]

    def step() -> Sequence[Any]:
        weights.grad = inputs.grad = None
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        return [leaf.grad.cpu() for leaf in leaves]

    return torch.no_grad()(lambda: [model(inputs).cpu()]) if work.variant == "inference" else step


def accelerated(work: Workload, device: str = "cpu") -> Step:
    network, weights = work.network(), torch.tensor(work.weights, device=device, requires_grad=True)
    if work.variant == "states":
        states = compile_states(network.circuit, network.input_params, network.weight_params)
        return _torch_step(work, lambda x: torch.view_as_real(states(x, weights)), weights)
    layer = accelerate(TorchConnector(network)).to(device, weights.dtype)
    layer.weight.data.copy_(weights.detach())
    return _torch_step(work, layer, layer.weight)


def stock_connector(work: Workload) -> Step:
    layer = TorchConnector(work.network(), work.weights)
    return _torch_step(work, layer, layer.weight)


def pennylane(work: Workload, name: str, diff_method: str) -> Step:
    work, wires = _big_endian(work), range(work.num_qubits)
    is_single = diff_method == "adjoint" and work.real == np.float32
    device = qml.device(name, wires=wires, **({"c_dtype": np.complex64} if is_single else {}))
    # One pass for the whole vector-Jacobian product, in place of one for each output.
    device_vjp = diff_method == "adjoint" and len(work.observables) > 1
    sentences = [
        sum(c * qml.pauli.PauliWord(dict(zip(on, word, strict=True))) for word, on, c in terms)
        for terms in work.observables
    ]
    observables = [sentence.operation() for sentence in sentences]

    @qml.qnode(device, interface="torch", diff_method=diff_method, device_vjp=device_vjp)
    def circuit(inputs: torch.Tensor, weights: torch.Tensor) -> Any:
        if work.has_amplitudes:
            qml.AmplitudeEmbedding(inputs.T, wires, normalize=True)
        for op in work.ops:
            gate = _PENNYLANE_GATES.get(op.name) or getattr(qml, op.name.upper())
            gate(*op.angle(inputs, weights), wires=op.qubits)
        read = {"SamplerQNN": qml.probs, "states": qml.state}.get(work.variant)
        return read() if read else [qml.expval(observable) for observable in observables]

    def model(inputs: torch.Tensor) -> torch.Tensor:
        # A C++ device takes the rows one by one, which is quicker from NumPy.
        is_plain = diff_method == "adjoint" and not inputs.requires_grad
        outputs = circuit(inputs.numpy().T if is_plain else inputs.T, weights)
        outputs = torch.stack(outputs, -1) if isinstance(outputs, Sequence) else outputs
        return (torch.view_as_real(outputs) if outputs.is_complex() else outputs).to(inputs.dtype)

    weights = torch.tensor(work.weights, requires_grad=True)
    return _torch_step(work, model, weights)


def _tensorcircuit_readout(work: Workload, light_cone: bool, dense: bool) -> Callable[[Any], Any]:
    n, backend = work.num_qubits, tc.backend
    if work.variant == "SamplerQNN":
        return lambda circuit: circuit.probability()
    if work.variant == "states":
        return lambda circuit: backend.stack([circuit.state().real, circuit.state().imag], -1)
    if work.variant == "Hamiltonian":
        (terms,) = work.observables
        letters = [dict(zip(on, word, strict=True)) for word, on, _ in terms]
        codes = [["IXYZ".index(own.get(qubit, "I")) for qubit in range(n)] for own in letters]
        matrix = tc.quantum.PauliStringSum2COO(codes, [c for *_, c in terms], numpy=True)
        matrix = matrix.astype(np.complex64).tocoo()
        matrix = matrix.toarray() if dense else backend.coo_sparse_matrix_from_numpy(matrix)
        return lambda circuit: tc.templates.measurements.operator_expectation(circuit, matrix)[None]
    if light_cone:
        return lambda circuit: backend.stack(
            [circuit.expectation_ps(z=z, enable_lightcone=True).real for z in work.outputs]
        )
    masks = np.array([[sum(1 << n - 1 - qubit for qubit in on)] for on in work.outputs])
    signs = ((-1.0) ** np.bitwise_count(np.arange(2**n) & masks)).astype(work.real)
    return lambda circuit: signs @ circuit.probability()


def tensorcircuit(work: Workload, light_cone: bool = False, dense: bool = False) -> Step:
    tc.set_backend("jax")
    tc.set_dtype("complex128" if work.variant == "float64" else "complex64")
    work, read = _big_endian(work), _tensorcircuit_readout(work, light_cone, dense)

    def outputs(inputs: Any, weights: Any) -> Any:
        start = inputs / jax.numpy.linalg.norm(inputs) if work.has_amplitudes else None
        circuit = tc.Circuit(work.num_qubits, inputs=start)
        for op in work.ops:
            angle = dict(zip(["theta"], op.angle(inputs, weights), strict=False))
            getattr(circuit, op.name)(*op.qubits, **angle)
        return read(circuit)

    def loss(weights: Any, inputs: Any, targets: Any) -> Any:
        errors = jax.vmap(outputs, (0, None))(inputs, weights) - targets
        return (errors**2).sum() / work.targets.size

    weights, inputs, targets = map(jax.numpy.asarray, (work.weights, work.inputs, work.targets))
    if work.variant == "inference":
        predict = jax.jit(jax.vmap(outputs, (0, None)))
        return lambda: [jax.block_until_ready(predict(inputs, weights))]
    gradient = jax.jit(jax.grad(loss, (0, 1) if work.input_gradients else (0,)))
    count = 1 if light_cone else work.batch * 2**work.num_qubits // _MOST_TAPED_AMPLITUDES
    if count <= 1:
        return lambda: jax.block_until_ready(gradient(weights, inputs, targets))
    pieces = list(zip(np.array_split(inputs, count), np.array_split(targets, count), strict=True))

    def step() -> Sequence[Any]:
        found = [jax.block_until_ready(gradient(weights, *piece)) for piece in pieces]
        by_weights, *by_inputs = zip(*found, strict=True)
        return [sum(by_weights), *map(np.concatenate, by_inputs)]

    return step


def qulacs_adjoint(work: Workload) -> Step:
    n, circuit = work.num_qubits, qulacs.ParametricQuantumCircuit(work.num_qubits)
    rotations = []  # each one's gate, and its angle as a multiple of the gate's
    for op in work.ops:
        if op.name in ("h", "cx", "cz"):
            name = {"h": "H", "cx": "CNOT", "cz": "CZ"}[op.name]
            getattr(circuit, f"add_{name}_gate")(*op.qubits)
            continue
        if len(op.qubits) == 1:
            getattr(circuit, f"add_parametric_{op.name.upper()}_gate")(op.qubits[0], 0)
            rotations.append((op, -1.0))
            continue
        paulis = {"rzz": [([3, 3], -1.0)], "crx": [([0, 1], -0.5), ([3, 1], 0.5)]}[op.name]
        for ids, factor in paulis:
            circuit.add_parametric_multi_Pauli_rotation_gate(op.qubits, ids, 0)
            rotations.append((op, factor))
    observables = [qulacs.Observable(n) for _ in work.observables]
    for observable, terms in zip(observables, work.observables, strict=True):
        for word, on, c in terms:
            observable.add_operator(c, " ".join(f"{p} {q}" for p, q in zip(word, on, strict=True)))
    state, adjoint, scratch = (qulacs.QuantumState(n) for _ in range(3))
    by_weight = np.array(
        [[f * (op.weight == k) for op, f in rotations] for k in range(len(work.weights))]
    )
    # The only family with input gradients encodes each input as it is.
    by_input = np.array(
        [[f * (bool(op.encode) and op.qubits == (q,)) for op, f in rotations] for q in range(n)]
    )
    rows, weights = work.inputs.tolist(), work.weights.tolist()

    def step() -> Sequence[Any]:
        for at, (op, factor) in enumerate(rotations):
            if not op.encode:
                circuit.set_parameter(at, factor * weights[op.weight])
        by_angle, outputs = [], []
        for row, targets in zip(rows, work.targets, strict=True):
            for at, (op, factor) in enumerate(rotations):
                if op.encode:
                    circuit.set_parameter(at, factor * op.encode(row))
            state.set_zero_state()
            circuit.update_quantum_state(state)
            if work.variant == "inference":
                outputs.append([each.get_expectation_value(state).real for each in observables])
                continue
            if len(observables) == 1:  # which then need be applied only once
                observables[0].apply_to_state(scratch, state, adjoint)
                error = qulacs.state.inner_product(state, adjoint).real - targets.item()
                adjoint.multiply_coef(4 * error / work.targets.size)
            else:
                errors = [each.get_expectation_value(state).real for each in observables] - targets
                factors = (4 * errors / work.targets.size).tolist()
                reduce(iadd, map(mul, observables, factors)).apply_to_state(scratch, state, adjoint)
            by_angle.append(circuit.backprop_inner_product(adjoint))
        if outputs:
            return [outputs]
        gradients = [by_weight @ np.sum(by_angle, 0), np.array(by_angle) @ by_input.T]
        return gradients[: 1 + work.input_gradients]

    return step


ENGINES: dict[str, Callable[[Workload], Step]] = {
    "ours": accelerated,
    "ours, CUDA": partial(accelerated, device="cuda"),
    "stock": stock_connector,
    "default.qubit": partial(pennylane, name="default.qubit", diff_method="backprop"),
    "lightning.qubit": partial(pennylane, name="lightning.qubit", diff_method="adjoint"),
    "Qulacs": qulacs_adjoint,
    "TensorCircuit": tensorcircuit,
    "TensorCircuit, light cone": partial(tensorcircuit, light_cone=True),
    "TensorCircuit, dense": partial(tensorcircuit, dense=True),
}
