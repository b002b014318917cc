import copy
import itertools
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from qmetric_lightning import accelerate
from qmetric_lightning.errors import UnsupportedCircuitError

qml = pytest.importorskip("pennylane")
pytestmark = pytest.mark.slow


def qnode(function, wires=2, device="default.qubit", **options):
    return qml.QNode(function, qml.device(device, wires=wires), **options)


def gates(inputs, weights):
    qml.AngleEmbedding(inputs, wires=range(2), rotation="Y")
    qml.BasicEntanglerLayers(weights, wires=range(2), rotation=qml.RY)


def usual(inputs, weights):
    gates(inputs, weights)
    return [qml.expval(qml.Z(wire)) for wire in range(2)]


def draw(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, generator=generator, dtype=torch.float64).requires_grad_()


def assert_same(fast, stock, *args, leaves=None, on_device=False):
    """Values, types and gradients; and that `fast` did or did not use the device."""
    leaves = leaves or [arg for arg in args if getattr(arg, "requires_grad", False)]
    with qml.Tracker(stock.device) as tracker:
        ours = fast(*args)
    assert bool(tracker.totals) == on_device
    theirs = stock(*args)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
    gradients = []
    for results in (ours, theirs):
        flat = torch.cat([part.flatten() for part in qml.pytrees.flatten(results)[0]])
        loss = (flat * torch.arange(1, len(flat) + 1)).sum()
        gradients.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


RETURNS = {
    "list": lambda: [qml.expval(qml.Z(0)), qml.expval(qml.X(1))],
    "list of one": lambda: [qml.expval(qml.Z(0))],
    "tuple": lambda: (qml.expval(qml.Z(0)), qml.expval(qml.X(1))),
    "number": lambda: qml.expval(qml.Z(0) @ qml.X(1) + 0.5 * qml.Z(1)),
    "probabilities": lambda: qml.probs(),
    "mixed": lambda: [qml.probs(wires=[1, 0]), qml.expval(qml.Z(0))],
}


@pytest.mark.parametrize("returns", RETURNS)
def test_results_and_gradients_are_those_of_the_device(returns):
    def circuit(inputs, weights):
        gates(inputs, weights)
        return RETURNS[returns]()

    stock = qnode(circuit)
    fast, layer = accelerate(stock), qml.qnn.TorchLayer(stock, {"weights": (2, 2)})
    for shape in [(2,), (1, 2), (2, 2), (5, 2)]:
        assert_same(fast, stock, draw(*shape), draw(2, 2))
    assert_same(fast, stock, draw(3, 2).float(), draw(2, 2).float())
    twin = accelerate(layer)
    assert twin.weights is layer.weights
    assert twin.state_dict().keys() == layer.state_dict().keys()
    for shape in [(2,), (3, 2), (2, 3, 2)]:
        inputs = draw(*shape).float()
        assert_same(twin, layer, inputs, leaves=[inputs, layer.weights])


def test_one_compiled_circuit_serves_every_size_of_batch():
    def circuit(inputs, weights):
        qml.AmplitudeEmbedding(inputs, range(2), normalize=True, pad_with=0.0)
        qml.StronglyEntanglingLayers(weights, range(2))
        return qml.probs(0)

    stock = qnode(circuit)
    fast = accelerate(stock)
    for rows in (4, 1, 2):
        assert_same(fast, stock, draw(rows, 3), draw(2, 2, 3))
    assert len({id(plan.outputs) for plan in fast.simulator._plans.values()}) == 1


def test_a_qnodes_own_channels_are_simulated():
    def circuit(inputs, weights):
        qml.RY(inputs[..., 1], 1)
        qml.CRX(weights[0], [1, 0])
        qml.AmplitudeDamping(0.3, 0)
        qml.RY(weights[1] + inputs[..., 0], 0)
        return [qml.expval(qml.Z(0)), qml.expval(qml.X(1))]

    stock = qnode(circuit, device="default.mixed")
    assert_same(accelerate(stock), stock, draw(3, 2), draw(2))


def test_the_precision_is_that_of_the_device():
    stock = qnode(usual, device="lightning.qubit")
    assert_same(accelerate(stock), stock, draw(3, 2).float(), draw(1, 2).float())


def test_any_layout_of_the_arguments():
    def circuit(params, first, second, depth):
        qml.RX(first[0] * params["scale"], 0)
        qml.RY(first[1] + second, 1)
        for layer in params["layers"][:depth]:
            qml.IsingXY(layer, [0, 1])
        return {"z": qml.expval(qml.Z(0)), "p": qml.probs(1)}

    stock, scale, layers = qnode(circuit), draw(), [draw(), draw()]
    fast, params = accelerate(stock), {"scale": scale, "layers": layers}
    for depth, rows in [(1, 2), (2, 2), (1, 3)]:
        first, second = draw(2, rows), draw(rows)
        leaves = [scale, *layers, first, second]
        assert_same(fast, stock, params, first, second, depth, leaves=leaves)
    stock = qnode(usual)
    assert_same(accelerate(stock), stock, np.array([0.1, 0.7]), draw(1, 2))


DEPTH = 1


class Settings:
    turns = 1

    @property
    def angle(self):
        return 0.1 * self.turns


