import csv
from pathlib import Path

import pytest

from qmetric_lightning.cli.main import main
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import save_report
from tests.report.comparison_runs import report_of, seeds_of

pytestmark = pytest.mark.usefixtures("scratch_folder")


def save(folder, reports):
    for index, report in enumerate(reports):
        save_report(report, Path(folder, f"version_{index}", "qmetric.json"))


def compared(*arguments):
    main(["compare", *arguments, "--csv", "out/table.csv"])
    with open("out/table.csv", encoding="utf-8-sig", newline="") as file:
        return {row.pop("Quantity"): row for row in csv.DictReader(file)}


def test_pools_seeds_and_rates_the_hybrid_against_the_classical(capsys):
    save("logs", seeds_of("Classical", tsi=[1, 2, 3]) + seeds_of("Hybrid", tsi=[8, 4, 6]))
    table = compared("logs", "logs/version_0")
    assert (table["Runs"]["Hybrid"], table["Runs"]["Classical"]) == ("3", "3")
    assert [table["TSI"][f"Hybrid{end}"] for end in ("", " low", " high")] == ["6.0", "4.0", "8.0"]
    assert (table["RQLSI"]["Hybrid"], table["RQLSI"]["Classical"]) == ("3.0", "")
    assert table["TSI"]["Hybrid interval"] == "range"
    assert "6.0 (4.0 to 8.0)" in capsys.readouterr().out


def test_other_settings_get_their_own_labelled_column():
    save("logs", [report_of(seed=n, hyperparameters={"reps": n % 2, "seed": n}) for n in range(4)])
    runs = compared("logs")["Runs"]
    assert (runs["Hybrid (model.reps=0)"], runs["Hybrid (model.reps=1)"]) == ("2", "2")


@pytest.mark.parametrize(
    ("second", "options"),
    [({"seed": 0}, []), ({"seed": 1}, ["--each"])],
)
def test_repeated_seeds_are_not_pooled(second, options):
    save("logs", [report_of(seed=0), report_of(**second)])
    expected = {f"Hybrid ({Path('logs', f'version_{n}')})": "1" for n in (0, 1)}
    assert compared("logs", *options)["Runs"] == expected


def test_a_crashed_run_stays_in_its_column_until_its_seed_is_run_again():
    reports = [report_of(seed=0, status="failed", score_key=None), report_of(seed=1)]
    save("logs", reports)
    assert compared("logs")["Diverged or crashed"]["Hybrid"] == "1"
    save("logs", [*reports, report_of(seed=0)])
    table = compared("logs")
    counts = [[n for n in table[row].values() if n] for row in ("Runs", "Diverged or crashed")]
    assert counts == [["1", "2"], ["1", "0"]]


def test_folders_of_runs_stay_apart():
    for folder in ("before", "after"):
        save(folder, [report_of(seed=None), report_of(seed=None)])
    runs = compared("before", "after")["Runs"]
    assert (runs["Hybrid (before)"], runs["Hybrid (after)"]) == ("2", "2")


def test_one_class_with_and_without_a_circuit_is_labelled_by_that():
    reports = [report_of(kind, seed) for kind in ("Hybrid", "Classical") for seed in (0, 1)]
    for report in reports:
        report.run.model = "Net"
    save("logs", reports)
    runs = compared("logs")["Runs"]
    assert (runs["Net (hybrid)"], runs["Net (classical)"]) == ("2", "2")


def test_a_place_is_named_briefly_and_never_as_one_run_of_several():
    for folder in ("bad", "good"):
        save(f"{folder}/lightning_logs", [report_of()])
    assert list(compared("bad", "good")["Runs"]) == ["Hybrid (bad)", "Hybrid (good)"]
    save("logs", [report_of(seed=seed) for seed in (0, 1, 0, 1)])
    assert f"Hybrid ({Path('logs', 'version_2')} and 1 more)" in compared("logs")["Runs"]


def test_labels_name_the_columns_and_the_notes(capsys):
    save("logs", [report_of(tsi=3), report_of("Classical")])
    assert compared("logs", "--labels", "Ours", "MLP")["TSI"] == {"Ours": "3.0", "MLP": "1.0"}
    shown = capsys.readouterr().out
    assert "Ours against MLP" in shown
    assert ["MLP", "Classical"] in map(str.split, shown.splitlines())


def test_each_hybrid_is_rated_against_the_classical_model_on_its_own_data():
    for size, tsi in ((8, 2), (32, 4)):
        data = {"data_hyperparameters": {"batch_size": size}}
        save(str(size), [report_of(**data), report_of("Classical", tsi=tsi, **data)])
    ratios = compared("8", "32")["RQLSI"]
    assert [ratios[f"Hybrid (data.batch_size={size})"] for size in (8, 32)] == ["0.5", "0.25"]


@pytest.mark.slow
def test_names_stay_text_in_every_form(capsys):
    name = "=<script>[/b]\\x_1"
    save("logs", [*seeds_of(name, tei=[1, float("inf")]), report_of("Classical")])
    assert f"'{name}" in compared("logs", "--html", "c.html", "--latex", "c.tex")["Runs"]
    assert name in capsys.readouterr().out
    page = Path("c.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("data:image/png") == page.count("data:image/svg+xml") == 4
    assert 'href="out/table.csv"' in page
    assert r"{\textbackslash}x\_1" in Path("c.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist"),
        (["circuit"], "inspected circuit"),
        (["--csv", "logs/version_0/qmetric.json", "logs"], "so it is kept"),
        (["logs", "--labels", "a", "b"], "in this order: Hybrid."),
        ([], "RUN"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    save("logs", [report_of()])
    save("circuit", [Report()])
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_runs_on_other_data_are_not_pooled():
    data = [{"data_hyperparameters": {"data_dir": name}} for name in ("mnist", "fashion")]
    save("logs", [report_of(seed=seed, **each) for seed, each in enumerate(data)])
    assert compared("logs")["Runs"] == {
        "Hybrid (data.data_dir=mnist)": "1",
        "Hybrid (data.data_dir=fashion)": "1",
    }
