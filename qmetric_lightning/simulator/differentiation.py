"""Hands an executor's own backward pass to autograd."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from qmetric_lightning.simulator.higher_derivatives import KINDS, Source, differentiable_gradients
from qmetric_lightning.simulator.transforms import require_eager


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
    tensors = per_row, shared, amplitudes
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        # Autograd will not save a tensor that was made in inference mode.
        saveable = [t.clone() if t is not None and t.is_inference() else t for t in tensors]
        return _Differentiable.apply(*saveable, executor, source)
    return executor.forward(*tensors, set())[0]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        per_row: Tensor,
        shared: Tensor,
        amplitudes: Tensor | None,
        executor: Executor,
        source: Source,
    ) -> Tensor:
        wanted = {kind for kind, needs in zip(KINDS, ctx.needs_input_grad, strict=False) if needs}
        outputs, ctx.tape = executor.forward(per_row, shared, amplitudes, wanted)
        ctx.executor, ctx.wanted, ctx.source = executor, wanted, source
        ctx.save_for_backward(per_row, shared, amplitudes)
        return outputs

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        require_eager(by_output)
        if torch.is_grad_enabled():  # create_graph=True
            find = (
                _through_terms if getattr(ctx.executor, "is_fused", 0) else differentiable_gradients
            )
            return *find(ctx.source, ctx.saved_tensors, ctx.wanted, by_output), None, None
        if torch.is_autocast_enabled(by_output.device.type):
            with torch.autocast(by_output.device.type, enabled=False):
                return _Differentiable.backward(ctx, by_output)
        # The tape is dropped here, as a stored loss would otherwise keep its states in memory.
        # A second backward pass, after retain_graph, simulates again.
        tape = ctx.tape or ctx.executor.forward(*ctx.saved_tensors, ctx.wanted)[1]
        ctx.tape = None
        return *ctx.executor.backward(tape, by_output), None, None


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
