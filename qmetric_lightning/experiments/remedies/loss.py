"""A usual loss in place of the user's, for outputs of the form that `forward` gives."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from qmetric_lightning.experiments.observed_step import same
from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall
from qmetric_lightning.experiments.remedies.change import Change, around, method, number, statement
from qmetric_lightning.experiments.remedies.head import TAKE_LOGITS, squashing
from qmetric_lightning.experiments.remedies.optimizer import plain_adam
from qmetric_lightning.experiments.workbench import observing

_STEPS_DIFFER = "On the same batch, training_step and validation_step compare different values."


def changes(anatomy: Anatomy) -> Iterator[Change]:
    task, last, step = anatomy.task, anatomy.exit, anatomy.step
    # Scores that come from the validation step hold for any new training step.
    is_apart = anatomy.bench.methods["train"] != "training_step"
    if task is None or last is None or not (is_apart or step.outputs is not None):
        return
    # A plain loss would drop the other targets, and fits no distance or rate.
    if len(anatomy.bench.tasks) > 1 or task.outputs != "direct":
        return
    sign: str | None
    form, width = squashing(anatomy, last), last.returned[0].numel()
    if (
        form == ".sigmoid()"
        and step.comparison == TAKE_LOGITS[1]
        and same(last.returned, step.outputs)
    ):
        # Whether the user then reads the outputs from 0 or from 0.5 matters little for logits.
        sign = f"{step.comparison} takes logits, and the model ends in a sigmoid."
        edit = around(last, "outputs", "x.logit(1e-7)")
        yield Change(
            "squashed_twice", "head", "leave the sigmoid out", [edit], 1, ["outputs"], sign
        )
        return
    batch = anatomy.batch
    path = step.traced.target_field if step.traced else None
    own_targets = anatomy.fields.get(path or "", anatomy.bench.targets_of(batch))
    site, given = _predictor(anatomy, last)
    inputs, targets = (_item(batch, anatomy.field_of(t)) for t in (given, own_targets))
    if not (inputs and targets) or own_targets is None or not (is_apart or _agree(anatomy)):
        return
    is_changed = not (is_apart or same(own_targets, step.targets))
    start = f"x, y = {site}({inputs}), {targets}\nreturn torch.nn.functional."
    options = {}
    if task.kind == "regression" or (width == 1 and task.width > 2):
        if is_changed:  # `forward` gives other units than the batch holds
            return
        wanted = "y.reshape(x.shape).to(x.dtype)"
        if anatomy.predictions.has_gaps:
            wanted = f"{wanted}.where(y.reshape(x.shape).isfinite(), x.detach())"
        options[""] = f"mse_loss(x, {wanted})"
    elif task.kind == "classes" and width > 1:
        logits = "x.clamp(min=1e-9).log()" if form in (".softmax(-1)", ".sigmoid()") else "x"
        if own_targets[0].numel() > 1:
            classes = "y.argmax(1)"
        else:
            classes = (
                "y.reshape(-1).long()" if own_targets.min() >= 0 else "(y > 0).reshape(-1).long()"
            )
        options[""] = f"cross_entropy({logits}, {classes})"
        if (weights := _balancing(anatomy)) is not None:
            options["weights"] = f"cross_entropy({logits}, {classes}, {number(weights)})"
    else:
        on = "(y > 0).reshape(x.shape).to(x.dtype)"
        if own_targets.min() > 0:
            return
        is_middle = step.comparison == "mse_loss" and task.values == (0, 1) and not form
        logits = "x.logit(1e-6)" if form == ".sigmoid()" else "(4 * x - 2)" if is_middle else "x"
        options[""] = f"binary_cross_entropy_with_logits({logits}, {on})"
        if (weights := _balancing(anatomy)) is not None:
            ratio = f"pos_weight=x.new_tensor({weights[1] / weights[0]:.3g})"
            options["weights"] = f"binary_cross_entropy_with_logits({logits}, {on}, {ratio})"
    is_manual = not anatomy.model.automatic_optimization
    stepped = ", stepped by Lightning" * is_manual + " with one Adam" * (
        len(anatomy.optimizers) > 1
    )
    for weighted, loss in options.items():
        edits = [method("training_step", "batch, batch_idx=0", start + loss)]
        if is_manual:
            edits.append(statement("self.automatic_optimization = True"))
        if len(anatomy.optimizers) > 1:  # Lightning steps only one
            edits.append(plain_adam(0.03))
        if weighted:
            sign = "The classes differ in size, and the model seldom predicts the rarest."
            yield Change(
                "imbalance",
                "loss",
                f"weigh the classes in the loss{stepped}",
                edits,
                3,
                ["loss"],
                sign,
            )
        else:
            sign = _fault(anatomy, form) or (_STEPS_DIFFER if is_apart else None)
            # In manual optimization the step is also the optimizer's code.
            yield Change(
                "faulty_step" if is_manual and not sign else "faulty_loss",
                "optimizer" if is_manual and not sign else "loss",
                f"train on a plain {loss.split('(')[0]}" + stepped,
                edits,
                1.2 if sign else 3.3,
                ["loss"],
                sign,
                last_resort=True,
            )


def _predictor(anatomy: Anatomy, last: ModuleCall) -> tuple[str, torch.Tensor | None]:
    """What to call for the outputs, and with which tensor. A step may repeat `forward`'s lines."""
    entry, model = anatomy.entry, anatomy.model
    if anatomy.field_of(last.given) is not None:
        return last.site, last.given
    if entry is None:  # the step changes its inputs, so only validation can show what they are
        fit = [part for part in anatomy.fields.values() if part.shape[1:] == last.given.shape[1:]]
        is_apart = anatomy.bench.methods["train"] != "training_step"
        return last.site, fit[0] if fit and is_apart else None
    with suppress(Exception), observing(model):
        if same(model(entry.given.clone()), last.returned):
            return "self", entry.given
    return "self", None


