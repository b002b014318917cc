"""The Metric classes in collections, in a Trainer and across processes."""

import sys

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection

from qmetric_lightning import functional as F
from qmetric_lightning import metrics as M
from tests.metrics.cases import SAMPLES, bumpy, normal, states
from tests.metrics.ranks import measure_on_rank


def feature_metrics():
    return MetricCollection(
        {"edqfs": M.EDQFS(), "fmcr": M.FMCR(3), "qlad": M.QLAD(), "across": M.QLADAcross()}
    )


def feature_values(features):
    values = F.edqfs(features), F.fmcr(features, 3), F.qlad(features), F.qlad_across(features)
    return dict(zip(("edqfs", "fmcr", "qlad", "across"), map(float, values), strict=True))


def floats(values):
    return {key: float(value) for key, value in values.items()}


@pytest.mark.parametrize("columns", [4, 50])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_collection_gives_each_metrics_own_value(columns, method):
    collection, features = feature_metrics(), normal(columns)
    for _ in range(2):
        for end in range(6, SAMPLES + 1, 6):
            getattr(collection, method)(features[end - 6 : end])
            assert floats(collection.compute()) == pytest.approx(feature_values(features[:end]))
        collection.reset()


def test_edqfs_and_fmcr_share_their_state_and_forward_keeps_it_whole():
    collection, features = feature_metrics(), normal(50)
    collection.update(features[:10])
    assert ["edqfs", "fmcr"] in collection.compute_groups.values()
    members = dict(collection.items(copy_state=False))
    collection(features[10:])
    values = {key: metric.compute() for key, metric in members.items()}
    assert floats(values) == pytest.approx(feature_values(features))


@pytest.mark.parametrize(
    ("builds", "first", "second"),
    [
        ([M.QGN, M.BPI, lambda: M.BPI(per_component=False)], [torch.zeros(3)], [torch.ones(3) * 2]),
        ([M.EEE, lambda: M.EEE([2]), M.QMI], [torch.eye(8)], [states(3)]),
        (
            [M.QOS, lambda: M.QOS(seed=1), lambda: M.QOS(epsilon=0.1)],
            [torch.zeros_like, normal(3)],
            [bumpy, normal(3)],
        ),
    ],
)
def test_a_first_batch_of_zeros_does_not_merge_different_metrics(builds, first, second):
    collection = MetricCollection({str(index): build() for index, build in enumerate(builds)})
    alone = [build() for build in builds]
    for metric in (collection, *alone):
        metric.update(*first)
        metric.update(*second)
    assert list(collection.compute().values()) == [metric.compute() for metric in alone]


def test_keywords_reach_the_metrics_that_take_them():
    collection = MetricCollection({"qos": M.QOS(), "qlad": M.QLAD()})
    collection.update(fn=bumpy, inputs=normal(3), features=normal(8))
    assert collection.compute() == {"qos": F.qos(bumpy, normal(3)), "qlad": F.qlad(normal(8))}


@pytest.mark.parametrize("columns", [4, 50])
def test_features_constant_up_to_float32_rounding_stay_constant(columns):
    metric = M.EDQFS()
    for batch in (1 + 1e-7 * normal(columns)).split(5):
        metric.update(batch)
    assert metric.compute().isnan()


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("wrong", [torch.ones(5, 7), torch.ones(5)])
def test_a_refused_batch_loses_nothing(method, wrong):
    metric = M.EDQFS()
    metric.update(normal(4))
    with pytest.raises(ValueError, match="columns"):
        getattr(metric, method)(wrong)
    assert float(metric.compute()) == pytest.approx(float(F.edqfs(normal(4))))


def test_a_step_without_a_gradient_is_not_counted():
    metric = M.QGN()
    for gradient in (None, [None], torch.tensor([3.0, 4.0])):
        metric.update(gradient)
    assert metric.compute() == 5


@pytest.mark.parametrize(
    "build",
    [lambda: M.QOS(epsilon=0), lambda: M.FMCR(0), lambda: M.FMCR(3, 95), lambda: M.EEE([-1])],
)
def test_wrong_settings_fail_at_construction(build):
    with pytest.raises(ValueError, match="must be"):
        build()


class Logging(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.edqfs, self.qos, self.collection = M.EDQFS(), M.QOS(), feature_metrics()

    def training_step(self, batch):
        self.edqfs(batch)
        self.log("train", self.edqfs, on_step=True, on_epoch=True)
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.qos.update(bumpy, batch)
        self.collection.update(batch)
        self.log("qos", self.qos)
        self.log_dict(self.collection)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_self_log_gives_each_epochs_value():
    features = normal(5)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Logging(), DataLoader(features, batch_size=10), DataLoader(features, batch_size=7))
    expected = feature_values(features) | {
        "qos": float(F.qos(bumpy, features)),
        "train_epoch": float(F.edqfs(features)),
        "train_step": float(F.edqfs(features[20:])),
    }
    logged = floats(trainer.callback_metrics)
    assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_two_processes_with_uneven_or_no_data_give_one_processs_value(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(measure_on_rank, args=(tmp_path / "store",), nprocs=2)
