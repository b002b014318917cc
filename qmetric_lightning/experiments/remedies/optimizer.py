"""Remedies for which weights are trained, how fast and for how long."""

from collections.abc import Iterator
from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from qmetric_lightning.experiments.fitting import own_methods
from qmetric_lightning.experiments.remedies.anatomy import Anatomy, joining, site_of
from qmetric_lightning.experiments.remedies.change import (
    Change,
    Edit,
    method,
    on_optimizer,
    statement,
)
from qmetric_lightning.experiments.unlisted import find_unlisted
from qmetric_lightning.report.views.formatting import list_names

_change = partial(Change, stage="optimizer")
_HOOKS = (
    *("configure_gradient_clipping", "backward", "optimizer_step", "optimizer_zero_grad"),
    *("configure_callbacks", "lr_scheduler_step"),
)
_EVENTS = "on_fit_start", "on_train_", "on_before_", "on_after_", "on_validation_"
_LONGER = 4


def changes(anatomy: Anatomy) -> Iterator[Change]:
    yield from _left_out(anatomy)
    if anatomy.optimizers:
        yield from _settings(anatomy)
    if len(anatomy.optimizers) <= 1:
        for rate in (0.03, 0.1):
            yield _change(
                "weak_optimizer",
                action=f"train all weights with plain Adam at a learning rate of {rate}",
                edits=[plain_adam(rate)],
                size=2.7 + rate,
                slots=["rate", "decay", "schedule", "held"],
                last_resort=rate == 0.03,
            )
    yield from _loop(anatomy)


def plain_adam(rate: float) -> Edit:
    body = f"optimizer = torch.optim.Adam(self.parameters(), lr={rate})\nreturn optimizer"
    return method("configure_optimizers", "", body)


def _left_out(anatomy: Anatomy) -> Iterator[Change]:
    model = anatomy.model
    held = {p for o in anatomy.optimizers for group in o.param_groups for p in group["params"]}
    named = {site_of(model, name): p for name, p in model.named_parameters() if p.numel()}
    stages = {p: "front" for call in anatomy.front for p in call.module.parameters()}
    stages |= {p: "head" for call in anatomy.head for p in call.module.parameters()}
    frozen = [site for site, p in named.items() if not p.requires_grad and p.is_floating_point()]
    missing = [site for site, p in named.items() if p not in held] if anatomy.optimizers else []
    # An optimizer may take only what needs a gradient, so the lines ask what it holds.
    join = joining(
        "[\n    p for p in self.parameters()\n"
        '    if all(p is not q for group in optimizer.param_groups for q in group["params"])\n]'
    )
    joins = [join] if missing and len(anatomy.optimizers) == 1 else []
    yield from _unlisted(anatomy, held, [join] * (len(anatomy.optimizers) == 1))
    if frozen:
        stage = stages.get(named[frozen[0]], "optimizer")
        is_one = all(stages.get(named[site]) == stage for site in frozen)
        yield Change(
            "frozen_weights",
            stage if is_one else "optimizer",  # type: ignore[arg-type]
            "let them train",
            [statement("self.requires_grad_(True)"), *joins],
            1,
            sign=f"These weights are frozen: {list_names(frozen)}.",
            last_resort=True,
        )
    if joins and (missing := [site for site in missing if site not in frozen]):
        sign = f"The optimizer does not hold {list_names(missing)}."
        action = "give the optimizer all weights"
        yield _change("not_trained", action=action, edits=joins, size=1, slots=["held"], sign=sign)


def _unlisted(anatomy: Anatomy, held: set[nn.Parameter], joins: list[Edit]) -> Iterator[Change]:
    sites, edits = [], []
    for found in find_unlisted(anatomy.model):
        kind = "Module" if isinstance(found.values[0], nn.Module) else "Parameter"
        weights = getattr(nn, f"{kind}List")(found.values).parameters()
        if found.name.isidentifier() and any(p.requires_grad and p not in held for p in weights):
            kind += "Dict" if isinstance(found.items, dict) else "List"
            sites.append(site := f"{site_of(anatomy.model, found.owner)}.{found.name}")
            edits.append(statement(f"{site} = torch.nn.{kind}({site})"))
    for owner, module in anatomy.model.named_modules():
        for name, value in vars(module).items():
            is_weight = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
            if is_weight and value not in held and name.isidentifier():
                sites.append(site := f"{site_of(anatomy.model, owner)}.{name}")
                edits.append(statement(f"{site} = torch.nn.Parameter({site})"))
    if sites:
        sign = f"parameters() does not find the weights in {list_names(sites)}."
        action, edits = "register those weights with torch", [*edits, *joins]
        yield _change("unregistered_weights", action=action, edits=edits, size=1, sign=sign)


def _setting(name: str, value: float) -> Edit:
    return on_optimizer(f'for group in optimizer.param_groups:\n    group["{name}"] = {value!r}')


