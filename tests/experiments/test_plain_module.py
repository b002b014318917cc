"""A plain torch module reaches the experiments, and gets lines that fit a plain loop."""

import pennylane as qml
import pytest
import torch
from torch import nn

from qmetric_lightning import ablate, accelerate, troubleshoot
from qmetric_lightning.experiments.plain_module import as_lightning, in_plain_lines
from qmetric_lightning.experiments.remedies import Anatomy, propose
from qmetric_lightning.experiments.remedies.change import source_of
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.layers.isolation import isolated_rng
from tests.experiments.user_modules import Plain

LOSS = nn.CrossEntropyLoss()


def new_model():
    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(inputs, weights):
        qml.AngleEmbedding(inputs, wires=range(2))
        qml.StronglyEntanglingLayers(weights, wires=range(2))
        return [qml.expval(qml.Z(wire)) for wire in range(2)]

    with isolated_rng(0):
        layer = qml.qnn.TorchLayer(circuit, {"weights": (2, 2, 3)})
        return accelerate(nn.Sequential(layer, nn.Linear(2, 2)))


def batches(seed, scale=1.0, count=4):
    inputs = torch.rand(count, 32, 2, generator=torch.Generator().manual_seed(seed))
    return [(scale * x, (x[:, 0] > 0.5).long()) for x in inputs]


def adam(model, lr=0.1):
    return torch.optim.Adam(model.parameters(), lr=lr)


def loop(model, optimizer, train, epochs, loss_lines="loss = LOSS(model(batch[0]), batch[1])"):
    for batch in train * epochs:
        names = {"torch": torch, "LOSS": LOSS, "model": model, "batch": batch}
        exec(loss_lines, names)
        optimizer.zero_grad()
        names["loss"].backward()
        optimizer.step()
    return model


@pytest.mark.slow
def test_a_trial_is_the_users_own_loop():
    def grouped(model):
        groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": [model[1].weight]}]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9)

    model, train = new_model(), batches(0)
    bench = Workbench(as_lightning(model, LOSS, grouped(model)), train, max_epochs=2)
    trial = bench.fit(bench.model)
    loop(model, grouped(model), train, 2)
    torch.testing.assert_close(trial(train[0][0]), model(train[0][0]))


@pytest.mark.slow
def test_the_lines_pasted_into_a_script_train_to_the_trials_outputs():
    model, train = new_model(), batches(0, scale=300, count=2)
    bench = Workbench(as_lightning(model, LOSS, adam(model)), train, train, max_epochs=1)
    tried = set()
    for change in propose(Anatomy(bench, bench.fit(bench.model)), []):
        code = in_plain_lines(source_of([change]))
        blocks = {block.split(":")[0]: block for block in code.split("\n\n")}
        start, after, other, loss = (
            blocks.pop(f"# {place}", "")
            for place in (
                "Right after `model` is made, before its optimizer",
                "Right after `optimizer` is made",
                "In place of your optimizer",
                "In place of your loss, for each `batch`",
            )
        )
        assert "self" not in code
        if blocks or change.stage == "circuit":  # edits of the QNode and of the loop
            continue
        names, trial = {"torch": torch, "model": new_model(), "max_epochs": 1}, bench.start().model
        with isolated_rng(1):
            exec(start, names)
        names["optimizer"] = adam(names["model"])
        exec(f"{other}\n{after}", names)
        with isolated_rng(1):
            for edit in change.edits:
                edit.apply(trial)
        pasted = loop(names["model"], names["optimizer"], train, 1, *filter(None, [loss]))
        expected = bench.fit(trial)(train[0][0])
        torch.testing.assert_close(pasted(train[0][0]), expected, atol=1e-3, rtol=0, msg=code)
        tried.add(change.code)
    assert {"input_range", "weak_head", "faulty_loss", "weak_optimizer"} <= tried


@pytest.mark.slow
def test_troubleshoot_mends_a_plain_module_in_its_own_terms():
    model, (train, val) = new_model(), (batches(seed, scale=300) for seed in (0, 1))
    result = troubleshoot(
        model, train, val, max_epochs=5, loss=LOSS, optimizer=adam(model), progress=False
    )
    inputs, classes = val[0]
    assert (result.model(inputs).argmax(1) == classes).float().mean() > 0.85
    assert "model" in result.code
    assert "self" not in str(result)
    assert " in layer 0 (" in result.lead()[1]
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.slow
def test_ablate_trains_the_stand_ins_of_a_plain_module():
    model = new_model()
    options = {"loss": LOSS, "optimizer": adam(model), "rate_factors": [1]}
    result = ablate(model, batches(0, 3), batches(1, 3), max_epochs=5, seeds=2, **options)
    assert not result.skipped
    assert min(result.scores["classical"]) > 0.85


def test_what_cannot_be_repeated_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="pass its loss and its optimizer"):
        troubleshoot(model, batches(0))
    with pytest.raises(TypeError, match="leave both out"):
        as_lightning(Plain(), LOSS, None)
    with pytest.raises(ValueError, match="not this model's"):
        as_lightning(model, LOSS, adam(nn.Linear(2, 2)))
    torch.optim.lr_scheduler.StepLR(scheduled := adam(model), 1)
    with pytest.raises(ValueError, match="scheduler"):
        as_lightning(model, LOSS, scheduled)
    with pytest.raises(TypeError, match="TensorDataset"):
        troubleshoot(model, batches(0)[0], loss=LOSS, optimizer=adam(model), progress=False)
    loop(model, optimizer := adam(model), batches(0), 1).zero_grad()
    with pytest.raises(ValueError, match="start untrained"):
        as_lightning(model, LOSS, optimizer)
