"""Runs whose score reaches the mark for having learned, though they have failed or may have."""

import math
from dataclasses import replace
from itertools import count

import lightning as L
import pytest
import torch
from qiskit.quantum_info import SparsePauliOp
from torch import nn
from torch.nn import functional as F

from tests.inquiry.recipes import WAVE, Recipe, bare, dressed, quantum, sines, squared

pytestmark = pytest.mark.slow


def sectors(x):
    return (4 + 4 * torch.atan2(*x.T) / math.pi).long().clamp(0, 7)


def columns(x):
    return torch.cat([x, x, x, x + x.flip(1), (5 * x[:, :1]).cos()], 1)


def coin(x):
    return torch.rand(len(x)) < 0.5


def wide():
    return dressed(nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 2))()


def drifting(steps, offset):
    """After so many steps, training is led to predictions that are off."""
    done = count()

    def loss(out, y):
        is_late = torch.is_grad_enabled() and next(done) >= steps
        return squared(out, y) + is_late * offset * (offset - 2 * (out[:, 0] - y).mean())

    return loss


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
    "one label of nine": (
        Recipe(sines(9), lambda x: columns(x) > 0, F.binary_cross_entropy_with_logits, rate=0.3),
        "on target 8",
    ),
    "last epochs that go wrong": (
        replace(WAVE, loss=drifting(72, 0.22), epochs=18),
        "had done better",
    ),
    "a fifth of a noiseless target": (
        Recipe(sines(1), lambda x: x[:, 0].sin() + 0.5 * (3 * x[:, 1]).sin(), squared, span=3),
        "little noise",
    ),
    "a collapse after the last validation": (
        replace(WAVE, loss=drifting(42, 0.8), epochs=9, validate_every=7),
        "last weights reach only",
    ),
    "half of a task that classical models miss": (
        Recipe(sines(1), lambda x: x[:, 0].sin() + (3 * x[:, 1]).sin(), squared, span=3000),
        "more is possible",
    ),
    "features that hold more than the inputs show": (
        Recipe(
            lambda: [lambda x: torch.stack([x[:, 0] % 2, x[:, 1] / 3000], 1), *sines(1)()],
            lambda x: (2 * math.pi * x[:, 0]).cos() + x[:, 1] / 2400,
            squared,
            span=3000,
        ),
        "own values",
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
        Recipe(
            bare(readout=["ZZ", "IX", "XI"], words="ry:x ry cx ry"),
            loss=lambda out, y: out.mean(),
            span=0,
        ),
    ],
    ids=[
        "eight classes",
        "noisy labels",
        "noisy numbers",
        "a cut at 0.5",
        "twelve rows",
        "an energy by terms",
    ],
)
def test_a_healthy_run_that_is_short_of_perfect_gets_no_warning_and_no_trial(recipe):
    report = recipe.fit()
    assert (report.verdict.outcome, report.run.trials) == ("learned", {})
    assert all(finding.severity == "info" for finding in report.findings)


def test_the_ideal_energy_is_the_lowest_eigenvalue():
    terms = [("I" * at + "ZZ").ljust(8, "I") for at in range(7)]
    terms += [("I" * at + "X").ljust(8, "I") for at in range(8)]
    parts = bare(words="ry:x ry", qubits=8, readout=terms)
    recipe = Recipe(parts, loss=lambda out, y: out.sum(1).mean(), width=8, span=0, epochs=1)
    lowest = torch.linalg.eigvalsh(torch.tensor(SparsePauliOp(terms).to_matrix()))[0]
    assert recipe.fit().run.scores.reference == pytest.approx(-float(lowest), rel=0.01)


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


@pytest.mark.parametrize("step", [1.0, 0.1])
def test_rounded_inputs_are_told_only_where_they_cost_the_score(step):
    recipe = Recipe(target=lambda x: x.mean(1), loss=squared, span=1.3)
    report = replace(recipe, prepare=lambda x: (x / step).trunc() * step).fit()
    warnings = [each.code for each in report.findings if each.severity == "warning"]
    assert warnings[:1] == ["inputs_too_coarse"] * (step == 1)


class Spoiler(L.Callback):
    """Turns the circuit's weights after the last training batch, or after the last validation."""

    def __init__(self, hook, angle):
        setattr(self, hook, self.turn)
        self.angle = angle

    def turn(self, trainer, module, *batch):
        if trainer.global_step == 48:
            module.net[0].weight.data[:2] += self.angle


@pytest.mark.parametrize("angle", [math.pi, math.tau])
@pytest.mark.parametrize(
    ("hook", "held_out"), [("on_train_batch_end", None), ("on_train_epoch_end", slice(192, None))]
)
def test_the_verdict_is_on_the_weights_that_a_run_ends_with(hook, held_out, angle):
    report = Recipe(dressed(words="ry:x ry"), held_out=held_out).fit(Spoiler(hook, angle))
    warnings = [each.code for each in report.findings if each.severity == "warning"]
    assert warnings[:1] == ["ruined_at_the_end"] * (angle == math.pi)
    assert report.verdict.has_failed == (angle == math.pi)
