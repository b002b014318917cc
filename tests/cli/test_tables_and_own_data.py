import statistics
import sys
from pathlib import Path

import pytest
import torch
from qiskit import qpy
from qiskit.circuit.library import n_local
from qmetric_lightning.datamodules import TableDataModule
from qmetric_lightning.models import HybridClassifier
from sklearn.datasets import load_diabetes, load_iris
from sklearn.metrics import r2_score

from benchmarks.tables import PUBLISHED, score_on_test_file
from qmetric_lightning import load_report
from qmetric_lightning.cli.main import main
from qmetric_lightning.cli.saved_run import load_run
from tests.cli.test_train import built, train

SHARED = Path(__file__).parents[3] / "shared" / "data" / "qml-benchmarks"
IRIS = ["--data=iris.csv", "--data.target=species", "--qmetric.html=false"]
OWN_DATA = """
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

class Blobs(LightningDataModule):
    def __init__(self, width: int = 2):
        super().__init__()
        inputs = torch.rand(48, width, generator=torch.Generator().manual_seed(0))
        self.rows = TensorDataset(inputs, (3 * inputs[:, 0]).long())

    def train_dataloader(self):
        return DataLoader(self.rows, 16)

    val_dataloader = train_dataloader
"""

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch_folder")]


@pytest.fixture
def iris(scratch_folder):
    data = load_iris(as_frame=True)
    frame = data.data.assign(species=data.target_names[data.target]).iloc[:, ::-1]
    frame.to_csv("iris.csv", index=False)
    return frame


@pytest.mark.slow
def test_a_checkpoint_alone_predicts_raw_rows(iris, capsys):
    with open("ansatz.qpy", "wb") as file:
        qpy.dump(n_local(3, "ry", "cz", reps=1, parameter_prefix="x"), file)
    options = ["--data.n_components=3", "--model.ansatz=ansatz.qpy", "--trainer.max_epochs=15"]
    _, folder = train(*IRIS, *options)
    assert "4 features, reduced to 3. Column 'species' is the target: 3 classes" in (
        capsys.readouterr().out
    )
    Path("iris.csv").unlink()
    Path("ansatz.qpy").unlink()
    (checkpoint,) = folder.glob("checkpoints/*.ckpt")
    model = HybridClassifier.load_from_checkpoint(checkpoint, weights_only=True)
    data = TableDataModule.load_from_checkpoint(checkpoint, weights_only=True)
    features = iris.drop(columns="species")
    features.iloc[:, ::-1].to_csv("new.csv", index=False, sep=";", decimal=",")
    predicted = data.predict(model, features)
    assert (iris["species"] == predicted).mean() > 0.9
    assert data.predict(model, "new.csv") == data.predict(model, features.to_numpy()) == predicted


@pytest.mark.slow
def test_a_regression_reports_r2_and_predicts_in_the_targets_units(capsys):
    frame = load_diabetes(as_frame=True).frame[["bmi", "s5", "bp", "target"]]
    frame[:300].to_csv("train.csv", index=False)
    frame[300:].to_csv("test.csv", index=False)
    cli = built("--data", "train.csv", "--data.test_path=test.csv", "--trainer.max_epochs=8")
    cli.config_init["qmetric"].html = False
    cli.fit()
    expected = r2_score(frame["target"][300:], cli.datamodule.predict(cli.model, "test.csv"))
    assert cli.trainer.callback_metrics["test_r2"].item() == pytest.approx(expected, abs=1e-4)
    assert expected > 0.35
    assert len(load_report(cli.trainer.log_dir).history["val_r2"]) == 8


@pytest.mark.slow
def test_a_run_is_resumed_and_rebuilt_from_any_folder(iris, monkeypatch, capsys):
    unbroken, _ = train(*IRIS, "--model.encoding=reuploading", "--trainer.max_epochs=3")
    _, folder = train(*IRIS, "--model.encoding=reuploading", "--trainer.max_epochs=2")
    folder, table = folder.absolute(), Path("iris.csv").absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    resumed, later = train(f"--ckpt_path={folder}", "--trainer.max_epochs=3")
    assert resumed.history["val_loss"] == unbroken.history["val_loss"]

    model, data = load_run(later)
    ((inputs, classes),) = data.val_dataloader()
    loss = torch.nn.functional.cross_entropy(model.logits(inputs), classes)
    assert loss.item() == pytest.approx(resumed.history["val_loss"][-1])

    iris[1:].to_csv(table, index=False)
    with pytest.raises(SystemExit, match="2"):
        main(["train", f"--ckpt_path={folder}", "--trainer.max_epochs=3"])
    assert "not the table that the checkpoint was trained on" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_gives_both_models_the_same_inputs(iris):
    options = ["--hybrid.encoding=zz", "--trainer.max_epochs=2", "--seeds=1", "--jobs=1"]
    main(["study", "--out=study", *IRIS, *options])
    hybrid, classical = (
        load_report(f"study/{name}/seed_0").run for name in ("hybrid", "classical")
    )
    assert hybrid.data_hyperparameters == classical.data_hyperparameters
    assert hybrid.data_hyperparameters["input_range"] == [0, 0.5]


@pytest.mark.slow
def test_a_datamodule_is_named_by_its_class_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_blobs.py").write_text(OWN_DATA)
    options = ["--data.width=3", "--trainer.max_epochs=1", "--qmetric.html=false"]
    _, folder = train("--data=own_blobs.Blobs", *options)
    assert load_run(folder).model(torch.zeros(5, 3)).shape == (5, 3)


@pytest.mark.slow
def test_data_still_takes_a_file_of_options_and_a_config_a_table(iris):
    Path("digits.yaml").write_text("digits: [3, 8]\ncounts: 10")
    assert built("--data=digits.yaml").datamodule.digits == [3, 8]
    assert built("--data", "{digits: [1, 7]}").datamodule.digits == [1, 7]
    Path("run.yaml").write_text("data: iris.csv\nmodel: {init_args: {readout: z}}")
    hparams = built("--config=run.yaml", "--data.target=1").model.hparams
    assert (hparams.encoding, hparams.readout, hparams.n_features) == ("angle", "z", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=absent.csv"], "absent.csv: there is no such file"),
        (["--data=iris.csv"], "line 2, column 'species' holds 'setosa'"),
        (["--data=absent.Data"], "absent"),
        ([*IRIS, "--data.test_path=absent.csv"], "absent.csv: there is no such file"),
        ([*IRIS, "--data.label=species"], "Did you mean --data.target?"),
        ([*IRIS, "--model.n_features=2"], "The data decides"),
        ([*IRIS, "--model.ansatz=su2"], "error: ansatz must be real_amplitudes, efficient_su2 or"),
        (["--data.target=species"], "--data"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(arguments, message, iris, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "Union" not in line
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published data sets")
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_defaults_come_near_the_published_scores(name):
    files = SHARED / f"{name}_train.csv", SHARED / f"{name}_test.csv"
    median = statistics.median(score_on_test_file(*files, seed) for seed in range(5))
    assert median >= PUBLISHED[name] - 0.05
