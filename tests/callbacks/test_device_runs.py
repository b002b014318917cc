"""Real runs with shots and noise."""

import copy

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from qiskit.primitives import StatevectorEstimator
from qmetric_lightning.models import HybridClassifier
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import QMetric, accelerate, forecast, load_report
from qmetric_lightning.report.outlook import outlook_of
from tests.analysis.test_forecast import ANGLES, DAMPING, SIDES, one_qubit
from tests.layers.noise_references import depolarizing, layer_of

pytestmark = pytest.mark.slow
X = torch.rand(96, 3, generator=torch.Generator().manual_seed(0)) / 4
ROWS = DataLoader(TensorDataset(X, (X[:, 0] > 0.125).long()), batch_size=16)


def fit(model, folder, epochs, *callbacks, checkpoint=None):
    options = {"enable_progress_bar": False, "enable_checkpointing": False}
    trainer = Trainer(max_epochs=epochs, default_root_dir=folder, callbacks=[*callbacks], **options)
    trainer.fit(model, ROWS, ROWS, ckpt_path=checkpoint)
    return trainer


def test_a_sampled_run_is_the_same_when_watched_and_when_resumed(tmp_path):
    whole = accelerate(HybridClassifier(), depolarizing(), 50, seed=0)
    halted, resumed = copy.deepcopy(whole), accelerate(HybridClassifier(), depolarizing(), 50)
    fit(whole, tmp_path, 2, qmetric := QMetric())
    fit(halted, tmp_path, 1).save_checkpoint(path := tmp_path / "halted.ckpt")
    fit(resumed, tmp_path, 2, checkpoint=path)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert "layer's own" in qmetric.report.layers["quantum"].qcf_noise
    HybridClassifier.load_from_checkpoint(path, engine="qiskit")


def test_shot_noise_judges_the_primitive_of_an_exact_run(tmp_path):
    model = HybridClassifier()
    model.quantum = accelerate(layer_of(estimator=StatevectorEstimator(default_precision=2)))
    fit(model, tmp_path, 1, qmetric := QMetric())
    (finding,) = [each for each in qmetric.report.findings if each.code == "shot_noise"]
    assert finding.severity == "info"
    assert "This run was exact" in finding.message


@pytest.mark.parametrize(("error", "is_sensitive"), [(0.03, False), (0.4, True)])
def test_the_report_forecasts_and_noise_sensitive_rests_on_its_score(tmp_path, error, is_sensitive):
    seed_everything(0)
    model, noise = HybridClassifier(learning_rate=0.1, encoding="angle"), depolarizing(two=error)
    fit(model, tmp_path, 8, QMetric(noise=noise))
    report = load_report(next(tmp_path.rglob("qmetric.json")))
    found, expected = outlook_of(report), forecast(model, *ROWS.dataset.tensors, noise)
    assert found.noisy[0] == pytest.approx(expected.noisy[0])
    assert (found.layers, found.epoch) == (expected.layers, expected.epoch)
    assert ("noise_sensitive" in [each.code for each in report.findings]) == is_sensitive
    assert "1,000 shots under the noise model" in " ".join(str(report).split())
    assert "Where the loss comes from" in next(tmp_path.rglob("qmetric.html")).read_text()


class Stack(LightningModule):
    def __init__(self, *layers):
        super().__init__()
        self.layers = accelerate(torch.nn.Sequential(*layers))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Jitter(torch.nn.Module):
    def forward(self, values):
        return values + 0.2 * torch.randn_like(values) if self.training else values


def report_of(model, folder, epochs):
    rows = DataLoader(TensorDataset(ANGLES, SIDES), batch_size=20, shuffle=True)
    qmetric = QMetric(noise=DAMPING)
    Trainer(max_epochs=epochs, default_root_dir=folder, callbacks=[qmetric]).fit(model, rows)
    return qmetric.report


def test_the_report_forecasts_the_model_as_it_is_evaluated(tmp_path):
    """A batch's own statistics would undo the noise."""
    seed_everything(0)
    model = Stack(one_qubit()[0], Jitter(), torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 2))
    found = outlook_of(report := report_of(model, tmp_path, 6))
    with torch.no_grad():
        outputs = model.eval().layers[1:](0.7 * model.layers[0](ANGLES) + 0.3)
    assert found.noisy[0].value == pytest.approx((outputs.argmax(1) == SIDES).double().mean())
    assert "noise_sensitive" in [each.code for each in report.findings]
    assert "training rows" in " ".join(found.notes)


def test_the_report_has_no_forecast_that_leaves_out_a_layer(tmp_path):
    front = torch.nn.Linear(1, 2**17), torch.nn.Linear(2**17, 1)
    model = Stack(*front, one_qubit()[0], one_qubit()[0], torch.nn.Linear(1, 2))
    assert "Call forecast()" in report_of(model, tmp_path, 1).run.get("no_forecast")
