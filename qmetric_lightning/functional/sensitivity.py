"""How far a function's output moves when its input is nudged."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.functional.arguments import Values, as_real, as_tensor, require_count

DEFAULT_DIRECTIONS = 16

_HALF_PRECISION = (torch.float16, torch.bfloat16)
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def qos(
    fn: Callable[[Tensor], Tensor],
    inputs: Values,
    epsilon: float = 0.01,
    seed: int = 0,
    *,
    directions: int = DEFAULT_DIRECTIONS,
) -> Tensor:
    """Quantum output sensitivity: the mean of ‖f(x + ε) − f(x)‖² / ‖ε‖² over Gaussian ε.

    A sample's perturbations depend on the seed and on its own values only, so neither the order
    of the samples nor their split into batches matters. No global generator is used.

    Args:
        fn: Maps (samples, ...) to (samples, ...), deterministically: sampling noise or dropout
            would swamp the result. It is called once, and once more for each direction.
        inputs: Shape (samples, ...), in float32 or float64.
        epsilon: The standard deviation of each component of ε.
        seed: Selects the perturbations.
        directions: The most perturbations for each sample. A sample of d <= `directions` values
            gets d orthogonal ones, which is exact for a linear map. 1 is the cheapest.

    Returns:
        A scalar: 0 for a constant function, NaN for empty input or non-finite values.

    >>> qos(lambda x: 3 * x, [[0.1, 0.2], [0.3, 0.4]])
    tensor(9.0000, dtype=torch.float64)
    """
    total, count = sensitivity_sum(fn, inputs, epsilon, seed, directions)
    return total / count


def sensitivity_sum(
    fn: Callable[[Tensor], Tensor], inputs: Values, epsilon: float, seed: int, directions: int
) -> tuple[Tensor, Tensor]:
    """The sum of the ratios that `qos` averages, and their number."""
    require_perturbation_settings(epsilon, seed, directions)
    if not callable(fn):
        raise ValueError(f"fn must be a function of the inputs; got {type(fn).__name__}")
    device = inputs.device if isinstance(inputs, Tensor) else torch.device("cpu")
    points = as_real(inputs, "inputs")
    if points.ndim == 0:
        raise ValueError("inputs must have shape (samples, ...); got a single number")
    if not points.is_floating_point():
        points = points.to(torch.get_default_dtype())
    _require_full_precision(points, "inputs")
    total = points.new_zeros((), dtype=torch.float64)
    count = torch.zeros_like(total)
    if not points.numel():
        return total, count

    def outputs_at(batch: Tensor) -> Tensor:
        # fn gets a copy, in case it works in place.
        outputs = as_tensor(fn(batch.to(device, copy=True)), "The output of fn")
        if outputs.shape[:1] != batch.shape[:1]:
            raise ValueError(
                f"fn must return one row for each of the {len(batch)} samples; "
                f"got shape {tuple(outputs.shape)}"
            )
        _require_full_precision(outputs, "The output of fn")
        precise = outputs.to(batch.device, torch.promote_types(outputs.dtype, torch.float64))
        return precise.reshape(len(batch), -1)

    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        outputs = outputs_at(points).clone()
        for moved in perturbed(points, epsilon, seed, directions):
            shift = (moved - points).reshape(len(points), -1)
            ratios, did_move = squared_ratios(outputs_at(moved) - outputs, shift)
            total += ratios.sum()
            count += did_move.sum()
    return total, count


def perturbed(points: Tensor, epsilon: float, seed: int, directions: int) -> Iterator[Tensor]:
    """The samples, moved in each of their directions in turn."""
    for step in _gaussian_steps(points.reshape(len(points), -1), seed, directions):
        yield points + (epsilon * step).to(points).view(points.shape)


def squared_ratios(change: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """‖change‖² / ‖shift‖² along the last dimension, and which of them count. The others are 0."""
    # Rounding changes a step, and now and then swallows one, which is then left out.
    distance = torch.linalg.vector_norm(shift, dim=-1)
    did_move = distance != 0
    ratios = (torch.linalg.vector_norm(change, dim=-1) / distance).square_()
    return ratios.where(did_move, 0), did_move


def require_perturbation_settings(epsilon: float, seed: int, directions: int) -> None:
    """Refuse settings that `qos` cannot use."""
    if not 0 < epsilon < math.inf:
        raise ValueError(f"epsilon must be positive and finite; got {epsilon!r}")
    require_count(seed, "seed")
    require_count(directions, "directions", 1)


def _require_full_precision(values: Tensor, name: str) -> None:
    if values.dtype in _HALF_PRECISION:
        raise ValueError(
            f"{name} must be float32 or float64; got {values.dtype}, whose rounding is as large "
            "as the perturbation. Run the function in float32 for this metric."
        )


def _gaussian_steps(rows: Tensor, seed: int, directions: int) -> Iterator[Tensor]:
    """Standard normal perturbations of shape (samples, width), one for each direction."""
    width = rows.shape[1]
    offsets = np.arange(1, width + 1, dtype=np.uint64) * _GOLDEN_GAMMA
    # Hashing float32 bits gives a sample the same steps in either precision; + 0 turns -0 into 0.
    bits = (rows.float() + 0.0).cpu().numpy().view(np.uint32)
    keys = _scramble(bits + _scramble(offsets + np.uint64(seed % 2**64))).sum(1, keepdims=True)

    def draw(direction: int) -> Tensor:
        words = _scramble(_scramble(keys + np.uint64(direction)) + offsets)
        return torch.special.ndtri(torch.from_numpy(((words >> np.uint64(12)) + 0.5) / 2**52))

    if not 1 < width <= directions:
        yield from map(draw, range(min(width, directions)))
        return
    # Gram-Schmidt keeps each direction uniform, so with its old length each is still Gaussian.
    normals = torch.stack([draw(direction) for direction in range(width)], dim=2)
    frame, triangle = torch.linalg.qr(normals)
    lengths = torch.linalg.vector_norm(normals, dim=1).copysign(triangle.diagonal(dim1=1, dim2=2))
    yield from (frame * lengths[:, None]).permute(2, 0, 1).contiguous()


def _scramble(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. Library generators cannot take one seed for each row."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