def _item(batch: object, path: str | None) -> str | None:
    if path is None:
        return None
    source = "batch"
    for part in path.split(".") if path else ():
        if isinstance(batch, Mapping) and part in batch:
            source, batch = f"{source}[{part!r}]", batch[part]
        elif isinstance(batch, list | tuple) and part.isdigit():
            source, batch = f"{source}[{int(part)}]", batch[int(part)]
        elif part.isidentifier():
            source, batch = f"{source}.{part}", getattr(batch, part)
        else:
            return None
    return source


def _agree(anatomy: Anatomy) -> bool:
    """Whether the step reads `forward`'s outputs as we would: not, say, as ``(1 - z) / 2``."""
    assert anatomy.exit is not None
    assert anatomy.step.outputs is not None
    returned, compared = (
        t.detach().flatten().float() for t in (anatomy.exit.returned, anatomy.step.outputs)
    )
    if len(returned) != len(compared) or same(returned, compared):
        return True
    if anatomy.task and anatomy.task.kind == "regression":
        return False
    return not torch.corrcoef(torch.stack([returned, compared]))[0, 1] < 0


def _balancing(anatomy: Anatomy) -> torch.Tensor | None:
    task, found = anatomy.task, anatomy.predictions
    if task is None or task.kind != "classes" or found.outputs is None or found.targets is None:
        return None
    shares = task.encode(found.targets).mean(0)
    predicted = task.read(found.outputs, found.targets).mean(0)
    rarest = shares.argmin()
    is_ignored = 0 < shares[rarest] < shares.max() / 3 and predicted[rarest] < 0.7 * shares[rarest]
    return 1 / (len(shares) * shares) if is_ignored else None


def _fault(anatomy: Anatomy, form: str) -> str | None:
    step, last = anatomy.step, anatomy.exit
    assert last is not None
    if step.outputs is None or step.targets is None:
        return None
    if anatomy.predictions.has_gaps and math.isnan(anatomy.predictions.loss):
        return "Some targets are NaN, and so is the loss."
    shapes = tuple(step.outputs.shape), tuple(step.targets.shape)
    is_compared = same(last.returned, step.outputs)
    if step.comparison and shapes[0] != shapes[1] and step.outputs.numel() == step.targets.numel():
        return "The loss broadcasts outputs of shape {} against targets of shape {}.".format(
            *shapes
        )
    if last.returned.requires_grad and (last.gradient is None or not last.gradient.any()):
        return "The loss has no gradient by the model's outputs."
    if last.gradient is not None and step.targets.shape == last.gradient.shape:
        unused = (last.gradient.reshape(len(last.gradient), -1) == 0).all(0)
        if step.targets.ndim == 2 and unused.any():
            return f"The loss has no gradient by output {int(unused.int().argmax())}."
    if step.comparison in TAKE_LOGITS and is_compared and form in (".softmax(-1)", ".sigmoid()"):
        return f"{step.comparison} takes logits, and gets probabilities."
    if step.comparison == "nll_loss" and step.outputs.logsumexp(-1).abs().max() > 1e-2:
        return "nll_loss takes the logarithms of probabilities, and gets other numbers."
    if step.comparison.startswith("binary") and (step.targets.min() < 0 or step.targets.max() > 1):
        return f"{step.comparison} takes targets from 0 to 1, and gets others."
    return None
