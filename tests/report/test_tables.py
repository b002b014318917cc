import csv
import io
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from qmetric_lightning.report.tables import IntervalCell, Table, csv_text, print_table, write_latex


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def csv_rows(table):
    return list(csv.reader(io.StringIO(csv_text(table).removeprefix("\ufeff"))))


def latex(table, folder):
    write_latex([table], folder / "table.tex")
    return (folder / "table.tex").read_text(encoding="utf-8")


def test_csv_keeps_full_precision_and_splits_intervals():
    rows = [["a", IntervalCell(1 / 3, -0.5, math.inf), 7], ["b", 0.25, math.nan]]
    assert csv_rows(Table("T", ["name", "x", "n"], rows)) == [
        ["name", "x", "x low", "x high", "n"],
        ["a", repr(1 / 3), "-0.5", "inf", "7"],
        ["b", "0.25", "", "", ""],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_csv_text_never_starts_a_formula(text):
    (heading,), (cell,) = csv_rows(Table("T", [text], [[text]]))
    assert heading[0] == cell[0] == "'"


def test_latex_escapes_text_and_writes_infinity(folder):
    text = latex(Table("50% & more", ["run_1", "x"], [["[a] $b$ #", math.inf]]), folder)
    assert r"\caption{50\% \& more}" in text
    assert r"run\_1 & x \\" in text
    assert r"{}[a] \$b\$ \# & \ensuremath{\infty} \\" in text


@given(st.text(alphabet="\\{}%&$#_^~[]*\n input"))
def test_latex_text_cannot_leave_its_cell(folder, text):
    lines = latex(Table("T", ["a", "b"], [[text, 1]]), folder).splitlines()
    row = lines[lines.index(r"\midrule") + 1].removesuffix(r" & 1 \\")
    escapes = r"\\(textbackslash|textasciicircum|textasciitilde|[{}%&$#_])"
    bare = re.sub(escapes, "", row)
    assert not set(bare) & set("\\%&$#_^~")
    assert bare.count("{") == bare.count("}")


def test_terminal_shows_markup_as_text_and_drops_control_characters():
    console = Console(file=io.StringIO(), width=80)
    print_table(Table("[red]T", ["[b]c"], [["[/x]\x1b[2J"]], ["[i]note"]), console)
    shown = console.file.getvalue()
    assert all(text in shown for text in ("[red]T", "[b]c", "[/x]", "[i]note"))
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((1.23456, 0.81234, 1.71234), "1.23 [0.81, 1.71]"),
        ((314.159, 97.3, 512.8), "310 [100, 510]"),
        ((0.937552, 0.93712, 0.93801), "0.9376 [0.9371, 0.938]"),
        ((0.0523, 0.0123, 30.45), "0.05 [0.01, 30]"),
        ((2.3456, 0.5678, math.inf), "2.3 [0.57, ∞]"),
        ((0.190476,) * 3, "0.1905"),
    ],
)
def test_a_cell_has_no_more_digits_than_its_interval_allows(numbers, text):
    assert str(IntervalCell(*numbers)) == text
