import html
import io
import math
import os
import shutil

import matplotlib
import numpy as np
import pytest
from rich.console import Console
from scipy.stats import beta

from qmetric_lightning import Report
from qmetric_lightning.quantities.expressibility import DEFAULT_BINS
from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.html import render_html, write_html
from qmetric_lightning.report.views.formatting import bins_are_blind
from qmetric_lightning.report.views.metric_table import metric_rows
from qmetric_lightning.report.views.terminal import print_report
from tests.report.records import record

AWKWARD = r"<b id=user>[red]$\x^$ 量子"


@pytest.fixture(scope="module")
def report():
    layer = {
        "drawing": AWKWARD + "─" * 300,
        "weight_names": [r"$\x$", "量子", "c", "d"],
        "spectrum": [0.7, 0.3],
        "projection": [(0, 1), (1, 0)],
        "projection_labels": [0, 1],
        "pairwise_qmi": [[0, 1], [1, 0]],
    }
    curves = {"val_acc": [0.5] * 8, "eee": [0.4] * 8}
    report = record(name=AWKWARD, layer=layer, curves=curves, dead_weights=[AWKWARD])
    report.run.model = AWKWARD
    report.run.hyperparameters = {AWKWARD: "x" * 200}
    report.metrics = {"qlr": 21 / 33, "qce": 0.9376, "tei": math.inf, f"qlr/{AWKWARD}": 0.5}
    report.references = {"qce": 0.9375}
    report.intervals = {"qce": (0.93, 0.94)}
    report.skipped = {"eee": AWKWARD, "qmi": AWKWARD}
    report.findings = diagnose(report)
    return report


@pytest.fixture(scope="module")
def figures(report):
    return draw_figures(report)


def printed(report, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    print_report(report, Console(file=stream, width=80))
    stream.seek(0)
    return stream.read()


def test_the_terminal_shows_values_reasons_and_findings(report):
    text = " ".join(printed(report).split())
    for expected in ["0.6364", "Haar 0.9375", "0.9300 to 0.9400", "∞", "info: dead_parameters"]:
        assert expected in text
    assert f"Skipped EEE, QMI: {AWKWARD}" in text


def test_printing_a_report_gives_its_summary(report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert str(report) == printed(report).strip("\n")


@pytest.mark.parametrize(
    ("scores", "tei", "expected"),
    [
        ({"val_acc": [0.5, 0.6, 0.95]}, 3 / 14, "val_acc ≥ 0.9 in epoch 3"),
        ({"val_acc": [0.99, 0.9, 0.97]}, 1 / 14, "val_acc ≥ 0.9 in epoch 1"),
        ({"val_acc": [0.5, 0.6, 0.7]}, math.inf, "never reached val_acc ≥ 0.9"),
        ({"energy": [2.0, 1.0, 0.5]}, 1 / 14, 'if it should fall, set mode="min"'),
    ],
)
def test_tei_says_what_it_counted(scores, tei, expected):
    report = record([0.7, 0.5, 0.3], curves=scores)
    (report.run.score_key,) = scores
    report.run.trainable_parameters, report.metrics = 14, {"tei": tei}
    (row,) = metric_rows(report)
    assert row.reference.endswith(expected)


def test_bins_are_blind_where_haar_states_fill_the_first():
    for qubits in range(1, 20):
        assert bins_are_blind(qubits) == (beta.cdf(1 / DEFAULT_BINS, 1, 2**qubits - 1) > 0.99)
    assert bins_are_blind(10_000)


@pytest.mark.parametrize(("qubits", "is_blind"), [(8, False), (11, True)])
def test_a_blind_divergence_says_so_and_shows_no_interval(qubits, is_blind):
    report = record(layer={"qubits": qubits})
    report.metrics = {"expressibility_kl": 1e-12}
    report.intervals = {"expressibility_kl": (0, 0.4)}
    for view in (" ".join(printed(report).split()), render_html(report, {})):
        assert ("blind at this width" in view.lower()) == is_blind
        assert ("0.00 to 0.40" in view) != is_blind


def test_an_error_that_is_only_rounding_is_not_shown():
    report = Report(metrics={"qce": 0.9, "qcf": 0.9}, standard_errors={"qce": 3e-5, "qcf": 3e-17})
    assert [row.cells["Value"].note for row in metric_rows(report)] == ["± 3e-05", ""]


def test_the_terminal_obeys_no_escape_code_in_a_name():
    assert "\x1b" not in printed(Report(skipped={"qgn": "a\x1b[2Jb"}))


def test_an_ascii_terminal_gets_the_whole_report(report):
    assert "dead_parameters" in printed(report, "ascii")


@pytest.mark.slow
def test_every_figure_with_data_is_drawn(figures):
    assert list(figures) == [
        *("loss", "score", "gradient", "entanglement"),
        *("gradient_by_parameter", "spectrum", "projection", "pairwise_qmi"),
    ]
    assert draw_figures(Report()) == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "gradients", [[0.0, 0.0], [math.nan, 1e-300], [math.inf, 0.0], [1.0, 1e-9]]
)
def test_degenerate_curves_are_drawn_without_complaint(gradients):
    pictures = draw_figures(record([math.nan, 0.5], gradients))
    assert all(picture.pixels.std() > 0 for picture in pictures.values())
    assert "gradient" in pictures


def test_figures_neither_follow_nor_change_the_users_settings():
    report = record(layer={"gradient_rms": [], "gradient_epochs": []})
    plain = draw_figures(report)["loss"].pixels
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        assert np.array_equal(draw_figures(report)["loss"].pixels, plain)
        assert matplotlib.rcParams["figure.facecolor"] == "black"


@pytest.mark.slow
def test_names_stay_text_in_the_page(report, figures):
    page = render_html(report, figures)
    assert "<b id=user>" not in page
    assert AWKWARD in html.unescape(page)


def test_jupyter_gets_the_page_in_a_frame():
    report = Report(metrics={"qlr": 21 / 33})
    framed = report._repr_html_().split('srcdoc="')[1].split('"')[0]
    assert html.unescape(framed) == render_html(report)


@pytest.mark.slow
def test_the_page_in_a_browser_wide_and_narrow(report, figures, tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    flags = ["headless", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", *(["no-sandbox"] if os.geteuid() == 0 else [])]
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get(write_html(report, tmp_path / "qmetric.html", figures).as_uri())
        assert browser.find_element("tag name", "h1").text.startswith(AWKWARD)
        assert browser.find_element("tag name", "h2").text == "Some weights change no output"
        widths = browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
        assert sorted(widths) == sorted(picture.pixels.shape[1] for picture in figures.values())
        assert browser.get_log("browser") == []  # a request for anything would be refused here
        for width in (1280, 360):
            browser.execute_cdp_cmd(
                "Emulation.setDeviceMetricsOverride",
                {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False},
            )
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
