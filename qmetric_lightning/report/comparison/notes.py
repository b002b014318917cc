"""What a reader must know before trusting a comparison."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from qmetric_lightning.report.comparison.groups import RunGroup, differing_settings, settings_of
from qmetric_lightning.report.comparison.seed_statistics import MIN_RUNS, RunValues, direction
from qmetric_lightning.report.tables import Cell, IntervalCell
from qmetric_lightning.report.views.formatting import BLIND_BINS, is_blind, target_of

_AS_WORST = "which counts as the worst possible result"


def fairness_notes(groups: Sequence[RunGroup]) -> Iterator[str]:
    """Where the runs' conditions do not match."""
    mismatches = [
        _by_group(name, groups, [[settings_of(r).get(name) for r in g.reports] for g in groups])
        for name in differing_settings(report for group in groups for report in group.reports)
    ]
    epochs = [[run.epochs for run in group.runs] for group in groups]
    if len({count for counts in epochs for count in counts}) > 1:
        mismatches.append(_by_group("the number of epochs", groups, epochs))
    if mismatches:
        yield f"The settings do not match: {'; '.join(mismatches)}."
    if len({frozenset(run.seed for run in group.runs) for group in groups}) > 1:
        yield "The columns have different seeds, so their data splits may differ too."
    releases = [[r.versions.get("qmetric-lightning") for r in g.reports] for g in groups]
    if len({release for own in releases for release in own} - {None}) > 1:
        yield f"The way of measuring may differ: {_by_group('the release', groups, releases)}."
    for group in groups:
        seeds = Counter(run.seed for run in group.runs if run.seed is not None)
        if repeated := sorted(seed for seed, count in seeds.items() if count > 1):
            yield (
                f"{group.label} has seed {_listed(repeated)} more than once. Repeats are no new "
                "evidence, so its intervals are too narrow."
            )
        if len({tuple(layer.drawing for layer in r.layers.values()) for r in group.reports}) > 1:
            yield f"The runs of {group.label} do not all have the same circuit."
        yield from ending_notes(group)


def ending_notes(group: RunGroup) -> Iterator[str]:
    """The runs that failed or did not finish, and how they count."""
    if failed := group.count("failed"):
        yield f"{share_of(failed, group)} diverged or crashed, {_AS_WORST}."
    if (unfinished := group.count("unfinished")) == len(group.reports):
        yield f"{share_of(unfinished, group)} did not finish, so the values are not final."
    elif unfinished:
        yield f"{share_of(unfinished, group)} did not finish, {_AS_WORST}, but decides nothing."


def lacking_notes(group: RunGroup, names: Mapping[str, str]) -> Iterator[str]:
    """The runs that lack a value of `names` which others in the column have."""
    gaps: dict[tuple[int, bool], list[str]] = {}
    for key, name in names.items():
        if missing := len(group.lacking(key)):
            gaps.setdefault((missing, bool(group.better(key))), []).append(name)
    for (missing, is_outcome), own in gaps.items():
        effect = f", {_AS_WORST}" if is_outcome else "; the median is over the others"
        yield f"{share_of(missing, group)} gave no {_listed(own, 'or')}{effect}."


def outcome_notes(groups: Sequence[RunGroup], names: Mapping[str, str]) -> Iterator[str]:
    """Runs that missed the target, runs that lack a value of `names`, and the runs' warnings."""
    for group in groups:
        if never := group.recorded("tei").count(math.inf):
            targets = " or ".join(dict.fromkeys(map(target_of, group.runs)))
            yield f"{share_of(never, group)} never reached {targets}, which makes TEI infinite."
        yield from lacking_notes(group, names)
        if bounded := [name for key, name in names.items() if group.bound(key)]:
            yield f"{group.label}: the measured rows give only a bound on {_listed(bounded)}."
        if any(is_blind(report, key) for report in group.reports for key in report.metrics):
            yield f"{group.label} is too wide for KL: {BLIND_BINS}."
        warned = Counter(
            code
            for report in group.reports
            for code in sorted({f.code for f in report.findings if f.severity == "warning"})
        )
        for code, count in warned.items():
            yield f"{share_of(count, group)} got the warning {code}."


def interval_notes(groups: Sequence[RunGroup], rows: Sequence[Sequence[Cell]]) -> Iterator[str]:
    """How to read the cells of a table with one column for each of `groups`."""
    kinds = {
        (cell.kind, len(group.reports) > 1)
        for _, *cells in rows
        for group, cell in zip(groups, cells, strict=True)
        if isinstance(cell, IntervalCell)
    }
    if ("95%", True) in kinds:
        yield "Values are medians over the runs, with 95% intervals in brackets."
    if ("range", True) in kinds:
        yield f"With fewer than {MIN_RUNS} runs, the median is followed by the range (a to b)."
    if ("95%", False) in kinds:
        yield "For a single run, brackets hold the measurement's own 95% sampling interval."


def noise_notes(
    label: str, baseline: str, judged: Mapping[str, tuple[RunValues, RunValues, int]]
) -> Iterator[str]:
    """Which of the named differences between two columns the seeds can and cannot establish.

    Each comes with the direction that is better: 1 for higher, and -1 for lower.
    """
    verdicts: dict[str, list[str]] = {}
    counts = set()
    for name, (own, other, better) in judged.items():
        if (pairs := own.pairs_with(other)) is not None:
            counts.add(pairs.shape[1])
        if min(len(own.values), len(other.values)) < MIN_RUNS:
            verdict = f"it takes {MIN_RUNS} seeds each to tell a difference from noise in"
        elif not (found := direction(own, other)):
            verdict = "the difference is within noise for"
            if own.is_open or other.is_open:
                verdict = "with some results unknown, no difference is shown in"
        else:
            verdict = f"{'better' if found == better else 'worse'} beyond noise in"
            if pairs is not None:
                wins = (pairs[0] > pairs[1] if found > 0 else pairs[0] < pairs[1]).sum()
                name += f" (on {wins} of {pairs.shape[1]} seeds)"
        verdicts.setdefault(verdict, []).append(name)
    if verdicts:
        clauses = (f"{verdict} {_listed(names)}" for verdict, names in verdicts.items())
        shared = " or ".join(map(str, sorted(counts)))
        pairing = f", paired on the {shared} seeds that they share" if counts else ""
        yield f"{label} against {baseline}{pairing}: {'; '.join(clauses)}."
    if any(f"{MIN_RUNS} of {MIN_RUNS} " in name for names in verdicts.values() for name in names):
        yield "Of two equal models, one wins on all 5 seeds one time in 16. More seeds are surer."


def _by_group(name: str, groups: Sequence[RunGroup], values: Sequence[Sequence[object]]) -> str:
    labels: dict[str, list[str]] = {}
    for group, own in zip(groups, values, strict=True):
        if distinct := dict.fromkeys(str(value) for value in own if value is not None):
            labels.setdefault(" or ".join(distinct), []).append(group.label)
    parts = (f"{value} for {_listed(sharing)}" for value, sharing in labels.items())
    return f"{name} is {', but '.join(parts)}"


def share_of(count: int, group: RunGroup) -> str:
    """Such as "Hybrid: 2 of 5 runs"."""
    total = len(group.reports)
    return f"{group.label}: {'the run' if total == 1 else f'{count} of {total} runs'}"


def _listed(items: Iterable[object], word: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {word} {last}" if others else last
