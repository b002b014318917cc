"""Data on which classical models fall short: damaged, or only noisy."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from qmetric_lightning.inquiry.damage import damage_clues
from qmetric_lightning.inquiry.rows import Rows
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.task import Task
from tests.inquiry.recipes import Recipe, dressed, sines, squared


def side(x):
    return x[:, 0] + 0.7 * x[:, 1] > 0


def quadrants(x):
    return 2 * (x[:, 0] > 0) + (x[:, 1] > 0)


def flipped(labels, share=0.25):
    return labels ^ (torch.rand(len(labels)) < share)


def slipped(values, start, rows):
    return torch.cat([values[:start], values[start:].roll(rows)])


FOUR = Recipe(
    sines(4),
    loss=lambda out, y: F.cross_entropy(out, y.long()),
    rate=0.3,
)
DAMAGED = {
    "targets_slip": (Recipe(target=lambda x: slipped(side(x), 250, 2)), "2 rows later"),
    "catch_all_class": (
        replace(FOUR, target=lambda x: quadrants(x) * (torch.rand(len(x)) < 0.55)),
        "have the label 0",
    ),
    "targets_too_coarse": (
        Recipe(sines(1), lambda x: (0.9 * x.sum(1)).trunc(), squared),
        "only -1, 0, 1",
    ),
    "inputs_too_coarse": (
        Recipe(prepare=lambda x: torch.pi * (x > 0), parts=dressed(lambda x: x / 2)),
        "4 different inputs",
    ),
    "inputs_constant": (
        Recipe(prepare=lambda x: x * torch.tensor([0, 1]), target=lambda x: x.sum(1) > 0),
        "in input 0",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("code", DAMAGED)
def test_damage_is_named_though_classical_models_do_no_better(code):
    recipe, words = DAMAGED[code]
    report = recipe.fit()
    assert report.verdict.outcome == "partly"
    assert (report.findings[0].code, report.findings[0].stage) == (code, "data")
    assert words in report.findings[0].message


@pytest.mark.slow
def test_noisy_labels_on_bits_are_learned():
    recipe = Recipe(dressed(lambda x: x / 2), lambda x: flipped(x[:, 0] > 0, 0.2))
    report = replace(recipe, prepare=lambda x: torch.pi * (x > 0)).fit()
    assert (report.verdict.outcome, report.run.trials) == ("learned", {})


def test_answers_and_padding_are_no_damage():
    torch.manual_seed(0)
    answers = torch.randint(2, (400, 3))
    labels = (torch.rand(400) < answers.sum(1) / 3).long()
    assert clues_of(F.pad(answers, (0, 1)), labels) == {}


def clues_of(x, y):
    rows, task = Rows({}, x.double(), y), Task.of(y)
    low = {"model": task.constant, "constant": task.constant, "error": 0, "chance_error": 0}
    scores = Scores(metric=task.metric, source="validation", rows=len(x) // 2, **low)
    return damage_clues(task, rows[::2], rows[1::2], scores)


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_damage_in_any_order_of_the_rows(seed):
    torch.manual_seed(seed)
    x = torch.randn(400, 2)
    guesses = torch.where(torch.rand(400) < 0.3, torch.randint(4, (400,)), quadrants(x))
    blurred = x[:, 0] + 0.5 * torch.randn(400)
    graded = (blurred > 0).long(), (blurred > -1.2).long() + (blurred > 1.2)
    for y in (flipped(side(x)).long(), guesses, x[:, 0] + torch.randn(400), *graded):
        for order in (torch.arange(400), y.argsort(), x[:, 0].argsort()):
            assert clues_of(x[order], y[order]) == {}


@pytest.mark.parametrize("seed", range(5))
def test_a_stretch_of_wrong_numbers_is_placed(seed):
    torch.manual_seed(seed)
    x, start = torch.randn(400, 2), 2 * int(torch.randint(20, 120, ()))
    y = x.sum(1)
    y[start : start + 120] = y[torch.randperm(400)[:120]]
    found = clues_of(x, y)["stretch"]
    assert (found["start"], found["end"]) == pytest.approx((start / 2, start / 2 + 60), abs=6)
    assert found["slip"] == 0


@pytest.mark.slow
def test_rows_of_one_class_are_no_success():
    report = Recipe(target=lambda x: x[:, 0] > 2, epochs=3).fit()
    assert (report.findings[0].code, report.findings[0].severity) == ("one_class_only", "warning")
