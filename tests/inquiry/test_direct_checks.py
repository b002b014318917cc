"""One real run for each kind of mistake that a direct check or a trial is meant to name."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import diagnosis
from tests.inquiry.recipes import WAVE, Apply, Recipe, bare, dressed, logistic, quantum, squared

pytestmark = pytest.mark.slow


class Beside(nn.Module):
    """The inputs also go round the circuit."""

    def __init__(self):
        super().__init__()
        self.circuit, self.head = quantum("rz:x ry"), nn.Linear(4, 1)

    def forward(self, values):
        return self.head(torch.cat([self.circuit(values), values], 1))


class Redrawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.circuit = quantum()

    def forward(self, values):
        self.circuit.weight.data.uniform_(-math.pi, math.pi)
        return self.circuit(values)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = [quantum("ry:x ry", readout=["IZ"], start=torch.zeros)]
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, values):
        return self.scale * self.members[0](values)


class Augmented(Apply):
    def forward(self, values):
        return self.function(values) if self.training else values


def enlarged(layer):
    nn.init.normal_(layer.weight, std=5)
    return layer


def stacked(between, first="ry:x ry cz ry", second="ry:x ry"):
    return lambda: [quantum(first), between, quantum(second, readout=["IZ"])]


def anywhere(size):
    return math.tau * torch.rand(size)


def copied(values):
    return torch.Tensor(values.tolist())


WIDE = Recipe(target=lambda x: x[:, 3] - x[:, 11] > 0, width=24, rate=0.05)
SIGNED = Recipe(target=lambda x: x[:, 0].sign(), loss=squared)
MISTAKES = {
    "an augmentation that changes the class": (
        Recipe(dressed(Augmented(lambda x: x * (1 - 2 * (torch.rand(len(x), 1) < 0.5))))),
        "augmentation_harms data",
    ),
    "a softmax over the batch": (Recipe(dressed(lambda x: x.softmax(0))), "rows_mixed front"),
    "a reshape for a transpose": (
        Recipe(lambda: [quantum(), lambda z: z.T.reshape(-1, 2), nn.Linear(2, 1)]),
        "rows_mixed head",
    ),
    "a sigmoid on raw values": (
        Recipe(dressed(lambda x: (x + 12).sigmoid())),
        "front_fades front",
    ),
    "a circuit in a plain list": (Recipe(lambda: [Listed()]), "unregistered_weights optimizer"),
    "a front that starts large": (
        replace(WIDE, parts=lambda: dressed(enlarged(nn.Linear(24, 2)))()),
        "front_starts_too_large front",
    ),
    "detach": (
        Recipe(lambda: [quantum("h ry:x ry", readout=["ZZ"]), torch.detach, nn.Linear(1, 1)]),
        "graph_cut head",
    ),
    "a new tensor": (
        replace(WAVE, parts=lambda: [quantum(start=torch.zeros), copied, nn.Linear(2, 1)]),
        "graph_cut head",
    ),
    "a list between two circuits": (
        replace(WAVE, parts=stacked(copied)),
        "front_cut_off front",
    ),
    "sign in the loss": (
        replace(WAVE, parts=bare(), loss=lambda out, y: (out[:, 0].sign() - y).square().mean()),
        "graph_cut loss",
    ),
    "argmax in the loss": (
        Recipe(
            lambda: [quantum(start=torch.zeros)],
            loss=lambda out, y: squared(out.argmax(1, True).float(), y).requires_grad_(),
        ),
        "graph_cut loss",
    ),
    "no input gradients": (
        replace(WIDE, parts=lambda: dressed(nn.Linear(24, 2), input_gradients=False)()),
        "gradient_blocked front",
    ),
    "steps of radians": (replace(WAVE, rate=20), "optimizer_falls_short optimizer"),
    "weights hardly move": (replace(WAVE, rate=1e-4), "optimizer_falls_short optimizer"),
    "still falling": (replace(WAVE, rate=0.012), "optimizer_falls_short optimizer"),
    "a saddle": (
        replace(SIGNED, parts=bare(words="ry:x rx rz rx", start=torch.zeros)),
        "bad_start circuit",
    ),
    "an input that changes no output": (
        replace(SIGNED, parts=bare(words="ry:x ry", readout=["ZI"])),
        "readout_too_narrow readout",
    ),
    "an even model": (Recipe(dressed(words="rx:x ry cx ry")), "model_is_even encoding"),
    "a missing frequency": (
        replace(WAVE, target=lambda x: (3 * x[:, 0]).sin()),
        "encoding_loses_signal encoding",
    ),
    "targets out of range": (
        replace(WAVE, parts=bare(), target=lambda x: 5 + 3 * x[:, 0].sin()),
        "head_cannot_fit head",
    ),
    "expectation values as logits": (
        Recipe(bare(words="ry:x ry"), target=lambda x: x[:, 0] > 0.7),
        "head_cannot_fit head",
    ),
    "a loss that broadcasts": (
        replace(WAVE, loss=lambda out, y: (out - y).square().mean()),
        "loss_misleads loss",
    ),
    "the loss's arguments swapped": (
        Recipe(loss=lambda out, y: logistic(y[:, None], out[:, 0])),
        "loss_misleads loss",
    ),
    "half a cross-entropy": (
        Recipe(bare(lambda z: 0.5 + 0.49 * z[:, 0]), loss=lambda p, y: -(y * p.log()).mean()),
        "loss_misleads loss",
    ),
    "noise added in torch": (
        Recipe(lambda: [quantum(), lambda z: z + 3 * torch.randn_like(z), nn.Linear(2, 1)]),
        "noise_hides_signal device",
    ),
    "a low rate, with targets recoded in place": (
        Recipe(loss=lambda out, y: (1 - out[:, 0] * y.mul_(2).sub_(1)).relu().mean(), rate=1e-4),
        "optimizer_falls_short optimizer",
    ),
    "a squared expectation value": (
        replace(WAVE, parts=bare(torch.square), span=1.5),
        "head_cannot_fit head",
    ),
    "a layer in a list": (
        replace(WIDE, parts=lambda: dressed(nn.Linear(24, 2).forward)()),
        "unregistered_weights front",
    ),
    "a tower of sigmoids": (
        Recipe(lambda: dressed(*(m for _ in range(9) for m in (nn.Linear(2, 2), nn.Sigmoid())))()),
        "front_fades front",
    ),
    "columns left out": (
        replace(WIDE, parts=dressed(lambda x: x[:, :2])),
        "front_loses_signal encoding",
    ),
    "weights drawn in forward": (
        Recipe(lambda: [Redrawn(), nn.Linear(2, 1)]),
        "weights_reset circuit",
    ),
    "a scaling in training only": (
        Recipe(dressed(lambda x: x if torch.is_grad_enabled() else x + 3)),
        "validation_differs data",
    ),
    "sorted rows": (Recipe(is_sorted=True, rate=0.3, epochs=2, batch=8), "rows_sorted data"),
    "validation scaled apart": (Recipe(validation=lambda x: 40 + 14 * x), "sets_differ data"),
    "random labels": (Recipe(target=lambda x: torch.rand(len(x)) > 0.5), "no_signal data"),
    "the first of two circuits loses the inputs": (
        replace(WAVE, parts=stacked(nn.Identity(), first="rz:x ry")),
        "outputs_ignore_inputs encoding",
    ),
    "the second of two circuits loses them": (
        replace(WAVE, parts=stacked(nn.Identity(), second="rz:x ry")),
        "outputs_ignore_inputs encoding",
    ),
    "the parity of twelve qubits": (
        replace(
            SIGNED,
            parts=bare(words="ry:x ry cz ry", qubits=12, readout=["Z" * 12], start=anywhere),
            width=12,
            span=2,
            epochs=4,
        ),
        "readout_too_narrow readout",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_first_warning_names_the_mistake(mistake):
    recipe, expected = MISTAKES[mistake]
    report = recipe.fit()
    first = report.findings[0]
    assert report.verdict.outcome in ("partly", "not_learned")
    assert f"{first.severity} {first.code} {first.stage}" == f"warning {expected}", first.message


def test_a_class_that_is_never_predicted_is_folded_under_its_cause():
    findings = Recipe(lambda: [quantum(), nn.Linear(2, 1), torch.sigmoid]).fit().findings
    symptom = next(each for each in findings if each.code == "class_never_predicted")
    assert (findings[0].stage, symptom.cause) == ("head", findings[0].code)


def test_a_circuit_that_its_mean_could_replace_is_noted():
    report = Recipe(lambda: [Beside()]).fit()
    assert report.verdict.outcome == "learned"
    assert "circuit_unused" in [finding.code for finding in report.findings]


def test_a_model_that_learns_on_many_turns_gets_no_warning_and_no_trial():
    report = replace(WAVE, span=30).fit()
    assert report.verdict.outcome == "learned"
    assert {finding.severity for finding in report.findings} == {"info"}
    assert not report.run.trials


def test_a_circuit_that_learns_a_distribution_from_samples_has_learned():
    def chances(z):
        first, second = ((1 + z) / 2).T
        return torch.stack([a * b for a in (first, 1 - first) for b in (second, 1 - second)], 1)

    recipe = Recipe(
        lambda: [quantum("ry:x ry"), chances],
        target=lambda x: torch.arange(len(x)) % 2,
        loss=lambda out, y: F.nll_loss((out + 1e-4).log(), y.long()),
        span=0,
    )
    assert recipe.fit().verdict.outcome == "learned"


def test_a_compiled_model_is_judged_by_its_outputs():
    parts = dressed(words="rz:x ry")
    recipe = Recipe(lambda: [torch.compile(nn.Sequential(*parts()), backend="eager")], epochs=2)
    report = recipe.fit()
    assert (report.verdict.outcome, report.findings[0].stage) == ("not_learned", "encoding")


def test_validation_rows_of_one_class_that_the_model_misses_are_no_success():
    case = diagnosis.load_cases(Path(diagnosis.__file__).parent / "mistakes/tutorials/cases.py")
    report, warnings, _ = diagnosis.run(case["class_absent_from_training"], fixed=False, seed=0)
    assert (report.verdict.outcome, warnings[0].code) == ("not_learned", "class_not_trained")
