"""Remedies for what is measured, and for all that lies between the circuit and the loss."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qmetric_lightning.experiments.observed_step import same
from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall
from qmetric_lightning.experiments.remedies.change import Change, Edit, affine, around, number
from qmetric_lightning.experiments.remedies.circuit import local_readouts
from qmetric_lightning.experiments.remedies.classical_parts import layer_changes
from qmetric_lightning.layers.circuit_module import CircuitModule

TAKE_LOGITS = "cross_entropy", "binary_cross_entropy_with_logits"
_SQUASHING = "Sigmoid", "Softmax", "LogSoftmax"
_ADD_NOTHING = "View", "Squeeze", "Unsqueeze", "Select", "Slice", "Copy", "Alias", "Clone"


def changes(anatomy: Anatomy) -> Iterator[Change]:
    yield from layer_changes(anatomy, anatomy.head, "head")
    # Without targets the loss is the score, and a freer head would only cheat it.
    if anatomy.task is None or not anatomy.quantum:
        return
    for call in anatomy.quantum:
        yield from _more_readouts(anatomy, call)
        yield from _amplified(anatomy, call)
    yield from _output_scale(anatomy)
    yield from _new_heads(anatomy)
    yield from _head_on_all_calls(anatomy)


def squashing(anatomy: Anatomy, call: ModuleCall) -> str:
    """The method that gives free numbers the form which this module's outputs have."""
    values = torch.cat([call.outputs, anatomy.trained_calls.get(call.name, call).outputs]).float()
    values, comparison = values.reshape(len(values), -1), anatomy.step.comparison
    values = values[values.isfinite().all(1)]
    if anatomy.task is None or anatomy.task.kind == "regression" or not len(values):
        return ""
    is_wide, is_unit = values.shape[1] > 1, values.min() >= -1e-5 and values.max() <= 1 + 1e-5
    if is_wide and is_unit and (values.sum(1) - 1).abs().max() < 1e-3:
        return ".softmax(-1)"
    if is_wide and values.logsumexp(1).abs().max() < 1e-3:
        return ".log_softmax(-1)"
    if _maker(call.returned) == "Sigmoid":
        return ".sigmoid()"
    is_compared = same(call.returned, anatomy.step.outputs)
    if comparison in TAKE_LOGITS or (comparison == "mse_loss" and is_compared):
        return ""
    if comparison == "nll_loss" and is_wide:
        return ".softmax(-1)" if is_unit else ".log_softmax(-1)" if is_compared else ""
    if is_unit:
        return ".sigmoid()"
    return ".tanh()" if values.abs().max() <= 1 + 1e-4 else ""


def _maker(tensor: Tensor) -> str:
    """The last operation that changed the values."""
    node = tensor.grad_fn
    while node is not None and any(name in node.name() for name in _ADD_NOTHING):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().split("Backward")[0]


def _to_targets(anatomy: Anatomy, call: ModuleCall, source: str) -> str:
    """Bring numbers near 1 to the size of a regression's targets."""
    targets = anatomy.fitted_targets
    if anatomy.task is None or anatomy.task.kind != "regression" or targets is None:
        return source
    if not same(call.returned, anatomy.step.outputs):
        return source
    mean, spread = targets.double().mean(0), targets.double().std(0)
    centre = number(mean, spread)
    return f"({source}) * {number(spread)} + {centre}".replace("+ -", "- ")


def _shaped(source: str, like: Tensor) -> str:
    shape = ", ".join(map(str, (-1, *like.shape[1:])))
    return source if like.ndim == 2 else f"({source}).reshape({shape})"


def _has_rows(call: ModuleCall) -> bool:
    convention = getattr(call.module, "convention", None)
    return (
        call.given.ndim == 2
        and call.given.shape[:1] == call.returned.shape[:1]
        and not (convention and (convention.stacked or convention.sparse))
    )


