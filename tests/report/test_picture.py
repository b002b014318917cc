import re
from xml.etree import ElementTree

import numpy as np
import pytest

from qmetric_lightning.report.views.picture import draw_legend, draw_picture

pytestmark = pytest.mark.slow


def crowded(axes):
    for line in range(9):
        axes.plot([0, 1], [0, line], label=f"{line} " + "a long name " * line)
    axes.set_yticks([0], ["a label far wider than the margin"])
    draw_legend(axes)


def test_long_labels_and_legends_stay_inside_the_picture():
    picture = draw_picture("", "", crowded)
    pixels = np.asarray(picture)
    for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]):
        assert (edge == 255).all()
    svg = ElementTree.fromstring(picture.export("svg"))
    width, height = map(float, svg.get("viewBox").split()[2:])
    assert width / height == pytest.approx(pixels.shape[1] / pixels.shape[0], rel=0.01)


def test_vector_files_are_reproducible_and_fit_for_a_publisher():
    first, second = (draw_picture("", "", lambda axes: axes.plot([0, 1])) for _ in range(2))
    assert first.export("svg") == second.export("svg")
    pdf = first.export("pdf")
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf


def test_a_long_label_is_whole_in_the_svg_too():
    label = "ClassicalClassifier with a still longer name"
    svg = draw_picture("", "", lambda axes: axes.set_yticks([0], [label])).export("svg").decode()
    left = re.search(rf"<!-- {label} -->\s*<g [^>]*translate\((\S+) ", svg)[1]
    assert float(left) >= 0
