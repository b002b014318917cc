"""One seed of an ablation: the original and each variant, at each learning rate."""

import math
import zlib
from collections.abc import Sequence
from copy import copy
from itertools import islice

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments.ablation.variants import (
    VARIANTS,
    Traffic,
    circuits_of,
    traffic_of,
    trainable_weights,
)
from qmetric_lightning.experiments.predictions import Predictions
from qmetric_lightning.experiments.remedies.change import on_optimizer
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.layers.edits import entangling_gates
from qmetric_lightning.layers.isolation import isolated_copy, isolated_rng
from qmetric_lightning.recording.batches import batch_size
from qmetric_lightning.report.comparison.ablation_record import ORIGINAL, ModelScore, SeedScores
from qmetric_lightning.task import Task, batch_fields
from qmetric_lightning.task.scoring import as_table

RATE_FACTORS = (0.3, 1.0, 3.0, 10.0)

# A kernel model's time grows with the cube of its rows.
_BASELINE_ROWS = 2048
_FEWEST_ROWS = 10
# OneCycleLR keeps its rates in the groups, under the last two names.
_SCALE_RATES = """for group in optimizer.param_groups:
    for key in group.keys() & {{"lr", "max_lr", "min_lr"}}:
        group[key] = group[key] * {factor!r}"""


def require_ablatable(bench: Workbench) -> Task:
    """The bench's task, or a ValueError that says why there can be no ablation."""
    if not circuits_of(bench.model):
        reasons = " ".join(bench.unsimulated.values())
        raise ValueError(
            f"The module has no quantum layer that can be simulated. {reasons}".strip()
        )
    if not bench.has_validation:
        raise ValueError("An ablation scores rows that were not trained on. Pass a val loader.")
    if bench.task is None or (targets := bench.predict(bench.model).targets) is None:
        raise ValueError(
            "An ablation needs a training_step that compares predictions with targets, and none "
            "were found. If the batches have targets, say where with targets=."
        )
    if len(targets) < _FEWEST_ROWS or (targets == targets[0]).all():
        raise ValueError(
            f"An ablation needs {_FEWEST_ROWS} validation rows or more, with targets that differ. "
            f"There are {len(targets)} rows, with {len(targets.unique(dim=0))} distinct targets."
        )
    return bench.task


def score_seed(
    bench: Workbench, seed: int, rate_factors: Sequence[float], with_baselines: bool
) -> SeedScores:
    """Train everything from this seed's starting weights, on its batches."""
    task, start = require_ablatable(bench), bench.start(seed).model
    scores = SeedScores(
        seed=seed,
        metric=task.metric,
        constant=task.constant_on(bench.predict(start).compared()[1]),
        epochs=bench.max_epochs,
        rate_factors=list(rate_factors),
        split=_checksum(bench.batches["val"][0]),
        models={ORIGINAL: _tuned(bench, start, seed, rate_factors)},
        notes=[f"Layer {name!r} stays as it is. {why}" for name, why in bench.unsimulated.items()],
    )
    if not (traffic := traffic_of(bench, isolated_copy(start))):
        raise ValueError("The module's training_step calls none of its simulated quantum layers.")
    layers = [circuits_of(start)[name] for name in traffic]
    if not any(entangling_gates(layer.quantum_circuit()) for layer in layers):
        scores.unchanged["no_entanglement"] = "The circuit has no entangling gates."
    if not any(map(trainable_weights, layers)):
        scores.unchanged["frozen_circuit"] = "The circuit has no trainable weights."
    for name in VARIANTS:
        if name in scores.unchanged:
            scores.models[name] = scores.models[ORIGINAL]
            continue
        try:
            scores.models[name], caveats = _variant(bench, start, name, traffic, seed, rate_factors)
            scores.notes += caveats
        except NotMeasurableError as error:
            scores.skipped[name] = str(error)
        except Exception as error:  # the user's code may rely on what the variant lacks
            scores.skipped[name] = f"The module failed with it: {type(error).__name__}: {error}"
    if with_baselines:
        try:
            _add_baselines(bench, task, scores)
        except (NotMeasurableError, ValueError) as error:
            scores.notes.append(f"There are no scikit-learn baselines. {error}")
    return scores


