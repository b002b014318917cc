import math
import re
import shlex
import signal
import statistics
import subprocess
import sys
from functools import wraps
from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from qmetric_lightning.datamodules import MNISTDataModule
from qmetric_lightning.models import ClassicalClassifier, HybridClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from qmetric_lightning import compare, load_report
from qmetric_lightning.cli.lightning_cli import TrainingCLI
from qmetric_lightning.cli.main import main
from qmetric_lightning.cli.train_arguments import expand_arguments
from tests.datamodules.idx_files import write_mnist

SCRIPT = Path(__file__).parents[2] / "scripts" / "train.py"
KEYS = [
    "qce",
    "qcf",
    "qlr",
    "qvc",
    "eee",
    "qmi",
    "fmcr",
    "edqfs",
    "qlad",
    "qos",
    "qgn",
    "bpi",
    "tsi",
    "tei",
]
QUIET = ["--trainer.enable_progress_bar=false", "--qmetric.html=false", "--trainer.logger=false"]
SMALL = ["--data.counts=20", "--data.batch_size=8", "--qmetric.html=false"]

pytestmark = pytest.mark.usefixtures("scratch_folder")


def train(*arguments):
    """Run the command, and return its report and its folder."""
    before = set(Path().rglob("qmetric.json"))
    main(["train", *arguments])
    (file,) = set(Path().rglob("qmetric.json")) - before
    return load_report(file), file.parent


def built(*arguments):
    return TrainingCLI(expand_arguments(list(arguments)))


def warnings_of(report):
    return [finding.code for finding in report.findings if finding.severity == "warning"]


@pytest.mark.slow
def test_the_default_script_run_from_start_to_end():
    root = Path("my runs; $x").absolute()
    done = subprocess.run(
        [sys.executable, SCRIPT, "--model", "hybrid", "--trainer.default_root_dir", root],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert not any(word in done.stdout + done.stderr for word in ("Warning", "Tip:", "could not"))
    assert "it/s" not in done.stdout.partition("QMetric:")[2]
    program, *arguments = shlex.split(done.stdout.splitlines()[-1])
    assert (Path(program).stem, arguments) == (
        "tensorboard",
        ["--logdir", str(root / "lightning_logs")],
    )

    folder = root / "lightning_logs" / "version_0"
    assert {f"qmetric/{key}" for key in KEYS} <= set(
        EventAccumulator(str(folder)).Reload().Tags()["scalars"]
    )
    hybrid = load_report(folder)
    assert (hybrid.run.epochs, hybrid.run.seed, warnings_of(hybrid)) == (30, 0, [])
    assert (folder / "qmetric.html").is_file()

    classical, _ = train("--model", "classical", *QUIET)
    reached = [
        next(epoch for epoch, acc in enumerate(report.history["val_acc"], 1) if acc > 0.895)
        for report in (hybrid, classical)
    ]
    stability = [
        statistics.stdev(r.history["val_loss"][-3:])
        / statistics.stdev(r.history["train_loss"][-3:])
        for r in (hybrid, classical)
    ]
    assert compare(hybrid, classical).metrics == pytest.approx(
        {"rqlsi": stability[0] / stability[1], "rqtei": (reached[0] / 14) / (reached[1] / 51)}
    )


@pytest.mark.slow
def test_median_accuracy_of_five_seeds():
    accuracies = []
    for seed in range(5):
        cli = built(f"--seed_everything={seed}", "--trainer.enable_checkpointing=false", *QUIET)
        cli.trainer.callbacks.clear()  # watching changes nothing, and this test needs no metrics
        cli.fit()
        accuracies.append(cli.trainer.callback_metrics["val_acc"].item())
    assert statistics.median(accuracies) >= 0.97


@pytest.mark.slow
def test_the_papers_protocol_gives_the_papers_values(capsys):
    report, _ = train("--paper", *QUIET)
    values = report.metrics
    assert (values["qlr"], values["qvc"]) == pytest.approx((0.6364, 0.1905), abs=5e-5)
    assert values["qce"] == pytest.approx(0.939, abs=0.005)
    assert [values[key] for key in ("fmcr", "edqfs", "qlad")] == pytest.approx([3, 1, 0])
    assert 3 < values["qos"] < 30
    assert max(report.history["val_acc"]) < 0.9
    assert values["tei"] == math.inf

    assert report.findings[0].code == "encoding_wraps"
    message = capsys.readouterr().out
    advice = shlex.split(re.search(r'--data\.input_range "[^"]+"', message)[0])
    mended, _ = train("--paper", *advice, *QUIET, "--trainer.default_root_dir=mended")
    assert mended.history["val_acc"][-1] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], [0, 0.5]),
        (["--paper"], None),
        (["--paper", "--data.input_range", "[0,1]"], [0, 1]),
        (["--data.input_range=[0,1]", "--paper"], [0, 1]),
        (["--config", "saved.yaml"], [0, 2]),
        (["--paper", "--config", "saved.yaml"], None),
    ],
)
def test_options_beat_paper_which_beats_a_config_file(arguments, expected):
    Path("saved.yaml").write_bytes(b"\xef\xbb\xbfdata:\r\n  input_range: [0, 2]\r\n")
    cli = built(*arguments)
    assert cli.datamodule.input_range == expected
    assert cli.config["qmetric.features"] == (
        "outputs" if "--paper" in arguments else "probabilities"
    )


