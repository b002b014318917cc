import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.findings.rule import all_rules
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.report.record import Evidence
from qmetric_lightning.report.report import Report
from tests.report.records import FALLING, STUCK, record, verdicts

WRAPPED = {"angle_span": 24.0, "central_angle_span": 15.0, "suggested_input_range": (0, 0.5)}
NOISY = {"derivative": 0.01, "derivative_noise": 0.02, "shots": 1000}
FLAT = {"gradients": 1e-3, "sensitivity": 0.02, "typical_sensitivity": 0.02}
RISING = [0.7, 0.4, 0.3, 0.3, 0.35, 0.5, 0.6, 0.7]

FAULTS = {
    "encoding_wraps": WRAPPED,
    "gradient_blocked": {"layer": {"blocked_parameters": ["front.weight"]}},
    "not_trained": {"layer": {"unoptimized_parameters": ["quantum.weight"]}},
    "barren_plateau": FLAT,
    "dead_parameters": {"dead_weights": ["a", "b", "c"]},
    "collapsed_features": {"output_spread": 1e-4},
    "shot_noise": NOISY,
    "output_mismatch": {"output_error": 0.1},
    "not_finite": {"layer": {"non_finite_steps": 1}},
    "overfitting": {"losses": FALLING, "curves": {"val_loss": RISING}},
}
scales = st.integers(-12, 12).map(lambda power: 10.0**power)


@pytest.mark.slow
@pytest.mark.parametrize("code", FAULTS)
@given(scale=scales)
def test_each_fault_is_named_alone_at_any_loss_scale(code, scale):
    assert verdicts(record(scale=scale, **FAULTS[code])) == {code: "warning"}


@given(scale=scales, losses=st.sampled_from([FALLING, STUCK]))
def test_a_healthy_layer_has_no_finding_at_any_loss_scale(scale, losses):
    assert verdicts(record(losses, scale=scale, curves={"val_loss": losses})) == {}


@given(st.lists(st.floats(), min_size=1, max_size=12), st.sampled_from(["running", "finished"]))
def test_any_curve_can_be_diagnosed(values, status):
    report = record(
        values, list(map(abs, values)), status=status, curves={"val_loss": values[::-1]}
    )
    assert ("not_finite" in verdicts(report)) == (not all(map(math.isfinite, values)))


def test_an_empty_report_has_no_finding():
    assert diagnose(Report()) == []


def test_only_certain_findings_appear_in_the_first_epoch():
    early = {
        code
        for code, fault in FAULTS.items()
        if code != "overfitting" and verdicts(record([0.7], status="running", **fault))
    }
    assert set(FAULTS) - early == {"barren_plateau", "collapsed_features", "overfitting"}


def test_warnings_come_first():
    findings = diagnose(record(dead_weights=["a"], **NOISY))
    assert [(f.code, f.severity) for f in findings] == [
        ("shot_noise", "warning"),
        ("dead_parameters", "info"),
    ]


@pytest.mark.parametrize("fault", [WRAPPED, NOISY])
def test_a_risk_that_the_model_overcame_is_only_info(fault):
    assert list(verdicts(record(FALLING, **fault)).values()) == ["info"]


def test_memorising_wrapped_inputs_is_no_success():
    report = record(FALLING, curves={"val_acc": [0.5] * 8}, **WRAPPED)
    assert verdicts(report) == {"encoding_wraps": "warning"}


def test_the_range_advice_names_a_scaler():
    report = record(**WRAPPED)
    assert "MinMaxScaler((0, 0.5))" in diagnose(report)[0].message


def test_the_suggested_shots_triple_the_signal_over_the_noise():
    assert "36,000 shots" in diagnose(record(**NOISY))[0].message


def test_a_noisy_device_is_no_mismatch_warning():
    report = record(output_error=0.1, device_noise="a noise model")
    assert verdicts(report) == {"output_mismatch": "info"}


def test_a_scaler_finding_its_scale_is_not_a_fault():
    assert verdicts(record(layer={"overflow_steps": 8})) == {}
    assert verdicts(record(layer={"overflow_steps": 70})) == {"not_finite": "warning"}


@pytest.mark.parametrize(
    "val_loss",
    [[*FALLING[:-1], 0.9], [0.7, 0.1, 0.01, 0.01, 0.01, 0.03, 0.03, 0.04]],
    ids=["one bad epoch", "a rise near zero"],
)
def test_not_overfitting(val_loss):
    assert verdicts(record(FALLING, curves={"val_loss": val_loss})) == {}


def test_entanglement_within_one_side_of_the_cut_counts():
    report = record(layer={"pairwise_qmi": [[0, 0, 0], [0, 0, 0], [0, 0, 0]]})
    report.metrics = {"eee": 0.0, "qcf": 0.5}
    assert verdicts(report) == {"no_entanglement": "info", "noise_sensitive": "info"}
    report.layers["quantum"].pairwise_qmi = [[0, 0, 0], [0, 0, 2], [0, 2, 0]]
    assert verdicts(report) == {"noise_sensitive": "info"}


