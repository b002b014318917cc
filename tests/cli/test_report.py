import pytest

from qmetric_lightning import Report, load_report
from qmetric_lightning.cli.main import main
from qmetric_lightning.report.storage import save_report

REPORT = Report(metrics={"qlr": 21 / 33})


def test_rebuilds_the_page_beside_the_json(tmp_path, capsys):
    save_report(REPORT, tmp_path)
    main(["report", str(tmp_path)])
    assert "0.6364" in capsys.readouterr().out
    assert "0.6364" in (tmp_path / "qmetric.html").read_text("utf-8")


def test_never_writes_over_the_json(tmp_path, capsys):
    file = save_report(REPORT, tmp_path)
    with pytest.raises(SystemExit):
        main(["report", str(file), "--html", str(file)])
    assert "so it is kept" in capsys.readouterr().err
    assert load_report(file) == REPORT


def test_a_damaged_file_gets_one_line_and_keeps_its_page(tmp_path, capsys):
    (tmp_path / "qmetric.json").write_text("{")
    (tmp_path / "qmetric.html").write_text("old")
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "qmetric.json is damaged" in line
    assert (tmp_path / "qmetric.html").read_text() == "old"


def test_a_page_stands_for_its_json(tmp_path):
    save_report(REPORT, tmp_path)
    main(["report", str(tmp_path / "qmetric.html")])
    assert "0.6364" in (tmp_path / "qmetric.html").read_text("utf-8")
