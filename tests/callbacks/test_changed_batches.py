import pytest
from torch import nn

from tests.callbacks import runs
from tests.callbacks.layer_checks import fit


@pytest.mark.slow
def test_labels_that_only_training_recodes_in_place_raise_no_alarm():
    class Signed(runs.Classifier):
        def training_step(self, batch, batch_idx):
            inputs, labels = batch
            labels[labels == 0] = -1
            return (1 - labels * self(inputs)).relu().mean()

    data = runs.loader(128, batch_size=16), runs.loader(64, seed=1, batch_size=32)
    report = fit(Signed(nn.Linear(2, 1)), loaders=data, max_epochs=8)
    assert report.history["val_acc"][-1] > 0.9
    assert (report.verdict.outcome, report.findings) == ("learned", [])