def test_a_change_of_python_state_is_followed(monkeypatch, caplog):
    wires, options, settings, flip = [0], {"gate": qml.RX}, Settings(), False
    offset, scale, holder = np.zeros(1), torch.ones(()), SimpleNamespace(w=nn.Parameter(draw()))

    def helper(x, repeats=1):
        for _ in range(DEPTH * repeats):
            options["gate"](x * scale + offset[0] + settings.angle + holder.w, wires[-1])

    def circuit(x):
        helper(x)
        if flip or getattr(settings, "late", False):
            qml.H(0)
        return qml.expval(qml.Z(0))

    def set_flip(value):
        nonlocal flip
        flip = value

    stock = qnode(circuit)
    fast = accelerate(stock)
    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "DEPTH", 2),
        lambda: options.update(gate=qml.RY),
        lambda: setattr(settings, "turns", 5),
        lambda: offset.fill(0.3),
        lambda: setattr(helper, "__defaults__", (2,)),
        lambda: scale.data.mul_(2),
        lambda: holder.w.data.add_(1),
        lambda: setattr(holder, "w", nn.Parameter(torch.tensor(0.2))),
        lambda: set_flip(True),
        lambda: set_flip(False),
        lambda: setattr(settings, "late", True),
        lambda: wires.append(1),
    ]:
        change()
        x = draw(3)
        assert_same(fast, stock, x, leaves=[x, holder.w])
    assert not caplog.messages


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("state", ["alias", "buffer", "scheduler", "unfrozen"])
def test_state_that_the_code_does_not_name_is_followed(state):
    first, second, module, shift = [0.1], [0.7], type("Own", (nn.Module,), {})(), torch.tensor(0.3)
    pattern = [first, second, first]
    module.register_buffer("scale", torch.ones(()))
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([draw()], lr=1), 1, 0.5)
    angle, change = {
        "alias": (lambda x: x + pattern[2][0], lambda: pattern.__setitem__(2, second)),
        "buffer": (lambda x: x * module.get_buffer("scale"), lambda: module.scale.mul_(3)),
        "scheduler": (lambda x: x * scheduler.get_last_lr()[0], scheduler.step),
        "unfrozen": (lambda x: x + shift, shift.requires_grad_),
    }[state]
    stock, x = qnode(rotation(angle)), draw(3)
    fast = accelerate(stock)
    assert_same(fast, stock, x)
    change()
    assert_same(fast, stock, x, leaves=[x, shift] if shift.requires_grad else [x])


@pytest.mark.parametrize(("gate_wires", "measured"), [((2, 0), 1), ((1, 0), 2), ((2, 1), 0)])
def test_a_device_without_wires_orders_its_outcomes_as_pennylane_does(gate_wires, measured):
    def circuit(x):
        for wire, angle in zip(gate_wires, x, strict=True):
            qml.RX(angle, wire)
        return qml.probs(), qml.expval(qml.Z(measured))

    stock = qnode(circuit, wires=None)
    assert_same(accelerate(stock), stock, draw(2))


@pytest.mark.parametrize(
    "angle", [lambda x: nn.functional.normalize(x, dim=-1)[..., 0], lambda x: x.norm(dim=-1)]
)
def test_a_norm_is_finite_on_a_blank_row(angle):
    stock = qnode(rotation(lambda x: angle(x) + 1))
    inputs = torch.tensor([[0, 0], [1e-6, 2e-6], [255, -3]], requires_grad=True)
    assert_same(accelerate(stock), stock, inputs)


def test_a_division_by_the_mean_length_of_a_batch_is_left_to_pennylane():
    stock = qnode(rotation(lambda x: x[..., 0] / x.norm(dim=-1).mean()))
    assert_same(accelerate(stock), stock, draw(4, 2), on_device=True)


def test_a_variable_that_was_never_set_stays_so():
    def make(is_shifted):
        if is_shifted:
            shift = 1.0
        return rotation(lambda x: x + shift if is_shifted else x), lambda: shift

    circuit, read = make(is_shifted=False)
    stock = qnode(circuit)
    assert_same(accelerate(stock), stock, draw(3))
    with pytest.raises(NameError):
        read()


def rotation(angle):
    def circuit(x):
        qml.RX(angle(x), 0)
        return qml.expval(qml.Z(0))

    return circuit


def counting(x, calls=[]):  # noqa: B006
    calls.append(None)
    return x


ONES = itertools.repeat(1.0)
LEFT_ALONE = {
    "out of torch": lambda x: x if x > 0.1 else -x,
    "the module time": lambda x: x + (time.time() < 0),
    "ONES": lambda x: x + next(ONES),
    "random numbers": lambda x: x + 0 * torch.rand(()),
    "detaches": lambda x: x + x.detach(),
    "changes Python variables": counting,
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_what_cannot_be_simulated_is_left_to_pennylane_or_refused(reason, caplog):
    stock = qnode(rotation(LEFT_ALONE[reason]))
    fast = accelerate(stock)
    for _ in range(2):
        assert_same(fast, stock, draw(), on_device=True)
    (message,) = caplog.messages
    assert reason in message
    with pytest.raises(UnsupportedCircuitError, match=reason):
        accelerate(stock, method="kernel")(draw())


def test_gates_that_depend_on_the_size_of_the_batch():
    stock = qnode(rotation(lambda x: x * (2 if len(x) > 4 else 1)))
    fast = accelerate(stock)
    assert_same(fast, stock, draw(3))
    assert_same(fast, stock, draw(6), on_device=True)


def test_a_model_is_changed_in_place_and_survives_copies():
    stock = nn.Sequential(qml.qnn.TorchLayer(qnode(usual), {"weights": (1, 2)}), nn.Linear(2, 1))
    model, inputs = copy.deepcopy(stock), torch.rand(4, 2)
    accelerate(model)
    model(inputs).sum().backward()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with qml.Tracker(twin[0].qnode.device) as tracker, torch.inference_mode():
            torch.testing.assert_close(twin(inputs), stock(inputs))
        assert not tracker.totals


def test_a_dropped_result_is_pointed_out(caplog):
    layer = qml.qnn.TorchLayer(qnode(usual), {"weights": (1, 2)})
    _ = accelerate(layer)
    assert not caplog.messages
    accelerate(layer)
    assert "Assign it" in caplog.text
