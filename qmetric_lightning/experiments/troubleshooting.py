"""`troubleshoot`: finds by experiment why a module does not learn, and mends a copy of it."""

from collections.abc import Iterable
from typing import Any

import torch

from qmetric_lightning.callbacks import QMetric
from qmetric_lightning.experiments.fitting import own_callbacks
from qmetric_lightning.experiments.investigation import investigate
from qmetric_lightning.experiments.plain_module import Loss, PlainModule, as_lightning
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.troubleshooting_result import Troubleshooting
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.report.views.formatting import list_names
from qmetric_lightning.task import TargetPointer

_READINGS = {
    "distance": "each pair's distance, cut half way between its two classes",
    "embedding": "the vote of each row's nearest neighbours in the embedding",
    "rank": "the best rising line from the outputs to the targets",
    "log_rate": "the exponential of the outputs",
}


def troubleshoot(
    module: torch.nn.Module,
    train: Any = None,
    val: Iterable[Any] | None = None,
    *,
    max_epochs: int = 30,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    targets: TargetPointer = None,
    max_trials: int = 80,
    progress: bool = True,
    **trainer_options: Any,
) -> Troubleshooting:
    """Train copies of `module`, unchanged and with remedies, and give the smallest that works.

    The copies use your loss and your optimizer, and run their circuits on the simulator. The
    module, the data and the global random generators stay as they are.

    Args:
        module: An untrained LightningModule, or a plain torch module.
        train: The training loader, or a DataModule. By default the module's own loaders.
        val: The validation loader. Without one, the scores are of training rows.
        max_epochs: As in your own run.
        loss: For a plain module: a function of its outputs and the targets.
        optimizer: For a plain module: its optimizer, which has not stepped.
        targets: Where a batch holds its targets: a key, an index, or a function of the batch. By
            default they are looked for.
        max_trials: The search ends after about so many trainings. Confirming takes a few more.
        progress: Whether to show a progress bar.
        **trainer_options: Those of your Trainer's arguments that change the training, such as
            ``gradient_clip_val`` or ``accumulate_grad_batches``.
    """
    require_count(max_trials, "max_trials", 1)
    module = as_lightning(module, loss, optimizer)
    with progress_bar("Troubleshooting", max_trials, progress) as advance:
        bench = Workbench(
            module,
            train,
            val,
            max_epochs=max_epochs,
            targets=targets,
            noisy=True,
            **trainer_options,
        )
        watcher = QMetric(targets=targets, verbose=False, html=False)
        bench.aim_at_weakest(trained := bench.fit(bench.model, callbacks=[watcher]))
        search = Search(bench, lambda: advance(1), max_trials)
        search.record((), 0, trained)
        notes: list[str] = []
        result = investigate(search, watcher.report, notes)
    result.trials = search.trials
    for trial in result.trials:
        trial.model = None
    own = bench.start().layers
    stock = [why for name, why in bench.unsimulated.items() if name in own]
    result.notes = notes + [f"{why} So its circuit was not varied." for why in stock]
    result.notes += [
        f"The trials leave out the device's noise: {w}" for w in bench.noiseless.values()
    ]
    if left_out := [type(c).__name__ for c in own_callbacks(bench.model)[1]]:
        result.notes.append(f"The trials leave out your module's {list_names(left_out)}.")
    if getattr(module, "global_step", 0):
        result.notes.append(
            "This module has been trained, so the trials went on from its trained weights, and say "
            "little about your run. Pass a new one."
        )
    if bench.task and bench.task.outputs in _READINGS:
        result.notes.append(f"What is scored is {_READINGS[bench.task.outputs]}.")
    if bench.task and not bench.has_validation:
        result.notes.append("No validation rows can be scored, so all scores are of training rows.")
    if isinstance(module, PlainModule):
        result.reword_for_a_plain_loop()
    return result
