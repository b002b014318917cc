"""How well quick classical models predict the targets from some features.

None of them is scored on a row that it has seen: without rows to test on, each row is predicted
from the others. None draws from a global generator.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qmetric_lightning.task.scoring import Task, as_table

# The kernel model's time grows with the cube of its rows.
MOST_ROWS, _KERNEL_ROWS = 2048, 512
_NEIGHBOURS, _TREES = 7, 40


class Reference(NamedTuple):
    """The best of the classical models."""

    score: float
    model: str
    estimates: Tensor
    """(rows, width) for the scored rows: the classes' probabilities, or the numbers."""
    reading: Tensor
    """What they predict, in the form of `Task.encode`."""


def classical_reference(
    task: Task,
    inputs: Tensor,
    targets: Tensor,
    test: tuple[Tensor, Tensor] | None = None,
    *,
    trees: bool = True,
) -> Reference:
    """The best of a linear model, nearest neighbours, a kernel model and a forest.

    Args:
        inputs: (rows, ...) to learn from. At most 2,048 rows are used.
        test: The inputs and targets to score on. By default the score is cross-validated.
        trees: Whether to grow the forest, which takes most of the tenth of a second.
    """
    chosen = _spread_over(len(inputs), MOST_ROWS)
    features, targets = as_table(inputs)[chosen], targets.cpu()[chosen]
    features = features.nan_to_num(0, 0, 0)
    centre, spread = features.mean(0), features.std(0, correction=0)
    # Rounding can carry a trace of the signal, which scaling up would pass off as all of it.
    spread = torch.where(spread > 1e-6 * centre.abs().clamp(min=1e-3), spread, torch.inf)
    known = (features - centre) / spread
    asked = None if test is None else (as_table(test[0]).nan_to_num(0, 0, 0) - centre) / spread
    truth = task.encode(targets)
    found = _estimates(known, truth - truth.mean(0), asked, trees)
    return _best(task, found, truth, targets if test is None else test[1])


def kernel_reference(task: Task, kernel: Tensor, targets: Tensor) -> Reference:
    """The cross-validated score of the best function that is linear in a kernel's features."""
    truth = task.encode(targets)
    kernel = kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()
    kernel = kernel / kernel.diagonal().mean().clamp(min=1e-9)
    found = (("kernel", _ridge(kernel, truth - truth.mean(0), None, r)) for r in (1e-3, 0.1, 3))
    return _best(task, found, truth, targets)


def _spread_over(rows: int, most: int) -> Tensor:
    if rows <= most:
        return torch.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:most].sort().values


def _best(
    task: Task, found: Iterator[tuple[str, Tensor]], truth: Tensor, targets: Tensor
) -> Reference:
    shares, references = truth.mean(0), []
    for model, deviations in found:
        reading = estimates = deviations + shares
        # Against the classes' shares, which is what balanced accuracy rewards.
        if task.kind == "classes":
            odds = torch.where(shares > 0, estimates / shares, -torch.inf)
            reading = F.one_hot(odds.argmax(1), task.width).double()
        elif task.kind == "labels":
            reading = (deviations > 0).double()
        score = task.score_reading(reading, targets)
        references.append(Reference(score, model, estimates, reading))
    return max(references, key=lambda reference: reference.score)


def _estimates(
    known: Tensor, truth: Tensor, asked: Tensor | None, trees: bool
) -> Iterator[tuple[str, Tensor]]:
    rows = known if asked is None else asked
    for penalty in (1e-2, 0.1 * len(known)):
        yield "a linear model", _linear(known, truth, asked, penalty)
    distances = torch.cdist(rows, known).square()
    yield from _neighbours(distances, truth, asked is None)
    part = _spread_over(len(known), _KERNEL_ROWS)
    among = torch.cdist(known[part], known[part]).square()
    for sharpness, penalty in ((1, 0.1), (8, 0.1)):
        scale = sharpness / among.mean().clamp(min=1e-9)
        across, kernel = (-scale * distances[:, part]).exp(), (-scale * among).exp()
        estimates = _ridge(kernel, truth[part], across, penalty)
        if asked is None:
            estimates[part] = _ridge(kernel, truth[part], None, penalty)
        yield "a kernel model", estimates
    if trees:
        yield "a forest", _forest(known, truth, asked)


def _linear(known: Tensor, truth: Tensor, asked: Tensor | None, penalty: float) -> Tensor:
    if known.shape[1] > len(known):
        return _ridge(known @ known.T, truth, None if asked is None else asked @ known.T, penalty)
    identity = torch.eye(known.shape[1], dtype=known.dtype)
    solved = torch.linalg.solve(known.T @ known + penalty * identity, known.T)
    if asked is not None:
        return asked @ (solved @ truth)
    leverage = (known * solved.T).sum(1, keepdim=True) + 1 / len(known)
    return truth - (truth - known @ (solved @ truth)) / (1 - leverage).clamp(min=1e-3)


def _ridge(kernel: Tensor, truth: Tensor, across: Tensor | None, penalty: float) -> Tensor:
    """Kernel ridge regression with a constant term; without `across`, leaving each row out."""
    inverse = torch.linalg.inv(kernel + 1 + penalty * torch.eye(len(kernel), dtype=kernel.dtype))
    dual = inverse @ truth
    return truth - dual / inverse.diagonal()[:, None] if across is None else (across + 1) @ dual


def _neighbours(distances: Tensor, truth: Tensor, is_own: bool) -> Iterator[tuple[str, Tensor]]:
    # Ties would go to the first rows, and so let the order of sorted data pass for signal.
    generator = torch.Generator().manual_seed(0)
    distances = distances + 1e-9 * torch.rand(distances.shape, generator=generator).double()
    if is_own:
        distances.fill_diagonal_(torch.inf)
    nearest = distances.topk(min(_NEIGHBOURS, max(len(truth) // 4, 1)), largest=False).indices
    yield "nearest neighbours", truth[nearest].mean(1)


def _forest(known: Tensor, truth: Tensor, asked: Tensor | None) -> Tensor:
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(
        _TREES,
        min_samples_leaf=2,
        max_features=min(known.shape[1], 16),
        bootstrap=True,
        oob_score=asked is None,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"):  # of a row that every tree has drawn
        forest.fit(known.numpy(), truth.squeeze(1).numpy())
    if asked is None:
        return torch.from_numpy(forest.oob_prediction_).reshape(len(known), -1)
    return torch.from_numpy(forest.predict(asked.clamp(-1e9, 1e9).numpy())).reshape(len(asked), -1)
