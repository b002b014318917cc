"""A training step in each framework, on its best settings.

Each engine turns a workload into a function that returns the loss's gradient by the weights and,
if the workload asks for it, by the inputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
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

Step = Callable[[], Sequence[Any]]

_PENNYLANE_GATES = {"h": qml.Hadamard, "cx": qml.CNOT, "rzz": qml.IsingZZ}


def _torch_step(work: Workload, model: Callable[[Any], Any], weights: torch.Tensor) -> Step:
    inputs = torch.tensor(work.inputs, device=weights.device, requires_grad=work.input_gradients)
    targets = torch.tensor(work.targets, device=weights.device)
    leaves = [weights, inputs] if work.input_gradients else [weights]

    def step() -> Sequence[Any]:
        weights.grad = inputs.grad = None
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        return [leaf.grad.cpu() for leaf in leaves]

    return step


def accelerated(work: Workload, device: str = "cpu") -> Step:
    layer = accelerate(TorchConnector(work.network(), work.weights)).to(device)
    return _torch_step(work, layer, layer.weight)


def stock_connector(work: Workload) -> Step:
    layer = TorchConnector(work.network(), work.weights)
    return _torch_step(work, layer, layer.weight)


def pennylane(work: Workload, name: str, diff_method: str, **options: Any) -> Step:
    device = qml.device(name, wires=work.num_qubits, **options)
    # One pass for the whole vector-Jacobian product, in place of one for each output.
    device_vjp = diff_method == "adjoint" and len(work.outputs) > 1

    @qml.qnode(device, interface="torch", diff_method=diff_method, device_vjp=device_vjp)
    def circuit(inputs: torch.Tensor, weights: torch.Tensor) -> Any:
        for op in work.ops:
            gate = _PENNYLANE_GATES.get(op.name) or getattr(qml, op.name.upper())
            gate(*op.angle(inputs, weights), wires=op.qubits)
        return [qml.expval(qml.prod(*map(qml.Z, qubits))) for qubits in work.outputs]

    def model(inputs: torch.Tensor) -> torch.Tensor:
        # A C++ device takes the rows one by one, which is quicker from NumPy.
        is_plain = diff_method == "adjoint" and not inputs.requires_grad
        return torch.stack(circuit(inputs.numpy().T if is_plain else inputs.T, weights), -1).float()

    weights = torch.tensor(work.weights, requires_grad=True)
    return _torch_step(work, model, weights)


def tensorcircuit(work: Workload, light_cone: bool = False) -> Step:
    backend = tc.set_backend("jax")
    tc.set_dtype("complex64")
    bits = np.arange(2**work.num_qubits)[:, None] >> np.arange(work.num_qubits)[::-1] & 1
    signs = np.stack([(-1.0) ** bits[:, list(qubits)].sum(1) for qubits in work.outputs])

    def outputs(inputs: Any, weights: Any) -> Any:
        circuit = tc.Circuit(work.num_qubits)
        for op in work.ops:
            angle = dict(zip(["theta"], op.angle(inputs, weights), strict=False))
            getattr(circuit, op.name)(*op.qubits, **angle)
        if not light_cone:
            return signs.astype(np.float32) @ circuit.probability()
        values = [circuit.expectation_ps(z=z, enable_lightcone=True) for z in work.outputs]
        return backend.real(backend.stack(values))

    def loss(weights: Any, inputs: Any) -> Any:
        return ((jax.vmap(outputs, (0, None))(inputs, weights) - work.targets) ** 2).mean()

    gradient = jax.jit(jax.grad(loss, (0, 1) if work.input_gradients else (0,)))
    arguments = jax.numpy.asarray(work.weights), jax.numpy.asarray(work.inputs)
    return lambda: jax.block_until_ready(gradient(*arguments))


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
    labels = [" ".join(f"Z {qubit}" for qubit in qubits) for qubits in work.outputs]
    paulis = [qulacs.PauliOperator(label, 1) for label in labels]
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
        by_angle = []
        for row, targets in zip(rows, work.targets, strict=True):
            for at, (op, factor) in enumerate(rotations):
                if op.encode:
                    circuit.set_parameter(at, factor * op.encode(row))
            state.set_zero_state()
            circuit.update_quantum_state(state)
            observable = qulacs.Observable(n)
            for pauli, label, target in zip(paulis, labels, targets, strict=True):
                error = pauli.get_expectation_value(state).real - target
                observable.add_operator(4 * error / work.targets.size, label)
            observable.apply_to_state(scratch, state, adjoint)
            by_angle.append(circuit.backprop_inner_product(adjoint))
        gradients = [by_weight @ np.sum(by_angle, 0), np.array(by_angle) @ by_input.T]
        return gradients[: 1 + work.input_gradients]

    return step


ENGINES: dict[str, Callable[[Workload], Step]] = {
    "ours": accelerated,
    "ours, CUDA": partial(accelerated, device="cuda"),
    "stock": stock_connector,
    "default.qubit": partial(pennylane, name="default.qubit", diff_method="backprop"),
    "lightning.qubit": partial(
        pennylane, name="lightning.qubit", diff_method="adjoint", c_dtype=np.complex64
    ),
    "Qulacs": qulacs_adjoint,
    "TensorCircuit": tensorcircuit,
    "TensorCircuit, light cone": partial(tensorcircuit, light_cone=True),
}
