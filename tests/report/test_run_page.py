"""What a reader is told: marks, ranges, explanations, axes and folded circuits."""

import csv
import io
import math
import re

import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.random import random_circuit
from rich.console import Console

from qmetric_lightning import Report, functional, load_report
from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.findings import diagnose, judge
from qmetric_lightning.report.html import render_html
from qmetric_lightning.report.outcome import Scores, Trial, Updates
from qmetric_lightning.report.proof_charts import PROOFS, proof_name
from qmetric_lightning.report.record import Finding
from qmetric_lightning.report.views.circuit_pieces import pieces_of
from qmetric_lightning.report.views.explanations import explain_findings
from qmetric_lightning.report.views.finding_guide import GUIDES
from qmetric_lightning.report.views.metric_table import metric_columns, metric_rows
from qmetric_lightning.report.views.scales import range_of
from qmetric_lightning.report.views.terminal import print_findings, print_report
from tests.report.records import FALLING, record

WRAPPED = {"angle_span": 21.0, "central_angle_span": 16.6, "suggested_input_range": (0, 0.5)}


def scored(score, layers=1, **changes):
    """A run of 3 qubits with every metric, whose model has this score where 99% is possible."""
    report = record(FALLING, layer={"qubits": 3}, **changes)
    if layers > 1:
        report.layers = {f"q{i}": report.layers["quantum"].model_copy() for i in range(layers)}
    report.run.scores = Scores(
        **{"metric": "balanced accuracy", "source": "validation", "rows": 400, "model": score},
        **{"constant": 0.5, "error": 0.02, "chance_error": 0.02, "reference": 0.99},
    )
    report.settings = {"features": "probabilities", "variance_threshold": 0.95}
    report.metrics = {key: 0.9 for key, info in CATALOG.items() if info.group != "Comparison"}
    for place, name in enumerate(report.layers if layers > 1 else ()):
        report.metrics |= {f"{key}/{name}": 0.9 + place / 100 for key in ("eee", "vee", "qgn")}
    return judged(report)


def judged(report):
    report.verdict, report.findings = judge(report), diagnose(report)
    return report


@pytest.fixture
def wrapped():
    report = scored(0.48, **WRAPPED)
    report.run.signal = {"inputs": 0.99, "circuit_inputs": 0.99, "states": 0.57, "outputs": 0.2}
    report.run.trials = {"input_range": Trial(score=0.99, steps=200, input_range=(0, 0.5))}
    return judged(report)


def marks(report):
    return {row.info.key: row.mark for row in metric_rows(report)}


def flat(text):
    return " ".join(re.sub("</?span[^>]*>", "", text).split())


@pytest.mark.parametrize(
    "changes",
    [
        {"score": 0.5},
        {"score": 0.7},
        {"score": 0.99, "status": "failed"},
        {"score": 0.99, "status": "running"},
        {"score": 0.99, "output_error": 0.5},
    ],
)
def test_only_a_run_that_ended_well_is_green(changes):
    report, healthy = scored(**changes), scored(0.99)
    assert "fine" not in marks(report).values()
    assert '"verdict clear"' not in render_html(report, {})
    assert marks(healthy)["qlad_across"] == "fine"
    assert '"verdict clear"' in render_html(healthy, {})


def test_a_mark_follows_the_finding_to_its_layer():
    report = scored(0.99, layers=2)
    assert "worth a look" not in marks(report).values()
    report.metrics["vee/q1"] = 0.0
    (row,) = (row for row in metric_rows(judged(report)) if row.mark == "worth a look")
    assert (row.info.key, row.codes) == ("vee", ["no_entanglement"])
    assert [row.cells[name].mark for name in ("q0", "q1")] == ["fine", "worth a look"]


@pytest.mark.parametrize(("score", "is_warned"), [(0.6, True), (0.99, False)])
def test_a_high_logged_score_does_not_pass_for_success(score, is_warned):
    report = scored(score, curves={"val_acc": [0.96] * len(FALLING)})
    for view in (str(report), render_html(report, {})):
        assert ("is no success here" in view) == is_warned


def test_a_missed_target_is_worth_a_look_only_in_a_failed_run():
    for score, expected in ((0.99, "descriptive"), (0.5, "worth a look")):
        report = scored(score)
        report.metrics["tei"] = math.inf
        assert marks(report)["tei"] == expected


