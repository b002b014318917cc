"""A change to a user's module. Where it can, a trial runs the very lines that the user is shown."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from textwrap import indent
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.experiments.fitting import optimizers_of
from qmetric_lightning.report.record import Stage

if TYPE_CHECKING:
    from qmetric_lightning.experiments.remedies.anatomy import ModuleCall

IN_INIT = "At the end of __init__"
_ON_OPTIMIZER = "In configure_optimizers, right after `optimizer` is made"
_NEW_OPTIMIZER = "In place of your configure_optimizers"


@dataclass(frozen=True)
class Edit:
    """Lines of code, where they go, and how a copy of the module gets them."""

    place: str
    lines: str
    apply: Callable[[LightningModule], object] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of `Workbench.fit`, for what lies outside the module."""


@dataclass(frozen=True, eq=False)
class Change:
    """One remedy.

    Args:
        code: Names the cause that it mends.
        action: What to do, as an imperative without a full stop.
        size: How much of the user's design it replaces, from 1 (a number) to 5 (a whole stage).
        slots: What it sets. Two changes that share a slot exclude each other.
        sign: What was seen in the unchanged model that points to this cause, as a sentence.
        layer: The quantum layer that it is about.
        last_resort: Whether it is among those that together rebuild the model round its circuits.
        setting: The name and value of a usual option, if that is all that it changes.
        for_validation: Whether it acts only outside training, and is not meant for training rows.
    """

    code: str
    stage: Stage
    action: str
    edits: Sequence[Edit]
    size: float
    slots: Sequence[str] = ()
    sign: str | None = None
    layer: str | None = None
    last_resort: bool = False
    setting: tuple[str, Any] | None = None
    for_validation: bool = False

    def excludes(self, other: "Change") -> bool:
        return other is self or not set(self.slots).isdisjoint(other.slots)


def source_of(changes: Iterable[Change]) -> str:
    """The lines of these changes, each group under a comment that says where it goes."""
    blocks: dict[str, list[str]] = {}
    for edit in (edit for change in changes for edit in change.edits):
        if edit.place == _NEW_OPTIMIZER:  # the lines for the old one go with it
            blocks.pop(_ON_OPTIMIZER, None)
        blocks.setdefault(edit.place, []).append(edit.lines)
    blocks.get(_ON_OPTIMIZER, []).sort(key=lambda lines: lines.startswith("return"))
    return "\n\n".join("\n".join([f"# {place}:", *lines]) for place, lines in blocks.items())


def statement(lines: str) -> Edit:
    """Lines for the end of ``__init__``."""
    return Edit(IN_INIT, lines, partial(_run, lines, "self"))


def around(call: "ModuleCall", side: Literal["inputs", "outputs"], expression: str) -> Edit:
    """Replace `x`, the input or the output of the called module, by `expression`.

    An expression that gives None only looks at `x`. The model itself stands for its `forward`.
    """

    def apply(model: LightningModule) -> None:
        module = model.get_submodule(call.name)
        change = partial(_run, f"return {expression}", "self, x", model)
        if module is model:
            steps = (change, model.forward) if side == "inputs" else (model.forward, change)
            vars(model)["forward"] = partial(_in_turn, *steps)
        elif side == "inputs":
            module.register_forward_pre_hook(partial(_hook, change))
        else:
            module.register_forward_hook(partial(_hook, change))

    site = call.site
    if call.is_bare:
        place = f"On `x`, the {side} of {call.label} as (rows, columns), in your forward"
        return Edit(place, f"x = {expression}" + " or x" * expression.endswith("=x)"), apply)
    if site == "self":
        result = f"f({expression})" if side == "inputs" else f"(lambda x: {expression})(f(x))"
        lines = f"self.forward = lambda x, f=self.forward: {result}"
    elif side == "inputs":
        lines = f"{site}.register_forward_pre_hook(lambda _, args: (lambda x: {expression})(*args))"
    else:
        lines = f"{site}.register_forward_hook(lambda _, args, x: {expression})"
    return Edit(IN_INIT, lines, apply)


def on_optimizer(lines: str) -> Edit:
    """Lines that change `optimizer`, or return something else in its place."""

    def apply(model: LightningModule) -> None:
        change = partial(_run, lines, "self, optimizer", model)
        vars(model)["configure_optimizers"] = partial(
            _configure, model.configure_optimizers, change
        )

    return Edit(_ON_OPTIMIZER, lines, apply)


def method(name: str, arguments: str, body: str) -> Edit:
    """A method in place of the module's own."""

    def apply(model: LightningModule) -> None:
        vars(model)[name] = partial(_run, body, f"self, {arguments}", model)

    header = f"def {name}({', '.join(filter(None, ['self', arguments]))}):"
    return Edit(f"In place of your {name}", f"{header}\n{indent(body, '    ')}", apply)


def number(values: Tensor, unit: Tensor | None = None) -> str:
    """Source for a number, or for one a column of `x`, with digits enough to resolve `unit`."""
    size = 1.0 if unit is None else (values / unit).nan_to_num(0, 0, 0).abs().max().item()
    digits = 3 + int(math.log10(max(size, 1)))
    values = values if unit is None else values.where(values.abs() > 1e-3 * unit.abs(), 0)
    listed = [f"{value + 0.0:.{digits}g}" for value in values.flatten().tolist()]
    return listed[0] if len(set(listed)) == 1 else f"x.new_tensor([{', '.join(listed)}])"


def affine(scale: Tensor, centre: Tensor) -> str:
    """Source for ``(x - centre) * scale``."""
    middle = number(centre, 1 / scale)
    return (
        "x" if middle == "0" else f"(x - {middle})".replace("- -", "+ ")
    ) + f" * {number(scale)}"


@cache
def _function(body: str, arguments: str) -> Callable[..., Any]:
    """The lines are our own: of the user's text they hold only identifiers and quoted names."""
    names: dict[str, Any] = {"torch": torch}
    exec(f"def function({arguments}):\n{indent(body, '    ')}", names)
    return names["function"]


# Partials of these stand in for the lines' lambdas, so that a mended model can be pickled.


def _run(body: str, arguments: str, *values: Any) -> Any:
    return _function(body, arguments)(*values)


def _hook(change: Callable[[Any], Any], module: object, args: Any, *output: Any) -> Any:
    return change((output or args)[0])


def _in_turn(first: Callable[[Any], Any], second: Callable[[Any], Any], x: Any) -> Any:
    return second(first(x))


def _configure(own: Callable[[], Any], change: Callable[[Any], Any]) -> Any:
    optimizers, schedules = optimizers_of(configured := own())
    for optimizer in optimizers:
        # The user's lines run before a scheduler is made, which has by now set the rate.
        groups = optimizer.param_groups
        shares = [g["lr"] / (g.get("initial_lr") or g["lr"] or 1) for g in groups]
        for group in groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        if (other := change(optimizer)) is not None:
            return other
        for scheduler in (setting["scheduler"] for setting in schedules):
            for part in (scheduler, *getattr(scheduler, "_schedulers", ())):
                if part.optimizer is optimizer and hasattr(part, "base_lrs"):
                    part.base_lrs = [group["lr"] for group in groups]
        for group, share in zip(groups, shares, strict=True):
            if "initial_lr" in group:
                group["initial_lr"], group["lr"] = group["lr"], share * group["lr"]
    return configured
