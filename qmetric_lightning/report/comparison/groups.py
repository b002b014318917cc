"""Which runs are seeds of one experiment, and so share a column."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from qmetric_lightning.report.comparison.run_endings import Ending, ending_of, final_value
from qmetric_lightning.report.comparison.seed_statistics import RunValues
from qmetric_lightning.report.privacy import shareable, shareable_text
from qmetric_lightning.report.record import Run
from qmetric_lightning.report.report import Report, load_report
from qmetric_lightning.report.storage import REPORT_NAME, find_report
from qmetric_lightning.report.tables import Table
from qmetric_lightning.report.views.formatting import target_of

# They say where results go, what is shown, or which seed this is; the experiment is the same.
_INCIDENTAL = {"targets", "trials", "html", "memory_budget", "num_workers", "output_dir", "verbose"}
_INCIDENTAL |= {"every_epoch"}
_LONGEST_LABEL = 60
_FAR = 1e300  # beyond any score, but finite: the median of ∞ and -∞ is NaN


@dataclass(frozen=True)
class RunGroup:
    """The reports behind one column, and where they were read from, if from files."""

    label: str
    reports: Sequence[Report]
    paths: Sequence[Path] = ()

    @property
    def runs(self) -> list[Run]:
        return [run_of(report) for report in self.reports]

    @property
    def is_hybrid(self) -> bool:
        return any(report.layers for report in self.reports)

    def count(self, ending: Ending) -> int:
        return sum(ending_of(report) == ending for report in self.reports)

    def better(self, key: str) -> int:
        """1 if a higher value is better, -1 if a lower one is, and 0 if the key is no outcome."""
        modes = {run.score_key: 1 if run.score_mode == "max" else -1 for run in self.runs}
        return modes.get(key, -1 if key in ("val_loss", "train_loss", "tsi", "tei") else 0)

    def recorded(self, key: str) -> list[float]:
        """The final values that are numbers, however their runs ended."""
        finals = (final_value(report, key) for report in self.reports)
        return [value for value in finals if value is not None and not math.isnan(value)]

    def lacking(self, key: str) -> set[int]:
        """The runs with no number for a key of the column, unless their ending speaks for them."""
        is_outcome, reports = self.better(key), self.reports if self.values(key) else ()
        return {
            at
            for at, report in enumerate(reports)
            if (value := final_value(report, key)) is None or math.isnan(value)
            if not is_outcome or ending_of(report) == "finished"
        }

    def values(self, key: str) -> list[float]:
        """What the column's median is over; empty if no run has the key.

        For an outcome that is every run, and one without a result counts as the worst possible.
        A column of unfinished runs alone has their last values.
        """
        if not (better := self.better(key)):
            return self.recorded(key)
        if all(final_value(report, key) is None for report in self.reports):
            return []
        is_alone = self.count("unfinished") == len(self.reports)
        return self._outcomes(key, -better * math.inf, takes_unfinished=is_alone)

    def sample(self, key: str) -> RunValues:
        """The `values`. An outcome's have their seeds, and what unknown results could make them."""
        if not (better := self.better(key)):
            return RunValues(self.values(key))
        seeds, best = [run.seed for run in self.runs], 0 if key in ("tsi", "tei") else better * _FAR
        ends = [self._outcomes(key, unknown) for unknown in (-better * math.inf, best)]
        extremes = [RunValues(end, seeds) for end in ends if ends[0] != ends[1]]
        return RunValues(self.values(key), seeds, extremes)

    def _outcomes(self, key: str, unknown: float, takes_unfinished: bool = False) -> list[float]:
        worst, outcomes = -self.better(key) * math.inf, []
        for report in self.reports:
            ending, value = ending_of(report), final_value(report, key)
            if ending == "failed":
                value = worst
            elif value is None or (ending == "unfinished" and not takes_unfinished):
                value = unknown
            elif not math.isfinite(value):
                value = worst
            outcomes.append(value)
        return outcomes

    def bound(self, key: str) -> tuple[float, float] | None:
        """The ends between which the median lies, if any run's value is only a bound."""
        if not any(key in report.bounds for report in self.reports):
            return None
        measured = [report for report in self.reports if key in report.metrics]
        ends = [report.bounds.get(key, (report.metrics[key],) * 2) for report in measured]
        return median(low for low, _ in ends), median(high for _, high in ends)


def run_of(report: Report) -> Run:
    """The training run that `report` describes."""
    if report.run is None:
        raise ValueError("The report of an inspected circuit has no training run to compare.")
    return report.run


def settings_of(report: Report) -> dict[str, str]:
    """What defines the run's experiment, by name, as text."""
    run = run_of(report)
    sections: dict[str, Mapping[str, object]] = {
        "model.": run.hyperparameters,
        "data.": run.data_hyperparameters,
        "qmetric.": report.settings,
        "": {"the threshold": target_of(run)} if run.score_key else {},
    }
    return {
        prefix + name: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for prefix, section in sections.items()
        for name, value in shareable(section).items()
        if name not in _INCIDENTAL and "seed" not in name.split("_") and not name.startswith("_")
    }


def differing_settings(reports: Iterable[Report]) -> list[str]:
    """The names of the settings that have more than one value among the runs that have them."""
    seen = defaultdict(set)
    for report in reports:
        for name, value in settings_of(report).items():
            seen[name].add(value)
    return [name for name, values in seen.items() if len(values) > 1]


