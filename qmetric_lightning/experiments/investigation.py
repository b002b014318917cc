"""From the unchanged run to a result: which trials to run, and what may then be claimed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.experiments import explanation
from qmetric_lightning.experiments.remedies import Anatomy, Change, propose
from qmetric_lightning.experiments.remedies.device import without_noise
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.trial_log import SEEDS, RemedyTrial
from qmetric_lightning.experiments.troubleshooting_result import Troubleshooting
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.report.findings.diagnosis import likeliest_cause
from qmetric_lightning.report.findings.verdict import open_gap
from qmetric_lightning.report.outcome import Scores
from qmetric_lightning.report.record import Finding
from qmetric_lightning.report.report import Report
from qmetric_lightning.task import classical_reference


def investigate(search: Search, report: Report, notes: list[str]) -> Troubleshooting:
    """`search` holds the unchanged run, of which `report` is `QMetric`'s. `notes` is added to."""
    bench, own, reference = search.bench, search.run(), _reference(search.bench)
    assert own.model is not None
    words = partial(explanation.score_words, search)
    hardest = f" on the hardest of its {len(bench.tasks)} targets" * (len(bench.tasks) > 1)
    scores = f"As it is, your module's {bench.metric}{hardest} is {words(own.validation)}"
    scores += "." if reference is None else f", and a classical model's {words(reference)}."
    result = partial(Troubleshooting, bench.metric, report.verdict)
    # The verdict also sees what these scores do not, such as outputs that the user misreads.
    outcome, is_near = report.verdict.outcome, _is_level(search, own, reference, 0.25)
    has_learned = outcome == "learned" or (outcome == "unknown" and is_near)
    warnings = [finding for finding in report.findings if finding.severity == "warning"]
    judged = report.run.scores if report.run else None
    cause, watched = likeliest_cause(report), explanation.uncontradicted(report.findings)
    hidden = explanation.hidden_from_scores(report.findings)
    if outcome == "learned":
        ideally = " on an ideal device" * bool(bench.noiseless)
        summary = f"Nothing to mend{ideally}. {scores} {open_gap(judged) if judged else ''}"
        unchanged = result(summary.strip(), warnings, model=own.model)
    else:
        summary = f"Not changed, and not judged. {scores} {report.verdict.message}"
        unchanged = result(summary, model=own.model)
    if has_learned and _is_level(search, own, reference):
        return unchanged
    if bench.task is None and hidden:
        return result("Not mended. The loss misses its goal, so it can judge no remedy.", hidden)
    if (scale := _loss_scale(search, judged)) and report.verdict.has_failed:
        search.shortfall = scale.ceiling - own.validation
    anatomy = Anatomy(search.bench, own.model)
    changes, ideal = propose(anatomy, notes), without_noise(anatomy)
    search.changes = [*changes, *filter(None, [ideal])]
    # A model that has learned is changed only for a fault that was seen. But on few rows the
    # verdict gives the benefit of the doubt, where trials can do better.
    is_sound = has_learned and (is_near or not _has_signal(search, reference))
    # Where nothing tells a success from a failure, a lower loss is no proof of a fault.
    if outcome == "unknown" and bench.task is None and math.isfinite(own.merit):
        if len(anatomy.optimizers) > 1:  # nor even a gain, if the losses compete
            return unchanged
        is_sound = True
    ranked = [c for c in _ranked(changes, report.findings) if c.sign or not is_sound]
    winners = search.mend(ranked, reference)
    if winners and cause and cause.stage == "loss" and _has_signal(search, reference):
        # Under a loss that misleads, a change elsewhere gains a little just by hindering it.
        best = max(winners, key=lambda trial: trial.merit)
        is_apt = any(change.stage == "loss" or change.sign for change in best.changes)
        winners = winners if is_apt or _is_level(search, best, reference, 0.5) else None
    if not winners and is_sound:
        return unchanged
    if not winners and (is_near or has_learned):
        doubt = "" if has_learned else f" But the run was judged by more: {report.verdict.message}"
        return result(
            f"No trial is better beyond chance. {scores}{doubt}", warnings, model=own.model
        )
    noise = explanation.of_noise(search, ideal)

    def success(trial: RemedyTrial, is_left: bool) -> str:
        is_mended = not (is_left or hidden) and _has_learned(search, trial, reference, scale)
        return "Mended" if is_mended else "Improved"

    if lucky := None if winners else _other_start(search, reference):
        message = f"From other starting weights, the unchanged module reaches {lucky.check:.3g}."
        finding = explanation.warning("unlucky_start", "circuit", f"{message} Try several seeds.")
        summary = f"{success(lucky, is_left=False)} by another seed. {scores}"
        return result(summary, [*hidden, finding], model=lucky.model)
    if winners:
        found = explanation.of_remedy(search, winners, ranked)
        best = max(winners, key=lambda trial: trial.merit)
        # A remedy that nothing pointed to may only make up for a cause beyond its reach.
        is_direct = any(change.sign for change in best.changes) and _is_level(
            search, best, reference
        )
        findings = found + noise if is_direct else [*noise, *watched, *found]
        findings = explanation.led_by(cause, findings)
        findings += [f for f in hidden if f.code not in {each.code for each in findings}]
        # A fault that stays in the data holds the classical model back too.
        is_left = findings[0].stage == "data" and findings[0] not in found
        summary = (
            f"{success(best, is_left)}. {scores} "
            f"The returned model's is {words(best.validation)}. A remedy's scores are means of "
            f"{len(SEEDS)} seeds{', on rows that did not choose it' * bool(search.bench.task)}."
        )
        return result(summary, findings, changes=best.changes, model=best.model)
    has_fallen = bench.task is None and outcome == "partly" and own.merit > search.untrained
    if has_fallen and not (noise or watched or cause):
        return result(f"No trial gets much further. {report.verdict.message}", model=own.model)
    findings = [*noise, *watched, explanation.of_failure(search, reference)]
    return result(f"Not mended. {scores}", explanation.led_by(cause, findings))


