"""The findings as a reader gets them: evidence, remedy and trial apart, and nothing said twice."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.finding_guide import guide_to
from qmetric_lightning.report.views.formatting import folded_findings, list_names

_SENTENCE_END = re.compile(r"(?:(?<=\.)|(?<=\.\))) (?=[A-Z\d(]|troubleshoot)")
_TRIAL = ("In a trial, ", "Simulated exactly, ")
# A message gives its evidence first. The remedy begins with the first sentence that advises.
_ADVICE = re.compile(
    "(^|: )(Add|Build|Call|Check|Drop|Encode|End|Fit|Give|Initialise|Keep|Look|Lower|Make|Match"
    "|Measure|Pass|Put|Raise|Read|Remove|Repeat|Scale|Set|Shift|Shuffle|Standardise|Start"
    r"|Step|Stop|Train|Try|Weight|Use|If|troubleshoot\(\)) ",
    re.IGNORECASE,
)


@dataclass
class Explanation:
    """One kind of finding, in all the layers that have it."""

    finding: Finding
    """The first of them."""
    role: str
    evidence: str
    remedy: str
    trial: str
    layers: list[str] = field(default_factory=list)
    """Those that have this very message."""
    elsewhere: dict[str, str] = field(default_factory=dict)
    """What differs in each other layer."""

    @property
    def title(self) -> str:
        return guide_to(self.finding.code).title

    @property
    def remedy_label(self) -> str:
        return "If it outlasts the cause" if self.finding.cause else "Remedy"

    @property
    def place(self) -> str:
        return list_names(self.layers, 4)


def explain_findings(report: Record, shown: Iterable[Finding] = ()) -> list[Explanation]:
    """The likeliest cause, its symptoms, and the rest, without what `shown` has already said."""
    said = {(each.code, each.layer): _SENTENCE_END.split(each.message) for each in shown}
    kinds: dict[tuple[str, str], Explanation] = {}
    cited: dict[tuple[str, str | None], Explanation] = {}
    for finding in folded_findings(report):
        old, layer = said.get((finding.code, finding.layer), []), finding.layer
        if (first := kinds.get((finding.code, finding.severity))) is None:
            role = _role(report, finding)
            first = Explanation(finding, role, *_parts(finding.message, old))
            kinds[finding.code, finding.severity] = first
            trial = _parts(finding.message, [])[2]
            if trial and (other := cited.setdefault((trial, finding.stage), first)) is not first:
                first.trial, first.remedy = "", f"The same as for {other.finding.code}, above."
        if layer and finding.message == first.finding.message:
            first.layers.append(layer)
        elif layer:
            parts = _parts(finding.message, old + _SENTENCE_END.split(first.finding.message))
            first.elsewhere[layer] = " ".join(filter(None, parts)) or "As above."
    return list(kinds.values())


def _parts(message: str, old: list[str]) -> tuple[str, str, str]:
    """The evidence, the remedy and the trial, without the `old` sentences."""
    evidence: list[str] = []
    remedy: list[str] = []
    trial: list[str] = []
    for sentence in _SENTENCE_END.split(message):
        if sentence.startswith(_TRIAL):
            trial.append(sentence)
        elif evidence and (remedy or trial or _ADVICE.search(sentence)):
            remedy.append(sentence)
        else:
            evidence.append(sentence)
    new = [" ".join(s for s in part if s not in old) for part in (evidence, remedy, trial)]
    return new[0], new[1], new[2]


def _role(report: Record, finding: Finding) -> str:
    if finding.cause:
        return "Symptom"
    if finding.severity == "info":
        return "Note"
    is_cause = finding is report.findings[0] and finding.code != "unexplained"
    return "Likeliest cause" if is_cause and report.verdict.has_failed else "Warning"
