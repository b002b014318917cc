"""`troubleshoot`: finds by experiment why a module does not learn, and mends a copy of it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from qmetric_lightning.callbacks import QMetric
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments import explanation
from qmetric_lightning.experiments.fitting import own_callbacks
from qmetric_lightning.experiments.plain_module import Loss, PlainModule, as_lightning
from qmetric_lightning.experiments.remedies import Anatomy, Change, propose
from qmetric_lightning.experiments.remedies.device import without_noise
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.trial_log import SEEDS, RemedyTrial
from qmetric_lightning.experiments.troubleshooting_result import Troubleshooting
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.report.findings.diagnosis import likeliest_cause
from qmetric_lightning.report.record import Finding
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.views.formatting import list_names
from qmetric_lightning.task import TargetPointer, classical_reference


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
        search = Search(bench, lambda: advance(1), max_trials)
        watcher = QMetric(targets=targets, verbose=False, html=False)
        search.record((), 0, bench.fit(bench.model, callbacks=[watcher]))
        notes: list[str] = []
        result = _investigate(search, watcher.report, _reference(bench), notes)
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
    if bench.task and not bench.has_validation:
        result.notes.append("There is no validation loader, so all scores are of training rows.")
    if isinstance(module, PlainModule):
        result.reword_for_a_plain_loop()
    return result


def _investigate(
    search: Search, report: Report, reference: float | None, notes: list[str]
) -> Troubleshooting:
    own, metric = search.run(), search.bench.metric
    assert own.model is not None
    words = partial(explanation.score_words, search)
    scores = f"As it is, your module's {metric} is {words(own.validation)}"
    scores += "." if reference is None else f", and a classical model's {words(reference)}."
    result = partial(Troubleshooting, metric, report.verdict)
    # The verdict also sees what these scores do not, such as outputs that the user misreads.
    outcome, is_near = report.verdict.outcome, _is_level(search, own, reference, 0.25)
    has_learned = outcome == "learned" or (outcome == "unknown" and is_near)
    warnings = [finding for finding in report.findings if finding.severity == "warning"]
    kept = warnings if outcome == "learned" else []
    ideally = " on an ideal device" * bool(search.bench.noiseless)
    healthy = result(f"Nothing to mend{ideally}. {scores}", kept, model=own.model)
    if has_learned and _is_level(search, own, reference):
        return healthy
    anatomy = Anatomy(search.bench, own.model)
    changes, ideal = propose(anatomy, notes), without_noise(anatomy)
    search.changes = [*changes, *filter(None, [ideal])]
    # A model that has learned is changed only for a fault that was seen. But on few rows the
    # verdict gives the benefit of the doubt, where trials can do better.
    is_sound = has_learned and (is_near or not _has_signal(search, reference))
    ranked = [c for c in _ranked(changes, report.findings) if c.sign or not is_sound]
    winners = search.mend(ranked, reference)
    if not winners and is_sound:
        return healthy
    if not winners and (is_near or has_learned):
        doubt = "" if has_learned else f" But the run was judged by more: {report.verdict.message}"
        return result(
            f"No trial is better beyond chance. {scores}{doubt}", warnings, model=own.model
        )
    cause = likeliest_cause(report)
    watched = explanation.uncontradicted(report.findings)
    noise = explanation.of_noise(search, ideal)
    if lucky := None if winners else _other_start(search, reference):
        message = f"From other starting weights, the unchanged module reaches {lucky.check:.3g}."
        finding = explanation.warning("unlucky_start", "circuit", f"{message} Try several seeds.")
        return result(f"Mended by another seed. {scores}", [finding], model=lucky.model)
    if winners:
        found = explanation.of_remedy(search, winners, ranked)
        best = max(winners, key=lambda trial: trial.merit)
        # A remedy that nothing pointed to may only make up for a cause beyond its reach.
        is_direct = any(change.sign for change in best.changes) and _is_level(
            search, best, reference
        )
        findings = found + noise if is_direct else [*noise, *watched, *found]
        findings = explanation.led_by(cause, findings)
        # A fault that stays in the data holds the classical model back too.
        is_left = findings[0].stage == "data" and findings[0] not in found
        is_mended = _is_level(search, best, reference, 0.25) and not is_left
        summary = (
            f"{'Mended' if is_mended else 'Improved'}. {scores} "
            f"The returned model's is {words(best.validation)}. A remedy's scores are means of "
            f"{len(SEEDS)} seeds{', on rows that did not choose it' * bool(search.bench.task)}."
        )
        return result(summary, findings, changes=best.changes, model=best.model)
    if search.bench.task is None and own.merit > search.untrained and not (noise or watched):
        return result(f"No trial gets much further. {scores}", model=own.model)
    findings = [*noise, *watched, explanation.of_failure(search, reference)]
    return result(f"Not mended. {scores}", explanation.led_by(cause, findings))


def _other_start(search: Search, reference: float | None) -> RemedyTrial | None:
    """A seed with which the unchanged module learns: by training, and not from the outset."""
    trial = max((search.run((), seed) for seed in SEEDS[1:]), key=lambda trial: trial.merit)
    untrained = search.bench.score(search.bench.start(trial.seed).model)
    has_trained = trial.validation > untrained + 2 * search.noise(untrained)
    is_good = reference is None or _is_level(search, trial, reference, 0.25)
    return trial if has_trained and is_good and search.is_gain([trial], [search.run()]) else None


def _reference(bench: Workbench) -> float | None:
    """A classical model's score on the validation rows."""
    try:
        known, asked = bench.table("train"), bench.table("val")
    except NotMeasurableError:
        return None
    if bench.task is None or known[0].shape[1] != asked[0].shape[1]:
        return None
    return classical_reference(bench.task, *known, asked if bench.has_validation else None).score


def _is_level(
    search: Search, trial: RemedyTrial, reference: float | None, slack: float = 0.1
) -> bool:
    """Whether it is as good as a classical model that has learned, but for `slack` of its gain."""
    if search.bench.task is None or reference is None or not _has_signal(search, reference):
        return False
    gain = reference - search.bench.task.constant
    return trial.validation > reference - max(slack * gain, search.noise(reference))


def _has_signal(search: Search, reference: float | None) -> bool:
    """Whether the classical model has learned."""
    task = search.bench.task
    if task is None or reference is None:
        return False
    return reference - task.constant > 3 * search.noise(reference)


def _ranked(changes: Sequence[Change], findings: Sequence[Finding]) -> list[Change]:
    """What was seen in the unchanged run comes first, and then the smallest change."""
    stages = [finding.stage for finding in findings if finding.severity == "warning"][:1]
    return sorted(changes, key=lambda c: (not c.sign, c.size - 2 * (c.stage in stages)))