def _loss_scale(search: Search, judged: Scores | None) -> Scores | None:
    """The verdict's scores, if they are of the loss that scores the trials."""
    if search.bench.task or judged is None or judged.metric != "loss":
        return None
    is_alike = abs(judged.share(search.run().validation) - judged.share(judged.model)) < 0.1
    return judged if is_alike else None


def _has_learned(
    search: Search, trial: RemedyTrial, reference: float | None, scale: Scores | None
) -> bool:
    """Whether a trial has come all the way."""
    bench = search.bench
    if bench.task is None:
        return scale is not None and scale.is_clear(trial.validation)
    assert trial.model is not None
    is_level = _is_level(search, trial, reference, 0.25)
    return is_level and (len(bench.tasks) == 1 or bench.learns_all(trial.model))


def _other_start(search: Search, reference: float | None) -> RemedyTrial | None:
    """A seed with which the unchanged module learns: by training, and not from the outset."""
    trial = max((search.run((), seed) for seed in SEEDS[1:]), key=lambda trial: trial.merit)
    untrained = search.bench.score(search.bench.start(trial.seed).model)
    has_trained = trial.validation > untrained + 2 * search.noise(untrained)
    is_good = reference is None or _is_level(search, trial, reference, 0.25)
    return trial if has_trained and is_good and search.is_gain([trial], [search.run()]) else None


def _reference(bench: Workbench) -> float | None:
    """A classical model's score on the validation rows."""
    with suppress(NotMeasurableError):
        known = asked = bench.table("val")
        if bench.predict(bench.model, "train").targets is not None:
            known = bench.table("train")
        if bench.task and known[0].shape[1] == asked[0].shape[1]:
            is_new = bench.has_validation and known is not asked
            return classical_reference(bench.task, *known, asked if is_new else None).score
    return None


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
