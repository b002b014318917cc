import base64
import html
import io
import math
import re
from dataclasses import dataclass

import pytest
from qiskit.circuit.library import efficient_su2, zz_feature_map
from rich.console import Console

from qmetric_lightning.report.result import Result
from qmetric_lightning.report.tables import IntervalCell, Table
from qmetric_lightning.report.views.circuit_pieces import pieces_of
from qmetric_lightning.report.views.picture import draw_picture


@dataclass
class Trials(Result):
    title = "Trials"
    score: float

    def lead(self):
        return ["<b>Scaling</b> mends it."]

    def tables(self, view):
        scores = Table("Scores", ["Trial", "QGN"], [["scaled", IntervalCell(self.score, 0, 1)]])
        return [scores, Table("Cost", ["Seconds"], [[7]])]

    def pictures(self):
        return {"Curves": [draw_picture("Loss", "Lower is better.", lambda axes: axes.plot([1]))]}


def test_it_prints_its_lead_and_then_its_tables():
    words = " ".join(str(Trials(0.123456)).split())
    assert words.startswith("• <b>Scaling</b> mends it. Scores")
    assert "scaled 0.12 [0.00, 1.00] Cost" in words


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_stream_that_lacks_a_character_gets_the_whole_result(encoding):
    result, stream = Trials(math.inf), io.TextIOWrapper(io.BytesIO(), encoding)
    result.listing = lambda: "if x:\n    θ = 1"
    result.show(Console(file=stream, width=80))
    stream.seek(0)
    text = stream.read()
    assert "\n\nif x:\n    \\u03b8 = 1\n" in text
    assert re.search(r"scaled\W+u221e \[0.00, 1.00\].*Seconds", text, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("csv", ["scaled,0.123456,0,1\n"]),
        ("tex", ["scaled & 0.12 [0.00, 1.00]", "mends it.", r"\caption{Cost}"]),
        ("html", ["&lt;b&gt;Scaling", ">[0.00, 1.00]<", "Chart: Loss", "<b>QGN</b>", "Cost"]),
    ],
)
def test_it_saves_over_its_own_earlier_file(suffix, expected, tmp_path):
    Trials(0.9).save(tmp_path / f"trials.{suffix}")
    text = Trials(0.123456).save(tmp_path / f"trials.{suffix}").read_text("utf-8")
    assert [part for part in expected if part not in text] == []


@pytest.mark.slow
def test_jupyter_shows_the_page():
    assert Trials(0.5).render("html") in html.unescape(Trials(0.5)._repr_html_())


def links(page):
    text = page.read_text("utf-8")
    return {label: url for url, label in re.findall(r'href="([^"]*)">(CSV|LaTeX)<', text)}


@pytest.mark.slow
def test_the_page_links_the_files_beside_it_and_holds_a_copy_of_others(tmp_path):
    page, beside, elsewhere = (tmp_path / name for name in ("a/p.html", "a/x: #1.csv", "t.tex"))
    Trials(0.5).save_all({"html": page, "csv": beside, "latex": elsewhere})
    assert links(page)["CSV"] == "x%3A%20%231.csv"
    assert base64.b64decode(links(page)["LaTeX"].partition(",")[2]) == elsewhere.read_bytes()
    Trials(0.25).save(page)  # the file beside it is now another result's
    assert b"scaled,0.25" in base64.b64decode(links(page)["CSV"].partition(",")[2])


def test_a_drawing_is_cut_between_its_gates_only():
    drawing = str(efficient_su2(3).compose(zz_feature_map(3)).draw("text", fold=-1))
    pieces = [piece.split("\n") for piece in pieces_of(drawing)]
    joined = ["".join(parts).rstrip() for parts in zip(*pieces, strict=True)]
    assert joined == [line.rstrip() for line in drawing.splitlines()]
    assert max(len(piece[0]) for piece in pieces) < 50
    assert all(line.count("┤") == line.count("├") for piece in pieces for line in piece[1::2])
