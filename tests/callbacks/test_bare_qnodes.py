import copy

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import QMetric, accelerate, examine
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.layers.discovery import find_quantum_layers
from qmetric_lightning.layers.replica import Replica
from qmetric_lightning.recording import speed_watcher

qml = pytest.importorskip("pennylane")
pytestmark = pytest.mark.slow

DEVICE = qml.device("default.qubit", wires=2)
STOCK_CALL = qml.QNode.__call__
START = torch.tensor([0.3, 1.1, 0.7, 2.0])


def gates(inputs, weights):
    qml.AngleEmbedding(inputs, wires=range(2), rotation="Y")
    qml.BasicEntanglerLayers(weights.reshape(2, 2), wires=range(2), rotation=qml.RY)
    return [qml.expval(qml.Z(wire)) for wire in range(2)]


CIRCUIT = qml.QNode(gates, DEVICE)


def columns(results):
    return torch.stack(results, -1).float()


class Global(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = nn.Parameter(START.clone())

    def forward(self, x):
        return columns(CIRCUIT(x, self.angles))


class RowByRow(Global):
    def forward(self, x):
        return torch.stack([columns(CIRCUIT(row, self.angles.reshape(2, 2))) for row in x])


class Attribute(Global):
    def __init__(self):
        super().__init__()
        self.circuit = qml.QNode(self.apply_gates, DEVICE)

    def apply_gates(self, x):
        return gates(x, self.angles)

    def forward(self, x):
        return columns(self.circuit(x))


class Closure(Global):
    def __init__(self):
        super().__init__()
        circuit = qml.QNode(gates, DEVICE)
        self.run = lambda x, w: circuit(weights=w, inputs=x)

    def forward(self, x):
        return columns(self.run(x, self.angles))


class BuiltInForward(Global):
    def forward(self, x):
        @qml.qnode(DEVICE)
        def circuit():
            return gates(x, self.angles)

        return columns(circuit())


class Sliced(nn.Module):
    """Its first value is a classical bias."""

    def __init__(self):
        super().__init__()
        self.angles = nn.Parameter(torch.cat([torch.zeros(1), START]))

    def forward(self, x):
        bias = self.angles[0] - self.angles[0].detach()
        return columns(CIRCUIT(x, self.angles[1:])) + bias


class Restacked(Global):
    def forward(self, x):
        return columns(CIRCUIT(x, 1.0 * torch.stack(list(self.angles))))


def torch_layer():
    return qml.qnn.TorchLayer(qml.QNode(gates, DEVICE), {"weights": 4}, {"weights": START.clone()})


class Dressed(LightningModule):
    def __init__(self, quantum):
        super().__init__()
        torch.manual_seed(0)
        self.front, self.quantum, self.head = nn.Linear(3, 2), quantum, nn.Linear(2, 2)
        self.norms = []

    def forward(self, x):
        return self.head(self.quantum(self.front(x).tanh()))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def on_after_backward(self):
        quantum = [p.grad.flatten() for n, p in self.named_parameters() if is_quantum(n)]
        self.norms.append(float(torch.cat(quantum).norm()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def is_quantum(name):
    return "angles" in name or name.endswith("weights")


def data():
    inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=4)


def fit(model, watched=True, **options):
    callbacks = [QMetric(html=False, verbose=False, **options)] if watched else []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=2, callbacks=callbacks, enable_model_summary=False, **quiet).fit(
        model, data(), data()
    )
    return callbacks[0].report if watched else None


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reference"))
        return fit(Dressed(torch_layer()))


def assert_same_report(report, reference):
    assert report.skipped == reference.skipped
    for key, value in reference.metrics.items():
        is_drawn = key.startswith(("expressibility", "entangling", "qce", "qos"))
        assert report.metrics[key] == pytest.approx(value, 0.03 if is_drawn else 1e-3, 1e-5), key
    assert [f.code for f in report.findings] == [f.code for f in reference.findings]


KINDS = [Global, RowByRow, Attribute, Closure, BuiltInForward, Sliced, Restacked]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bare_qnode_gives_the_report_of_a_torch_layer(kind, reference):
    assert_same_report(fit(Dressed(kind())), reference)


@pytest.mark.parametrize("kind", [*KINDS, torch_layer])
def test_accelerate_spares_the_device_and_keeps_the_report(kind, reference):
    model = accelerate(Dressed(kind()))
    with qml.Tracker(DEVICE) as tracker:
        report = fit(model)
    assert not tracker.totals
    assert_same_report(report, reference)
    with qml.Tracker(DEVICE) as tracker:
        Global()(torch.ones(1, 2))  # another user of the same QNode
    assert tracker.totals


@pytest.mark.parametrize("kind", KINDS)
def test_examine_takes_a_bare_qnode_as_a_torch_layer(kind):
    reports = [examine(Dressed(make()), *data().dataset.tensors) for make in (kind, torch_layer)]
    if kind is Restacked:  # without gradients its weights do not show their origin
        reports[1].skipped["qvc"] = reports[0].skipped["qvc"]
        del reports[1].metrics["qvc"]
    assert_same_report(*reports)


UNNAMED = qml.QNode(lambda x, angles: gates(x, angles), DEVICE)


class Computed(Global):
    """Neither its name nor, without gradients, its origin shows that `angles` holds weights."""

    def __init__(self, compute=lambda angles, x: 1.0 * angles, by_row=False):
        super().__init__()
        self.compute, self.by_row = compute, by_row

    def forward(self, x):
        parts = x if self.by_row else [x]
        results = [columns(UNNAMED(part, self.compute(self.angles, part))) for part in parts]
        return torch.vstack(results)


@pytest.mark.parametrize("by_row", [False, True])
def test_computed_weights_are_no_inputs_without_gradients(by_row):
    ours, theirs = (
        examine(Dressed(quantum), *data().dataset.tensors).metrics
        for quantum in (Computed(by_row=by_row), torch_layer())
    )
    assert [ours["fmcr"], ours["qos"]] == pytest.approx([theirs["fmcr"], theirs["qos"]], rel=0.03)


def test_a_guessed_weight_that_changes_with_the_row_gives_no_values():
    quantum = Computed(lambda angles, row: angles * row.sum(), by_row=True)
    report = examine(Dressed(quantum), *data().dataset.tensors)
    assert "several sets of weights" in report.skipped["eee"]


def test_shifted_weights_are_no_inputs(reference):
    report = fit(Dressed(Computed(lambda angles, x: angles + 0.0)))
    for key in ("fmcr", "eee", "qos"):
        assert report.metrics[key] == pytest.approx(reference.metrics[key], rel=0.03)
    assert "layers=" in report.skipped["qgn"]


def test_computed_weights_that_are_unfrozen_late_get_their_gradient_norm():
    class Thawing(Dressed):
        def on_train_epoch_start(self):
            self.quantum.requires_grad_(self.current_epoch > 0)

        def on_after_backward(self):
            if self.current_epoch:
                super().on_after_backward()

    model = Thawing(Computed())
    assert fit(model).metrics["qgn"] == pytest.approx(sum(model.norms) / 2, rel=1e-5)


def test_watching_changes_no_bit_and_no_job():
    runs = []
    for watched in (False, True):
        model, before = Dressed(RowByRow()), qml.QNode.__call__
        with qml.Tracker(DEVICE) as tracker:
            fit(model, watched)
        assert qml.QNode.__call__ in (before, STOCK_CALL)
        runs.append((model.state_dict(), torch.get_rng_state(), tracker.totals["executions"]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_layers_takes_the_name_of_a_parameter(reference):
    assert_same_report(fit(Dressed(Global()), layers=["quantum.angles"]), reference)
    model = Dressed(Global())
    report = fit(model, layers=["head.bias"])
    assert report.metrics["qgn"] > 0
    assert "eee" in report.skipped


class Growing(Global):
    def __init__(self):
        super().__init__()
        self.depth, self.circuit = 0, qml.QNode(self.apply_gates, DEVICE)

    def apply_gates(self, x):
        for _ in range(self.depth // 6):
            qml.H(0)
        return gates(x, self.angles)

    def forward(self, x):
        self.depth += 1
        return columns(self.circuit(x))


def test_gates_that_change_during_the_run_are_not_measured_stale():
    model = Dressed(Growing())
    report = fit(model)
    assert "change from call to call" in report.skipped["eee"]
    assert report.metrics["qgn"] == pytest.approx(sum(model.norms[2:]) / 2, rel=1e-5)


class Lstm(nn.Module):
    """Four circuits are the gates of a cell, which reads a row as a sequence."""

    def __init__(self, make):
        super().__init__()
        self.mix, self.gates = nn.Linear(3, 2), nn.ModuleList(make() for _ in range(4))

    def forward(self, x):
        hidden = cell = x.new_zeros(len(x), 2)
        for step in x.T:
            mixed = self.mix(torch.cat([hidden, step[:, None]], 1))
            forget, keep, new, out = (gate(mixed) for gate in self.gates)
            cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
            hidden = out.sigmoid() * cell.tanh()
        return hidden


@qml.qnode(DEVICE)
def patch_filter(phi, weights):
    for wire in range(2):
        qml.RY(torch.pi * phi[wire], wires=wire)
    qml.RandomLayers(weights.reshape(1, 4), wires=range(2), seed=1)
    return [qml.expval(qml.Z(wire)) for wire in range(2)]


class Quanvolution(Global):
    """A filter slides over each row, one patch at a time."""

    def forward(self, x):
        padded = nn.functional.pad(x, (1, 0))
        maps = [
            [columns(patch_filter([r[i], r[i + 1]], self.angles)) for i in (0, 1)] for r in padded
        ]
        return torch.stack([sum(patches) for patches in maps])


LAYOUTS = {
    "dressed": (RowByRow, 1),
    "lstm on bare qnodes": (lambda: Lstm(Global), 4),
    "lstm on torch layers": (lambda: Lstm(torch_layer), 4),
    "quanvolution": (Quanvolution, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tutorials_layouts_train_as_their_stock_forms(layout):
    make, layers = LAYOUTS[layout]
    torch.manual_seed(0)
    stock = Dressed(make())
    fast = accelerate(copy.deepcopy(stock))
    fit(stock, watched=False)
    with qml.Tracker(DEVICE) as tracker:
        report = fit(fast)
    assert not tracker.totals
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), atol=1e-5, rtol=1e-4)
    assert report.metrics["qgn"] == pytest.approx(sum(stock.norms[2:]) / 2, rel=1e-3)
    assert len(report.layers) == layers
    assert {"eee", "qos", "edqfs"} <= report.metrics.keys()
    assert "output_mismatch" not in [finding.code for finding in report.findings]


@pytest.mark.parametrize("kind", KINDS)
def test_a_replica_runs_on_the_simulator(kind):
    model, inputs = Dressed(kind()), torch.randn(3, 3)
    replica = Replica(model)
    with qml.Tracker(DEVICE) as tracker:
        reasons = replica.simulate(lambda twin: twin(inputs))
        outputs = Replica(replica.model).model(inputs)
        replica.model(inputs).sum().backward()
    assert not tracker.totals
    assert model.quantum.angles.grad is None
    model(inputs).sum().backward()
    torch.testing.assert_close(outputs, model(inputs))
    torch.testing.assert_close(replica.model.quantum.angles.grad, model.quantum.angles.grad)
    modules = [type(layer.module) for layer in replica.layers.values()]
    assert (modules, len(reasons)) == (
        ([], 1) if kind in (Restacked, Sliced) else ([CircuitModule], 0)
    )


def test_a_stored_factory_of_torch_layers_is_no_layer():
    def factory():
        return qml.qnn.TorchLayer(qml.QNode(gates, DEVICE), {"weights": 4})

    class Built(nn.Module):
        def __init__(self):
            super().__init__()
            self.factory, self.quantum = factory, factory()

        def forward(self, x):
            return self.quantum(x) if self.factory else x

    assert [layer.name for layer in find_quantum_layers(Built())] == ["quantum"]


def test_a_qnode_that_is_never_made_leaves_no_trace_in_the_report():
    class Hesitant(Global):
        def forward(self, x):
            return self.inner(x) if len(x) else qml.QNode(gates, DEVICE)(x, self.angles)

    model, inputs = Hesitant(), torch.rand(8, 2)
    model.inner = Global()
    assert len(find_quantum_layers(model)) == 2
    report = examine(model, inputs)
    assert list(report.layers) == ["inner.CIRCUIT"]
    alone = examine(model.inner, inputs)
    assert (report.metrics, report.skipped.keys()) == (alone.metrics, alone.skipped.keys())
    assert report.intervals == alone.intervals


def test_a_replica_sends_no_job_whatever_a_method_calls_its_module():
    class Terse(Global):
        def forward(s, x):
            return columns(CIRCUIT(x, s.angles))

    with qml.Tracker(DEVICE) as tracker:
        Replica(Terse()).simulate(lambda twin: twin.forward(torch.ones(2, 2)))
    assert not tracker.totals


def test_a_replica_sends_no_job_for_a_sampled_circuit_that_it_cannot_read():
    class Unreadable(Global):
        def forward(self, x):
            return columns(sampled(x, self.angles))

    sampled = qml.QNode(lambda x, w: gates(x.sign(), w), DEVICE, shots=10)
    with qml.Tracker(DEVICE) as tracker, pytest.raises(NotMeasurableError):
        Replica(Unreadable()).simulate(lambda twin: twin(torch.ones(2, 2)))
    assert not tracker.totals


@pytest.mark.parametrize("make", [RowByRow, torch_layer])
def test_a_slow_stock_simulator_is_pointed_out_once(make, monkeypatch, caplog):
    monkeypatch.setattr(speed_watcher, "PATIENCE", 0)
    monkeypatch.setattr(speed_watcher, "_WORTH_SAYING", 0)
    for model, times in ((accelerate(Dressed(make())), 0), (Dressed(make()), 1)):
        fit(model)
        assert caplog.text.count("accelerate(model)") == times