@pytest.mark.slow
def test_the_model_follows_the_data_and_loads_back():
    options = ["--data.digits=[0,1,2]", "--data.n_components=4", "--model.ansatz_reps=1"]
    report, folder = train(*SMALL, *options, "--trainer.max_epochs=1")
    (checkpoint,) = folder.glob("checkpoints/*.ckpt")
    model = HybridClassifier.load_from_checkpoint(checkpoint)
    data = MNISTDataModule.load_from_checkpoint(checkpoint)
    data.setup()
    ((inputs, classes),) = data.val_dataloader()
    assert report.layers["quantum"].qubits == 4
    assert model(inputs).shape == (12, 3)
    accuracy = (model(inputs).argmax(1) == classes).float().mean().item()
    assert report.history["val_acc"] == pytest.approx([accuracy])


@pytest.mark.slow
def test_a_run_is_repeated_by_its_config_and_resumed_by_its_checkpoint(capsys):
    options = ["--model=classical", "--model.hidden_width=4", "--seed_everything=3", *SMALL]
    _, folder = train(*options, "--trainer.max_epochs=2")
    (checkpoint,) = map(str, folder.glob("checkpoints/*.ckpt"))
    unbroken, _ = train("--config", str(folder / "config.yaml"), "--trainer.max_epochs=4")
    resumed, _ = train("--ckpt_path", str(folder), "--trainer.max_epochs=4")
    assert len(resumed.history["val_loss"]) == 4
    assert resumed.history == unbroken.history
    assert ClassicalClassifier.load_from_checkpoint(checkpoint).hparams.hidden_width == 4

    for change, message in [
        ("--model=hybrid", "another kind of model"),
        ("--model.learning_rate=0.5", "learning_rate=0.01"),
        ("--paper", "input_range=[0.0, 0.5]"),
        ("--trainer.max_epochs=2", "Raise --trainer.max_epochs above 2"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["train", "--ckpt_path", checkpoint, change])
        assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_the_stock_engine_continues_an_accelerated_run():
    tiny = ["--data.counts=4", "--qmetric.html=false"]
    _, folder = train(*tiny, "--trainer.max_epochs=1")
    (checkpoint,) = map(str, folder.glob("checkpoints/*.ckpt"))
    stock, _ = train("--ckpt_path", checkpoint, "--model.engine=qiskit", "--trainer.max_epochs=3")
    accelerated, _ = train(*tiny, "--trainer.max_epochs=3")
    assert stock.run.hyperparameters["engine"] == "qiskit"
    for key in ("train_loss", "val_loss", "qgn"):
        assert stock.history[key] == pytest.approx(accelerated.history[key], abs=1e-5)


@pytest.mark.slow
def test_a_data_folder_adds_the_test_set(capsys):
    write_mnist(Path("mnist"))
    report, _ = train(*SMALL, "--data.data_dir=mnist", "--trainer.max_epochs=2")
    assert "test_acc" in capsys.readouterr().out
    assert (report.run.epochs, report.run.status) == (2, "finished")
    assert set(KEYS) <= set(report.metrics)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "quantum"], "hybrid or classical"),
        (["--model.engine", "aer"], "aer"),
        (["--trainer.max_epochs=x"], "error: trainer.max_epochs: Expected a <class 'int'>. Got"),
        (["--model", "classical", "--model.engine", "qiskit"], "engine"),
        (
            ["--model.ansatz_reps", "-1"],
            "error: ansatz_reps must be a whole number of at least 0; got -1",
        ),
        (["--model.n_features", "4"], "--data.n_components"),
        (["--data.input_range", "0,1"], "Write a list as [1,2]"),
        (["--epochs", "3"], "--epochs 3. Did you mean --trainer.max_epochs?"),
        (["--batch-size=3"], "Did you mean --data.batch_size?"),
        (["--model.n_qubits", "4"], "Did you mean --data.n_components?"),
        (["--model=classical", "--model.ansatz_reps=2"], "'ansatz_reps' is not accepted"),
        (["--ckpt_path", "empty"], "holds no checkpoints"),
        (["--data.digits", "[1]"], "two or more"),
        (["--data.counts", "600"], "has 500"),
        (["--data.data_dir", "absent"], "train-images"),
        (["--trainer.max_epochs", "-5"], "max_epochs"),
        (["--qmetric.features", "states"], "states"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--config", "utf16.yaml"], "Save it as UTF-8"),
        (["--ckpt_path", "text.ckpt"], "text.ckpt"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(arguments, message, capsys):
    Path("utf16.yaml").write_text("seed_everything: 1", encoding="utf-16")
    Path("text.ckpt").write_text("no checkpoint")
    Path("empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert len(line) < 250
    assert "Union" not in line
    assert not Path("lightning_logs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_end"])
def test_a_terminated_run_does_not_exit_as_a_success(hook):
    cli = built("--model=classical", "--trainer.max_epochs=2", *SMALL, *QUIET)
    terminate = LambdaCallback(**{hook: lambda *_: signal.raise_signal(signal.SIGTERM)})
    cli.trainer.callbacks.append(terminate)
    with pytest.raises(SystemExit, match="143"):
        cli.fit()


@pytest.mark.slow
def test_a_folder_resumes_from_its_furthest_intact_checkpoint():
    keep_all = "--trainer.callbacks=[{class_path: ModelCheckpoint, init_args: {save_top_k: -1}}]"
    options = ["--model=classical", *SMALL, keep_all]
    unbroken, folder = train(*options, "--trainer.max_epochs=3")
    _, second, last = sorted(folder.absolute().glob("checkpoints/*.ckpt"))
    last.write_bytes(last.read_bytes()[:5000])  # as a kill leaves it
    assert f"--ckpt_path={second}" in expand_arguments(["--ckpt_path", str(folder)])
    resumed, _ = train("--ckpt_path", str(folder))
    assert resumed.history == unbroken.history


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "accelerator"),
    [([], "cpu"), (["--model=classical"], "auto"), (["--trainer.accelerator=gpu"], "gpu")],
)
def test_only_the_classical_model_takes_a_gpu_unasked(arguments, accelerator, monkeypatch):
    asked, original = [], Trainer.__init__

    @wraps(original)
    def on_the_cpu(self, **options):
        asked.append(options["accelerator"])
        original(self, **options | {"accelerator": "cpu"})

    monkeypatch.setattr(Trainer, "__init__", on_the_cpu)
    built(*SMALL, *arguments)
    assert asked == [accelerator]


@pytest.mark.slow
def test_troubleshooting_the_papers_run_gives_the_best_range_that_it_tried(capsys):
    main(["train", "--paper", "--troubleshoot", "--qmetric.html", "false"])
    assert "--data.input_range=[0,1]" in capsys.readouterr().out
