"""Watching a run never changes it and never ends it."""

import copy
import errno
import os
import pickle
import random

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.loggers import CSVLogger
from qiskit.primitives import StatevectorSampler
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from torch import nn

from qmetric_lightning import FeatureSpaceMonitor, GradientMonitor, QMetric, load_report
from tests.callbacks import runs


class CountingSampler(StatevectorSampler):
    jobs = 0

    def run(self, *args, **kwargs):
        self.jobs += 1
        return super().run(*args, **kwargs)


def train(make_layer, outputs, *callbacks, **options):
    seed_everything(0)
    before = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.3))
    model = runs.Classifier(make_layer(), before, outputs)
    runs.trainer(*callbacks, **options).fit(model, runs.loader(6, shuffle=True), runs.loader(4))
    draws = torch.rand(()).item(), np.random.random(), random.random()
    return model.state_dict(), draws


def assert_identical(plain, watched):
    torch.testing.assert_close(watched[0], plain[0], rtol=0, atol=0)
    assert watched[1] == plain[1]


@pytest.fixture(autouse=True)
def _forget_the_global_seed(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"logger": True}, {"limit_val_batches": 0}], ids=str)
def test_weights_are_bit_identical_and_the_sampler_gets_no_extra_job(options):
    samplers = []

    def layer():
        samplers.append(CountingSampler(default_shots=32, seed=np.random.default_rng(0)))
        qnn = runs.network(kind=SamplerQNN, sampler=samplers[-1], input_gradients=True)
        return TorchConnector(qnn)

    monitor = QMetric(html=False)
    assert_identical(train(layer, 4, **options), train(layer, 4, monitor, **options))
    assert samplers[0].jobs == samplers[1].jobs > 0
    assert {"qos", "qcf", "qgn"} < set(monitor.report.metrics)


@pytest.mark.slow
def test_an_accelerated_run_is_bit_identical():
    def layer():
        return runs.connector(input_gradients=True)

    assert_identical(train(layer, 1), train(layer, 1, runs.quiet()))


@pytest.mark.slow
def test_a_pennylane_run_with_shots_is_bit_identical():
    qml = pytest.importorskip("pennylane")

    def layer():
        @qml.set_shots(32)
        @qml.qnode(qml.device("default.qubit", wires=2))
        def circuit(inputs, weights):
            qml.AngleEmbedding(inputs.detach(), wires=range(2))
            qml.BasicEntanglerLayers(weights, wires=range(2))
            return [qml.expval(qml.Z(0))]

        return qml.qnn.TorchLayer(circuit, {"weights": (1, 2)})

    monitor = runs.quiet()
    assert_identical(train(layer, 1), train(layer, 1, monitor))
    assert "qos" in monitor.report.metrics


def test_a_declared_module_that_draws_random_numbers_is_bit_identical():
    class Noisy(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) + torch.randn(()) + np.random.random()

    monitor = runs.quiet(layers=["quantum"])
    assert_identical(train(lambda: Noisy(2, 1), 1), train(lambda: Noisy(2, 1), 1, monitor))


def test_the_model_and_the_monitor_can_be_copied_in_mid_run():
    copies, monitor = [], FeatureSpaceMonitor()

    class Copier(Callback):
        def on_validation_batch_start(self, trainer, module, *args):
            if not trainer.sanity_checking:
                pickled = pickle.dumps(module.quantum)
                assert b"callbacks" not in pickled
                copies.extend([copy.deepcopy(module.quantum), pickle.loads(pickled)])
                assert pickle.loads(pickle.dumps(monitor)).report == monitor.report

    model = runs.Classifier()
    runs.trainer(monitor, Copier(), max_epochs=1).fit(model, *runs.loaders())
    inputs = runs.data(3)[0]
    expected = model.quantum(inputs)
    nn.init.zeros_(model.quantum.weight)
    for layer in copies:
        torch.testing.assert_close(layer(inputs), expected)


def test_a_forward_that_the_user_replaced_is_kept():
    model = runs.Classifier()
    original = model.quantum.forward
    model.quantum.forward = replaced = lambda inputs: original(inputs)
    monitor = FeatureSpaceMonitor()
    runs.trainer(monitor).fit(model, *runs.loaders())
    assert model.quantum.forward is replaced
    assert "edqfs" in monitor.report.metrics


@pytest.mark.slow
def test_a_measurement_that_fails_is_skipped_and_said_once(failing, caplog):
    class Broken(nn.Linear):
        def quantum_circuit(self):
            raise KeyError("typo")

    monitor = runs.quiet()
    runs.trainer(monitor, max_epochs=3).fit(runs.Classifier(Broken(2, 1)), *runs.loaders())
    assert set(monitor.report.metrics) == {"qgn", "bpi", "tsi", "tei"}
    assert "KeyError: 'typo'" in monitor.report.skipped["eee"]
    assert sum(record.levelname == "WARNING" for record in caplog.records) == 1


def test_a_failure_within_a_step_ends_only_that_measurement():
    class Sparse(runs.Classifier):
        def forward(self, inputs):
            return self.quantum((inputs[:, 0] > 0.5).long()).sum(1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    monitor = runs.quiet(layers=["quantum"])
    runs.trainer(monitor).fit(Sparse(nn.Embedding(2, 2, sparse=True)), *runs.loaders())
    assert "sparse" in monitor.report.skipped["qgn"]
    assert "tsi" in monitor.report.metrics


@pytest.mark.slow
def test_a_folder_that_cannot_be_written(failing, tmp_path, caplog):
    # Permissions would not stop the root user that CI may run as.
    (tmp_path / "taken").touch()
    monitor = runs.quiet()
    runs.trainer(monitor, default_root_dir="taken/run").fit(runs.Classifier(), *runs.loaders())
    assert monitor.report.run.status == "finished"
    assert caplog.text.count("could not save the report") == 1


@pytest.mark.slow
def test_a_disk_that_fills_up_leaves_the_earlier_report_whole(failing, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillsDisk(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                monkeypatch.setattr(os, "fsync", no_space)

    monitor = runs.quiet()
    runs.trainer(monitor, FillsDisk()).fit(runs.Classifier(), *runs.loaders())
    assert monitor.report.run.epochs == 2
    assert load_report(tmp_path).run.epochs == 1
    assert [file.name for file in tmp_path.iterdir()] == ["qmetric.json"]


def test_a_logger_that_refuses_our_values_leaves_the_others_theirs(failing):
    class Refuses(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if any(key.startswith("qmetric") for key in metrics):
                raise OSError("refused")

    loggers = [Refuses("first"), CSVLogger("second")]
    runs.trainer(GradientMonitor(), logger=loggers).fit(runs.Classifier(), *runs.loaders())
    with open("second/lightning_logs/version_0/metrics.csv") as file:
        assert "qmetric/qgn" in file.readline()