def setup_table(groups: Sequence[RunGroup]) -> Table:
    """Each setting and library version, with the values that it has in each group."""
    values: dict[str, list[dict[str, None]]] = defaultdict(lambda: [{} for _ in groups])
    for index, group in enumerate(groups):
        for report, run in zip(group.reports, group.runs, strict=True):
            own = {"model": run.model, "seeds": run.seed, "epochs": run.epochs}
            for name, value in (own | settings_of(report) | report.versions).items():
                values[name][index][str(value)] = None
    rows = [[name, *(", ".join(each) or None for each in row)] for name, row in values.items()]
    return Table("Set-up", ["Setting", *(group.label for group in groups)], rows)


def load_groups(paths: Sequence[Path], *, pool: bool = True) -> list[RunGroup]:
    """Read runs, and folders of runs, and pool those that differ only in their seed.

    Runs from different folders of runs are kept apart, since a model that saves no
    hyperparameters looks the same in two experiments.
    """
    folders = _report_files(paths)
    loaded = {file: load_report(file) for file in folders}
    for file, report in loaded.items():
        if report.run is None:
            raise ValueError(f"{file} describes an inspected circuit. Give training runs only.")
    columns: dict[Path, object] = {}
    known: dict[tuple[Path | None, frozenset[object]], None] = {}
    repeats: Counter[object] = Counter()
    # Those that ran to their end go first, so that one replaces a broken attempt at its seed.
    for file in sorted(loaded, key=lambda file: run_of(loaded[file]).status != "finished"):
        run, folder, identity = run_of(loaded[file]), folders[file], _identity(loaded[file])
        if run.status != "finished":  # it may have ended before all of that was recorded
            fitting = (whole for own, whole in known if own == folder and identity <= whole)
            identity = min(fitting, key=len, default=identity)
        known[folder, identity] = None
        experiment = (folder, identity) if pool else file
        # A seed that comes again is another experiment or a repeat, and no new evidence.
        repeats[experiment, run.seed] += run.seed is not None
        columns[file] = experiment, max(repeats[experiment, run.seed], 1)
    pools: dict[object, list[tuple[Path, Report]]] = defaultdict(list)
    for file, report in loaded.items():
        pools[columns[file]].append((file, report))
    groups = []
    for members in pools.values():
        files, reports = zip(*members, strict=True)
        places = [file.parent if file.name == REPORT_NAME else file for file in files]
        groups.append(RunGroup(run_of(reports[0]).model, reports, places))
    return told_apart(groups)


def labelled(
    groups: Sequence[RunGroup], labels: Sequence[str], option: str = "labels"
) -> list[RunGroup]:
    """The groups under the names that the user gave as `option`."""
    is_text = not isinstance(labels, str) and all(isinstance(label, str) for label in labels)
    if not (is_text and len(groups) == len(labels) == len(set(labels))):
        raise ValueError(
            f"{option} needs a different name for each column, in this order: "
            f"{'; '.join(group.label for group in groups)}."
        )
    return [replace(group, label=label) for group, label in zip(groups, labels, strict=True)]


def _report_files(paths: Sequence[Path]) -> dict[Path, Path | None]:
    """Each report once, with the folder of runs in which it was found."""
    found: dict[Path, tuple[Path, Path | None]] = {}
    for path in paths:
        below = [] if (path / REPORT_NAME).exists() else sorted(path.rglob(REPORT_NAME))
        for file in below or [find_report(path)]:
            found.setdefault(file.resolve(), (file, path if len(below) > 1 else None))
    return dict(found.values())


def _identity(report: Report) -> frozenset[object]:
    run = run_of(report)
    widths = [(name, layer.qubits) for name, layer in report.layers.items() if layer.qubits]
    model = run.model, run.trainable_parameters, *report.layers
    return frozenset([model, *widths, *settings_of(report).items()])


def told_apart(groups: list[RunGroup]) -> list[RunGroup]:
    """Lengthen equal labels by the settings that differ, the kind of model, or the runs' place."""
    for detail_of in (_own_settings, _own_kind, _own_place):
        labels = []
        for group in groups:
            others = [
                other for other in groups if other.label == group.label and other is not group
            ]
            detail = detail_of(group, others) if others else ""
            labels.append(f"{group.label} ({shareable_text(detail)})" if detail else group.label)
        groups = [replace(group, label=label) for group, label in zip(groups, labels, strict=True)]
    return groups


def _own_settings(group: RunGroup, namesakes: Sequence[RunGroup]) -> str:
    own = settings_of(group.reports[0])
    names = differing_settings(each.reports[0] for each in (group, *namesakes))
    detail = ", ".join(f"{name}={own[name]}" for name in own if name in names)
    return detail if len(f"{group.label} ({detail})") <= _LONGEST_LABEL else ""


def _own_kind(group: RunGroup, namesakes: Sequence[RunGroup]) -> str:
    if any(other.is_hybrid == group.is_hybrid for other in namesakes):
        return ""
    return "hybrid" if group.is_hybrid else "classical"


def _own_place(group: RunGroup, namesakes: Sequence[RunGroup]) -> str:
    """The highest folder that holds all of the group's runs and none of its namesakes'."""
    if not group.paths:
        return ""
    first, *rest = group.paths
    theirs = [path for other in namesakes for path in other.paths]
    for folder in (*reversed(first.parents), first):
        # Above the home folder's content, a name could only be the user's.
        is_own = folder.name and not Path.home().is_relative_to(folder)
        is_own = is_own and all(path.is_relative_to(folder) for path in rest)
        if is_own and not any(path.is_relative_to(folder) for path in theirs):
            return str(folder)
    return f"{first} and {len(rest)} more" if rest else str(first)
