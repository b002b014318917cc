import csv
from pathlib import Path

import pytest

from qmetric_lightning.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch_folder")]
ABLATE = ["study", "--ablate", "--out=study", "--jobs=1", "--trainer.max_epochs=1"]
ABLATE += ["--data.counts=30"]


@pytest.mark.slow
def test_an_ablation_is_saved_and_continues(capsys):
    main([*ABLATE, "--seeds=2"])
    assert "each with its own split" in " ".join(capsys.readouterr().out.split())
    with open("study/ablation.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["Model"]: row for row in csv.DictReader(file)}
    assert (len(rows), rows["Original"]["Weights"], rows["Frozen circuit"]["Weights"]) == (
        8,
        "14",
        "2",
    )

    first, second = Path("study/ablation/seed_0.json"), Path("study/ablation/seed_1.json")
    written, content = first.stat().st_mtime_ns, second.read_bytes()
    second.unlink()
    main([*ABLATE, "--seeds=2", "--margin=0.5"])
    assert (first.stat().st_mtime_ns, second.read_bytes()) == (written, content)
    assert "±0.5" in Path("study/ablation.html").read_text("utf-8")

    second.write_text("{")
    for options, message in [
        (["--seeds=2"], "seed_1.json is damaged"),
        (["--seeds=2", "--hybrid.ansatz_reps=1"], "other settings"),
        (["--seeds=1"], "--seeds of 2 or more"),
        (["--seeds=2", "--out=other", "--trainer.precision=64"], "cannot use trainer.precision"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main([*ABLATE, *options])
        assert message in capsys.readouterr().err
