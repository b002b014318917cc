"""Hands an executor's own backward pass to autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, product
from typing import Any, Protocol

import torch
from torch import Tensor

from qmetric_lightning.simulator.higher_derivatives import KINDS, Source, differentiable_gradients
from qmetric_lightning.simulator.transforms import require_eager

_WANTED: dict[tuple[bool, ...], Any] = {
    flags: frozenset(compress(KINDS, flags)) for flags in product((False, True), repeat=3)
}
_NOTHING = _WANTED[False, False, False]


class Executor(Protocol):
    """A program in one precision on one device.

    It may have a twin `fused`, whose `forward` takes the inputs and weights in place of terms.
    """

    def forward(
        self, per_row: Tensor, shared: Tensor, amplitudes: Any, wanted: set[str]
    ) -> tuple[Tensor, Any]:
        """`(rows, width)` from terms `(rows, n)` and `(n,)` and amplitudes `(n, rows)` or None.

        Also a tape, from which `backward` finds the gradients by the arguments named in `wanted`.
        """

    def backward(self, tape: Any, by_output: Tensor) -> list[Tensor | None]:
        """The gradients by `forward`'s three tensors. A tape serves once."""


def wanted_gradients(per_row: Tensor, shared: Tensor, amplitudes: Tensor | None) -> Any:
    """The names of those that autograd will ask for."""
    flags = per_row.requires_grad, shared.requires_grad, getattr(amplitudes, "requires_grad", False)
    return _WANTED[flags] if torch.is_grad_enabled() else _NOTHING


def differentiable(executor: Executor, source: Source, wanted: Any) -> Callable[..., Tensor]:
    """From `forward`'s tensors, its outputs. `source` serves `create_graph=True` alone."""
    if wanted:
        return partial(_Differentiable.apply, (executor, wanted, source))
    return lambda per_row, shared, amplitudes=None: executor.forward(
        per_row, shared, amplitudes, wanted
    )[0]


def execute(
    executor: Executor, source: Source, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None
) -> Tensor:
    """The executor's outputs, differentiable."""
    wanted = wanted_gradients(per_row, shared, amplitudes)
    # Autograd will not save a tensor that was made in inference mode.
    if wanted and (per_row.is_inference() or shared.is_inference()):
        per_row, shared = per_row.clone(), shared.clone()
    return differentiable(executor, source, wanted)(per_row, shared, amplitudes)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Any, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None = None
    ) -> Tensor:
        outputs, tape = call[0].forward(per_row, shared, amplitudes, call[1])
        ctx.call = call, [tape]
        ctx.save_for_backward(per_row, shared, amplitudes)
        return outputs

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        require_eager(by_output)
        (executor, wanted, source), tapes = ctx.call
        if torch.is_grad_enabled():  # create_graph=True
            is_fused = getattr(executor, "is_fused", False)
            find = _through_terms if is_fused else differentiable_gradients
            return None, *find(source, ctx.saved_tensors, wanted, by_output)
        # The tape is dropped here, as a stored loss would otherwise keep its states in memory.
        # A second backward pass, after retain_graph, simulates again.
        tape = tapes.pop() if tapes else executor.forward(*ctx.saved_tensors, wanted)[1]
        by_per_row, by_shared, by_amplitudes = executor.backward(tape, by_output)
        return None, by_per_row, by_shared, by_amplitudes


def _through_terms(
    source: Source, tensors: Sequence[Any], wanted: set[str], by_output: Tensor
) -> list[Tensor | None]:
    """The gradients of a fused executor, in a form that can be differentiated again."""
    job, executor = source.in_double(by_output.device, len(by_output))
    # Views of their own, in case one tensor was computed from another.
    views: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
    inputs, weights, amplitudes = views
    outputs = execute(executor, source, *job.term_values(inputs, weights), amplitudes)
    varied = {kind: view for kind, view in zip(KINDS, views, strict=True) if kind in wanted}
    found = torch.autograd.grad(
        outputs, list(varied.values()), by_output.to(outputs), create_graph=True, allow_unused=True
    )
    return list(map(dict(zip(varied, found, strict=True)).get, KINDS))