def test_a_finding_names_its_layer():
    report = record()
    report.layers |= record(name="second", **WRAPPED).layers
    report.metrics = {"qcf/quantum": 0.5, "qcf/second": 0.9}
    assert [(f.code, f.layer) for f in diagnose(report)] == [
        ("encoding_wraps", "second"),
        ("noise_sensitive", "quantum"),
    ]


def plateau_confirmed(report):
    return any((f.code, f.severity) == ("barren_plateau", "warning") for f in diagnose(report))


class TestPlateau:
    def test_is_confirmed_after_five_stuck_epochs(self):
        assert not plateau_confirmed(record([0.69] * 4, status="running", **FLAT))
        assert plateau_confirmed(record([0.69] * 5, status="running", **FLAT))

    def test_is_not_confirmed_while_the_loss_falls_or_the_gradient_grows(self):
        assert not plateau_confirmed(record([0.7, 0.65, 0.6, 0.5, 0.4], status="running", **FLAT))
        growing = FLAT | {"gradients": [1e-3, 1e-3, 2e-3, 1e-2, 5e-2]}
        assert not plateau_confirmed(record([0.69] * 5, status="running", **growing))

    def test_convergence_is_none(self):
        energies = [-0.2, -0.9, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0]
        gradients = [0.3, 0.1, 1e-3, 1e-6, 1e-9, 1e-9, 1e-9, 1e-9]
        assert verdicts(record(energies, gradients, rows=0, sensitivity=1e-9)) == {}

    def test_an_energy_with_a_large_constant_term_is_none(self):
        assert verdicts(record([loss - 1000 for loss in FALLING], rows=0)) == {}

    def test_an_expectation_value_that_creeps_near_zero_is_stuck(self):
        losses = [0.01 - 0.001 * epoch for epoch in range(8)]
        report = record(losses, rows=0, **FLAT | {"gradients": 0.02})
        assert verdicts(report) == {"barren_plateau": "warning"}

    def test_a_head_that_learns_on_its_own_does_not_hide_one(self):
        report = record(FALLING, 1e-4, sensitivity=1e-4, typical_sensitivity=1e-4)
        assert verdicts(report) == {"barren_plateau": "warning"}

    def test_a_head_that_slowly_fits_its_bias_does_not_hide_one(self):
        losses = [1.0 - 0.04 * epoch for epoch in range(8)]
        assert verdicts(record(losses, **FLAT)) == {"barren_plateau": "warning"}

    def test_a_loss_on_one_of_many_probabilities_is_one(self):
        (finding,) = diagnose(record(STUCK, 2e-4, probabilities=1024))
        assert "1,024 probabilities" in finding.message

    def test_an_escape_is_none(self):
        report = record(FALLING, **FLAT)
        report.layers["quantum"].evidence.append(Evidence(epoch=8, rows=100, sensitivity=0.3))
        assert verdicts(report) == {}

    def test_a_layer_with_no_circuit_is_judged_by_its_gradients(self):
        assert verdicts(record(STUCK, 1e-8, layer={"evidence": []})) == {
            "barren_plateau": "warning"
        }

    def test_a_gradient_lost_after_the_circuit_is_not_blamed_on_it(self):
        assert "lost after it" in diagnose(record(STUCK, 1e-8))[0].message


def test_outputs_that_drown_in_their_noise_are_shot_noise():
    (finding,) = diagnose(record(output_spread=0.1, output_noise=0.2))
    assert finding.code == "shot_noise"
    assert "36 times the shots" in finding.message
    assert not diagnose(record(output_spread=0.1, output_noise=0.05))


def test_no_absurd_number_of_shots_is_advised():
    (finding,) = diagnose(record(**NOISY | {"derivative_noise": 1e4}))
    assert "Use about" not in finding.message
    assert "parameter-shift" in finding.message


def test_an_observable_on_stray_qubits_is_told_to_apply_the_layout():
    (finding,) = diagnose(record(stray_qubits=[0]))
    assert (finding.code, finding.severity) == ("output_mismatch", "warning")
    assert "apply_layout" in finding.message


def rules_table():
    """The manual's table, in Markdown."""
    lines = ["| Code | Stage | When | Early | What to do |", "| --- | --- | --- | --- | --- |"]
    for each in all_rules():
        when, early = " ".join((each.check.__doc__ or "").split()), "yes" if each.early else "no"
        lines.append(f"| `{each.code}` | {each.stage} | {when} | {early} | {each.remedy} |")
    return "\n".join(lines)


def test_the_manual_lists_the_rules():
    manual = (Path(__file__).parents[2] / "docs/findings.md").read_text()
    assert rules_table() in manual, rules_table()


@pytest.mark.parametrize(
    ("model", "training", "outcome"),
    [(0.69, 0.71, "partly"), (0.69, 0.8, "learned"), (0.75, 0.6, "learned")],
)
def test_a_score_within_its_error_of_the_mark_needs_the_training_rows(model, training, outcome):
    errors = {"error": 0.06, "chance_error": 0.06}
    known = {"metric": "balanced accuracy", "source": "validation", "rows": 200, "constant": 0.5}
    scores = Scores(**known, **errors, model=model, training=training, reference=0.81)
    assert scores.outcome == outcome
