import csv
import gzip
import shutil
from pathlib import Path
from statistics import median

import pytest
from distributed import LocalCluster
from joblib import parallel_config
from joblib.parallel import ThreadingBackend

from qmetric_lightning import load_report
from qmetric_lightning.cli.main import main
from qmetric_lightning.cli.study_folder import StudyFolder, StudySettings
from tests.datamodules.idx_files import write_mnist

SMALL = ["--data.counts", "20", "--trainer.max_epochs", "3", "--trainer.accelerator", "cpu"]

pytestmark = pytest.mark.usefixtures("scratch_folder")


class ListsOnlyBackend(ThreadingBackend):
    """Like Ray's backend, it cannot hand results over one by one."""

    supports_return_generator = False


def study(*arguments, out="study"):
    main(["study", "--out", out, "--jobs", "1", *SMALL, *arguments])


def reports(model, out="study"):
    return [load_report(folder) for folder in sorted(Path(out, model).iterdir())]


@pytest.mark.slow
def test_a_study_trains_both_models_on_the_same_splits_and_tabulates_them(capsys):
    study("--seeds=2", "--paper", "--hybrid.ansatz_reps", "1", "--classical.hidden_width=2")
    hybrid, classical = reports("hybrid"), reports("classical")
    splits = [report.run.data_hyperparameters for report in hybrid]
    assert splits == [report.run.data_hyperparameters for report in classical]
    assert [(split["seed"], split["input_range"]) for split in splits] == [(0, None), (1, None)]
    assert [side[0].run.trainable_parameters for side in (hybrid, classical)] == [8, 11]

    with open("study/study.csv", encoding="utf-8-sig", newline="") as file:
        table = {row["Quantity"]: row["Hybrid"] for row in csv.DictReader(file)}
    above, below = (median(r.metrics["tsi"] for r in side) for side in (hybrid, classical))
    assert float(table["RQLSI"]) == pytest.approx(above / below)
    written = [Path(f"study/study.{form}").read_text(encoding="utf-8") for form in ("tex", "html")]
    for text in (capsys.readouterr().out, *written):
        assert all(word in text for word in ("Circuit metrics", "FMCR", "Training dynamics"))
        assert "do not match" not in text

    main(["train", "--config", "study/classical/seed_1/config.yaml"])
    assert load_report("lightning_logs/version_0").history == classical[1].history


@pytest.mark.slow
def test_an_unfinished_study_keeps_its_runs_and_refuses_other_settings(capsys):
    study("--seeds=1")
    kept, lost = Path("study/hybrid/seed_0/qmetric.json"), reports("classical")[0]
    written = kept.stat().st_mtime_ns
    shutil.rmtree("study/classical")

    with pytest.raises(SystemExit, match="2"):
        study("--seeds=1", "--paper")
    assert "data.input_range was [0.0, 0.5] and is now null" in capsys.readouterr().err
    study("--seeds=1", "--data.batch_size=32")
    assert "100%" in capsys.readouterr().err
    assert kept.stat().st_mtime_ns == written
    assert reports("classical")[0].history == lost.history


@pytest.mark.slow
def test_worker_processes_and_another_backends_threads_give_the_same_runs():
    study("--seeds=1")
    with parallel_config(backend=ListsOnlyBackend()):
        study("--seeds=1", "--jobs=2", out="threads")
    with parallel_config(backend="loky", idle_worker_timeout=1):
        study("--seeds=1", "--jobs=2", out="processes")
    for model in ("hybrid", "classical"):
        curves = [
            reports(model, out)[0].history["val_loss"] for out in ("study", "threads", "processes")
        ]
        assert curves[1] == curves[0]
        assert curves[2] == pytest.approx(curves[0], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "0"], "--seeds"),
        (["--model", "hybrid"], "sets --model itself"),
        (["--classical.depth", "3"], "depth"),
        (["--data.counts", "600"], "has 500"),
        (["--trainer.logger", "false"], "logger"),
        (["--out", "."], "empty folder"),
    ],
)
def test_a_mistake_gets_one_line_before_any_training(arguments, message, capsys):
    Path("thesis.tex").touch()
    with pytest.raises(SystemExit, match="2"):
        study(*arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in Path().iterdir()] == ["thesis.tex"]


def test_a_second_study_cannot_join_one_that_has_no_run_yet():
    first, second = (StudySettings({"hybrid/data.digits": each}, {}) for each in ([0, 1], [3, 8]))
    with StudyFolder(Path("study")).claimed(first):
        refusal = pytest.raises(ValueError, match=r"digits was \[0, 1\] and is now \[3, 8\]")
        with refusal, StudyFolder(Path("study")).claimed(second):
            pass
    with StudyFolder(Path("study")).claimed(second):  # the first ended with no run
        assert "8" in Path("study/study.json").read_text()


@pytest.mark.parametrize(
    ("saved", "now"),
    [({"m/a": None}, {"m/a.b": 1}), ({"m/a.b": 1}, {"m/a": None}), ({}, {"m/a": 2})],
)
def test_an_option_that_only_one_side_names_still_counts(saved, now):
    with StudyFolder(Path("study")).claimed(StudySettings(saved, {})):
        refusal = pytest.raises(ValueError, match="other settings")
        with refusal, StudyFolder(Path("study")).claimed(StudySettings(now, {"m/a": None})):
            pass


def test_a_users_own_study_json_is_kept():
    Path("study.json").write_text("{}")
    refusal = pytest.raises(ValueError, match="no study's")
    with refusal, StudyFolder(Path()).claimed(StudySettings({}, {})):
        pass
    assert Path("study.json").read_text() == "{}"


@pytest.mark.slow
def test_other_images_under_the_same_name_are_refused(capsys):
    write_mnist(Path("mnist"))
    study("--seeds=1", "--data.data_dir=mnist")
    (file,) = Path("mnist").glob("train-images*")
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    inverted = content[:16] + bytes(255 - pixel for pixel in content[16:])
    file.unlink()
    Path("mnist/train-images-idx3-ubyte").write_bytes(inverted)
    with pytest.raises(SystemExit, match="2"):
        study("--seeds=2", "--data.data_dir=mnist")
    assert "data.checksum was" in capsys.readouterr().err


@pytest.mark.slow
def test_a_dask_cluster_on_loopback_gives_the_same_runs():
    study("--seeds=1")
    with LocalCluster(
        host="127.0.0.1", n_workers=1, threads_per_worker=2, dashboard_address="127.0.0.1:0"
    ) as cluster:
        study("--seeds=1", "--jobs=2", f"--dask={cluster.scheduler_address}", out="dask")
        assert cluster.scheduler.n_tasks >= 2
    for model in ("hybrid", "classical"):
        here, there = (reports(model, out)[0].history["val_loss"] for out in ("study", "dask"))
        assert there == pytest.approx(here, rel=1e-5)
