import math
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.quantum_info import Statevector
from scipy.stats import unitary_group

from qmetric_lightning import measure_expressibility
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.simulator import compile_states, flatten

qml = pytest.importorskip("pennylane")

from qmetric_lightning.layers.pennylane.operations import STANDARD_GATES  # noqa: E402

WIRES = range(3)
UNITARY = unitary_group.rvs(4, random_state=0)
HERMITIAN = UNITARY + UNITARY.conj().T
MATRIX = torch.linspace(-1, 1, 9, dtype=torch.float64).reshape(3, 3)


def layer_of(gates, measure=qml.probs, device=None, transform=lambda qnode: qnode):
    """`gates(x, w)` between two entangling layers, which make every phase and wire matter."""

    def function(inputs, w):
        qml.StronglyEntanglingLayers(np.arange(9.0).reshape(1, 3, 3), WIRES)
        gates(inputs, w)
        qml.StronglyEntanglingLayers(np.arange(9.0).reshape(1, 3, 3) / 3, WIRES)
        return measure()

    return as_layer(function, device, transform)


def as_layer(function, device=None, transform=lambda qnode: qnode, shapes=None):
    torch.manual_seed(0)
    qnode = transform(qml.QNode(function, device or qml.device("default.qubit", wires=3)))
    (layer,) = find_quantum_layers(qml.qnn.TorchLayer(qnode, shapes or {"w": (2, 3, 3)}))
    return layer


def assert_same_outputs(layer, shape=(4, 3), dtype=torch.float64):
    inputs = torch.rand(shape, dtype=dtype)
    rows = layer.rows([inputs], {})
    with qml.Tracker(layer.module.qnode.device) as tracker:
        description = layer.describe(rows)
    assert not tracker.totals
    exact = description.compile_outputs()(rows, layer.weights())
    real = layer.output_rows(layer.module(inputs), len(rows))
    torch.testing.assert_close(exact, real, atol=2e-6, rtol=0)


def embed(x, w):
    qml.AngleEmbedding(x, WIRES, rotation="Y")
    qml.BasicEntanglerLayers(w[0], WIRES)


def assign_in_place(x, w):
    angles = torch.zeros_like(x)
    angles[..., 0] = x[..., 2]
    angles[..., 1:] += w[0, 0, :2]
    x *= 2
    embed(angles - x, w)


def pool(x, w):
    embed(x, w)
    qml.cond(qml.measure(0), qml.RY, qml.RX)(w[1, 0, 0], wires=1)


