"""Hands an executor's own backward pass to autograd."""

from collections.abc import Sequence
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


def execute(
    executor: Executor, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, source: Source
) -> Tensor:
    """The executor's outputs, differentiable. `source` serves `create_graph=True` alone."""
    wanted = _WANTED[
        per_row.requires_grad,
        shared.requires_grad,
        amplitudes is not None and amplitudes.requires_grad,
    ]
    if not (wanted and torch.is_grad_enabled()):
        return executor.forward(per_row, shared, amplitudes, _NOTHING)[0]
    # Autograd will not save a tensor that was made in inference mode.
    if per_row.is_inference() or shared.is_inference():
        per_row, shared = per_row.clone(), shared.clone()
    return _Differentiable.apply(per_row, shared, amplitudes, (executor, wanted, source))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, per_row: Tensor, shared: Tensor, amplitudes: Tensor | None, call: tuple[Any, ...]
    ) -> Tensor:
        outputs, ctx.tape = call[0].forward(per_row, shared, amplitudes, call[1])
        ctx.call = call
        ctx.save_for_backward(per_row, shared, amplitudes)
        return outputs

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        require_eager(by_output)
        executor, wanted, source = ctx.call
        if torch.is_grad_enabled():  # create_graph=True
            is_fused = getattr(executor, "is_fused", False)
            find = _through_terms if is_fused else differentiable_gradients
            return *find(source, ctx.saved_tensors, wanted, by_output), None
        if torch.is_autocast_enabled("cpu" if by_output.is_cpu else "cuda"):
            with torch.autocast(by_output.device.type, enabled=False):
                return _Differentiable.backward(ctx, by_output)
        # The tape is dropped here, as a stored loss would otherwise keep its states in memory.
        # A second backward pass, after retain_graph, simulates again.
        tape = ctx.tape or executor.forward(*ctx.saved_tensors, wanted)[1]
        ctx.tape = None
        return *executor.backward(tape, by_output), None


def _through_terms(
    source: Source, tensors: Sequence[Any], wanted: set[str], by_output: Tensor
) -> list[Tensor | None]:
    """The gradients of a fused executor, in a form that can be differentiated again."""
    job, executor = source.in_double(by_output.device, len(by_output))
    # Views of their own, in case one tensor was computed from another.
    views: list[Any] = [t if t is None else t.view_as(t) for t in tensors]
    inputs, weights, amplitudes = views
    outputs = execute(executor, *job.term_values(inputs, weights), amplitudes, source)
    varied = {kind: view for kind, view in zip(KINDS, views, strict=True) if kind in wanted}
    found = torch.autograd.grad(
        outputs, list(varied.values()), by_output.to(outputs), create_graph=True, allow_unused=True
    )
    return list(map(dict(zip(varied, found, strict=True)).get, KINDS))
