import numpy as np
import pennylane as qml
import pytest
import torch
from torch.nn.functional import mse_loss

from qmetric_lightning import (
    accelerate,
    fourier_spectrum,
    lie_dimension,
    loss_landscape,
    quantum_kernel,
)
from qmetric_lightning.errors import NotMeasurableError

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)
ROWS, WEIGHTS = RANDOM.uniform(0, 3, (5, 2)), RANDOM.uniform(0, 3, (2, 1, 2, 3))


@qml.qnode(qml.device("default.qubit", wires=2))
def circuit(inputs, weights):
    for block in weights:
        qml.AngleEmbedding(inputs, [0, 1])
        qml.StronglyEntanglingLayers(block, [0, 1])
    return qml.expval(qml.Z(0))


def torch_layer():
    layer = qml.qnn.TorchLayer(circuit, {"weights": WEIGHTS.shape}).double()
    layer.weights.data.copy_(torch.from_numpy(WEIGHTS))
    return layer


def test_the_coefficients_are_pennylanes():
    expected = qml.fourier.coefficients(lambda x: circuit(x, WEIGHTS), 2, 2)
    for given in ([torch_layer()], [torch_layer(), ROWS], [circuit, (ROWS[0], WEIGHTS)]):
        np.testing.assert_allclose(fourier_spectrum(*given).coefficients, expected, atol=1e-12)


@pytest.mark.parametrize("width", [1, 2, 5])
def test_a_torch_layers_inputs_are_counted(width):
    @qml.qnode(qml.device("default.qubit", wires=2))
    def indexed(inputs, weights):
        for at in range(width):
            qml.RX(inputs[..., at] + weights, at % 2)
        return qml.expval(qml.Z(0))

    assert (
        fourier_spectrum(qml.qnn.TorchLayer(indexed, {"weights": 1})).frequencies
        == [[0, 1]] * width
    )


def test_the_dimension_is_lie_closures():
    pairs = [(0, 1), (1, 2), (2, 3)]

    def ansatz(angles):
        for at, wires in enumerate(pairs):
            qml.IsingXY(angles[at], wires)
        qml.PauliRot(angles[3], "ZZ", [0, 2])

    generators = [qml.X(a) @ qml.X(b) + qml.Y(a) @ qml.Y(b) for a, b in pairs]
    expected = len(qml.lie_closure([*generators, qml.Z(0) @ qml.Z(2)]))
    assert lie_dimension(ansatz, np.ones(4)) == expected
    assert lie_dimension(torch_layer()) == 15


def test_the_kernel_is_pennylanes():
    def feature_map(x):
        qml.IQPEmbedding(x, [0, 1], n_repeats=2)

    def fidelity(a, b):
        first, second = (qml.matrix(feature_map, [0, 1])(x)[:, 0] for x in (a, b))
        return abs(np.vdot(first, second)) ** 2

    labels, found = [1, 1, 1, -1, -1], quantum_kernel(feature_map, ROWS)
    np.testing.assert_allclose(found, qml.kernels.kernel_matrix(ROWS, ROWS, fidelity), atol=1e-12)
    expected = qml.kernels.target_alignment(ROWS, labels, fidelity)
    assert found.alignment(labels, balanced=True) == pytest.approx(expected)
    trained = quantum_kernel(circuit, ROWS, weights=WEIGHTS)
    np.testing.assert_allclose(trained, quantum_kernel(torch_layer(), ROWS))


class CallsTheQNode(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(WEIGHTS))

    def forward(self, inputs):
        return circuit(inputs, self.weights)


@pytest.mark.parametrize("model", [torch_layer, CallsTheQNode])
def test_the_hessian_is_backpropagations(model):
    x, y = torch.from_numpy(ROWS), torch.linspace(-1, 1, 5).double()
    expected = torch.autograd.functional.hessian(
        lambda flat: mse_loss(circuit(x, flat.view(WEIGHTS.shape)), y),
        torch.from_numpy(WEIGHTS).flatten(),
    )
    with qml.Tracker(circuit.device) as tracker:
        found = loss_landscape(model(), (x, y), loss=mse_loss)
        assert found.slices
    assert not tracker.totals
    torch.testing.assert_close(found.hessian, expected, rtol=0, atol=1e-10)


def test_a_qnode_whose_weights_are_computed_is_refused_not_left_out():
    class Scaled(CallsTheQNode):
        def forward(self, inputs):
            return circuit(inputs, 2 * self.weights)

    x = torch.from_numpy(ROWS)
    with pytest.raises(ValueError, match="own circuit"):
        loss_landscape(Scaled(), (x, x[:, 0]), loss=mse_loss)


def test_a_physics_informed_loss_trains_alike_when_accelerated():
    def gradient(layer):
        x = torch.from_numpy(ROWS).requires_grad_()
        (slopes,) = torch.autograd.grad((field := layer(x)).sum(), x, create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), x, create_graph=True)
        return torch.autograd.grad((curvatures[:, 0] + field).square().mean(), layer.weights)

    found, expected = gradient(accelerate(torch_layer())), gradient(torch_layer())
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-8)


def test_each_result_prints_displays_and_saves(tmp_path):
    layer, x = torch_layer(), torch.from_numpy(ROWS)
    results = {
        "ω of inputs[0]": fourier_spectrum(layer),
        "Dimension": lie_dimension(layer),
        "0,1,2,3,4": quantum_kernel(layer, x),
        "Direction,Eigenvalue": loss_landscape(layer, (x, x[:, 0]), loss=mse_loss),
    }
    for at, (heading, result) in enumerate(results.items()):
        csv, page = (
            result.save(tmp_path / f"{at}.{s}").read_text("utf-8-sig") for s in ("csv", "html")
        )
        assert csv.startswith(heading)
        assert "data:image/png" in page
        assert "toprule" in result.render("latex")
        assert result.lead()[0][:20] in str(result)


def test_classical_layers_are_not_left_out_in_silence():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).double(), torch_layer())
    with pytest.raises(NotMeasurableError, match="quantum layer itself"):
        quantum_kernel(model, ROWS)
    assert "circuit alone" in fourier_spectrum(model, ROWS).lead()[-1]
    assert "circuit alone" not in fourier_spectrum(model[1], ROWS).lead()[-1]


@pytest.mark.parametrize("rows", [ROWS, torch.from_numpy(ROWS)], ids=["numpy", "torch"])
def test_arithmetic_in_place_means_what_it_does_for_the_callers_arrays(rows):
    @qml.qnode(qml.device("default.qubit", wires=2))
    def doubling(x):
        for wire, angle in enumerate(x):
            for _ in range(2):
                qml.RX(angle, wire)
                angle *= 2
        qml.RY(x[0], 1)
        x += 1
        qml.CRY(x[1], [0, 1])
        return qml.state()

    states = np.array([np.asarray(doubling(row * 1)) for row in rows])
    expected = abs(states.conj() @ states.T) ** 2
    np.testing.assert_allclose(np.asarray(quantum_kernel(doubling, rows)), expected, atol=1e-10)
