"""From trials to findings: what they show to be the cause, and what they rule out."""

from collections.abc import Sequence
from statistics import fmean

from qmetric_lightning.experiments.remedies import Change
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.trial_log import RemedyTrial
from qmetric_lightning.report.findings.rule import Certainty, all_rules
from qmetric_lightning.report.record import Finding, Stage
from qmetric_lightning.report.views.formatting import count_of

# No remedy of ours reaches the data themselves, so no trial contradicts a finding about them.
_BEYOND_TRIALS: tuple[Stage, ...] = "data", "loss"


def score_words(search: Search, score: float) -> str:
    """A trial's score. R² is floored, so that one wild trial does not swamp a mean."""
    return "-1 or less" if search.bench.metric == "R²" and score <= -1 else f"{score:.3g}"


def confirmed(search: Search, trials: Sequence[RemedyTrial]) -> str:
    """The scores of these trials and of the unchanged module, in words."""
    control = [search.run((), trial.seed) for trial in trials]
    after, before = (fmean(trial.check for trial in each) for each in (trials, control))
    change = f"from {score_words(search, before)} to {score_words(search, after)}"
    if not search.is_gain(trials, control):
        after, before = (fmean(trial.train for trial in each) for each in (trials, control))
        change += (
            " (on too few rows to be sure, but on the training rows from "
            f"{score_words(search, before)} to {score_words(search, after)})"
        )
    return f"the {search.bench.metric} goes {change}"


def of_remedy(
    search: Search, winners: Sequence[RemedyTrial], ranked: Sequence[Change]
) -> list[Finding]:
    """One finding for each change: first those for which a sign was seen, then the most needed."""
    changes = winners[0].changes
    without = {c: search.on_all_seeds(o for o in changes if o is not c) for c in changes}
    merits = {change: fmean(trial.merit for trial in without[change]) for change in changes}
    findings = []
    for change in sorted(changes, key=lambda c: (not c.sign, merits[c], ranked.index(c))):
        action = change.action[0].upper() + change.action[1:]
        if len(changes) == 1:
            evidence = confirmed(search, winners)
        else:
            others = f"with {count_of(len(changes) - 1, 'other change')}"
            evidence = f"{others}, {confirmed(search, winners)}"
            if not any(trial.error for trial in without[change]):
                score = fmean(trial.check for trial in without[change])
                evidence += f", and without this one to {score_words(search, score)}"
        message = " ".join(filter(None, [change.sign, f"{action}: {evidence}."]))
        findings.append(warning(change.code, change.stage, message, change.layer))
    return findings


def of_noise(search: Search, ideal: Change | None) -> list[Finding]:
    """Whether the module would learn on an ideal device."""
    own = search.run()
    if ideal is None or not search.run([ideal]).merit > own.merit + 2 * search.noise(own.merit):
        return []
    if not search.beats_control(trials := search.on_all_seeds([ideal])):
        return []
    message = (
        f"Without its device's noise, {confirmed(search, trials)}. Use a quieter device, or a "
        "circuit with fewer gates."
    )
    return [warning(ideal.code, ideal.stage, message, ideal.layer)]


def uncontradicted(watched: Sequence[Finding]) -> list[Finding]:
    """Those warnings of the unchanged run whose remedy the trials cannot have tried."""
    certain = {rule.code for rule in all_rules() if rule.certainty == Certainty.BROKEN}
    return [
        finding.model_copy(update={"cause": None})
        for finding in watched
        if finding.severity == "warning" and not finding.cause
        if finding.stage in _BEYOND_TRIALS or finding.code in certain
    ]


def hidden_from_scores(watched: Sequence[Finding]) -> list[Finding]:
    """Faults of the data or the goal, which stay however well a trial scores."""
    codes = {rule.code for rule in all_rules() if rule.lowers_reference}
    return [found for found in uncontradicted(watched) if found.code in codes]


def led_by(cause: Finding | None, findings: Sequence[Finding]) -> list[Finding]:
    """The unchanged run's `cause` first, or a remedy at its stage: others only make up for it."""
    if cause is None or any(finding.stage == "device" for finding in findings[:1]):
        return list(findings)
    first = next((finding for finding in findings if finding.stage == cause.stage), cause)
    return [first, *(finding for finding in findings if finding is not first)]


def of_failure(search: Search, reference: float | None) -> Finding:
    """What was ruled out."""
    tried = [trial for trial in search.trials if trial.changes and not trial.error]
    stages = dict.fromkeys(change.stage for trial in tried for change in trial.changes)
    message = (
        f"None of {count_of(len(tried), 'trial')} mended it on rows and seeds that had not chosen "
        f"the trial. They changed the {', '.join(stages) or 'seed'}."
    )
    if raised := [trial for trial in search.trials if trial.error]:
        message += f" {count_of(len(raised), 'other')} could not run; `.trials` has the errors."
    task = search.bench.task
    if task and reference is not None and reference < task.constant + 3 * search.noise(reference):
        message += (
            f" A classical model reaches only {score_words(search, reference)} too, where a "
            f"constant gets {task.constant:.3g}. Check that the targets belong to the inputs, and "
            "that the validation rows are prepared as the training rows are."
        )
        return warning("no_remedy", "data", message)
    return warning("no_remedy", None, message)


def warning(code: str, stage: Stage | None, message: str, layer: str | None = None) -> Finding:
    return Finding(code=code, severity="warning", message=message, layer=layer, stage=stage)
