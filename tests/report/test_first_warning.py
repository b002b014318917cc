"""Faults that a trial at another stage also mends are still put at their own stage."""

from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.outcome import Scores, Trial
from tests.report.records import record

CLASSES = {"metric": "balanced accuracy", "model": 0.5, "constant": 0.5, "reference": 1.0}
NUMBERS = {"metric": "R²", "model": -1.0, "constant": 0.0, "reference": 1.0}


def first_code(trials, scores=CLASSES, signal=None, run=None, **evidence):
    report = record(**evidence)
    errors = {"error": 0.04, "chance_error": 0.04}
    report.run.scores = Scores(source="validation", rows=150, **errors, **scores)
    scored = {"usual_optimizer": scores["constant"]} | trials
    report.run.trials = {
        name: Trial(score=score, steps=200, input_range=(0, 3)) for name, score in scored.items()
    }
    report.run.signal = signal or {}
    report.run.update(run or {})
    return diagnose(report)[0].code


def test_a_saturated_sigmoid_is_the_front_unless_the_loss_drove_it_there():
    signal = {"inputs": 0.95, "circuit_inputs": 0.88, "states": 0.6}
    run = {"saturated": True, "traced": {"front_operations": ["sigmoid"]}}
    assert first_code({}, signal=signal, run=run) == "front_loses_signal"
    assert first_code({}, signal=signal, run=run | {"saturated": False}) == "encoding_loses_signal"
    assert first_code({"usual_loss": 1.0}, signal=signal, run=run) != "front_loses_signal"


def test_faint_inputs_are_not_blamed_on_the_head():
    mended, narrow = {"own_head": 1.0}, "encoding_too_narrow"
    assert first_code(mended) == "head_cannot_fit"
    assert first_code(mended, output_spread=1e-3, layer={"angle_spans": [1e-4, 1e-4]}) == narrow
    assert first_code(mended, output_spread=1e-3, input_range=(0, 2000)) == narrow
    assert first_code(mended | {"input_range": 1.0}, layer={"angle_spans": [1e-5, 0.4]}) == narrow


def test_tiny_targets_are_no_bad_start():
    trials = {"head_alone": -0.3, "new_weights": 0.9}
    assert first_code(trials, NUMBERS, run={"target_range": (0, 1e-4)}) == "targets_too_small"
    assert first_code(trials, NUMBERS, run={"target_range": (0, 1)}) == "bad_start"


def test_one_lucky_reference_is_no_signal():
    lucky = CLASSES | {"reference": 0.63, "within_training": 0.5, "within_validation": 0.56}
    assert first_code({}, lucky) == "no_signal"
    assert first_code({}, lucky | {"within_training": 0.65}) != "no_signal"


def test_an_even_model_that_a_shift_mends_needs_no_entanglers():
    layer = {"score_if_even": 0.5, "entanglers": 0, "qubits": 2}
    known = {"signal": {"circuit_inputs": 1.0}, "layer": layer}
    trials = {"more_depth": 1.0, "input_range": 1.0}
    assert first_code(trials, **known) == "model_is_even"
    assert first_code(trials, **known, dead_weights=["a", "b", "c"]) == "ansatz_too_weak"
    assert first_code({"more_depth": 1.0}, **known) == "ansatz_too_weak"
