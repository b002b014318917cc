import copy
import pickle
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as criterion

from qmetric_lightning import load_report, watch
from tests.callbacks import runs
from tests.callbacks.runs import Classifier, data, events, loaders, points, reference_metrics

QUIET = {"log_dir": False, "verbose": False, "html": False, "trials": False}

pytestmark = pytest.mark.slow


def seeded(make=Classifier, **options):
    torch.manual_seed(0)
    return make(**options)


def norm_of(model):
    return model.quantum.weight.grad.norm().item()


def mean(values):
    return sum(values) / len(values)


def plain_fit(model, run, optimizer, train, val, epochs):
    for _ in range(epochs):
        model.train()
        for inputs, targets in train:
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            loss.backward()
            optimizer.step()
            run.step(loss, targets=targets)
        model.eval()
        hits = []
        with torch.no_grad():
            for inputs, targets in val:
                logits = model(inputs)
                run.validate(criterion(logits, targets), targets=targets)
                hits += ((logits > 0) == targets).tolist()
        run.epoch(val_acc=mean(hits))


def test_it_records_and_writes_what_the_callback_does():
    callback = runs.quiet(html=True, trials=False)
    logger = TensorBoardLogger("lightning", name="", version="")
    runs.trainer(callback, logger=logger, max_epochs=3).fit(seeded(), *loaders())
    model = seeded()
    optimizer = model.configure_optimizers()
    with watch(model, optimizer, "plain", verbose=False, trials=False) as run:
        plain_fit(model, run, optimizer, *loaders(), epochs=3)

    ours, theirs = load_report("plain"), callback.report
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-4)
    assert (ours.epochs, ours.skipped) == (theirs.epochs, theirs.skipped)
    for key, curve in theirs.history.items():
        assert ours.history[key] == pytest.approx(curve, rel=1e-5), key
    assert (ours.verdict, ours.findings) == (theirs.verdict, theirs.findings)
    assert (ours.run.steps, ours.run.epochs, ours.run.status) == (12, 3, "finished")
    assert Path("plain/qmetric.html").is_file()
    own, other = events("plain"), events("lightning")
    for kind in ("scalars", "images", "tensors"):
        tags = [{tag for tag in each.Tags()[kind] if "qmetric/" in tag} for each in (own, other)]
        assert tags[0] == tags[1] != set()
    for tag in set(other.Tags()["scalars"]) - {"epoch"}:
        assert points(own, tag) == pytest.approx(points(other, tag), rel=1e-4), tag


@settings(max_examples=12)
@given(
    place=st.integers(0, 3),
    window=st.integers(1, 2),
    scaled=st.sampled_from([None, "plain", "fused"]),
    several=st.booleans(),
    is_training_mode=st.booleans(),
    peeks=st.booleans(),
)
def test_any_order_of_a_step_gives_the_true_gradient_and_the_same_run(
    place, window, scaled, several, is_training_mode, peeks
):
    def train(context):
        model = seeded(before=nn.Dropout(0.1)).train(is_training_mode)
        parts = [model.head, model.quantum] if several else [model]
        optimizers = [
            torch.optim.Adam(p.parameters(), 0.05, fused=scaled == "fused") for p in parts
        ]
        scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=1, enabled=bool(scaled))
        norms, losses = [], []
        with context(model, optimizers) as run:
            for at, (inputs, targets) in enumerate(runs.loader(shuffle=True), 1):
                loss = criterion(model(inputs), targets)
                losses.append(loss.item())
                for stage in range(4):
                    if stage == place:
                        run.step(loss, targets=targets)
                    if stage == 0:
                        scaler.scale(loss).backward()
                    elif stage == 1 and at % window == 0:
                        for optimizer in optimizers:
                            scaler.unscale_(optimizer)
                        norms.append(norm_of(model))
                        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                        for optimizer in optimizers:
                            scaler.step(optimizer)
                        scaler.update()
                    elif stage == 2 and at % window == 0:
                        model.zero_grad()
                    if peeks:
                        with torch.no_grad():
                            model(torch.full((3, 2), 9.0))
            run.epoch()
        return run, norms, losses, [*model.parameters(), torch.rand(1)]

    run, norms, losses, watched = train(lambda *parts: watch(*parts, **QUIET))
    *_, stock = train(lambda *_: nullcontext(Mock()))
    assert all(map(torch.equal, watched, stock))
    assert run.report.history["qgn"] == pytest.approx([mean(norms)], rel=1e-5)
    assert run.report.history["train_loss"] == pytest.approx([mean(losses)])
    assert run.report.run.steps == 4 // window
    assert run.report.layers["quantum"].evidence[-1].input_range[1] < 2


