"""From a saved record to a diagnosis."""

from qmetric_lightning.report.curves import is_running
from qmetric_lightning.report.findings.rule import STAGES, Certainty, all_rules
from qmetric_lightning.report.findings.verdict import has_learned
from qmetric_lightning.report.record import Finding, Record

# Seen directly, though a model may learn in spite of them.
_HANDICAPS = ("gradient_blocked", "not_trained", "shot_noise")


def diagnose(report: Record) -> list[Finding]:
    """Every finding that the record supports: the likeliest cause first, and warnings before notes.

    While the run's status is "running", it gives only those that are already certain, so each
    can be shown as soon as its code and layer first appear.
    """
    return [finding for _, finding in _ranked(report)]


def likeliest_cause(report: Record) -> Finding | None:
    """The first warning, unless it is only a guess or a symptom."""
    for (is_note, certainty, _), finding in _ranked(report)[:1]:
        if not is_note and certainty <= Certainty.LIKELY:
            return finding
    return None


def seen_fault(report: Record, is_clear: bool) -> str | None:
    """The code of a warning that needs no trial, and that few healthy runs would get.

    Args:
        is_clear: Whether the model is a clear success beside the classical models.
    """
    shared = {rule.code for rule in all_rules() if rule.lowers_reference}
    for (is_note, certainty, _), finding in _ranked(report):
        is_sure = not is_note and (certainty <= Certainty.SHOWN or finding.code in _HANDICAPS)
        if is_sure and (finding.code in shared or not is_clear):
            return finding.code
    return None


def _ranked(report: Record) -> list[tuple[tuple[bool, Certainty, int], Finding]]:
    learned, ranked = has_learned(report), []
    follows: dict[int, tuple[str, ...]] = {}
    for rule in all_rules():
        for found, layer in rule.apply(report) if rule.early or not is_running(report) else ():
            warn = found.warn and (rule.despite_learning or not learned)
            finding = Finding(
                code=rule.code,
                severity="warning" if warn else "info",
                message=found.message,
                layer=layer,
                stage=found.stage or rule.stage,
            )
            certainty = found.certainty or rule.certainty
            if not (found.stands_alone or (rule.early and certainty <= Certainty.LIKELY)):
                follows[id(finding)] = rule.follows
            ranked.append(((not warn, certainty, STAGES.index(found.stage or rule.stage)), finding))
    ranked.sort(key=lambda pair: pair[0])
    ranked[1:] = [pair for pair in ranked[1:] if pair[0][1] is not Certainty.UNEXPLAINED]
    for (is_note, certainty, _), finding in ranked[1:]:
        (_, surest, _), cause = ranked[0]
        if is_note or surest > Certainty.LIKELY:
            continue
        # A sure cause at another stage spoils trials and guesses, but not what was seen directly.
        is_spoilt = surest < min(certainty, Certainty.LIKELY) and finding.stage != cause.stage
        repeats = id(finding) in follows and (is_spoilt or cause.code in follows[id(finding)])
        if repeats:  # Its remedy would mislead.
            finding.message = finding.message.partition(". ")[0].removesuffix(".") + "."
        if repeats or certainty >= Certainty.POSSIBLE:
            finding.cause = cause.code
    return ranked