GATES = {
    "strongly entangling": lambda x, w: (embed(x, w), qml.StronglyEntanglingLayers(w, WIRES)),
    "iqp": lambda x, w: qml.IQPEmbedding(x, WIRES, n_repeats=2),
    "qaoa": lambda x, w: qml.QAOAEmbedding(x, w.reshape(3, 6), WIRES),
    "random layers": lambda x, w: (embed(x, w), qml.RandomLayers(w[0], WIRES)),
    "two-design": lambda x, w: (
        embed(x, w),
        qml.SimplifiedTwoDesign(w[0, 0], w[:, :2, :2], WIRES),
    ),
    "rot": lambda x, w: (qml.Rot(*x.T, 0), qml.CRot(*w[0, 0], [2, 0])),
    "pauli rotation": lambda x, w: qml.PauliRot(x[:, 0] * w[0, 0, 0], "XYZ", [2, 0, 1]),
    "excitation": lambda x, w: (embed(x, w), qml.SingleExcitation(w[1, 1, 1], [2, 0])),
    "evolution": lambda x, w: (
        embed(x, w),
        qml.ApproxTimeEvolution(0.3 * qml.X(0) @ qml.Y(1) + qml.Z(1), w[1, 0, 0], 2),
    ),
    "unitary": lambda x, w: (embed(x, w), qml.QubitUnitary(UNITARY, [2, 0]), qml.Barrier()),
    "controlled unitary": lambda x, w: (
        embed(x, w),
        qml.ControlledQubitUnitary(UNITARY, [1, 2, 0]),
    ),
    "adjoint": lambda x, w: (
        qml.adjoint(embed)(x, w),
        qml.adjoint(qml.S(0)),
        qml.adjoint(qml.SX(1)),
    ),
    "adjoint template": lambda x, w: qml.adjoint(qml.IQPEmbedding(x, WIRES)),
    "two controls": lambda x, w: qml.ctrl(qml.Rot(*x.T, 1), [2, 0], control_values=[0, 1]),
    "controlled phase": lambda x, w: qml.ctrl(qml.GlobalPhase(x[:, 0]), [2, 0], [1, 0]),
    "multi-controlled x": lambda x, w: (embed(x, w), qml.MultiControlledX([2, 0, 1], [0, 1])),
    "fixed templates": lambda x, w: (embed(x, w), qml.QFT(WIRES), qml.pow(qml.T(0), 3)),
    "functions": lambda x, w: embed(
        torch.arcsin(x) + torch.tanh(3 * x) * math.pi - x.sigmoid() / (1 + x**2), 2 - w.abs().sqrt()
    ),
    "products": lambda x, w: embed(x @ w[0] + torch.nn.functional.linear(x, MATRIX, w[1, 0]), w),
    "reductions": lambda x, w: embed(
        torch.nn.functional.normalize(x) - x.mean(-1, keepdim=True) * w.sum(), w / w.norm()
    ),
    "rearranged": lambda x, w: embed(torch.cat([x.flip(-1)[:, :2], 1 - x[:, [1]]], 1), w.mT),
    "in place": assign_in_place,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", GATES)
def test_gates_and_angles_give_pennylanes_outputs(name):
    assert_same_outputs(layer_of(GATES[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", STANDARD_GATES)
def test_each_standard_gate_with_its_adjoint_and_control(name):
    gate = getattr(qml, name)

    def gates(x, w):
        qml.RX(x[:, 0], 0)
        gate(*w[0, 0, : gate.num_params], wires=[2, 0, 1][: gate.num_wires])
        qml.H(3)
        qml.ctrl(qml.adjoint(gate(*w[1, 0, : gate.num_params], wires=WIRES[: gate.num_wires])), 3)
        qml.H(3)

    assert_same_outputs(layer_of(gates, device=qml.device("default.qubit", wires=4)))


MEASUREMENTS = {
    "one": lambda: qml.expval(qml.Z(0)),
    "list": lambda: [qml.expval(qml.Y(wire)) for wire in WIRES],
    "tuple": lambda: (qml.expval(qml.X(2)), qml.expval(qml.Z(0) @ qml.Y(1))),
    "sum": lambda: qml.expval(qml.Hamiltonian([0.5, -2.0], [qml.X(0) @ qml.Z(2), qml.I(1)])),
    "matrices": lambda: [
        qml.expval(qml.Hermitian(HERMITIAN, [2, 0])),
        qml.expval(qml.Projector([0, 1], [1, 0]) @ qml.H(2)),
    ],
    "some wires": lambda: qml.probs([2, 0]),
    "mixed": lambda: [qml.probs([2, 0]), qml.expval(qml.X(1))],
    "tuple of probabilities": lambda: (qml.probs([0]), qml.probs([1])),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEASUREMENTS)
@pytest.mark.parametrize("shape", [(3,), (2, 2, 3)])
def test_measurements_give_pennylanes_outputs(name, shape):
    assert_same_outputs(layer_of(embed, MEASUREMENTS[name]), shape, torch.float32)


@pytest.mark.parametrize(("width", "padding"), [(4, None), (3, 0.0), (2, 0.5)])
def test_amplitude_embedding(width, padding):
    def function(inputs, w):
        qml.AmplitudeEmbedding(inputs, [2, 0], normalize=True, pad_with=padding)
        qml.StatePrep(np.array([0.6, 0.8j]), [1])
        qml.StronglyEntanglingLayers(w, WIRES)
        return qml.probs()

    assert_same_outputs(as_layer(function), (5, width))


def test_mid_circuit_measurements_are_deferred():
    def function(inputs, w):
        pool(inputs, w)
        return qml.probs([1, 2])

    assert_same_outputs(as_layer(function))


@settings(max_examples=6)
@given(st.permutations(["a", 7, 0]), st.booleans())
def test_wire_labels_follow_the_device(labels, device_has_wires):
    def function(inputs, w):
        qml.AngleEmbedding(inputs, ["a", 0, 7])
        qml.StronglyEntanglingLayers(w, [7, "a", 0])
        return qml.probs()

    device = qml.device("default.qubit", wires=labels if device_has_wires else None)
    assert_same_outputs(as_layer(function, device))


def test_a_function_for_one_row_is_read_as_it_is_called():
    def function(inputs, w, bias):
        for wire in (2, 0, 1):
            qml.RY(inputs[wire] * w[wire] + bias, wire)
        return qml.probs()

    shapes, device = {"w": 3, "bias": 1}, qml.device("lightning.qubit")
    layer = as_layer(function, device, shapes=shapes)
    assert layer.weight_names() == ["w[0]", "w[1]", "w[2]", "bias"]
    assert_same_outputs(layer, (3,))
    assert as_layer(function, shapes=shapes).describe(torch.zeros(5, 3)).circuit.size() == 3


def test_the_case_study_is_the_same_in_both_frameworks(case_study):
    def function(inputs, w):
        for wire in WIRES:
            qml.H(wire)
            qml.PhaseShift(2 * inputs[..., wire], wire)
        for i, j in [(0, 1), (0, 2), (1, 2)]:
            qml.CNOT([i, j])
            qml.PhaseShift(2 * (math.pi - inputs[..., i]) * (math.pi - inputs[..., j]), j)
            qml.CNOT([i, j])
        for depth, angles in enumerate(w):
            for pair in [[1, 2], [0, 1]] if depth else []:
                qml.CNOT(pair)
            qml.AngleEmbedding(angles, WIRES, rotation="Y")
        return qml.expval(qml.Z(0) @ qml.Z(1) @ qml.Z(2))

    inputs, weights = torch.tensor([[0.1, 0.2, 0.3]]).double(), torch.arange(1, 13).double() / 10
    ours, qiskit = as_layer(function, shapes={"w": (4, 3)}).describe(inputs), case_study[0]
    assert float(ours.compile_outputs()(inputs, weights)) == pytest.approx(0.0820131597, abs=1e-6)
    state = compile_states(ours.circuit, ours.input_params, ours.weight_params)(inputs, weights)
    expected = Statevector(qiskit.assign_parameters([*inputs[0].tolist(), *weights.tolist()]))
    np.testing.assert_allclose(state[0], expected.data, atol=1e-9)
    assert flatten(ours.circuit).count_ops() == flatten(qiskit).count_ops()
    assert flatten(ours.circuit).depth() == 21
    assert measure_expressibility(ours.circuit).counts == measure_expressibility(qiskit).counts


def test_a_wide_layer_is_read_without_simulating_it():
    def function(inputs, w):
        qml.AngleEmbedding(inputs, range(40))
        qml.BasicEntanglerLayers(w, range(40))
        return qml.expval(qml.Z(0))

    layer = as_layer(function, qml.device("default.qubit"), shapes={"w": (1, 40)})
    with pytest.raises(NotMeasurableError, match="not been called"):
        layer.describe(None)
    assert layer.describe(torch.zeros(2, 40)).circuit.count_ops() == {"rx": 80, "cx": 40}


OUTSIDE = torch.nn.Linear(3, 3)
REFUSED = {
    "out of torch": lambda x, w: qml.X(0) if x[0, 0] > 100 else None,
    "NumPy": lambda x, w: qml.RX(np.sin(w[0, 0, 0].item()), 0),
    "torch's floor": lambda x, w: embed(x.floor(), w),
    "outside the layer": lambda x, w: embed(OUTSIDE(x), w),
    "one row of input": lambda x, w: embed(x / x.norm(), w),
    "IndexError": lambda x, w: qml.RX(x[1], 0),
    "random numbers": lambda x, w: embed(x + torch.rand(3) * np.random.rand() * random.random(), w),
    "matrix of QubitUnitary": lambda x, w: qml.QubitUnitary(w[0, :2, :2], 0),
    "not the first gate": lambda x, w: qml.AmplitudeEmbedding(x, [0, 1], pad_with=0),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_read_is_refused_with_the_reason(reason):
    layer = layer_of(REFUSED[reason])
    rows = layer.rows([torch.zeros(3, 3)], {})
    states = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
    with pytest.raises(NotMeasurableError, match=reason):
        layer.describe(rows)
    assert torch.equal(states[0], torch.get_rng_state())
    np.testing.assert_equal(states[1:], (np.random.get_state()[1:3], random.getstate()))


def test_unreadable_measurements_and_transforms_are_refused():
    def trainable_observable(inputs, w):
        return qml.expval(w[0, 0, 0] * qml.Z(0))

    @qml.transform
    def my_transform(tape):
        return [tape], sum

    for layer, reason in [
        (layer_of(embed, lambda: qml.var(qml.Z(0))), "Only expval"),
        (layer_of(lambda x, w: qml.measure(0, postselect=1), MEASUREMENTS["one"]), "not a unitary"),
        (as_layer(trainable_observable), "an observable depends"),
        (layer_of(embed, transform=my_transform), "my_transform"),
    ]:
        with pytest.raises(NotMeasurableError, match=reason):
            layer.describe(torch.zeros(2, 3))
    assert_same_outputs(layer_of(embed, transform=qml.transforms.cancel_inverses))


def test_shots_and_noise_are_told_and_left_out_of_the_circuit():
    mixed, rows = qml.device("default.mixed", wires=3), torch.zeros(2, 3)
    ideal = layer_of(embed, device=mixed, transform=qml.set_shots(shots=100))
    noisy = layer_of(lambda x, w: (embed(x, w), qml.BitFlip(0.1, 0)), device=mixed)
    inserted = layer_of(
        embed, device=mixed, transform=lambda q: qml.noise.insert(q, qml.BitFlip, 0.1)
    )
    assert len({layer.describe(rows).circuit.size() for layer in (ideal, noisy, inserted)}) == 1
    assert ideal.noise() == OutputNoise(shots=100, gradient_shots=100)
    assert noisy.noise() == inserted.noise() == OutputNoise(device="its circuit has noise channels")
    assert "null.qubit" in layer_of(embed, device=qml.device("null.qubit")).noise().device


def test_a_layer_is_read_in_inference_mode_and_under_autocast():
    layer = layer_of(lambda x, w: embed(x @ w[0], w))
    with torch.inference_mode(), torch.autocast("cpu"):
        layer.describe(torch.zeros(2, 3, dtype=torch.bfloat16))
    assert_same_outputs(layer)


def test_discovery_does_not_import_pennylane(monkeypatch):
    monkeypatch.delitem(sys.modules, "pennylane")
    assert find_quantum_layers(torch.nn.Linear(1, 1)) == []
    assert "pennylane" not in sys.modules


def test_a_function_is_read_on_the_device_and_in_the_precision_of_its_calls():
    layer = layer_of(lambda x, w: {}[x.device.type, w.device.type])
    layer.rows([torch.zeros(2, 3, device="meta")], {})
    with pytest.raises(NotMeasurableError, match="'meta', 'meta'"):
        layer.describe(torch.zeros(2, 3))

    layer = layer_of(lambda x, w: embed(x @ MATRIX.float(), w))
    assert layer.describe(layer.rows([torch.zeros(2, 3)], {}).double()).input_params


def test_a_function_that_holds_tensors_on_its_device(device):
    scale, order = MATRIX[0].to(device), torch.tensor([2, 0, 1], device=device)
    layer = layer_of(lambda x, w: embed((scale * x)[:, order], w))
    inputs = torch.rand(2, 3, dtype=torch.float64, device=device)
    layer.module.to(device)
    rows = layer.rows([inputs], {}).cpu()
    layer.describe(rows)
    torch.testing.assert_close(layer.as_function()(rows), layer.module(inputs).cpu())
