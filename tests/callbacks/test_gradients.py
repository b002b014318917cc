"""QGN and BPI against gradients that are known from the data alone."""

import math
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision
from qiskit.quantum_info import SparsePauliOp
from torch import nn

from qmetric_lightning import GradientMonitor
from tests.callbacks import runs

INPUTS = runs.data(24, 3)[0].double()


class Dot(nn.Module):
    """The gradient of its mean output is the mean of its inputs."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        return (inputs * self.weight).sum(1)


class Model(LightningModule):
    def __init__(self, factor=1.0, optimizer=torch.optim.SGD, **options):
        super().__init__()
        self.quantum, self.classical = Dot(), Dot()
        self.factor, self.make_optimizer = factor, lambda p: optimizer(p, lr=0.1, **options)

    def training_step(self, batch, batch_idx):
        return self.factor * (self.quantum(batch[0]) + 100 * self.classical(batch[0])).mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(model, *callbacks, layers=("quantum",), monitor=None, rows=24, **options):
    monitor = monitor or GradientMonitor(layers=layers)
    runs.trainer(monitor, *callbacks, **options).fit(model, runs.loader(rows, 3))
    return monitor.report


def batch_means(inputs=INPUTS):
    return inputs.reshape(-1, 4, 3).mean(1)


def assert_steps(report, gradients, suffix="", rel=1e-6):
    expected = {"qgn": gradients.norm(dim=1).mean(), "bpi": gradients.square().mean()}
    for key, value in expected.items():
        assert report.metrics[key + suffix] == pytest.approx(value.item(), rel=rel, abs=0)


def scaler(**options):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", **options))]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"precision": "64-true"},
        {"precision": "bf16-mixed"},
        {"barebones": True, "enable_checkpointing": None, "logger": None},
    ],
    ids=str,
)
def test_reads_the_quantum_gradient_before_clipping(options, device):
    report = fit(Model(), accelerator=device, devices=1, **options)
    assert_steps(report, batch_means())
    assert report.epochs["qgn"] == [1, 2]
    layer = report.layers["quantum"]
    assert layer.weight_names == ["weight[0]", "weight[1]", "weight[2]"]
    assert layer.gradient_rms[-1] == pytest.approx(batch_means().square().mean(0).sqrt().tolist())
    assert (report.run.epochs, report.run.steps) == (2, 12)


def test_true_bfloat16():
    assert_steps(fit(Model(), precision="bf16-true"), batch_means(), rel=0.02)


def test_bpi_as_the_squared_norm():
    report = fit(Model(), monitor=GradientMonitor(layers="quantum", bpi_per_component=False))
    assert report.metrics["bpi"] == pytest.approx(batch_means().square().sum(1).mean().item())


def test_accumulation_keeps_each_windows_last_reading():
    report = fit(Model(), accumulate_grad_batches=4)
    means = batch_means()
    assert_steps(report, torch.stack([means[:4].sum(0), means[4:].sum(0)]) / 4)
    assert report.run.steps == 4


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": torch.optim.Adam, "fused": True}])
def test_a_scalers_factor_is_divided_out(optimizer):
    assert_steps(fit(Model(**optimizer), **scaler(growth_interval=2)), batch_means())


@pytest.mark.parametrize("overflowing", ["quantum", "classical"])
def test_steps_that_the_scaler_skips_are_counted_apart(overflowing):
    class Overflows(Model):
        def training_step(self, batch, batch_idx):
            extra = 1e36 * getattr(self, overflowing)(batch[0]).mean() if batch_idx == 2 else 0
            return super().training_step(batch, batch_idx) + extra

    report = fit(Overflows(), **scaler())
    assert_steps(report, batch_means()[[0, 1, 3, 4, 5]])
    layer = report.layers["quantum"]
    assert (layer.overflow_steps, layer.non_finite_steps, report.findings) == (2, 0, [])


def test_a_nan_gradient_is_counted_and_left_out():
    class Breaks(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (math.nan if batch_idx == 5 else 1)

    report = fit(Breaks())
    assert_steps(report, batch_means()[:5])
    assert report.layers["quantum"].non_finite_steps == 2
    assert [finding.code for finding in report.findings] == ["not_finite"]


@pytest.mark.slow
def test_lbfgs_gives_the_gradient_at_the_start_of_each_step():
    expected = []

    class Quadratic(Model):
        def on_train_batch_start(self, batch, batch_idx):
            inputs, weights = batch[0].double(), self.quantum.weight.detach().double()
            expected.append(2 * (inputs @ weights) @ inputs / 4)

        def training_step(self, batch, batch_idx):
            return self.quantum(batch[0]).square().mean()

    report = fit(Quadratic(optimizer=torch.optim.LBFGS), max_epochs=1)
    assert_steps(report, torch.stack(expected), rel=1e-5)


class Manual(Model):
    def __init__(self, raw=False):
        super().__init__()
        self.automatic_optimization, self.raw = False, raw

    def training_step(self, batch, batch_idx):
        optimizers = self.optimizers(use_pl_optimizer=not self.raw)
        for factor, optimizer in zip((1, 7), optimizers, strict=True):
            optimizer.zero_grad()
            self.manual_backward(factor * super().training_step(batch, batch_idx))
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
            optimizer.step()

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.quantum, self.classical)]


def test_two_optimizers_record_when_the_owner_steps():
    report = fit(Manual())
    assert_steps(report, batch_means())
    assert report.run.steps == 12


def test_toggled_optimizers_that_step_after_both_backward_passes():
    class Toggled(Manual):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(Model.training_step(self, batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
            pickle.dumps(self.quantum)

    assert_steps(fit(Toggled()), batch_means())


def test_a_gradient_that_a_plain_backward_changed_is_not_given_from_the_stale_copy():
    class Mixed(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.quantum(batch[0]).mean())
            self.quantum.weight.square().sum().backward()
            self.optimizers()[0].step()

    report = fit(Mixed())
    assert report.metrics == {}
    assert "manual_backward" in report.skipped["qgn"]


def test_layers_on_different_optimizers_make_one_step_together():
    class Cleared(Manual):
        def on_train_batch_start(self, batch, batch_idx):
            self.zero_grad()

    report = fit(Cleared(), layers=["quantum", "classical"])
    assert_steps(report, batch_means(), "/quantum")
    assert_steps(report, 700 * batch_means(), "/classical")
    assert_steps(report, torch.cat([batch_means(), 700 * batch_means()], dim=1))


def test_several_steps_of_one_optimizer_in_a_batch_all_count():
    class Critic(Manual):
        def training_step(self, batch, batch_idx):
            for self.factor in (1, 3):
                super().training_step(batch, batch_idx)

    assert_steps(fit(Critic()), torch.cat([batch_means(), 3 * batch_means()]))


def test_skipped_steps_are_not_zeros():
    class Skips(Model):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 else super().training_step(batch, batch_idx)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    assert_steps(fit(Skips()), batch_means()[::2])


def test_raw_optimizers_are_not_measured():
    report = fit(Manual(raw=True))
    assert report.metrics == {}
    assert "self.optimizers()" in report.skipped["qgn"]


def test_gradients_that_underflow_in_float32_squares():
    assert_steps(fit(Model(factor=1e-25)), 1e-25 * batch_means())


def test_frozen_weights_are_skipped_until_they_thaw():
    class Thaw(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.quantum.requires_grad_(trainer.current_epoch > 0)

    assert "frozen" in fit(Model(), Thaw(), max_epochs=1).skipped["bpi"]
    report = fit(Model(), Thaw(), max_epochs=3)
    assert report.epochs["qgn"] == report.layers["quantum"].gradient_epochs == [2, 3]
    assert_steps(report, batch_means())


def test_weights_in_no_optimizer_are_named():
    class Forgets(Model):
        def configure_optimizers(self):
            return self.make_optimizer(self.classical.parameters())

    report = fit(Forgets())
    assert "qgn" in report.skipped
    assert report.layers["quantum"].unoptimized_parameters == ["quantum.weight"]
    assert [finding.code for finding in report.findings] == ["not_trained"]


@pytest.mark.slow
def test_an_epoch_of_several_blocks():
    report = fit(Model(), rows=1200, max_epochs=1)
    assert_steps(report, batch_means(runs.data(1200, 3)[0].double()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "steps"),
    [(Model, {}, 12), (Manual, {}, 12), (Model, {"accumulate_grad_batches": 3}, 4)],
)
def test_points_lie_on_lightnings_own_x_axis(model, options, steps):
    class Logs(model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("own", 1.0, on_step=True, on_epoch=True, batch_size=4)

    fit(Logs(), logger=True, log_every_n_steps=1, **options)
    events = runs.events()
    assert list(runs.points(events, "own_step")) == list(range(steps))
    assert list(runs.points(events, "qmetric/qgn_step")) == list(range(steps))
    assert list(runs.points(events, "qmetric/qgn")) == list(runs.points(events, "own_epoch"))


def test_a_short_run_has_step_points_and_a_long_one_few():
    fit(Model(factor=1e-25), logger=True, log_every_n_steps=5)
    events = runs.events()
    norms = runs.points(events, "qmetric/qgn_step")
    assert list(norms) == [0, 1, 2, 3, 4, 9]
    assert norms[9] == pytest.approx(1e-25 * batch_means()[3].norm().item(), rel=1e-5, abs=0)
    expected = math.log10(1e-50 * batch_means().square().mean().item())
    assert runs.points(events, "qmetric/bpi_log10")[11] == pytest.approx(expected)


@pytest.mark.parametrize("stock", [False, True])
def test_a_real_circuit_against_the_parameter_shift_rule(stock):
    class MeanOutput(runs.Classifier):
        def training_step(self, batch, batch_idx):
            return self.quantum(batch[0]).mean()

    model = MeanOutput(runs.TorchConnector(runs.network()) if stock else None)
    start = model.quantum.weight.detach().clone()

    def mean_output(weights):
        model.quantum.weight.data = weights
        states = runs.states_of(model.quantum, runs.data(4)[0])
        return np.mean([state.expectation_value(SparsePauliOp("ZZ")).real for state in states])

    shifts = torch.eye(4) * math.pi / 2
    gradient = [(mean_output(start + shift) - mean_output(start - shift)) / 2 for shift in shifts]
    model.quantum.weight.data = start
    monitor = GradientMonitor()
    runs.trainer(monitor, max_steps=1, limit_val_batches=0).fit(model, runs.loader(4))
    assert_steps(monitor.report, torch.tensor([gradient]), rel=1e-5)


@pytest.mark.parametrize("passes", [False, True])
def test_layers_before_a_circuit_without_input_gradients_are_named(passes):
    model = runs.Classifier(runs.connector(input_gradients=passes), before=nn.Linear(2, 2))
    monitor = GradientMonitor()
    runs.trainer(monitor).fit(model, *runs.loaders())
    blocked = monitor.report.layers["quantum"].blocked_parameters
    assert blocked == ([] if passes else ["before.bias", "before.weight"])


def test_a_skip_connection_still_trains_the_layers_before():
    class Residual(runs.Classifier):
        def forward(self, inputs):
            hidden = self.before(inputs)
            return self.quantum(hidden).squeeze(-1) + hidden.sum(1)

    monitor = GradientMonitor()
    runs.trainer(monitor).fit(Residual(before=nn.Linear(2, 2)), *runs.loaders())
    assert monitor.report.findings == []
