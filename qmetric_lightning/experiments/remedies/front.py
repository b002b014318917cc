"""Remedies for the data, the layers before a circuit, and the range of its inputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from qmetric_lightning.experiments.observed_step import same
from qmetric_lightning.experiments.remedies.anatomy import Anatomy, ModuleCall
from qmetric_lightning.experiments.remedies.change import Change, Edit, affine, around, number
from qmetric_lightning.experiments.remedies.circuit import input_gradients
from qmetric_lightning.experiments.remedies.classical_parts import bridges, layer_changes
from qmetric_lightning.experiments.workbench import observing
from qmetric_lightning.layers.edits import rescaling
from qmetric_lightning.task import batch_fields

# More columns than this share one scale, as an image's pixels do.
_OWN_SCALES = 16
_RANGES = (0, math.pi), (-math.pi / 2, math.pi / 2), (0, 1), (0, 0.3), (-math.pi, math.pi)


def changes(anatomy: Anatomy) -> Iterator[Change]:
    yield from _shuffling(anatomy)
    yield from _validation_scale(anatomy)
    yield from _model_inputs(anatomy)
    yield from layer_changes(anatomy, anatomy.front, "front")
    yield from bridges(anatomy)
    for call in anatomy.quantum:
        if call.given.numel() and call.given.is_floating_point():
            # A quantum layer that ran earlier may only stand beside this one.
            has_front = any(
                earlier.has_weights and (call.given.requires_grad or earlier not in anatomy.quantum)
                for earlier in anatomy.before(call)
            )
            yield from _new_front(anatomy, call, has_front)
            yield from (_learned_angles if has_front else _fixed_angles)(anatomy, call)


def _shuffling(anatomy: Anatomy) -> Iterator[Change]:
    loader, targets = anatomy.bench.train, anatomy.predictions.targets
    if not (isinstance(loader, DataLoader) and isinstance(loader.sampler, SequentialSampler)):
        return
    if targets is not None and loader.batch_size and len(anatomy.bench.batches["train"]) > 1:
        within = torch.stack(
            [p.float().var(correction=0) for p in targets.split(loader.batch_size)]
        )
        is_sorted = within.mean() <= 0.5 * targets.float().var()
        own = DataLoader(loader.dataset, loader.batch_size, True, collate_fn=loader.collate_fn)
        lines = f"train = torch.utils.data.DataLoader(dataset, {loader.batch_size}, shuffle=True)"
        edit = Edit("Where the training loader is made", lines, options={"train": own})
        if is_sorted:
            sign = "The batches come sorted by their targets."
            yield Change("sorted_batches", "data", "shuffle the training rows", [edit], 1, (), sign)


def _validation_scale(anatomy: Anatomy) -> Iterator[Change]:
    """For validation rows that missed the scaler of the training rows."""
    entry, bench = anatomy.entry, anatomy.bench
    if entry is None or not entry.given.is_floating_point():
        return
    path = anatomy.field_of(entry.given)
    with observing(anatomy.model):
        batches = [bench.received(anatomy.model, batch) for batch in bench.batches["val"]]
    parts = [batch_fields(batch).get(path or "") for batch in batches]
    if any(part is None or part.shape[1:] != entry.given.shape[1:] for part in parts):
        return
    width = entry.given.shape[1] if entry.given.ndim == 2 else 1
    own, other = (x.double().reshape(-1, width) for x in (entry.inputs, torch.cat(parts)))  # type: ignore[arg-type]
    ratio = own.std(0) / other.std(0)
    shift = (other.mean(0) - own.mean(0)).abs() / own.std(0)
    # A scaler moves most columns. Sets that differ in a few, or in their classes, need no other.
    if not (ratio.log().abs().nanmedian() > math.log(2) or shift.nanmedian() > 2):
        return
    ratio = ratio.nan_to_num(1, 1, 1).where(own.std(0) > 0, 1)
    source = affine(ratio, other.mean(0) - own.mean(0) / ratio)
    edit = replace(
        around(entry, "inputs", f"x if self.training else {source}"),
        place="On `x`, the validation and test inputs, or else use the training rows' scaler",
        lines=f"x = {source}",
    )
    sign = (
        f"The inputs run from {own.min():.3g} to {own.max():.3g} in training, and from "
        f"{other.min():.3g} to {other.max():.3g} in validation."
    )
    action = "give the validation inputs the mean and spread of the training inputs"
    yield Change("validation_scale", "data", action, [edit], 1, (), sign, for_validation=True)


def _standardized(inputs: Tensor) -> str:
    table = _columns(inputs)
    centre, spread = table.nanmean(0), table.nan_to_num(float(table.nanmean())).std(0)
    source = affine((1 / spread).nan_to_num(0, 0, 0), centre.nan_to_num(0, 0, 0))
    return source if inputs.isfinite().all() else f"({source}).nan_to_num(0, 0, 0)"


def _columns(inputs: Tensor) -> Tensor:
    """(rows, columns), with one column if they are many or alike."""
    table = inputs.double().reshape(-1, inputs.shape[-1] if inputs.ndim > 1 else 1)
    table = table.where(table.isfinite(), torch.nan)
    known = table.nan_to_num(float(table.nanmean()))
    least, most = known.std(0).aminmax()
    is_alike = most < 1.5 * least and known.mean(0).std(correction=0) < 0.3 * least
    is_image = inputs.ndim > 2 or (table.shape[1] > _OWN_SCALES and least < 1e-6 * most)
    return table.reshape(-1, 1) if is_alike or is_image else table


def _model_inputs(anatomy: Anatomy) -> Iterator[Change]:
    entry = anatomy.entry
    if entry is None or not entry.given.is_floating_point():
        return
    inputs, change = entry.inputs, partial(Change, stage="data", slots=["inputs"])
    if not inputs.isfinite().all():
        sign = f"{1 - inputs.isfinite().float().mean():.1%} of the inputs are NaN or infinite."
        edit = around(entry, "inputs", f"x.nan_to_num({inputs.nanmean():.4g}, 0, 0)")
        yield change("missing_inputs", action="fill them in", edits=[edit], size=1, sign=sign)
    if anatomy.quantum and same(anatomy.quantum[0].given, entry.given):
        return  # their range is the encoding's
    table = _columns(inputs).nan_to_num(float(inputs.nanmean()))
    spread, offset = table.std(0), table.mean(0).abs()
    is_odd = spread.max() > 4 or spread.max() < 0.05 or (offset > 4 * spread.max()).any()
    sign = f"The model's inputs run from {table.min():.3g} to {table.max():.3g}."
    yield change(
        "unscaled_inputs",
        action="standardize the model's inputs",
        edits=[around(entry, "inputs", _standardized(inputs))],
        size=2,
        sign=sign if is_odd else None,
    )
    for words, source in _tamed(table):
        edits, action = [around(entry, "inputs", source)], f"{words} the model's inputs"
        yield change("unscaled_inputs", action=action, edits=edits, size=2.1)


def _tamed(table: Tensor) -> Iterator[tuple[str, str]]:
    """Words and source for columns whose far values would set the scale for all others."""
    middle = table.median(0).values
    deviations = (table - middle).abs()
    usual = deviations.median(0).values
    if not (deviations.amax(0) > 15 * usual.clamp(min=1e-30)).any():
        return
    source = affine((1 / usual).nan_to_num(1, 1, 1), middle)
    yield "draw in the far values among", f"0.5 * torch.asinh({source})"
    if table.min() >= 0 and (middle > 0).all():
        floor = table.where(table > 0, torch.nan).nanquantile(0.02, dim=0)
        logs = (table + floor).log()
        source = affine((0.5 / logs.std(0)).nan_to_num(1, 1, 1), logs.mean(0))
        yield "take the logarithm of", f"(lambda x: {source})((x.relu() + {number(floor)}).log())"


def _range_change(call: ModuleCall) -> partial[Change]:
    return partial(Change, "input_range", "encoding", slots=[f"into {call.name}"], layer=call.name)


def _fixed_angles(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    table = _columns(call.inputs)
    table = table.nan_to_num(float(table.nanmean()))
    spans = 1 / rescaling(table, 0, 1)[0]
    spans = spans[spans.isfinite()]
    if not len(spans):
        return
    is_odd = spans.max() > 3 * math.pi or spans.min() < 0.3
    sign = f"The inputs of {call.label} run from {table.min():.3g} to {table.max():.3g}."
    change = _range_change(call)
    for rank, (low, high) in enumerate(_RANGES):
        scale, shift = rescaling(table, low, high)
        source = affine(scale, (-shift / scale).nan_to_num(0, 0, 0))
        yield change(
            f"scale the inputs of {call.label} to [{low:.3g}, {high:.3g}]",
            [around(call, "inputs", source)],
            1.5 + rank / 100,
            setting=("input_range", [round(low, 3), round(high, 3)]),
            sign=sign if is_odd else None,
        )
    for words, source in _tamed(table):
        edit, action = around(call, "inputs", source), f"{words} the inputs of {call.label}"
        yield change(action, [edit], 2, sign=sign if is_odd else None)
    for factor in (1, 2, 4):
        start = f"torch.nn.Parameter(torch.full(({call.given.shape[-1]},), {factor:.1f}))"
        name, edits = anatomy.added(anatomy.own_name("input_scale", call), start)
        edits.append(around(call, "inputs", f"x * {name}"))
        action = f"multiply the inputs of {call.label} by trainable factors that start at {factor}"
        yield change(action, edits, 2.6)


def _learned_angles(anatomy: Anatomy, call: ModuleCall) -> Iterator[Change]:
    both = call.inputs, anatomy.trained_calls.get(call.name, call).inputs
    first, last = (float(x.reshape(-1, x.shape[-1]).std(0).mean()) for x in both)
    change = _range_change(call)
    sign = f"The inputs of {call.label} have a standard deviation of {first:.2g}."
    if 0 < first < math.inf:
        for wanted in (0.5, 0.15):
            if not 0.5 < (factor := float(f"{wanted / first:.1g}")) < 2:
                yield change(
                    f"multiply the inputs of {call.label} by {factor:g}",
                    [around(call, "inputs", f"x * {factor:g}")],
                    2.1,
                    sign=sign if first > 2 or max(first, last) < 0.1 else None,
                )
    if call.given.ndim == 2:
        norm = f"torch.nn.BatchNorm1d({call.given.shape[1]}, affine=False)"
        name, edits = anatomy.added(anatomy.own_name("input_norm", call), norm)
        edits.append(around(call, "inputs", f"0.5 * {name}(x)"))
        yield change(f"normalize the inputs of {call.label} by batch", edits, 3.2)


def _new_front(anatomy: Anatomy, call: ModuleCall, has_front: bool) -> Iterator[Change]:
    """Passes by whatever `forward` does before the circuit, also where no module does it."""
    entry = anatomy.entry
    if entry is None or call.times > 1 or not entry.given.is_floating_point():
        return
    if call.given.ndim != 2 or len(call.given) != len(entry.given):
        return
    width, key = entry.given[0].numel(), anatomy.own_name("kept_inputs", call)
    layer = f"torch.nn.Linear({width}, {call.given.shape[1]})"
    name, edits = anatomy.added(anatomy.own_name("new_front", call), layer)
    features = f"({_standardized(entry.inputs)}).reshape(-1, {width})"
    if entry is call:
        edits.append(around(call, "inputs", f"{name}({features})"))
    else:
        edits.append(around(entry, "inputs", f"vars(self).update({key}={features}) or x"))
        edits.append(around(call, "inputs", f"{name}(vars(self).pop({key!r}))"))
    if not getattr(getattr(call.module, "convention", None), "input_gradients", True):
        edits.insert(0, input_gradients(call))
    yield Change(
        "weak_front" if has_front else "no_front",
        "front" if has_front else "encoding",
        f"feed {call.label} from a new linear layer on the standardized inputs",
        edits,
        4.5,
        ["inputs", f"into {call.name}"],
        layer=call.name,
        last_resort=True,
    )
