from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.nn.functional import mse_loss

from qmetric_lightning import loss_landscape
from qmetric_lightning.errors import NotMeasurableError

pytestmark = pytest.mark.slow
BATCH = torch.linspace(0, 2, 6).double()[:, None], torch.linspace(1, -1, 6).double()[:, None]


class NoJobs(StatevectorEstimator):
    def run(self, *args, **kwargs):
        raise AssertionError("a job was sent")


def connector(weights, reset=False):
    """cos(x + w₀) cos(w₁); w₂ does nothing."""
    circuit, x, w = QuantumCircuit(2), ParameterVector("x", 1), ParameterVector("w", 3)
    circuit.rx(x[0] + w[0], 0)
    circuit.ry(w[1], 1)
    circuit.rz(w[2], 0)
    if reset:
        circuit.reset(0)
    network = EstimatorQNN(circuit=circuit, input_params=x, weight_params=w, estimator=NoJobs())
    return TorchConnector(network, weights)


class Stacked(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = connector([0.3, 0.5, 1]), nn.Dropout(), connector([1.2, -0.4, 2])
        self.layers = nn.Sequential(*layers).double()

    def training_step(self, batch, index):
        self.log("loss", loss := mse_loss(self.layers(batch[0]), batch[1]))
        return {"loss": loss}


def closed_form(w):
    hidden = (BATCH[0] + w[0]).cos() * w[1].cos()
    return mse_loss((hidden + w[3]).cos() * w[4].cos(), BATCH[1])


def test_it_is_the_closed_forms_and_leaves_the_module_alone():
    module = Stacked()
    weights = torch.cat([p.detach() for p in module.parameters()])
    state, random = deepcopy(module.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        found = loss_landscape(module, BATCH)
    expected = torch.autograd.functional.hessian(closed_form, weights)
    torch.testing.assert_close(found.hessian, expected, rtol=0, atol=1e-7)
    torch.testing.assert_close(found.eigenvalues, torch.linalg.eigvalsh(expected).flip(0))
    assert "2 are flat" in found.lead()[1]
    for name, unit in found.directions.items():
        line = torch.stack([closed_form(weights + step * unit) for step in found.steps])
        torch.testing.assert_close(found.slices[name], line)
    corner = weights + torch.pi * (found.directions["highest"] - found.directions["lowest"])
    torch.testing.assert_close(found.plane[0, -1], closed_form(corner))
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.training
    assert all(p.grad is None for p in module.parameters())
    assert torch.equal(torch.get_rng_state(), random)


def test_what_has_no_landscape_is_refused():
    with pytest.raises(TypeError, match="loss="):
        loss_landscape(connector([1, 2, 3]), BATCH)
    with pytest.raises(NotMeasurableError, match="0 quantum weights"):
        loss_landscape(nn.Linear(1, 1).double(), BATCH, loss=mse_loss)
    with pytest.raises(NotMeasurableError, match="resets a qubit"):
        loss_landscape(connector([1, 2, 3], reset=True), BATCH, loss=mse_loss)
