"""A module named in `layers`: which of its weights count as quantum, and its copy."""

import pytest
import torch
from qiskit_machine_learning.connectors import TorchConnector
from torch import nn

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.discovery import find_quantum_layers
from tests.callbacks import runs


class Dressed(nn.Module):
    """A float32 layer before a float64 qubit, whose RZ changes no output."""

    def __init__(self):
        super().__init__()
        self.angle, self.front = nn.Parameter(torch.ones(1).double()), nn.Linear(2, 1)

    def forward(self, inputs):
        return (torch.cos(self.front(inputs).double()) + 0 * self.angle).float()


def declared(module):
    (layer,) = find_quantum_layers(nn.ModuleDict({"block": module}), ["block"])
    return layer


def test_torchs_own_layers_are_not_quantum():
    assert declared(Dressed()).weight_names() == ["angle[0]"]
    assert declared(nn.Sequential(nn.BatchNorm1d(2), Dressed())).weight_names() == ["1.angle[0]"]
    assert declared(nn.Sequential(nn.Tanh())).parameters() == []


def test_only_the_known_quantum_layers_inside_count():
    block = Dressed()
    block.qnn = block.again = TorchConnector(runs.network())
    assert declared(block).parameters() == [block.qnn.weight]


def test_weights_that_may_be_classical_are_refused_until_the_module_lists_them():
    class Biased(Dressed):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(1))

    class Listed(Biased):
        def quantum_parameters(self):
            return [self.angle]

    for module in (Biased(), nn.Sequential(nn.Linear(2, 1))):
        with pytest.raises(NotMeasurableError, match=r"quantum_parameters\(\)"):
            declared(module).parameters()
        assert declared(module).weights().shape == (0,)
    assert declared(Listed()).weight_names() == ["angle[0]"]


@pytest.mark.slow
def test_a_dressed_circuit_has_its_own_gradient_norm_and_keeps_its_sensitivity():
    model, monitor = runs.Classifier(Dressed()), runs.quiet(layers=["quantum"])
    runs.trainer(monitor, max_epochs=1).fit(model, *runs.loaders())
    front, inputs = model.quantum.front, runs.data(12, seed=1)[0]
    slopes = front(inputs).sin() * front.weight
    assert monitor.report.metrics["qgn"] == 0
    assert monitor.report.metrics["qos"] == pytest.approx(slopes.square().mean().item(), rel=0.1)


def test_the_copy_gets_its_input_as_the_module_does():
    layer, inputs = declared(Dressed()), torch.rand(3, 2)
    layer.rows([inputs], {})
    torch.testing.assert_close(layer.as_function()(inputs.double()), layer.module(inputs))
