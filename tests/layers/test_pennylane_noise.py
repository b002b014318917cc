"""Accelerated PennyLane layers with noise and shots, against `default.mixed`."""

import copy

import pytest
import torch

from qmetric_lightning import accelerate, forecast
from tests.layers.noise_references import depolarizing

qml = pytest.importorskip("pennylane")
pytestmark = pytest.mark.slow
X = torch.tensor([[0.3, 1.1, 2.0], [0.9, 0.2, 0.5]], dtype=torch.float64)


def layer_with(noise, measure=None):
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, wires=[2, 0, 1], rotation="Y")
        if noise == "channels":
            qml.AmplitudeDamping(0.2, wires=2)
            qml.PauliError("XZ", 0.1, wires=[1, 0])
        qml.StronglyEntanglingLayers(weights, wires=range(3))
        return measure() if measure else [qml.expval(qml.Z(0)), qml.expval(qml.X(1) @ qml.Y(2))]

    device = qml.device("default.mixed", wires=3, readout_prob=0.1 if noise == "readout" else None)
    qnode = qml.QNode(circuit, device)
    if noise == "insert":
        qnode = qml.noise.insert(qnode, qml.DepolarizingChannel, 0.02)
    if noise == "model":
        gates = {qml.noise.op_eq(qml.CNOT): qml.noise.partial_wires(qml.IsingZZ, 0.2)}
        reading = {qml.noise.meas_eq(qml.probs): lambda m, **_: qml.BitFlip(0.1, wires=0)}
        qnode = qml.add_noise(qnode, qml.NoiseModel(gates, reading))
    torch.manual_seed(0)
    return qml.qnn.TorchLayer(qnode, {"weights": (1, 3, 3)}).double()


@pytest.mark.parametrize("measure", [None, lambda: qml.probs([2, 0])])
@pytest.mark.parametrize("noise", ["channels", "insert", "model"])
def test_a_layer_keeps_its_own_noise(noise, measure):
    stock = layer_with(noise, measure)
    layer = accelerate(stock, method="density")
    real, ours = torch.stack([stock(row) for row in X]), layer(X)
    torch.testing.assert_close(ours, real, atol=1e-6, rtol=0)
    gradients = [torch.autograd.grad(each.square().sum(), stock.weights) for each in (ours, real)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)
    assert (accelerate(stock, ignore_noise=True)(X) - real).abs().max() > 1e-3


def test_a_devices_readout_error_shrinks_each_measured_qubit():
    ideal = accelerate(layer_with(None))(X)
    torch.testing.assert_close(
        accelerate(layer_with("readout"))(X), ideal * X.new_tensor([0.8, 0.64])
    )


def test_commuting_observables_share_their_shots():
    stock = layer_with(
        None, lambda: [qml.expval(qml.Z(0)), qml.expval(qml.Z(0) @ qml.Z(1)), qml.expval(qml.Z(1))]
    )
    layer = accelerate(stock, depolarizing(), shots=1, seed=0)
    outputs = layer(X.repeat(50, 1))
    assert (outputs.prod(1) == 1).all()
    assert len(outputs.unique(dim=0)) == 4
    assert torch.equal(copy.deepcopy(layer)(X), layer(X))
    assert layer.state_dict().keys() == stock.state_dict().keys()


def test_a_forecast_takes_the_layers_own_channels():
    stock = layer_with("channels", lambda: [qml.expval(qml.Z(0))])
    x = 3 * torch.rand(30, 3, dtype=torch.float64)
    y, real = accelerate(stock, ignore_noise=True)(x), stock(x)
    expected = 1 - (real - y).square().mean() / y.var(correction=0)
    assert forecast(stock, x, y).noisy[0].value == pytest.approx(expected.item())
