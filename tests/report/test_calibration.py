"""A quick subset of the calibration: real models under a real Trainer."""

from dataclasses import replace

import pytest

from benchmarks.calibration import is_correct
from benchmarks.calibration_cases import FAULTS, draw_case
from benchmarks.calibration_models import train

pytest.importorskip("pennylane")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FAULTS, "plain", "regression", "energy", "front_layer"])
def test_the_diagnosis_is_right(kind):
    case = draw_case(kind, seed=0)
    if kind == "barren_plateau":
        case = replace(case, qubits=8, depth=3, readout="projector")  # as flat, and much quicker
    report = train(case)
    assert is_correct(case, report), report.findings
