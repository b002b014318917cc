import numpy as np
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning import LayerCircuit
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.quantities.frequencies import AllowedFrequencies
from tests.simulator.circuits import qiskit_states

X, W = ParameterVector("x", 2), ParameterVector("w", 2)
WEIGHTS = [0.3, 1.7]
OBSERVABLE = SparsePauliOp(["ZX", "IY"])


def layer(*gates):
    circuit = QuantumCircuit(2)
    for at, (name, *arguments) in enumerate(gates):
        circuit.compose(
            real_amplitudes(2, reps=1).assign_parameters(np.arange(4) + at), inplace=True
        )
        getattr(circuit, name)(*arguments)
    return LayerCircuit(circuit, X, W, [OBSERVABLE])


EVOLUTION = PauliEvolutionGate(SparsePauliOp(["XI", "ZI"], [3, 4]), X[0])
CASES = {
    "scaled": (layer(("rx", X[0], 0), ("ry", 3 * X[0] + W[0], 1)), [[0, 1, 2, 3, 4], [0]]),
    "shared": (layer(("rx", X[0] - 2 * X[1], 0)), [[0, 1], [0, 2]]),
    "controlled": (layer(("crx", X[1], 0, 1)), [[0], [0, 0.5, 1]]),
    "evolution": (layer(("append", EVOLUTION, [0, 1])), [[0, 10], [0]]),
    "trainable": (
        layer(("rx", W[0] * X[0], 0), ("ry", W[1] * X[0], 0)),
        [[0, 0.3, 1.4, 1.7, 2], [0]],
    ),
    "product": (layer(("rx", X[0], 0), ("rzz", X[0] * X[1], 0, 1)), [[0, 1], [0], [0, 1]]),
    "arcsine": (layer(*[("ry", (W[0] * X[0]).arcsin(), 0)] * 2), [[0], [0], [0, 1, 2]]),
    "zz map": (
        layer(("compose", zz_feature_map(2, reps=1).assign_parameters(X), None, None, False, True)),
        [[0, 2], [0, 2], [0, 1]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_allowed_waves_fit_qiskits_outputs_exactly(name):
    described, expected = CASES[name]
    allowed = AllowedFrequencies(described, WEIGHTS)
    assert allowed.by_variable == expected
    assert allowed.trainable == (name in ("trainable", "arcsine"))
    x = torch.from_numpy(np.random.default_rng(0).uniform(-3, 3, (60, 2)))
    states = qiskit_states(described.circuit, X, W, x, torch.tensor(WEIGHTS, dtype=torch.float64))
    outputs = [state.expectation_value(OBSERVABLE).real for state in states]
    phases = (allowed.values(x) @ allowed.vectors(100).T).numpy()
    waves = np.c_[np.ones(len(x)), np.cos(phases), np.sin(phases)]
    assert waves.shape[1] < len(x) / 2
    np.testing.assert_allclose(waves @ np.linalg.lstsq(waves, outputs)[0], outputs, atol=1e-9)


@pytest.mark.slow
def test_too_many_are_refused_as_a_list_and_can_be_sampled():
    circuit = QuantumCircuit(1)
    for power in range(20):
        circuit.rx(3**power * X[0], 0)
    allowed = AllowedFrequencies(LayerCircuit(circuit, X, [], []), [])
    with pytest.raises(NotMeasurableError, match="more than 100,000"):
        _ = allowed.by_variable
    drawn = allowed.vectors(50, seed=1)
    assert len(drawn.unique(dim=0)) == 50
    assert 0 < drawn[:, 0].min() <= drawn.max() <= allowed.highest[0] == (3**20 - 1) / 2


def test_amplitude_encoding_has_no_frequencies():
    encoding = raw_feature_vector(4)
    with pytest.raises(NotMeasurableError, match="amplitudes"):
        AllowedFrequencies(LayerCircuit(encoding, encoding.parameters, [], []), [])
