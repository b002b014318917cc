"""Layers that share a circuit share its work, and each still gets the values it would alone."""

from unittest.mock import patch

import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp, Statevector, entropy, partial_trace
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn

from qmetric_lightning import accelerate, examine, functional
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.quantities.shared_work import KnownCircuits
from qmetric_lightning.report.figures import draw_figures


def described(name="w", angle=0.3, read="ZI", factor=1.0, swapped=False, label=None):
    inputs, weights, circuit = ParameterVector("x", 2), ParameterVector(name, 2), QuantumCircuit(2)
    circuit.ry(inputs[0], 0)
    circuit.ry(2 * inputs[1], 1)
    circuit.rx(weights[0], 0)
    circuit.cx(0, 1, label=label)
    circuit.ry(angle * weights[1], 1)
    weights = list(weights)[:: -1 if swapped else 1]
    return LayerCircuit(circuit, list(inputs), weights, [SparsePauliOp(read, factor)])


def layer(seed, **options):
    own = described(**options)
    roles = {"input_params": own.input_params, "weight_params": own.weight_params}
    network = EstimatorQNN(circuit=own.circuit, observables=own.readout, **roles)
    weights = 3 * torch.rand(2, generator=torch.Generator().manual_seed(seed)).numpy()
    return accelerate(TorchConnector(network, weights))


class SideBySide(nn.ModuleList):
    def forward(self, inputs):
        return torch.cat([each(inputs) for each in self], 1)


@pytest.mark.parametrize(
    "change",
    [{"angle": 0.31}, {"read": "IZ"}, {"factor": 1 + 1e-9}, {"swapped": True}, {"label": "slow"}],
    ids=str,
)
def test_only_the_parameters_names_may_differ(change):
    known = KnownCircuits()
    first = known.work_on(described())
    assert known.work_on(described(**change)) is not first
    assert known.work_on(described()) is first
    assert known.work_on(described("v")) is first


@pytest.mark.slow
def test_each_layer_has_the_values_and_the_names_that_it_has_alone():
    layers = [layer(0), layer(1), layer(2, name="v"), layer(3, angle=1.0), layer(4)]
    inputs = torch.rand(24, 2, generator=torch.Generator().manual_seed(0))
    with patch.object(
        QuantumCircuit, "draw", autospec=True, side_effect=QuantumCircuit.draw
    ) as draw:
        together = examine(SideBySide(layers), inputs)
    assert draw.call_count == 3
    for at in (1, 2, 3):
        alone = examine(SideBySide([layers[at]]), inputs)
        assert {"qcf", "qce", "qos", "vee"} < alone.metrics.keys()
        assert {key: together.metrics[f"{key}/{at}"] for key in alone.metrics} == alone.metrics
        assert together.layers[str(at)].drawing == alone.layers["0"].drawing
        assert together.layers[str(at)].evidence == alone.layers["0"].evidence
    assert sum(name.startswith("spectrum") for name in draw_figures(together, 1)) == 1


@pytest.mark.slow
def test_a_state_that_is_reduced_in_pieces_has_qiskits_entropies():
    generator = torch.Generator().manual_seed(0)
    state = torch.randn(2**15, dtype=torch.complex128, generator=generator)
    state *= torch.rand(2**15, generator=generator) ** 2000
    state /= state.norm()

    def of(*kept):
        traced = [qubit for qubit in range(15) if qubit not in kept]
        return entropy(partial_trace(Statevector(state.numpy()), traced))

    matrix = functional.pairwise_qmi(state)
    for i, j in [(0, 1), (2, 14), (7, 11), (12, 14)]:
        assert matrix[i, j] == pytest.approx(of(i) + of(j) - of(i, j), abs=1e-9)
    assert functional.vee(state) == pytest.approx(max(map(of, range(15))))