def _settings(anatomy: Anatomy) -> Iterator[Change]:
    optimizer = anatomy.optimizers[0]
    groups, kind = optimizer.param_groups, type(optimizer).__name__
    rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
    is_plain = isinstance(optimizer, torch.optim.SGD | torch.optim.LBFGS | torch.optim.Adadelta)
    low, high = (0.02, 3) if is_plain else (0.002, 0.4)
    odd = next((rate for rate in rates if not low <= rate <= high), None)
    for rank, rate in enumerate((0.3, 1.0, 0.03, 0.001) if is_plain else (0.03, 0.1, 0.01, 0.002)):
        if not all(0.5 < own / rate < 2 for own in rates) and (rank < 3 or min(rates) > rate):
            is_cure = odd is not None and low <= rate
            yield _change(
                "learning_rate",
                action=f"set the learning rate to {rate}",
                edits=[_setting("lr", rate)],
                size=1.6 + rank / 100,
                slots=["rate"],
                setting=("learning_rate", rate),
                sign=f"{kind} has a learning rate of {odd:g}." if is_cure else None,
            )
    if "weight_decay" in groups[0]:
        decay = max(group["weight_decay"] for group in groups)
        decaying = partial(_change, "weight_decay", slots=["decay"], size=1.5)
        if decay:
            sign = f"{kind} has a weight decay of {decay:g}." if decay > 0.02 else None
            edits = [_setting("weight_decay", 0.0)]
            yield decaying(action="switch weight decay off", edits=edits, sign=sign)
        if anatomy.overfits:
            more = 1.0 if isinstance(optimizer, torch.optim.AdamW) else 0.03
            sign = "The model does far better on its training rows than on others."
            edits, action = [_setting("weight_decay", more)], f"use a weight decay of {more}"
            yield Change("overfitting", "data", action, edits, 1.5, ["decay"], sign)
    for name, usual, is_odd in (
        ("maximize", False, bool),
        ("eps", 1e-8, lambda eps: isinstance(eps, float) and eps > 1e-3),
        ("momentum", 0.9, lambda momentum: momentum > 0.97),
    ):
        if name in groups[0] and is_odd(groups[0][name]):
            sign, edits = f"{kind} has {name}={groups[0][name]}.", [_setting(name, usual)]
            yield _change(
                "optimizer_setting", action=f"set {name} to {usual}", edits=edits, size=1, sign=sign
            )
    if anatomy.schedules and len(anatomy.optimizers) == 1:
        name = type(anatomy.schedules[0]["scheduler"]).__name__
        edit = on_optimizer("return optimizer")
        yield _change(
            "schedule", action=f"drop the {name}", edits=[edit], size=1.3, slots=["schedule"]
        )
    elif len(anatomy.optimizers) == 1 and anatomy.model.automatic_optimization:
        schedule = "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)"
        if max(rates) >= 0.1:
            edits, action = [on_optimizer(f"return [optimizer], [{schedule}]")], "let the rate fall"
            yield _change("learning_rate", action=action, edits=edits, size=2.9, slots=["schedule"])


def _loop(anatomy: Anatomy) -> Iterator[Change]:
    model, bench = anatomy.model, anatomy.bench
    for name in own_methods(model):
        if name.startswith(_HOOKS + _EVENTS) and hasattr(LightningModule, name):
            edit = Edit("In your class", f"# Delete the method {name}.", partial(_restore, name))
            action = f"delete your {name}"
            yield _change("meddling_hook", action=action, edits=[edit], size=1.4)
    if not model.automatic_optimization:
        lines = "optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.zero_grad())"
        action = "clear the gradients after each step"
        yield _change("stale_gradients", action=action, edits=[on_optimizer(lines)], size=1.4)
    elif clip := bench.trainer_options.get("gradient_clip_val"):
        edit = _trainer("gradient_clip_val", None)
        yield _change(
            "clipping", action=f"do not clip the gradient at {clip:g}", edits=[edit], size=1.4
        )
    elif any(isinstance(optimizer, torch.optim.SGD) for optimizer in anatomy.optimizers):
        edit = _trainer("gradient_clip_val", 1.0)
        yield _change("clipping", action="clip the gradient at 1", edits=[edit], size=2.5)
    steps = bench.max_epochs * len(bench.feed(0))
    for factor in dict.fromkeys((_LONGER, max(_LONGER, min(round(300 / steps), 100)))):
        epochs = factor * bench.max_epochs
        yield _change(
            "too_short",
            action=f"train for {epochs} epochs",
            edits=[_trainer("max_epochs", epochs)],
            size=3.1 if steps > 50 else 1.55,
            slots=["epochs"],
            setting=("max_epochs", epochs),
            sign=f"The run takes only {steps} steps." if steps <= 30 else None,
            last_resort=steps < 100 <= factor * steps,
        )


def _restore(name: str, model: LightningModule) -> None:
    stock = next(k for k in type(model).__mro__ if k.__name__ == "LightningModule")
    vars(model)[name] = partial(getattr(stock, name), model)


def _trainer(name: str, value: float | None) -> Edit:
    return Edit("Among the Trainer's arguments", f"{name}={value},", options={name: value})
