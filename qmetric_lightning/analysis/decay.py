"""Tells exponential from polynomial decay, given noisy variances at a few widths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

DecayVerdict = Literal["exponential", "not_exponential", "inconclusive"]

# The verdict rests on b in the fit  variance = a · n^k · b^n.  A polynomial that is no pure power,
# such as 1/(n + 5)², mimics b ≈ 0.9 over the widths that can be simulated; deep circuits have 0.5.
_EXPONENTIAL_BELOW = 0.85
_NO_DECAY_ABOVE = 0.97
_RULED_OUT_BELOW = 0.8
_FEWEST_WIDTHS = 3
_LEAST_RELATIVE_ERROR = 1e-3


@dataclass(frozen=True)
class Decay:
    """A fit of variance = scale · decay_per_qubit^n, and the verdict."""

    scale: float
    decay_per_qubit: float
    """The factor by which each added qubit multiplies the variance: 0.5 halves it."""
    decay_interval: tuple[float, float]
    """The 95% interval of `decay_per_qubit`."""
    verdict: DecayVerdict
    reason: str


def fit_decay(
    widths: Sequence[int], variances: Sequence[float], standard_errors: Sequence[float]
) -> Decay:
    """Fit two or more widths' variances, each weighted by its precision."""
    if flat := [width for width, variance in zip(widths, variances, strict=True) if variance == 0]:
        reason = (
            f"At {flat[0]} qubits the gradient does not vary at all. Check that the parameters "
            "can change the observable, and that the initial values are random."
        )
        return Decay(math.nan, math.nan, (math.nan, math.nan), "inconclusive", reason)
    n, logs = np.array(widths, dtype=float), np.log(variances)
    errors = np.maximum(np.divide(standard_errors, variances), _LEAST_RELATIVE_ERROR)
    (slope, intercept), interval = _fit([n, np.ones_like(n)], logs, errors)
    return Decay(math.exp(intercept), math.exp(slope), interval, *_judge(n, logs, errors, interval))


def _judge(
    n: np.ndarray, logs: np.ndarray, errors: np.ndarray, overall: tuple[float, float]
) -> tuple[DecayVerdict, str]:
    if len(n) < _FEWEST_WIDTHS:
        return "inconclusive", "Two widths fit any law. Scan at least four."
    if overall[0] > _NO_DECAY_ABOVE:
        return "not_exponential", "The variance hardly falls with the width, if at all."
    _, (low, high) = _fit([n, np.log(n), np.ones_like(n)], logs, errors)
    found = f"Beyond a power of the width, the factor per qubit is {low:.2f} to {high:.2f}"
    if high < _EXPONENTIAL_BELOW and overall[1] < 1:
        return "exponential", f"{found}: a barren plateau."
    if high > _NO_DECAY_ABOVE and low > _RULED_OUT_BELOW:
        return "not_exponential", f"{found}, so a power law explains the decay."
    return "inconclusive", f"{found}, which fits either law. Scan more widths, or more draws."


def _fit(
    columns: list[np.ndarray], logs: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, tuple[float, float]]:
    """Weighted least squares: the coefficients, and the 95% interval of exp(the first)."""
    design, targets = np.column_stack(columns) / errors[:, None], logs / errors
    solver = np.linalg.pinv(design)
    coefficients = solver @ targets
    spread = stats.norm.ppf(0.975)
    if freedom := len(logs) - len(columns):
        # Points that miss the law by more than their errors widen the interval.
        misfit = np.linalg.norm(design @ coefficients - targets) / math.sqrt(freedom)
        spread *= max(1.0, misfit)
    margin = spread * np.linalg.norm(solver[0])
    low, high = np.exp([coefficients[0] - margin, coefficients[0] + margin]).tolist()
    return coefficients, (low, high)
