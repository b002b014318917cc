"""Remedies for classical layers and cut graphs, before the circuit or after it."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import nn

from qmetric_lightning.experiments.observed_step import same
from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall
from qmetric_lightning.experiments.remedies.change import Change, Edit, around, statement
from qmetric_lightning.layers.layer import flat_copy
from qmetric_lightning.report.record import Stage

_RESHAPING = nn.Flatten, nn.Unflatten, nn.Identity
_FINAL = nn.Softmax, nn.LogSoftmax, nn.Sigmoid
_WIDER = 16


def layer_changes(anatomy: Anatomy, calls: list[ModuleCall], stage: Stage) -> Iterator[Change]:
    """Usual starting weights, no activation or dropout that loses the signal, no bottleneck."""
    odd = [
        call
        for call in calls
        if call.has_weights and hasattr(call.module, "reset_parameters")
        if call.name not in anatomy.bench.default_modules
    ]
    if odd:
        sites = ", ".join(call.site for call in odd)
        edits = [statement(f"{call.site}.reset_parameters()") for call in odd]
        values = flat_copy(p for call in odd for p in call.module.parameters())
        sign = f"The weights of {sites} start between {values.min():.3g} and {values.max():.3g}."
        is_odd = not 0.02 < values.abs().max() < 2.5
        action = f"start {sites} from torch's usual weights"
        yield Change("starting_weights", stage, action, edits, 1.4, (), sign if is_odd else None)
    for call in calls:
        is_last = anatomy.exit is not None and same(call.returned, anatomy.exit.returned)
        # Without its last squashing, `forward` would no longer give probabilities.
        gives_classes = is_last and anatomy.task and anatomy.task.kind != "regression"
        if (
            call.given.shape == call.returned.shape
            and not isinstance(call.module, _RESHAPING + (_FINAL if gives_classes else ()))
            and (not call.has_weights or "Norm" in type(call.module).__name__)
            and (anatomy.task or stage == "front")
        ):
            kind, edit = type(call.module).__name__, _setting(call, "torch.nn.Identity()")
            action, seen = f"remove the {kind} {call.site}", _loss_of_signal(anatomy, call)
            yield Change("lossy_layer", stage, action, [edit], 2.4, [call.name], seen)
    yield from _widening([call for call in calls if call.has_weights], stage)


def _setting(call: ModuleCall, value: str) -> Edit:
    if call.site.endswith(")"):
        return statement(f"self.set_submodule({call.name!r}, {value})")
    return statement(f"{call.site} = {value}")


def _loss_of_signal(anatomy: Anatomy, call: ModuleCall) -> str | None:
    module, trained = call.module, anatomy.trained_calls.get(call.name, call)
    if "Dropout" in type(module).__name__:
        share = getattr(module, "p", 0)
        return f"{call.site} drops {share:.0%} of its values." if share >= 0.5 else None
    if isinstance(module, nn.Softmax | nn.LogSoftmax):
        return f"{call.site} normalizes across the batch." if module.dim == 0 else None
    if not call.has_weights and trained.inputs.is_floating_point():
        with torch.enable_grad():
            inputs = trained.inputs.clone().requires_grad_()
            outputs = module(inputs.clone())
            if not outputs.requires_grad:
                return f"{call.site} passes no gradient."
            flat = float(
                (torch.autograd.grad(outputs.sum(), inputs)[0].abs() < 0.02).float().mean()
            )
        if flat > 0.8 and "Norm" not in type(module).__name__:
            return f"{call.site} is flat at {flat:.0%} of the values that it gets."
    return None


def _widening(calls: list[ModuleCall], stage: Stage) -> Iterator[Change]:
    for narrow, after in pairwise(calls):
        first, second = narrow.module, after.module
        if not (type(first) is type(second) is nn.Linear):
            continue
        if first.out_features == second.in_features < min(first.in_features, 4):
            sizes = (first.in_features, _WIDER), (_WIDER, second.out_features)
            cast = ".double()" if first.weight.dtype == torch.float64 else ""
            edits = [
                _setting(call, f"torch.nn.Linear{size}{cast}")
                for call, size in zip((narrow, after), sizes, strict=True)
            ]
            sign = f"{narrow.site} squeezes {first.in_features} values into {first.out_features}."
            action = f"widen {narrow.site} to {_WIDER} outputs"
            yield Change("bottleneck", stage, action, edits, 2.4, [narrow.name, after.name], sign)


def bridges(anatomy: Anatomy) -> Iterator[Change]:
    """Lead the gradient round code that cuts it, such as ``detach``, ``round`` or ``no_grad``."""
    for index, call in enumerate(anatomy.leaves):
        is_quantum = call in anatomy.quantum
        stage: Stage = "front" if call in anatomy.front else "head"
        layer = call.name if is_quantum else None
        if (
            any(p.requires_grad for p in call.module.parameters())
            and not call.returned.requires_grad
        ):
            edit = around(call, "inputs", "torch.set_grad_enabled(self.training) and x")
            sign = f"{call.site} has trainable weights, and runs with gradients switched off."
            action = f"take {call.site} out of torch.no_grad()"
            yield Change("graph_cut", stage, action, [edit], 1, (), sign, layer)
        is_last = index + 1 == len(anatomy.leaves)
        after = anatomy.exit if is_last else anatomy.leaves[index + 1]
        if after is None or call.times > 1 or after.times > 1 or not call.returned.requires_grad:
            continue
        arrived = after.returned if is_last else after.given
        if arrived is call.returned or arrived.numel() != call.returned.numel():
            continue
        if call.gradient is None or not call.gradient.any():
            key, side = f"uncut_{index}", "outputs" if is_last else "inputs"
            keep = around(call, "outputs", f"vars(self).update({key}=x)")
            kept = f"vars(self).pop({key!r}).reshape(x.shape).to(x.dtype)"
            where = f"between {call.label} and {'the output' if is_last else after.label}"
            # Where the values pass unchanged only the graph was cut; else they keep their form.
            through = f"x.detach() + (lambda y: y - y.detach())({kept})"
            is_intact = same(arrived, call.returned)
            for rank, source in enumerate([kept] if is_intact else [kept, through]):
                yield Change(
                    "graph_cut",
                    stage,
                    f"{'lead the gradient round' if rank else 'remove'} what cuts the graph there, "
                    "such as detach, numpy, torch.tensor, round or sign",
                    [keep, around(after, side, source)],  # type: ignore[arg-type]
                    1 + rank / 10,
                    [key],
                    f"No gradient passes {where}." if is_last or _is_reached(after) else None,
                    layer,
                )


def _is_reached(call: ModuleCall) -> bool:
    return not call.returned.requires_grad or (
        call.gradient is not None and bool(call.gradient.any())
    )