def _more_readouts(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    is_one_row = call.given.ndim == 1
    if not (isinstance(call.module, CircuitModule) and (is_one_row or _has_rows(call))):
        return
    own_width = call.returned.numel() if is_one_row else call.returned[0].numel()
    later = anatomy.leaves[anatomy.leaves.index(call) + 1 :]
    squash = "" if any(each.has_weights for each in later) else squashing(anatomy, call)
    outputs = call.outputs.reshape(-1, own_width).float()
    is_blind = len(outputs) > 1 and outputs.std(0).max() < 1e-5 < call.inputs.float().std()
    sign = f"The outputs of {call.label} are the same for all inputs." if is_blind else None
    for rank, bases in enumerate(("Z", "XYZ")):
        edit, width = local_readouts(anatomy, call, bases)
        layer = f"torch.nn.Linear({width}, {own_width})"
        name, edits = anatomy.added(anatomy.own_name("readout", call), layer)
        source = _shaped(f"{name}(x){squash}", call.returned)
        if is_one_row:
            source = f"{name}(x.reshape(-1)){squash}.reshape({tuple(call.returned.shape)})"
        if not rank and own_width == width and _reads_each_z(call):
            continue
        yield Change(
            "narrow_readout",
            "readout",
            f"measure {', '.join(bases)} on each qubit of {call.label}, under a linear layer",
            [edit, *edits, around(call, "outputs", source)],
            3 + rank / 2,
            [f"out of {call.name}"],
            sign,
            layer=call.name,
        )


def _amplified(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    """Noise, depth and many outcomes all leave values too close together for the next layer."""
    later = anatomy.leaves[anatomy.leaves.index(call) + 1 :]
    spread = float(call.outputs.float().std(0).mean()) if len(call.outputs) > 1 else 0
    if 1e-5 < spread < 0.05 and any(each.has_weights for each in later):
        factor, centre = float(f"{0.3 / spread:.1g}"), call.outputs.double().mean()
        edit = around(call, "outputs", affine(torch.tensor(factor), centre))
        action = f"multiply the outputs of {call.label} by {factor:g}"
        slots = [f"out of {call.name}"]
        yield Change("faint_outputs", "readout", action, [edit], 2.5, slots, layer=call.name)


def _reads_each_z(call: ModuleCall) -> bool:
    readout = call.module.quantum_circuit().readout  # type: ignore[operator]
    return isinstance(readout, list) and all(
        len(each) == 1 and each.paulis[0].to_label().replace("I", "") == "Z" for each in readout
    )


def _output_scale(anatomy: Anatomy) -> Iterator[Change]:
    """A trainable scale and shift, at the last place where the values are free to grow."""
    assert anatomy.task is not None
    targets, is_regression = anatomy.fitted_targets, anatomy.task.kind == "regression"
    sites = [call for call in (anatomy.exit, *anatomy.leaves[::-1]) if call]
    call = sites[0] if is_regression else next((c for c in sites if _is_free(anatomy, c)), None)
    if call is None or targets is None:
        return
    has_weights = any(each.has_weights for each in anatomy.head)
    start = 1.0 if is_regression and has_weights else 2.0 if is_regression else 5.0
    width = call.returned.shape[-1] if call.returned.ndim > 1 else 1
    scale, edits = anatomy.added("output_scale", f"torch.nn.Parameter(torch.tensor({start}))")
    shift, more = anatomy.added("output_shift", f"torch.nn.Parameter(torch.zeros({width}))")
    source = _to_targets(anatomy, call, f"x * {scale} + {shift}")
    sign, action = None, "give the outputs a trainable scale and shift"
    if is_regression:
        spread, offset = targets.float().std(0), targets.float().mean(0).abs()
        is_far = spread.max() > 4 or spread.min() < 0.05 or offset.max() > 4
        action += ", in the targets' units"
        if is_far or (not has_weights and targets.abs().max() > 1.2):
            sign = f"The targets run from {targets.min():.3g} to {targets.max():.3g}."
    elif not has_weights and anatomy.step.comparison in TAKE_LOGITS:
        outputs = anatomy.predictions.outputs
        if outputs is not None and outputs.abs().max() <= 1:
            sign = "The loss takes logits, and the outputs cannot leave [-1, 1]."
    edits = [*edits, *more, around(call, "outputs", source)]
    yield Change("output_range", "head", action, edits, 2.2, ["outputs"], sign)


def _is_free(anatomy: Anatomy, call: ModuleCall) -> bool:
    is_late = call is anatomy.exit or call in anatomy.head or call is anatomy.quantum[-1]
    if not is_late or call.times > 1:
        return False
    if call is anatomy.exit or _maker(call.returned) in _SQUASHING:
        return not squashing(anatomy, call)
    is_squashed = anatomy.exit is not None and _maker(anatomy.exit.returned) in _SQUASHING
    return call.has_weights and (is_squashed or call in anatomy.head)


def _new_heads(anatomy: Anatomy) -> Iterator[Change]:
    """Passes by whatever `forward` does after the circuit, also where no module does it."""
    call, last = anatomy.quantum[-1], anatomy.exit
    if last is None or call.times > 1 or not _has_rows(call):
        return
    if last.returned.shape[:1] != call.returned.shape[:1]:
        return
    readouts: list[tuple[list[Edit], int]] = [([], call.returned[0].numel())]
    # More readouts would not fit the user's own head, which still runs: it gets zeros.
    if isinstance(call.module, CircuitModule):
        edit, width = local_readouts(anatomy, call, "XYZ")
        readouts.append(([edit], width))
    for is_wide, (edits, width) in enumerate(readouts):
        layer = f"torch.nn.Linear({width}, {last.returned[0].numel()})"
        name, making = anatomy.added("new_head", layer)
        features = "x" if last is call else 'vars(self).pop("kept_readout")'
        source = f"{name}({features}.reshape(-1, {width})){squashing(anatomy, last)}"
        edits = [*edits, *making]
        if last is not call:
            old = f"x.new_zeros(len(x), {call.returned[0].numel()})"
            old = f" or {_shaped(old, call.returned)}" if is_wide else ""
            edits.append(around(call, "outputs", f"vars(self).update(kept_readout=x){old}"))
        source = _shaped(_to_targets(anatomy, last, source), last.returned)
        what = "X, Y and Z of each qubit" if is_wide else "the outputs"
        yield Change(
            "narrow_readout" if is_wide else "weak_head",
            "readout" if is_wide else "head",
            f"predict with a new linear layer on {what} of {call.label}",
            [*edits, around(last, "outputs", source)],
            4.8 if is_wide else 2.8 if not anatomy.head else 3.4,
            ["outputs", f"out of {call.name}"],
            layer=call.name if is_wide else None,
            last_resort=bool(is_wide) or len(readouts) == 1,
        )


def _head_on_all_calls(anatomy: Anatomy) -> Iterator[Change]:
    """For a circuit that meets each row alone, in patches or in steps, which `forward` may lose."""
    call, last = anatomy.quantum[-1], anatomy.exit
    if last is None or last is call or not last.returned.ndim or not _has_rows(call):
        return
    rows, each = len(last.returned), len(call.returned)
    is_row_by_row = each == 1 < call.times == rows
    if not is_row_by_row and (each % rows or call.times * each == rows):
        return
    sizes = call.times * call.returned.numel() // rows, last.returned[0].numel()
    name, edits = anatomy.added("new_head", f"torch.nn.Linear{sizes}")
    kept = 'vars(self).pop("kept_readouts")'
    parts = kept if is_row_by_row else f"[part.reshape(len(x), -1) for part in {kept}], 1"
    source = f"{name}(torch.cat({parts})){squashing(anatomy, last)}"
    edits += [
        around(call, "outputs", 'vars(self).setdefault("kept_readouts", []).append(x) or x'),
        around(last, "outputs", _shaped(_to_targets(anatomy, last, source), last.returned)),
    ]
    action = f"predict with a new linear layer on all that {call.label} gives for a row"
    yield Change("weak_head", "head", action, edits, 2.8, ["outputs", f"out of {call.name}"])
