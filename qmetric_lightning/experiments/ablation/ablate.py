"""`ablate`: the user's module against variants of itself, over seeds."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch

from qmetric_lightning.experiments.ablation.seed_trials import (
    RATE_FACTORS,
    require_ablatable,
    score_seed,
)
from qmetric_lightning.experiments.jobs import finished_jobs
from qmetric_lightning.experiments.plain_module import Loss, as_lightning
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.report.comparison.ablation_record import SeedScores
from qmetric_lightning.report.comparison.ablation_result import (
    DEFAULT_MARGIN,
    Ablation,
    checked_margin,
)
from qmetric_lightning.task import TargetPointer


def ablate(
    module: torch.nn.Module,
    train: Any = None,
    val: Iterable[Any] | None = None,
    *,
    max_epochs: int,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    seeds: int = 10,
    margin: float = DEFAULT_MARGIN,
    rate_factors: Sequence[float] = RATE_FACTORS,
    targets: TargetPointer = None,
    n_jobs: int | None = None,
    **trainer_options: Any,
) -> Ablation:
    """Find out whether a model's quantum part matters, by training copies that lack it.

    The copies run on the simulator. `module` is not changed, and no job goes to a device.

    Args:
        module: An untrained LightningModule or plain torch module, with one or more quantum layers.
        train: A loader, or a DataModule. By default the module's own loaders.
        val: The loader whose rows are scored; at most the first 4,096.
        max_epochs: The length of each training.
        seeds: How many times to train everything, from other weights and in another order.
        margin: The largest change of the score that still counts as "same".
        rate_factors: Every model is tried at these multiples of the module's learning rates.
        loss: For a plain module: a function of its outputs and the targets.
        optimizer: For a plain module: its optimizer, which has not stepped.
        targets: Where a batch holds its targets: a key, an index or a function.
        n_jobs: Seeds at once, as in joblib: -1 for all cores. The result does not depend on it.
        **trainer_options: Further arguments of `Trainer`, such as ``gradient_clip_val``.
    """
    require_count(seeds, "seeds", 2)
    checked_margin(margin)
    factors = list(rate_factors) if isinstance(rate_factors, Iterable) else []
    if not factors or not all(isinstance(f, Real) and 0 < f < math.inf for f in factors):
        raise ValueError(
            f"rate_factors must be positive numbers, such as {RATE_FACTORS}, not {rate_factors!r}."
        )
    module = as_lightning(module, loss, optimizer)
    bench = Workbench(
        module, train, val, max_epochs=max_epochs, targets=targets, noisy=False, **trainer_options
    )
    require_ablatable(bench)
    finished = []
    with progress_bar("Ablating", seeds) as advance:
        for scores in finished_jobs(partial(_job, bench, factors), range(seeds), n_jobs):
            finished.append(scores)
            advance(1)
    return Ablation(finished, margin)


def _job(bench: Workbench, rate_factors: Sequence[float], seed: int) -> SeedScores:
    # All seeds have the same rows, so the baselines would be the same too.
    return score_seed(bench, seed, rate_factors, with_baselines=seed == 0)