def _checksum(batch: object) -> int:
    return zlib.crc32(b"".join(as_table(t).numpy().tobytes() for t in batch_fields(batch).values()))


def _variant(
    bench: Workbench,
    start: LightningModule,
    name: str,
    traffic: dict[str, Traffic],
    seed: int,
    factors: Sequence[float],
) -> tuple[ModelScore, list[str]]:
    layers, caveats = circuits_of(model := isolated_copy(start)), []
    before = {weight for layer in layers.values() for weight in layer.parameters()}
    # Another stream than that of the starting weights, which the new ones would else repeat.
    with isolated_rng(2**31 + seed):
        for key, passing in traffic.items():
            prefix = f"Layer {key!r}: " if len(traffic) > 1 else ""
            caveats += [prefix + text for text in VARIANTS[name](layers[key], passing, seed)]
    after = {weight for layer in layers.values() for weight in layer.parameters()}
    if added := [k for k, p in model.named_parameters() if p.requires_grad and p in after - before]:
        trained = bench.fit(model, seed, max_epochs=1)
        if all(trained.get_parameter(key).equal(model.get_parameter(key)) for key in added):
            raise NotMeasurableError(
                "Training leaves its weights as they are. Give the optimizer self.parameters()."
            )
    score = _tuned(bench, model, seed, factors)
    # The module that calls a bare QNode still holds the circuit's weights.
    score.parameters = sum(
        p.numel() for p in {*model.parameters()} - (before - after) if p.requires_grad
    )
    return score, caveats


def _tuned(
    bench: Workbench, model: LightningModule, seed: int, factors: Sequence[float]
) -> ModelScore:
    """Each half of the rows is scored at the rate that is best on the other half."""
    task, size = bench.task, trainable_weights(model)
    # A tie goes to the rate that is nearest to the user's own.
    factors = sorted(factors, key=lambda factor: abs(math.log(factor)))
    trials = [_trial(bench, model, seed, f) for f in factors] if size else [bench.predict(model)]
    assert task is not None
    _, targets = trials[0].compared()
    rows = torch.stack([_floored(trial.row_scores(task)) for trial in trials])
    # Every other row in the targets' order, so that both halves hold every class.
    order = task.encode(targets).argmax(1) if task.width > 1 else targets[:, 0]
    is_odd = order.argsort(stable=True).argsort() % 2 == 1
    for_odd, for_even = (
        int(rows[:, half].sum(1).round(decimals=9).argmax()) for half in (~is_odd, is_odd)
    )
    return ModelScore(
        rows=_floored(torch.where(is_odd, rows[for_odd], rows[for_even])).tolist(),
        parameters=size,
        rate_factors=[factors[for_odd], factors[for_even]] if size else [],
    )


def _trial(bench: Workbench, model: LightningModule, seed: int, factor: float) -> Predictions:
    if factor == 1:
        return bench.predict(bench.fit(model, seed))
    on_optimizer(_SCALE_RATES.format(factor=float(factor))).apply(scaled := isolated_copy(model))  # type: ignore[misc]
    try:
        return bench.predict(bench.fit(scaled, seed))
    except (RuntimeError, ValueError):  # a rate that the user never chose made the loss refuse NaN
        outputs, targets = bench.predict(model).compared()
        return Predictions(outputs * math.nan, targets, math.nan)


def _floored(rows: Tensor) -> Tensor:
    """R² stops at -1, so that one run that diverged does not outweigh all others."""
    return rows if rows.mean() >= -1 else torch.full_like(rows, -1.0)


def _add_baselines(bench: Workbench, task: Task, scores: SeedScores) -> None:
    # Importing scikit-learn is slow, and changes the environment.
    from qmetric_lightning.experiments.ablation.baselines import baseline_readings

    bench, count = copy(bench), math.ceil(_BASELINE_ROWS / batch_size(bench.batches["train"][0]))
    bench.batches = bench.batches | {"train": list(islice(bench.feed(0), count))}
    (inputs, known), (asked, targets) = bench.table("train"), bench.table("val")
    scores.training_rows = len(known)
    for name, reading in baseline_readings(task, inputs, known, asked):
        scores.models[name] = ModelScore(rows=_floored(task.row_scores(reading, targets)).tolist())
