"""Runs whose score reaches the mark for having learned, though they have failed or may have."""

import math
from dataclasses import replace

import pytest
import torch
from qiskit.quantum_info import SparsePauliOp
from torch import nn
from torch.nn import functional as F

from tests.inquiry.recipes import WAVE, Recipe, bare, dressed, quantum, squared

pytestmark = pytest.mark.slow


def sines(outputs):
    """A circuit that gives each input's sine, under a linear head."""
    return lambda: [
        quantum("ry:x ry", start=lambda n: torch.full((n,), 1.5)),
        nn.Linear(2, outputs),
    ]


def sectors(x):
    return (4 + 4 * torch.atan2(*x.T) / math.pi).long().clamp(0, 7)


def columns(x):
    return torch.cat([x, x, x, x + x.flip(1), (5 * x[:, :1]).cos()], 1)


def coin(x):
    return torch.rand(len(x)) < 0.5


def wide():
    return dressed(nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 2))()


def hits(cut):
    return lambda out, y: ((out > cut) == y).float().mean()


SECTORS = Recipe(sines(8), sectors, lambda o, y: F.cross_entropy(o, y.long()), rate=0.3, epochs=14)
ZERO_ONE = Recipe(bare(words="ry:x ry"), lambda x: x[:, 0] > 0, squared, span=0.8)
ISING = SparsePauliOp(["ZZ", "IX", "XI"], [1, 0.75, 0.75])
OBJECTIONS = {
    "one class of eight": (
        replace(SECTORS, loss=lambda o, y: F.cross_entropy(o, y.long(), ignore_index=2)),
        "of the rows of class 2",
    ),
    "one number of nine": (Recipe(sines(9), columns, F.mse_loss), "on target 8"),
    "targets beyond a tanh": (
        Recipe(lambda: [*sines(1)(), torch.tanh], lambda x: 2 * x[:, 0], squared),
        "head_cannot_fit",
    ),
    "a circuit that no gradient reaches": (
        replace(
            WAVE,
            parts=lambda: [
                quantum("ry:x ry", start=lambda n: torch.full((n,), 1.17)),
                torch.detach,
                nn.Linear(2, 1),
            ],
        ),
        "graph_cut",
    ),
    "inputs that say very little": (
        Recipe(target=lambda x: 0.75 * x[:, 0] + torch.randn(len(x)), loss=squared, rows=1200),
        "no_signal",
    ),
    "an energy that needs entanglement": (
        Recipe(bare(words="ry:x ry", readout=[ISING]), loss=lambda out, y: out.mean(), span=0),
        "A circuit could give",
    ),
}


@pytest.mark.parametrize("fault", OBJECTIONS)
def test_a_score_at_the_mark_is_no_success_beside_a_fault(fault):
    recipe, words = OBJECTIONS[fault]
    report = recipe.fit()
    assert (report.verdict.outcome, report.findings[0].severity) == ("partly", "warning")
    assert words in report.verdict.message


@pytest.mark.parametrize(
    "recipe",
    [
        SECTORS,
        Recipe(target=lambda x: (x[:, 0] > 0) ^ (torch.rand(len(x)) < 0.25)),
        replace(WAVE, target=lambda x: x[:, 0].sin() + 0.7 * torch.randn(len(x))),
        replace(ZERO_ONE, accuracy=hits(0.5)),
        Recipe(held_out=slice(192, 204)),
    ],
    ids=["eight classes", "noisy labels", "noisy numbers", "a cut at 0.5", "twelve rows"],
)
def test_a_healthy_run_that_is_short_of_perfect_gets_no_warning_and_no_trial(recipe):
    report = recipe.fit()
    assert (report.verdict.outcome, report.run.trials) == ("learned", {})
    assert all(finding.severity == "info" for finding in report.findings)


def test_outputs_that_fail_by_their_sign_leave_the_verdict_open():
    report = ZERO_ONE.fit()
    assert (report.verdict.outcome, report.run.trials) == ("unknown", {})
    assert "Read by their sign" in report.verdict.message
    assert all(finding.severity == "info" for finding in report.findings)
    assert replace(ZERO_ONE, accuracy=hits(0)).fit().findings[0].code == "outputs_misread"


@pytest.mark.parametrize("held_out", [None, slice(128)], ids=["no validation", "leaked rows"])
def test_memorised_rows_are_no_success(held_out):
    report = Recipe(wide, coin, width=40, rate=0.03, epochs=20, held_out=held_out).fit()
    assert report.run.scores.model > 0.9
    assert report.verdict.outcome == "unknown"
    assert "memorised" in report.verdict.message


def test_twelve_validation_rows_can_show_a_failure():
    report = Recipe(held_out=slice(192, 204), validation=torch.neg).fit()
    assert (report.verdict.outcome, report.findings[0].code) == ("not_learned", "sets_differ")


def test_a_miscounted_accuracy_is_not_believed():
    report = Recipe(dressed(words="rz:x ry"), accuracy=lambda out, y: 1.0, epochs=2).fit()
    assert report.verdict.outcome == "not_learned"
