import numpy as np
import pytest
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import z_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN

from qmetric_lightning import LayerCircuit, fourier_spectrum
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.quantities.frequencies import AllowedFrequencies
from tests.analysis.test_frequencies import CASES, OBSERVABLE, WEIGHTS, W, X
from tests.simulator.circuits import qiskit_states

PUBLISHED = [-0.109914, -0.232780, -0.262465, 0.297779]


def reuploading():
    circuit, x, w = QuantumCircuit(1), Parameter("x"), Parameter("w")
    for _ in range(3):
        circuit.rx(x, 0)
        circuit.ry(w, 0)
    return EstimatorQNN(circuit=circuit, input_params=[x], weight_params=[w])


def test_the_reference_series():
    spectrum = fourier_spectrum(TorchConnector(reuploading(), [0.7]))
    assert spectrum.frequencies == [[0, 1, 2, 3]]
    np.testing.assert_allclose(spectrum.coefficients, PUBLISHED + PUBLISHED[:0:-1], atol=1e-6)
    np.testing.assert_allclose(spectrum.power(), np.square(PUBLISHED) * [1, 2, 2, 2], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_series_is_qiskits_function(name):
    layer = CASES[name][0]
    spectrum = fourier_spectrum(layer, weights=WEIGHTS)
    x = torch.from_numpy(np.random.default_rng(0).uniform(-3, 3, (3, 2)))
    states = qiskit_states(layer.circuit, X, W, x, torch.tensor(WEIGHTS, dtype=torch.float64))
    for row, state in zip(AllowedFrequencies(layer, WEIGHTS).values(x), states, strict=True):
        series = spectrum.coefficients
        for value, allowed in zip(row.tolist(), spectrum.frequencies, strict=True):
            signed = np.r_[allowed, -np.array(allowed[:0:-1])]
            series = np.tensordot(np.exp(1j * signed * value), series, 1)
        assert series == pytest.approx(state.expectation_value(OBSERVABLE), abs=1e-9)


@pytest.mark.slow
def test_without_weights_or_past_the_limit_there_are_only_frequencies():
    wide = z_feature_map(30, reps=1)
    wide = LayerCircuit(wide, wide.parameters, [], [SparsePauliOp("X" * 30)])
    bound = wide.circuit.assign_parameters(dict.fromkeys(wide.input_params[1:], 0))
    local = LayerCircuit(bound, bound.parameters, [], [SparsePauliOp("I" * 29 + "X")])
    np.testing.assert_allclose(fourier_spectrum(local).coefficients, [0, 0.5, 0.5], atol=1e-12)
    for layer, reason, last in ((reuploading(), "weights=", 3), (wide, "limit", 2)):
        spectrum = fourier_spectrum(layer)
        assert spectrum.frequencies[-1][-1] == last
        assert reason in spectrum.lead()[1]
        with pytest.raises(NotMeasurableError, match=reason):
            _ = spectrum.coefficients
    with pytest.raises(NotMeasurableError, match="scale the inputs"):
        fourier_spectrum(CASES["trainable"][0])


@pytest.mark.parametrize("scales", [np.float32([0.1, 0.2, 0.3]), np.sqrt([2, 3, 5, 7, 11])])
def test_close_frequencies_gain_no_coefficients_from_rounding(scales):
    circuit, x = QuantumCircuit(1), Parameter("x")
    for scale in scales.tolist():
        circuit.rx(scale * x, 0)
    spectrum = fourier_spectrum(LayerCircuit(circuit, [x], [], [SparsePauliOp("Z")]))
    *others, highest = np.sqrt(spectrum.power())
    assert max(others) < 1e-6
    assert highest == pytest.approx(0.5**0.5)  # the output is cos(Σ scales · x)
    assert " 2 are used" in spectrum.lead()[1]
