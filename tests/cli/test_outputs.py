"""A command replaces only its own earlier output of the same kind."""

import os
import re
import shutil
from itertools import product
from pathlib import Path

import pytest

from qmetric_lightning import compare
from qmetric_lightning.cli.main import main
from qmetric_lightning.report.outputs import check_outputs, write_output
from tests.datamodules.idx_files import write_mnist
from tests.report.comparison_runs import report_of

STORED = Path(__file__).parent / "stored" / "version-1"
KINDS = {"inspect": "Circuits by expressibility", "compare": "Comparison", "report": "Report"}
FORMS = {"html": "html", "csv": "csv", "tex": "latex", "json": "json"}
SOURCES = {
    "inspect": ["real_amplitudes", "--qubits=2", "--reps=1", "--pairs=30"],
    "compare": [str(STORED / "study")],
    "report": [str(STORED / "study/classical/seed_0")],
}

pytestmark = pytest.mark.usefixtures("scratch_folder")


def replaceable_by(file):
    allowed = []
    for (command, kind), (suffix, form) in product(KINDS.items(), FORMS.items()):
        try:
            check_outputs(kind, {form: file})
        except FileExistsError:
            continue
        allowed.append(f"{command}.{suffix}")
    return allowed


@pytest.mark.slow
@pytest.mark.parametrize("command", KINDS)
def test_outputs_of_version_1_and_of_today_give_way_to_their_own_kind_only(command):
    files = [Path(shutil.copy(file, ".")) for file in STORED.glob(f"outputs/{command}.*")]
    expected = [[file.name] for file in files]
    assert list(map(replaceable_by, files)) == expected != []
    written = [file.stat().st_ino for file in files]
    main([command, *SOURCES[command], *(f"--{FORMS[file.suffix[1:]]}={file}" for file in files)])
    assert all(file.stat().st_ino != before for file, before in zip(files, written, strict=True))
    assert list(map(replaceable_by, files)) == expected


def test_nothing_else_is_replaced():
    Path("thesis.tex").write_bytes((STORED / "outputs/compare.tex").read_bytes() + b"Chapter 1")
    Path("lab.csv").write_text("Quantity,Price\nApples,1\n", "utf-8-sig")
    others = [Path(), Path("thesis.tex"), Path("lab.csv"), *STORED.glob("run/**/*.*")]
    assert [replaceable_by(file) for file in others] == [[]] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", *SOURCES["report"], "--html=study.tex"], "so it is kept"),
        (["compare", *SOURCES["compare"], "--csv=new.csv", "--latex=study.tex"], "so it is kept"),
        (["compare", *SOURCES["compare"], "--csv=x", "--html=./x"], "--csv and --html both name"),
        (["inspect", "efficient_su2", "--pairs=1000000000", "--json=study.tex"], "so it is kept"),
        (["inspect", "efficient_su2", "--json=study.tex/x"], "cannot be written"),
        (["study", "--out=."], "so it is kept"),
    ],
)
def test_a_command_refuses_before_it_does_any_work(arguments, message, capsys):
    Path("study.tex").write_text("Chapter 1")
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"study.tex": "Chapter 1"}


def test_save_keeps_a_users_file():
    Path("thesis.tex").write_text("Chapter 1")
    with pytest.raises(FileExistsError):
        compare(report_of(), report_of("Classical")).save("thesis.tex")
    assert Path("thesis.tex").read_text() == "Chapter 1"


def test_a_new_kind_of_csv_is_known_by_its_headings():
    Path("a.csv").touch()
    for value in "12":
        write_output("Trials", "csv", "a.csv", f"\ufeffTrial,Score\nx,{value}\n")
    with pytest.raises(FileExistsError):
        write_output("Forecast", "csv", "a.csv", "\ufeffShots,Score\n")
    assert Path("a.csv").read_text("utf-8").endswith("x,2\n")


@pytest.mark.slow
def test_no_output_holds_the_home_folder_or_a_credential(monkeypatch):
    (home := Path("home-of-someone").absolute()).mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    for place in (home / "a", home / "b", Path("c")):
        settings = {"ibm_token": f"private-{place.name}", "cache": str(home / "cache")}
        (place / "run").mkdir(parents=True)
        report = report_of(hyperparameters=settings)
        (place / "run/qmetric.json").write_text(report.model_dump_json())
    (home / "bell.qasm").write_text('OPENQASM 2.0; include "qelib1.inc"; qreg q[1]; h q[0];')
    write_mnist(home / "mnist")
    forms = [f"--{form}=out/{{}}.{suffix}" for suffix, form in FORMS.items()]
    main(["inspect", str(home / "bell.qasm"), *(form.format("i") for form in forms)])
    main(["compare", str(home / "a"), str(home / "b"), "c", *(f.format("c") for f in forms[:3])])
    data = [f"--data.data_dir={home / 'mnist'}", "--data.mirror=https://me:private@localhost/"]
    small = ["--seeds=1", "--jobs=1", "--data.counts=20", "--trainer.max_epochs=1"]
    main(["study", "--out=study", *data, *small])
    assert f"~{os.sep}bell.qasm" in Path("out/i.csv").read_text("utf-8")
    # A run's config.yaml repeats the run, so it keeps every option as it was given.
    for file in [*Path("out").iterdir(), *Path("study").rglob("*.*")]:
        if file.name != "config.yaml":
            assert not re.search(b"of-someone|private", file.read_bytes()), file
