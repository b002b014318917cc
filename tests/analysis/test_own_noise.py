"""QCF under the noise that a layer itself runs under."""

import numpy as np
import pennylane as qml
import pytest
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BackendEstimatorV2
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_aer.noise import depolarizing_error
from qiskit_aer.primitives import EstimatorV2
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN

from qmetric_lightning import accelerate
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.quantities.noise.noisy_fidelity import measure_qcf
from tests.analysis.test_noise import flip, model_with

pytestmark = pytest.mark.slow

ROWS = torch.tensor([[0.6, 0.8, 0.1], [1.3, 0.2, 2.0]])


def qcf_of(module, rows=ROWS, **options):
    (layer,) = find_quantum_layers(module)
    read = layer.describe(layer.rows([rows], {}))
    roles = read.circuit, read.input_params, read.weight_params
    return measure_qcf(*roles, rows, layer.weights(), own_noise=layer.noise(), **options)


def connector(estimator):
    """Its output is the fidelity with its ideal state at x = 0.5."""
    x, circuit = Parameter("x"), QuantumCircuit(3)
    circuit.ry(x, 0)
    circuit.h(1)
    circuit.cx(0, 1)
    circuit.cx(1, 2, label="quiet")
    circuit.ccx(0, 1, 2)
    projector = SparsePauliOp.from_operator(
        Statevector(circuit.assign_parameters([0.5])).to_operator()
    )
    options = {"observables": projector, "estimator": estimator, "default_precision": 0.0}
    return TorchConnector(EstimatorQNN(circuit=circuit, input_params=[x], **options))


def noisy_estimator():
    model = model_with(depolarizing_error(0.3, 2), ["cx"])
    model.add_all_qubit_quantum_error(flip(0.1), ["sx", "ry"])
    options = {"noise_model": model, "method": "density_matrix"}
    return EstimatorV2(options={"backend_options": options})


HALF = torch.tensor([[0.5]])


def test_a_primitives_noise_acts_on_the_gates_that_the_primitive_runs():
    layer = connector(noisy_estimator())
    estimate = qcf_of(layer, HALF)
    assert estimate.value == pytest.approx(layer(HALF).item(), abs=1e-6)
    assert estimate.noise == "the layer's own noise model on cx, ry, sx"


def test_the_users_noise_comes_first_and_an_accelerated_layer_has_none():
    layer, ideal, asked = connector(noisy_estimator()), connector(None), model_with(flip(0.1), "sx")
    assert qcf_of(layer, HALF, noise=asked) == qcf_of(ideal, HALF, noise=asked)
    assert qcf_of(accelerate(layer, ignore_noise=True), HALF) == qcf_of(ideal, HALF)
    assert qcf_of(ideal, HALF).noise == "default depolarizing"


def test_a_primitives_backend_is_the_default():
    device = GenericBackendV2(4, seed=1)
    own = qcf_of(connector(BackendEstimatorV2(backend=device)), HALF)
    assert own.value == qcf_of(connector(None), HALF, noise=device).value
    assert own.noise.startswith("the layer's own backend")


def gates(inputs, w):
    qml.AngleEmbedding(inputs, list("abc"))
    qml.BasicEntanglerLayers(w, list("cab"))
    qml.CRY(inputs[..., 0], ["b", "a"])


def with_channels(inputs, w):
    gates(inputs, w)
    qml.AmplitudeDamping(torch.sigmoid(w[0, 0]), "a")
    qml.PauliError("XZ", 0.2, ["c", "a"])
    qml.ThermalRelaxationError(0.1, 1.0, 1.5, 0.3, "b")


def mixed(**options):
    return qml.device("default.mixed", wires=list("abc"), **options)


