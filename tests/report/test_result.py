import html
from dataclasses import dataclass

import pytest

from qmetric_lightning.report.result import Result
from qmetric_lightning.report.tables import IntervalCell, Table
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("csv", ["scaled,0.123456,0,1\n"]),
        ("tex", ["scaled & 0.12 [0.00, 1.00]", "mends it.", r"\caption{Cost}"]),
        ("html", ["&lt;b&gt;Scaling", ">0.12 [0.00, 1.00]<", "Chart: Loss", "<b>QGN</b>", "Cost"]),
    ],
)
def test_it_saves_over_its_own_earlier_file(suffix, expected, tmp_path):
    Trials(0.9).save(tmp_path / f"trials.{suffix}")
    text = Trials(0.123456).save(tmp_path / f"trials.{suffix}").read_text("utf-8")
    assert [part for part in expected if part not in text] == []


@pytest.mark.slow
def test_jupyter_shows_the_page():
    assert Trials(0.5).render("html") in html.unescape(Trials(0.5)._repr_html_())
