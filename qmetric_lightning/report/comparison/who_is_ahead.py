"""A comparison's first sentences: who is ahead, by how much, and how surely."""

import math
from collections.abc import Iterator, Sequence

from qmetric_lightning.report.comparison.groups import RunGroup
from qmetric_lightning.report.comparison.notes import ending_notes, lacking_notes, share_of
from qmetric_lightning.report.comparison.seed_statistics import MIN_RUNS, rank_test
from qmetric_lightning.report.views.formatting import count_of, format_number

_SMALLEST_CHANCE = 0.001


def deciding_key(groups: Sequence[RunGroup]) -> tuple[str, int] | None:
    """The score that all runs monitor, or else the validation loss; 1 if higher is better."""
    scores = {(run.score_key, run.score_mode) for group in groups for run in group.runs}
    for key, mode in [*(scores if len(scores) == 1 else ()), ("val_loss", "min")]:
        if key and sum(bool(group.values(key)) for group in groups) >= min(2, len(groups)):
            return key, 1 if mode == "max" else -1
    return None


def who_is_ahead(groups: Sequence[RunGroup]) -> Iterator[str]:
    """The best column against the second, and the runs that must not be taken at face value."""
    if decider := deciding_key(groups):
        key, better = decider
        name = "validation loss" if key == "val_loss" else key
        scored = [group for group in groups if group.values(key)]
        order = sorted(scored, key=lambda group: -better * group.sample(key).at_worst.median)
        if len(order) == 1:
            value = format_number(order[0].sample(key).median)
            yield f"There is one column, and so nothing to compare. Its final {name} is {value}."
        else:
            yield from _duel(order[0], order[1], key, name, better)
        if len(order) > 2:
            yield f"These are the best two of {len(order)} columns; no test allows for that choice."
        for group in groups:
            yield from lacking_notes(group, {key: f"final {name}"})
            if not group.values(key):
                yield f"{group.label} has no final {name}, so it is not ranked."
    else:
        yield "No two columns have a score or a validation loss in common, so none is called ahead."
    for group in groups:
        yield from ending_notes(group)
        if failed := sum(report.verdict.outcome == "not_learned" for report in group.reports):
            yield f"{share_of(failed, group)} did not learn."


def _duel(first: RunGroup, second: RunGroup, key: str, name: str, better: int) -> Iterator[str]:
    """`first` has the better median, or an equal one."""
    own, other = first.sample(key), second.sample(key)
    runs = min(len(own.values), len(other.values))
    found, chance = rank_test(own, other) if runs >= MIN_RUNS else (0, math.nan)
    if found == -better:  # the ranks overrule the medians
        first, second, own, other = second, first, other, own
    is_open = own.is_open or other.is_open
    if not found and is_open and better * own.at_worst.median <= better * other.at_best.median:
        yield f"Neither is called ahead in {name}: that depends on runs whose result is unknown."
        return
    if not found and math.isinf(own.median):
        yield f"Neither is called ahead in {name}: half or more of each one's runs have no result."
        return
    gap = 0 if own.median == other.median else better * (own.median - other.median)
    values = f"{format_number(own.median)} against {format_number(other.median)}"
    values = values if len(own.values) == len(other.values) == 1 else f"medians {values}"
    lead = f"{first.label} is ahead of {second.label} in {name}"
    amount = f"by {format_number(gap, 2)} ({values})" if gap < math.inf else f"({values})"
    if found:
        yield f"{lead} {amount if gap > 0 else f'on most runs ({values})'}, beyond noise."
    elif not gap:
        yield f"{first.label} and {second.label} are level in {name} ({values})."
    elif runs < MIN_RUNS:
        yield f"{lead} {amount}, but that may be chance."
    else:
        yield f"Neither is clearly ahead in {name}: {first.label} leads {second.label} {amount}."
    if runs < MIN_RUNS:
        yield f"It takes {MIN_RUNS} seeds each to tell, and a side has {count_of(runs, 'run')}."
        return
    odds = f"p < {_SMALLEST_CHANCE}" if chance < _SMALLEST_CHANCE else f"p = {chance:.2g}"
    meaning = f"Equal models {'seldom' if found else 'can'} differ this much by chance ({odds})."
    if (pairs := own.pairs_with(other)) is None:
        yield f"The seeds do not match, so runs are not paired. {meaning}"
    else:
        ours, theirs = better * pairs
        wins, losses = (ours > theirs).sum(), (ours < theirs).sum()
        yield f"Of {len(ours)} seeds, {first.label} wins {wins} and loses {losses}. {meaning}"