AFTER_CNOT = {qml.noise.op_eq(qml.CNOT): lambda op, **_: qml.AmplitudeDamping(0.2, op.wires[0])}
OVERTURN = {qml.noise.op_eq(qml.RX): lambda op, **_: qml.RX(0.3 * op.data[0], op.wires)}
READOUT = {qml.noise.meas_eq(qml.probs): lambda m, **_: qml.BitFlip(0.3, "a")}
NODES = {
    "channels": lambda f: qml.QNode(f(with_channels), mixed()),
    "add_noise": lambda f: qml.add_noise(qml.QNode(f(gates), mixed()), qml.NoiseModel(AFTER_CNOT)),
    "insert": lambda f: qml.noise.insert(qml.QNode(f(gates), mixed()), qml.PhaseDamping, 0.1),
    "device": lambda f: qml.QNode(f(gates), qml.add_noise(mixed(), qml.NoiseModel(AFTER_CNOT))),
    "inserting device": lambda f: qml.QNode(f(gates), qml.noise.insert(mixed(), qml.BitFlip, 0.05)),
    "coherent": lambda f: qml.add_noise(qml.QNode(f(gates), mixed()), qml.NoiseModel(OVERTURN)),
    "and readout": lambda f: qml.add_noise(
        qml.QNode(f(gates), mixed()), qml.NoiseModel(AFTER_CNOT, READOUT)
    ),
}


def returning(measure):
    return lambda body: lambda inputs, w: (body(inputs, w), measure())[1]


def torch_layer(build):
    node = build(returning(lambda: qml.probs(list("ab"))))
    return qml.qnn.TorchLayer(node, {"w": (1, 3)}, {"w": torch.tensor([[0.4, 1.1, 2.3]])})


@pytest.mark.parametrize("name", NODES)
def test_pennylanes_noise_gives_what_default_mixed_gives(name):
    layer, state = torch_layer(NODES[name]), returning(lambda: qml.density_matrix(list("abc")))
    noisy, ideal = NODES[name](state), qml.QNode(state(gates), mixed())
    w = layer.w.detach().double()
    expected = np.mean([torch.trace(noisy(x, w) @ ideal(x, w)).real for x in ROWS.double()])
    assert expected < 0.97
    estimate = qcf_of(layer)
    assert estimate.value == pytest.approx(expected, abs=1e-5)
    assert estimate.noise == "the layer's own channels"
    sampled = qcf_of(layer, trajectories=200)
    assert sampled.value == pytest.approx(expected, abs=4 * sampled.standard_error)


def mitigated(f):
    fold, extrapolate = qml.noise.fold_global, qml.noise.richardson_extrapolate
    return qml.noise.mitigate_with_zne(NODES["device"](f), [1, 3], fold, extrapolate)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda f: qml.QNode(f(gates), qml.device("null.qubit")), "cannot be read.*null.qubit"),
        (mitigated, "cannot be read.*several circuits"),
        (lambda f: qml.QNode(f(gates), mixed(readout_prob=0.1)), "readout error is not part"),
    ],
)
def test_the_default_never_stands_in_for_a_layers_noise(build, reason):
    with pytest.raises(NotMeasurableError, match=reason):
        qcf_of(torch_layer(build))
    assert qcf_of(torch_layer(build), noise=model_with(flip(0.1), "sx")).value < 0.9


@pytest.mark.parametrize(
    "options",
    [{}, {"diff_method": "finite-diff", "gradient_kwargs": {"h": 0.1}}, {"diff_method": "spsa"}],
)
@pytest.mark.filterwarnings("ignore:Finite differences")
def test_the_spread_of_pennylanes_sampled_gradients(options):
    @qml.set_shots(100)
    @qml.qnode(qml.device("default.qubit", wires=1, seed=0), **options)
    def coin(inputs, w):
        qml.H(0)
        qml.RZ(w, 0)
        return qml.expval(qml.Z(0))

    module = qml.qnn.TorchLayer(coin, {"w": ()}).double()
    slopes = torch.stack(
        [torch.autograd.grad(module(torch.ones(1)), module.w)[0] for _ in range(60)]
    )
    noise = find_quantum_layers(module)[0].noise()
    expected = noise.gradient_gain / noise.gradient_shots**0.5
    assert slopes.std().item() == pytest.approx(expected, rel=0.3)
