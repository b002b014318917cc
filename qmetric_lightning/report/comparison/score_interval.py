"""The mean of a score, or of a paired difference of scores, over seeds and validation rows.

Both are samples. Seeds alone would make one lucky row a sure gain, if every seed got it right.
"""

import math
from typing import Literal

import numpy as np
from scipy import stats

from qmetric_lightning.report.comparison.seed_statistics import TAIL
from qmetric_lightning.report.tables import IntervalCell

Standing = Literal["worse", "same", "better", "unclear"]


def mean_interval(
    values: np.ndarray, *, are_counts: bool, drawn_from: int | None = None
) -> IntervalCell:
    """The mean of `(seeds, rows)` with its 95% interval, from a t interval for each of the two.

    Args:
        values: Each row's part in a seed's score, or the difference of two models' parts.
        are_counts: Whether rows are right or wrong. Agreement on all of them then still leaves
            doubt, so one more row is supposed to go each way, after Bonett and Price.
        drawn_from: The size of the data set, if each seed drew its own rows from it.
    """
    seeds, rows = values.shape
    if drawn_from is None:
        row_variance = values.mean(0).var(ddof=1)
    else:
        row_variance = values.var(1, ddof=1).mean()
        rows = round(drawn_from * (1 - (1 - rows / drawn_from) ** seeds))  # those ever drawn
    parts = [(row_variance + 2 * are_counts / rows, rows)]
    if seeds > 1:
        parts.append((values.mean(1).var(ddof=1), seeds))
    reach = math.hypot(*(stats.t.isf(TAIL, n - 1) * math.sqrt(each / n) for each, n in parts))
    mean = float(values.mean())
    return IntervalCell(mean, mean - reach, mean + reach)


def standing(change: IntervalCell, margin: float) -> Standing:
    """What a change in a score shows. Lack of evidence is "unclear", and never "same".

    >>> [standing(IntervalCell(0, *ends), 2) for ends in [(-1, 1), (-3, 1), (-3, -1)]]
    ['same', 'unclear', 'worse']
    """
    if -margin <= change.low and change.high <= margin:
        return "same"
    return "worse" if change.high < 0 else "better" if change.low > 0 else "unclear"
