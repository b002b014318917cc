"""Copies train as a Trainer would train them, and leave no trace."""

import pickle
import random

import cloudpickle
import lightning as L
import numpy as np
import pytest
import torch
from qiskit.primitives import StatevectorEstimator
from sklearn.metrics import balanced_accuracy_score, r2_score
from torch import nn
from torch.utils.data import DataLoader

from qmetric_lightning import accelerate
from qmetric_lightning.experiments.feed import Feed
from qmetric_lightning.experiments.workbench import Workbench
from tests.experiments.user_modules import (
    Annealed,
    Manual,
    Plain,
    Scheduled,
    SecondOrder,
    WithoutForward,
    loaders,
)

pytestmark = pytest.mark.slow


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Plain, {"gradient_clip_val": 0.01}),
        (Plain, {"accumulate_grad_batches": 2}),
        *((kind, {}) for kind in (Scheduled, SecondOrder, Annealed, Manual)),
    ],
)
def test_a_trial_ends_with_the_weights_that_a_trainer_gives(kind, options):
    train, val = loaders()
    bench = Workbench(kind(), train, val, max_epochs=3, **options)
    trained, own = bench.fit(bench.start().model), accelerate(kind())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(max_epochs=3, accelerator="cpu", **quiet, **options).fit(own, Feed(train, 0))
    torch.testing.assert_close(weights(trained), weights(own))
    x, y = (torch.cat(parts) for parts in zip(*val, strict=True))
    for rows in (slice(None), torch.arange(0, 160, 3)):
        expected = balanced_accuracy_score(y[rows], own(x[rows]).argmax(1))
        assert bench.score(trained, rows) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [Plain, Manual])
def test_trials_leave_no_trace(kind, tmp_path, monkeypatch, capfd):
    class Refusing(StatevectorEstimator):
        def run(self, *args, **kwargs):
            raise AssertionError("a job was sent")

    def state():
        streams = torch.get_rng_state(), train.generator.get_state(), weights(module)
        return [t.tolist() for t in streams], np.random.get_state()[1].tolist(), random.getstate()

    monkeypatch.chdir(tmp_path)
    module, (train, val) = kind(estimator=Refusing()), loaders()
    before, _ = state(), capfd.readouterr()
    bench = Workbench(module, train, val, max_epochs=2)
    bench.score(bench.fit(bench.start(1).model, 1))
    assert state() == before
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_batch_of_none_is_skipped_as_a_trainer_skips_it():
    first, *others = loaders()[1]
    train = [first, None, *others]
    bench = Workbench(Plain(), train, max_epochs=2)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer, own = L.Trainer(max_epochs=2, accelerator="cpu", **quiet), accelerate(Plain())
    trainer.fit(own, DataLoader(train, batch_size=None))
    torch.testing.assert_close(weights(bench.fit(bench.model)), weights(own))


def test_a_seed_gives_the_same_trial_after_pickling():
    bench = Workbench(Plain(), *loaders(), max_epochs=2)
    twin = pickle.loads(cloudpickle.dumps(bench))
    first, again, other = (
        weights(b.fit(b.start(seed).model, seed)) for b, seed in ((bench, 1), (twin, 1), (bench, 2))
    )
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


def test_another_seed_redraws_only_what_was_drawn():
    module = Plain()
    bench = Workbench(module, *loaders(), max_epochs=1)
    assert torch.equal(weights(bench.start(0).model), weights(module))
    assert (weights(bench.start(1).model) != weights(module)).all()
    nn.init.zeros_(module.quantum.weight)
    nn.init.normal_(module.head.weight, std=20)
    bench = Workbench(module, *loaders(), max_epochs=1)
    assert torch.equal(weights(bench.start(1).model), weights(module))


def test_a_module_without_forward_or_logging_is_scored():
    train, val = loaders(row=lambda x, y: {"label": y, "features": x})
    bench = Workbench(WithoutForward(), train, val, max_epochs=8)
    trained = bench.fit(bench.start().model)
    x, y = (torch.cat([batch[key] for batch in val]) for key in ("features", "label"))
    expected = balanced_accuracy_score(y, trained.head(trained.quantum(x))[:, 0] > 0)
    assert bench.score(trained) == pytest.approx(expected)
    assert expected > 0.8


@pytest.mark.parametrize("baseline", [lambda x: x[:, 0], lambda x: 2 * x.mean(1)])
def test_a_baseline_that_is_taken_from_the_targets_is_no_prediction(baseline):
    class Residual(Plain):
        def training_step(self, batch, batch_idx):
            x, y = batch
            outputs = torch.zeros_like(x[:, 0])
            outputs += self(x)[:, 0]
            return (outputs - (y - baseline(x))).square().mean()

    train, val = loaders(label=lambda x: 3 * x[:, 0] - x[:, 1])
    bench = Workbench(Residual(outputs=1), train, val, max_epochs=3)
    trained = bench.fit(bench.model)
    x, y = (torch.cat(parts) for parts in zip(*val, strict=True))
    expected = r2_score(y - baseline(x), trained(x).detach()[:, 0])
    assert bench.score(trained) == pytest.approx(expected, abs=1e-5)


def test_a_data_module_and_a_loss_without_targets():
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.train = loaders(row=lambda x, y: x)[0]

        def train_dataloader(self):
            return self.train

    class Energy(Plain):
        def training_step(self, batch, batch_idx):
            return self.quantum(batch).mean()

    data = Data()
    bench = Workbench(Energy(), data, max_epochs=5)
    trained = bench.fit(bench.start().model)
    assert not hasattr(data, "train")
    energy = trained.quantum(torch.stack(loaders(row=lambda x, y: x)[0].dataset)).mean().item()
    assert (bench.metric, bench.score(trained)) == ("negative loss", pytest.approx(-energy))
