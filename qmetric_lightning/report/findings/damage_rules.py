"""Data that was damaged before the loader. Classical models fail on it too."""

from typing import Any

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import Certainty, rule
from qmetric_lightning.report.outcome import LEARNED_SHARE
from qmetric_lightning.report.views.formatting import count_of, list_names


@rule("data", Certainty.BROKEN, "Drop or sort inputs and targets together", lowers_reference=True)
def targets_slip(failure: Failure) -> str | None:
    """A classical model predicts the targets well, but for one stretch of consecutive rows."""
    if not (seen := failure.run.get("damage", {}).get("stretch")):
        return None
    cause = "Look for a part of the data that was shuffled, numbered or scaled on its own."
    if slip := seen["slip"]:
        cause = (
            f"There, each row's target is found {count_of(abs(slip), 'row')} "
            f"{'later' if slip > 0 else 'earlier'}. Look for rows that were dropped from the "
            "inputs or the targets alone."
        )
    return (
        f"A classical model reaches {failure.text(seen['within'])} on rows {seen['start']} to "
        f"{seen['end'] - 1} of the {failure.scores.rows:,} scored ones, and "
        f"{failure.text(seen['outside'])} on the others. {cause}"
    )


@rule("data", Certainty.SHOWN, "Drop the rows that have no label", lowers_reference=True)
def catch_all_class(failure: Failure) -> str | None:
    """The largest of three or more classes has rows all over the others, which are distinct."""
    if not (seen := failure.run.get("damage", {}).get("catch_all")):
        return None
    return (
        f"Of the rows that look like another class, {seen['strays']:.0%} have the label "
        f"{seen['name']:g}, and the other classes are hardly confused. Look for missing labels "
        "that were filled in with it, and drop those rows."
    )


@rule("data", Certainty.SHOWN, "Keep the targets as floats", lowers_reference=True)
def targets_too_coarse(failure: Failure) -> str | None:
    """Numbers to predict are a few whole ones around 0, most are 0, and the model falls short."""
    if not (values := _trait(failure, "cut_targets")):
        return None
    return (
        f"The targets are only {list_names(list(map(str, values)))}, and mostly 0: steps that a "
        "smooth model cannot follow. Look for a cast to integers. If they are classes, give each "
        "an output, and use cross-entropy."
    )


@rule("data", Certainty.SHOWN, "Do not round the inputs, or add columns", lowers_reference=True)
def inputs_too_coarse(failure: Failure) -> str | None:
    """The inputs are a few whole numbers around 0, or only 0 and π, and no model does well."""
    if not (counts := _limit(failure, "distinct_rows")):
        return None
    return (
        f"Among {counts[1]:,} rows there are only {counts[0]} different inputs. "
        f"{_shortfall(failure)} Look for a cast to integers, a rounding or a threshold before the "
        "loader. If the inputs are categories, they limit the score."
    )


@rule("data", Certainty.SHOWN, "Choose other columns, or use PCA", lowers_reference=True)
def inputs_constant(failure: Failure) -> str | None:
    """A quarter or more of at most 16 inputs hardly ever change, and no model does well."""
    if not (columns := _limit(failure, "still_columns")):
        return None
    return (
        f"Nearly all rows have the same value in input {list_names(list(map(str, columns)))}. "
        f"{_shortfall(failure)} If columns were dropped to fit the qubits, keep those that say the "
        "most, with SelectKBest or PCA."
    )


def _trait(failure: Failure, kind: str) -> Any:
    """What sound data can have too. It does not count beside a fault that a trial mends."""
    has_other_fault = not failure.scores.reaches(failure.scores.model) and failure.is_mendable
    return None if has_other_fault else failure.run.get("damage", {}).get(kind)


def _limit(failure: Failure, kind: str) -> Any:
    """A trait of the inputs, if no model gets far on them."""
    scores = failure.scores
    is_low = scores.share(max(scores.ceiling, scores.model), 1.0) < LEARNED_SHARE
    return _trait(failure, kind) if is_low else None


def _shortfall(failure: Failure) -> str:
    return f"A classical model reaches only {failure.text(failure.scores.ceiling)}."