@pytest.mark.parametrize("inside", [True, False])
def test_lbfgs_gives_each_steps_first_gradient_and_the_stock_run(inside):
    def train(context):
        model, (inputs, targets) = seeded(), data()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.3, 3, line_search_fn="strong_wolfe")
        seen, firsts = [], []

        def closure():
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            loss.backward()
            seen.append((norm_of(model), loss.item()))
            if inside:
                run.step(loss, targets=targets)
            return loss

        with context(model, optimizer) as run:
            for _ in range(3):
                loss = optimizer.step(closure) if inside else optimizer.step(closure=closure)
                if not inside:
                    run.step(loss, targets=targets)
                assert len(seen) > 1
                firsts.append(seen[0])
                seen.clear()
        return run, firsts, list(model.parameters())

    run, firsts, watched = train(lambda *parts: watch(*parts, **QUIET))
    assert all(map(torch.equal, watched, train(lambda *_: nullcontext(Mock()))[2]))
    norms, losses = zip(*firsts, strict=True)
    assert run.report.history["qgn"] == pytest.approx(norms, rel=1e-5)
    assert run.report.history["train_loss"] == pytest.approx(losses)
    assert (run.report.run.steps, run.report.run.epochs) == (3, 3)


def test_an_overflow_is_counted_and_left_out():
    model, norms = seeded(), []
    optimizer, scaler = model.configure_optimizers(), torch.amp.GradScaler("cpu")
    with watch(model, optimizer, **QUIET) as run:
        for at, (inputs, targets) in enumerate(runs.loader()):
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            scaler.scale(loss * (1e38 if at == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            run.step(loss)
            norms += [norm_of(model)] * (at != 1)
    assert run.report.metrics["qgn"] == pytest.approx(mean(norms), rel=1e-5)
    assert run.report.layers["quantum"].overflow_steps == 1


@pytest.mark.parametrize("told", ["validate", "step", "epoch"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_validation_is_told_from_training_and_from_a_plot(told, mode):
    if (told, mode) == ("step", torch.enable_grad):
        return  # that is a training batch in evaluation mode
    model, (inputs, targets), (held_out, answers) = seeded(), data(), data(12, seed=1)
    optimizer = model.configure_optimizers()
    with watch(model, optimizer, **QUIET) as run:
        for _ in range(2):
            optimizer.zero_grad()
            loss = criterion(model.train()(inputs), targets)
            loss.backward()
            optimizer.step()
            run.step(loss, targets=targets)
            with mode():
                logits = torch.cat([model.eval().forward(part) for part in held_out.split(5)])
                val_loss = criterion(logits, answers)
            if told != "epoch":
                getattr(run, told)(val_loss, targets=answers)
            run.epoch(**{"val_loss": val_loss} if told == "epoch" else {})
        with mode():
            model(5 * torch.rand(50, 2))
    expected = reference_metrics(model.quantum, held_out)
    assert runs.only(run.report.metrics, expected) == pytest.approx(expected, rel=1e-3)
    assert run.report.history["val_loss"][1:] == pytest.approx([val_loss.item()])


def test_parts_that_no_module_holds_and_gradients_set_by_hand():
    model, norms = seeded(), []
    quantum, head = model.quantum, model.head
    optimizer = model.configure_optimizers()
    with watch([quantum, head], optimizer, steps_per_epoch=2, **QUIET) as run:
        for inputs, targets in runs.loader():
            loss = criterion(head(quantum(inputs))[:, 0], targets)
            (quantum.weight.grad,) = torch.autograd.grad(loss, quantum.weight)
            norms.append(norm_of(model))
            optimizer.step()
            run.step(loss.item(), targets=targets.numpy())
    assert run.report.history["qgn"] == pytest.approx([mean(norms[:2]), mean(norms[2:])])
    assert "eee" in run.report.metrics


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "interrupted"), (ZeroDivisionError, "failed")]
)
def test_a_broken_run_keeps_its_report_and_lets_go_of_the_model(error, status):
    model = seeded()
    optimizer = model.configure_optimizers()

    def fail(gradient):
        raise error

    def train():
        with watch(model, optimizer, verbose=False, html=False) as run:
            plain_fit(model, run, optimizer, *loaders(), epochs=2)
            for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert "_Tap" not in repr(twin.forward)
            loss = model.train()(data()[0]).sum()
            loss.register_hook(fail)
            loss.backward()

    with pytest.raises(error):
        train()
    report = load_report("qmetric_logs/version_0")
    assert (report.run.status, len(report.history["qgn"])) == (status, 2)
    assert not any("forward" in vars(each) for each in model.modules())
    assert not optimizer._optimizer_step_pre_hooks
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())


def test_a_wrong_argument_fails_before_anything_is_written():
    model = seeded()
    optimizer = model.configure_optimizers()
    for arguments, options, message in [
        ((model, None), {}, "optimizer must be a torch Optimizer"),
        ((model, optimizer), {"layers": ["qnn"]}, "qnn"),
        ((model, optimizer), {"tail": 2}, "tail must be"),
        ((model, optimizer), {"moniter": "a"}, "moniter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message), watch(*arguments, **options):
            pass
    assert not list(Path().iterdir())


def test_a_loop_without_a_score_is_told_how_to_give_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with watch(model, optimizer, verbose=False, html=False) as run:
        loss = model(torch.ones(4, 1)).square().mean()
        loss.backward()
        optimizer.step()
        run.step(loss)
        run.epoch(val_loss=0.5)
    assert "run.epoch(val_acc=...)" in run.report.skipped["tei"]
