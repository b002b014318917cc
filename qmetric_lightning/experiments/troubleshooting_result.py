"""What `troubleshoot` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning.pytorch import LightningModule

from qmetric_lightning.experiments.plain_module import in_plain_lines, in_plain_words
from qmetric_lightning.experiments.remedies.change import Change, source_of
from qmetric_lightning.experiments.trial_log import RemedyTrial
from qmetric_lightning.report.record import Finding, Verdict
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.formatting import count_of, finding_heading

_SHOWN_TRIALS = 8
_HALVES = "One half of the validation rows chooses a remedy, and the other confirms it."


@dataclass(repr=False)
class Troubleshooting(Result):
    """Why a module does not learn, the trials that show it, and a mended copy."""

    title = "Troubleshooting"

    metric: str
    """What the trials' scores are: "balanced accuracy", "R²" or "negative loss"."""
    verdict: Verdict
    """Of the module as it is."""
    summary: str
    findings: list[Finding] = field(default_factory=list)
    """The likeliest cause first."""
    trials: list[RemedyTrial] = field(default_factory=list)
    """In the order in which they ran. The first is the unchanged module's."""
    changes: tuple[Change, ...] = ()
    """What mends it. Empty if it needs nothing, or if nothing was found."""
    model: LightningModule | None = None
    """A trained copy: mended, or unchanged if it learns as it is. None if nothing mends it."""
    notes: list[str] = field(default_factory=list)
    is_plain: bool = False
    """Whether the module is a plain one, which the texts call ``model``."""

    @property
    def code(self) -> str:
        """The lines that make `changes` in your own code."""
        code = source_of(self.changes)
        return in_plain_lines(code) if self.is_plain else code

    def reword_for_a_plain_loop(self) -> None:
        self.is_plain = True
        for index, found in enumerate(self.findings):
            layer = found.layer and found.layer.removeprefix("model.")
            update = {"message": in_plain_words(found.message), "layer": layer}
            self.findings[index] = found.model_copy(update=update)

    def lead(self) -> Sequence[str]:
        found = (f"{finding_heading(each)}. {each.message}" for each in self.findings)
        return [self.summary, *found, *self.notes]

    def listing(self) -> str:
        return self.code

    def tables(self, view: View) -> Sequence[Table]:
        trials, notes = self.trials, []
        if view == "terminal" and len(trials) > _SHOWN_TRIALS:
            kept = [t for changes in ((), self.changes) for t in trials if t.changes == changes]
            best = sorted((t for t in trials if t not in kept), key=lambda trial: -trial.merit)
            trials = list(dict.fromkeys([*kept, *best]))[: max(_SHOWN_TRIALS, len(set(kept)))]
            notes = [f"`.trials` also has {count_of(len(self.trials) - len(trials), 'other')}."]
        notes += [_HALVES] if view != "terminal" else []
        if self.metric == "R²" and any(-1 in (t.train, t.choice, t.check) for t in trials):
            notes.append("An R² of -1 stands for -1 or less.")
        digits = 17 if view == "csv" else 3
        rows = [
            [
                (in_plain_words(trial.description) if self.is_plain else trial.description)
                + (f" (raised {trial.error})" if trial.error else ""),
                trial.seed,
                *(
                    float(f"{score:.{digits}g}")
                    for score in (trial.train, trial.choice, trial.check)
                ),
            ]
            for trial in trials
        ]
        columns = ["Trial", "Seed", "Training", "Choosing", "Confirming"]
        return [Table(f"Trials: {self.metric}, by the rows scored", columns, rows, notes)]  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return str(self)
