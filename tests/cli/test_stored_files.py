"""What format version 1 stored opens and resumes whole.

The files in `stored/version-1` were written by release 0.1.0, with `--data.counts 20`. The pages'
pictures, the TensorBoard events and the checkpoint's absolute paths were taken out.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from qmetric_lightning import load_report
from qmetric_lightning.cli.main import main
from qmetric_lightning.report.comparison.groups import load_groups
from qmetric_lightning.report.ranking import Ranking

STORED = Path(__file__).parent / "stored" / "version-1"
STUDY = ["study", "--out=study", "--jobs=1", "--data.counts=20", "--trainer.max_epochs=3"]

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch_folder")]


@pytest.mark.slow
def test_a_study_continues_and_pools_its_old_runs_with_the_new(capsys):
    shutil.copytree(STORED / "study", "study")
    main([*STUDY, "--seeds=2"])
    old = "study/hybrid/seed_0/qmetric.json"
    assert Path(old).read_bytes() == (STORED / old).read_bytes()
    assert load_report("study/hybrid/seed_1").settings["max_samples"] == 128
    with open("study/study.csv", encoding="utf-8-sig", newline="") as file:
        runs = next(csv.DictReader(file))
    assert (runs["Hybrid"], runs["Classical"]) == ("2", "2")
    assert "do not match" not in capsys.readouterr().out
    assert [len(group.reports) for group in load_groups([Path("study")])] == [2, 2]

    with pytest.raises(SystemExit, match="2"):
        main([*STUDY, "--seeds=3", "--qmetric.max_samples=64"])
    assert "max_samples was 128 and is now 64" in capsys.readouterr().err


@pytest.mark.slow
def test_a_config_file_repeats_its_run():
    main(["train", f"--config={STORED / 'study/hybrid/seed_0/config.yaml'}"])
    old, new = load_report(STORED / "study/hybrid/seed_0"), load_report("lightning_logs/version_0")
    for key in ("train_loss", "val_loss", "qgn"):
        assert new.history[key] == pytest.approx(old.history[key], rel=1e-4)


@pytest.mark.slow
def test_a_run_resumes_with_its_history():
    shutil.copytree(STORED / "run", "run")
    main(["train", "--ckpt_path=run", "--trainer.max_epochs=3"])
    resumed = load_report("lightning_logs/version_0")
    unbroken = load_report(STORED / "study/hybrid/seed_0")
    for key in ("train_loss", "val_loss", "qgn", "qos"):
        assert resumed.history[key] == pytest.approx(unbroken.history[key], rel=1e-4)


def test_a_ranking_opens_whole():
    text = (STORED / "outputs" / "inspect.json").read_text("utf-8")
    ranking = Ranking.model_validate_json(text)
    assert json.loads(ranking.model_dump_json(exclude_unset=True)) == json.loads(text)
    assert ranking.circuits[0].lie_dimension is None
    assert ranking.circuits[0].name in str(ranking)
