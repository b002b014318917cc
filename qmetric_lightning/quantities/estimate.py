"""A measured value, with how well it is known."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, SupportsFloat

import numpy as np
from scipy.special import stdtrit

TOLERANCE = 0.1
"""A value that sampling may have moved by more than this share is only given as a bound."""

_GROUPS = 20


@dataclass(frozen=True)
class Estimate:
    """A measured value. ``float(estimate)`` is its value."""

    value: float
    interval: tuple[float, float] | None = None
    """Holds the value that endless sampling would give, 95 times in 100."""
    standard_error: float | None = None
    reference: float | None = None
    """What Haar-random states score. For a divergence that is its sampling floor."""
    bound: tuple[float, float] | None = None
    """If the value is not known to `TOLERANCE`, the ends between which it lies."""
    rows: int | None = None
    """The inputs, or the random draws, that it rests on."""

    def __float__(self) -> float:
        return self.value

    @classmethod
    def with_error(
        cls, value: float, error: float | None, samples: int, rows: int, most: float = math.inf
    ) -> Self:
        """A value from 0 to `most`, whose standard error was taken from so many `samples`."""
        if error is None:
            return cls(value, rows=rows)
        # Student's t, since a large circuit's error may rest on a few samples.
        margin = error and error * float(stdtrit(samples - 1, 0.975))
        interval = max(value - margin, 0), min(value + margin, most)
        is_rough = margin > TOLERANCE * value and not math.isclose(margin, 0, abs_tol=1e-12)
        return cls(value, interval, error, bound=interval if is_rough else None, rows=rows)


def means_over_rows(
    measure: Callable[[slice], Sequence[SupportsFloat]], rows: int, population: float
) -> list[Estimate]:
    """Estimate means over a `population` of rows from its first `rows`.

    `measure` gives the means over a slice of those. The spread between slices gives the error.

    >>> values = np.arange(1000.0) % 7
    >>> (mean,) = means_over_rows(lambda rows: [values[rows].mean()], 500, 1000)
    >>> mean.interval[0] < values.mean().item() < mean.interval[1]
    True
    """
    groups = min(_GROUPS, rows // 2) if rows < population else 1
    if groups < 2:
        is_exact = rows >= population
        return [
            Estimate.with_error(float(mean), 0.0 if rows > 1 else None, rows, rows)
            if is_exact
            else Estimate(float(mean), bound=(0, math.inf), rows=rows)
            for mean in measure(slice(0, rows))
        ]
    ends = np.linspace(0, rows, groups + 1).astype(int)
    means = np.array([[*map(float, measure(part))] for part in map(slice, ends, ends[1:])])
    errors = means.std(0, ddof=1) * math.sqrt((1 - rows / population) / groups)
    values = np.average(means, 0, np.diff(ends))
    pairs = zip(values.tolist(), errors.tolist(), strict=True)
    return [Estimate.with_error(value, error, groups, rows) for value, error in pairs]