@pytest.mark.parametrize("qubits", [2, 3, 6])
def test_a_range_ends_at_the_value_of_the_extreme_case(qubits):
    report, size = scored(0.99), 2**qubits
    features = np.random.default_rng(qubits).dirichlet(np.ones(size), 200)
    spectrum = functional.feature_spectrum(features)
    report.layers["quantum"].update(
        {"qubits": qubits, "spectrum": (spectrum / spectrum.sum()).tolist()}
    )
    report.metrics["fmcr"] = float(functional.fmcr(features, input_dim=7))
    half = 2 ** (qubits // 2)
    entangled = np.eye(size // half, half).ravel() / math.sqrt(half)
    for key, top in {
        "qlad": functional.qlad(np.eye(size)),
        "qlad_across": functional.qlad_across(np.eye(size)),
        "eee": functional.eee(entangled),
        "qmi": functional.qmi(entangled),
        "fmcr": 7,
    }.items():
        shown = float(re.findall(r"[\d.]+", range_of(report, key))[-1])
        assert shown == pytest.approx(float(top), rel=0.005), key


@pytest.mark.parametrize("report", [scored(0.99), Report(metrics=dict.fromkeys(CATALOG, 0.5))])
def test_no_range_is_a_formula(report):
    assert not any(re.search(r"\b2?[dk]\b|bins|width|number", r.range) for r in metric_rows(report))


def test_one_feature_fixes_three_metrics_and_both_views_say_so():
    report = scored(0.5)
    report.settings["features"], report.layers["quantum"].spectrum = "outputs", [1.0]
    for view in (str(report), render_html(report, {})):
        assert flat(view).lower().count("fixed by construction") == 3


def test_the_cause_has_its_remedy_and_trial_once(wrapped):
    cause, second = explain_findings(wrapped)
    assert (cause.role, second.role) == ("Likeliest cause", "Symptom")
    assert (second.remedy, second.trial) == ("", "")
    assert "21.0 times" in cause.evidence
    assert cause.remedy.startswith("Scale each input")
    assert flat(f"{cause.evidence} {cause.trial} {cause.remedy}") == wrapped.findings[0].message
    for view in (str(wrapped), render_html(wrapped, {})):
        assert flat(view).count(cause.trial) == 1


@pytest.mark.parametrize(("rate", "cause"), [(0.05, "gradient_blocked"), (1e-6, None)])
def test_the_optimizer_is_a_symptom_unless_it_has_a_flaw_of_its_own(rate, cause):
    report = scored(0.48)
    report.layers["quantum"].blocked_parameters = ["front.weight"]
    report.run.trials = {"usual_optimizer": Trial(score=0.99, steps=200)}
    steps = {"optimizer": "Adam", "rates": (rate, rate), "rate_sum": 200 * rate}
    used = {"gradient": "some", "gradient_used": True, "backward_passes": 200}
    report.run.updates = {"circuit": Updates(names=["w"], **steps, **used)}
    first, second = diagnose(report)
    assert (second.code, second.cause) == ("optimizer_falls_short", cause)
    assert "In a trial" in first.message
    assert ("rate" in second.message) == (cause is None)


def test_a_score_below_chance_is_quoted_as_a_constants(wrapped):
    wrapped.run.signal["states"] = 0.09
    assert diagnose(wrapped)[1].message.endswith("only a constant's 50%.")


@pytest.mark.slow
def test_a_report_saves_in_each_form_and_replaces_only_its_like(wrapped, tmp_path):
    wrapped.intervals["qce"] = (0.8, 1.0)
    for suffix in ("html", "csv", "tex", "json"):
        file = tmp_path / f"run.{suffix}"
        assert Report().save(file) == wrapped.save(file) == wrapped.save(file)
        (mine := tmp_path / f"mine.{suffix}").write_text("my notes")
        with pytest.raises(FileExistsError):
            wrapped.save(mine)
    assert load_report(tmp_path / "run.json").findings == wrapped.findings
    rows = csv.DictReader((tmp_path / "run.csv").read_text("utf-8-sig").splitlines())
    assert {row["Quantity"]: row["Value"] for row in rows}["EEE"] == "0.9"
    for suffix in ("html", "tex"):
        assert "MinMaxScaler" in (tmp_path / f"run.{suffix}").read_text("utf-8")
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        wrapped.save(tmp_path / "run.pdf")


def test_a_message_is_split_at_each_kind_of_sentence_end():
    message = "It is 0.5. (Or so.) In a trial, it learns. 12 rows are too few: use more."
    (each,) = explain_findings(
        Report(findings=[Finding(code="new", severity="info", message=message)])
    )
    assert (each.evidence, each.trial) == ("It is 0.5. (Or so.)", "In a trial, it learns.")
    assert each.remedy == "12 rows are too few: use more."


def test_what_was_printed_early_is_not_printed_again(wrapped):
    early = scored(0.48, status="running", **WRAPPED).findings
    console = Console(file=io.StringIO(), width=80)
    print_findings(early, console)
    print_report(wrapped, console, early)
    for words in ("21.0 times", "MinMaxScaler", "In a trial"):
        assert flat(console.file.getvalue()).count(words) == 1


@pytest.mark.parametrize(("layers", "last"), [(4, "q3"), (9, "Highest")])
def test_layers_share_one_table_and_one_finding(layers, last):
    report = scored(0.99, layers, dead_weights=["a"])
    assert metric_columns(report)[-1] == last
    (row,) = (row for row in metric_rows(report) if row.info.key == "eee")
    assert float(row.cells[last].value) == pytest.approx(0.9 + (layers - 1) / 100)
    assert len(report.findings) == layers
    assert flat(str(report)).count("1 of 4 weights") == 1
    assert len(str(report).splitlines()) < 45


def test_a_classical_model_gets_no_list_of_skipped_metrics():
    text = str(Report(skipped=dict.fromkeys(CATALOG, "No quantum layer.")))
    assert "Skipped the quantum metrics: No quantum layer." in text


def test_the_title_has_the_model_its_width_and_its_date():
    report = scored(0.99)
    report.started = "2026-05-04T09:30:12+00:00"
    assert "<title>Net, 3 qubits, 2026-05-04 09:30 UTC · QMetric" in render_html(report, {})


@pytest.mark.slow
@pytest.mark.parametrize("losses", [[0.842, 0.841, 0.840], [-0.840, -0.841, -0.842]])
def test_a_tiny_fall_is_drawn_flat(losses):
    report = record(losses, layer={"gradient_rms": [], "gradient_epochs": []})
    pixels = draw_figures(report)["loss"].pixels.astype(int)
    is_line = pixels[..., 2] - pixels[..., 0] > 120
    rows = is_line[:, : pixels.shape[1] * 2 // 3].any(axis=1)  # left of the legend
    assert 0 < rows.sum() < 0.05 * len(pixels)


@pytest.mark.slow
def test_the_first_card_shows_the_signal_and_the_angles(wrapped):
    card = render_html(wrapped).split("<article")[1]
    assert re.findall("<h3>(.*)</h3>", card) == ["Where the signal is lost", "The encoding angle"]


def test_a_drop_is_named_only_at_the_stage_of_the_cause(wrapped):
    assert "lost on the way to the encoded states" in PROOFS["signal"](wrapped, "").caption
    wrapped.findings[0].stage = "optimizer"
    assert "lost" not in "".join(PROOFS["signal"](wrapped, "")[:2])


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_each_kind_of_finding_gets_its_figure(wrapped):
    wrapped.run.updates = {"circuit": Updates(names=[], moved=0.0)}
    wrapped.layers["quantum"].evidence[0].output_error = 0.5
    wrapped.findings = [Finding(code=c, severity="warning", message="Seen.") for c in GUIDES]
    names = {proof_name(wrapped, finding) for finding in wrapped.findings} - {None}
    assert PROOFS.keys() <= names <= draw_figures(wrapped).keys()


@pytest.mark.parametrize("seed", range(5))
def test_folding_loses_nothing_and_cuts_no_gate(seed):
    circuit = random_circuit(4, 12, max_operands=3, measure=True, seed=seed)
    drawing = circuit.draw("text", fold=-1).single_string()
    names, *parts = (piece.split("\n") for piece in pieces_of(drawing))
    lines = drawing.splitlines()
    assert " ".join(names).split() == ["q_0:", "q_1:", "q_2:", "q_3:", "c:", "4/"]
    assert max(len(names[0] + part[0]) for part in parts) <= 70 < len(lines[0])
    for part in parts:
        text = "".join(part)
        assert text.count("┌") == text.count("┐")
        assert text.count("└") == text.count("┘")
    joined = ["".join(row).rstrip() for row in zip(names, *parts, strict=True)]
    assert joined == [line.rstrip() for line in lines]


def test_folding_keeps_a_phase_and_a_label_between_wires_whole():
    circuit = QuantumCircuit(2, global_phase=1.5)
    for _ in range(6):
        circuit.cp(2 * (1 - Parameter(f"x{len(circuit)}")) + 1, 0, 1)
    drawing = circuit.draw("text", fold=-1).single_string()
    names, *parts = pieces_of(drawing)
    assert names.split() == ["q_0:", "q_1:"]
    assert "global phase: 1.5" in parts[0]
    labels = re.findall(r"P\([^│]*\)", drawing)
    assert len(labels) == 6
    assert len(parts) > 3
    assert all(any(label in part for part in parts) for label in labels)
