"""Second and higher derivatives of any executor, from its own first ones.

Along a line in the angles a circuit's outputs are a sum of waves, and the gates bound their
frequency. So central differences of the exact gradient, in float64 and at a step fitted to that
bound, are good to about 1e-11 of the outputs' scale for second derivatives, and 1e-8 for fourth.
They need no other simulator, and their memory does not grow with the circuit's depth.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.job import SimulationJob
from qmetric_lightning.simulator.transforms import require_eager

if TYPE_CHECKING:
    from qmetric_lightning.simulator.differentiation import Executor

KINDS = ("per_row", "shared", "amplitudes")
"""The names of an executor's three tensors."""

_ROUNDING = 2.0**-52
# Richardson's extrapolation: (multiple of the step, weight). The step's square cancels.
_EXTRAPOLATION = (1, 4 / 3), (2, -1 / 3)
_RATES: WeakKeyDictionary[SimulationJob, dict[str, Tensor]] = WeakKeyDictionary()


class Source(Protocol):
    """Where an executor came from."""

    def in_double(self, device: torch.device, rows: int) -> tuple[SimulationJob, "Executor"]:
        """The job, and an executor of it in float64."""


def differentiable_gradients(
    source: Source,
    tensors: Sequence[Any],
    wanted: set[str],
    by_output: Tensor,
) -> list[Tensor | None]:
    """What `Executor.backward` gives, as a function that autograd can differentiate again."""
    given = dict(zip(KINDS, tensors, strict=True))
    job, executor = source.in_double(by_output.device, len(by_output))
    point = _Point(job, executor, given, [kind for kind in KINDS if kind in wanted])
    flat = torch.cat([given[kind].double().flatten() for kind in point.varied])
    double = torch.complex128 if by_output.is_complex() else torch.float64
    gradients = point.split(_Derivative.apply(point, flat, by_output.to(double))[0])
    return [gradients[kind].to(given[kind].dtype) if kind in wanted else None for kind in KINDS]


class _Point:
    """An executor around given tensors. Those that vary are packed into one flat vector."""

    def __init__(
        self, job: SimulationJob, executor: "Executor", given: dict[str, Any], varied: list[str]
    ) -> None:
        self._job, self._executor, self.varied = job, executor, varied
        self._given: dict[str, Any] = {
            kind: None if tensor is None else tensor.detach().double()
            for kind, tensor in given.items()
        }
        self._sizes = [given[kind].numel() for kind in varied]

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self.varied, flat.split_with_sizes(self._sizes), strict=True)
        return {kind: part.reshape(self._given[kind].shape) for kind, part in parts}

    def run(self, flat: Tensor, by_output: Tensor) -> tuple[Tensor, Tensor]:
        """The flat gradient of `by_output` · outputs, and the outputs."""
        per_row, shared, amplitudes = (self._given | self.split(flat)).values()
        outputs, tape = self._executor.forward(per_row, shared, amplitudes, set(self.varied))
        found: Any = dict(zip(KINDS, self._executor.backward(tape, by_output), strict=True))
        return torch.cat([found[kind].flatten() for kind in self.varied]), outputs

    def frequency(self, direction: Tensor) -> float:
        """A bound on how fast any output oscillates along `direction`."""
        if self._job not in _RATES:
            _RATES[self._job] = _rates(self._job)
        rates, total = _RATES[self._job], 0.0
        for kind, part in self.split(direction.abs().nan_to_num(0, 0)).items():
            is_state = kind == "amplitudes"  # the outputs are at most quadratic in these
            total += float((part.sum(0) if is_state else part @ rates[kind].to(part.device)).max())
        return total


def _rates(job: SimulationJob) -> dict[str, Tensor]:
    """For each term, the radians by which all gates together turn when it changes by 1."""
    tables = {"per_row": job.per_row, "shared": job.shared}
    rates = {kind: dict.fromkeys(table.columns(), 0.0) for kind, table in tables.items()}
    for gate, form in job.angles.items():
        spread = max(np.ptp(gate.generator), np.abs(gate.generator).max())
        for term in form.keys() - {ONE}:
            rates["per_row" if gate.per_row else "shared"][term] += abs(form[term]) * spread
    return {kind: torch.tensor([*own.values()], dtype=torch.float64) for kind, own in rates.items()}


class _Derivative(torch.autograd.Function):
    """The mixed derivative of `_Point.run`'s two results along any number of directions.

    Both are linear in each direction, so their own derivatives are of the same form. Each order
    is thus taken afresh from exact gradients, and no error is differentiated.
    """

    @staticmethod
    def forward(
        ctx: Any, point: _Point, flat: Tensor, by_output: Tensor, *directions: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.point = point
        ctx.save_for_backward(flat, by_output, *directions)
        ctx.set_materialize_grads(False)
        if not directions:
            return point.run(flat, by_output)
        order, frequencies = len(directions), [point.frequency(d) for d in directions]
        gradient, outputs = torch.zeros_like(flat), torch.zeros_like(by_output)
        if not all(frequencies) and all(d.isfinite().all() for d in directions):
            return gradient, outputs
        units = torch.stack([d / (f or 1) for d, f in zip(directions, frequencies, strict=True)])
        step = _ROUNDING ** (1 / (order + 4))  # where truncation and rounding balance
        for (multiple, share), signs in product(_EXTRAPOLATION, product((1, -1), repeat=order)):
            shifts = flat.new_tensor(signs).mul_(multiple * step)
            weight = share * prod(signs) * prod(f / (2 * multiple * step) for f in frequencies)
            own = point.run(torch.addmv(flat, units.T, shifts), by_output)
            gradient.add_(own[0], alpha=weight)
            outputs.add_(own[1], alpha=weight)
        return gradient, outputs

    @staticmethod
    def backward(
        ctx: Any, by_gradient: Tensor | None, by_outputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if given := [each for each in (by_gradient, by_outputs) if each is not None]:
            require_eager(*given)
        flat, by_output, *directions = ctx.saved_tensors
        totals: list[Tensor | None] = [None] * len(ctx.needs_input_grad)

        def add(at: int, value: Tensor) -> None:
            total = totals[at]
            totals[at] = value if total is None else total + value

        def derivative(*arguments: Tensor) -> tuple[Tensor, Tensor]:
            return _Derivative.apply(ctx.point, flat, *arguments)

        if by_gradient is not None:
            for at, value in enumerate(derivative(by_output, *directions, by_gradient), 1):
                add(at, value)
        if by_outputs is not None:
            add(1, derivative(by_outputs, *directions)[0])
        for index in range(len(directions)):
            if ctx.needs_input_grad[index + 3]:
                others = directions[:index] + directions[index + 1 :]
                if by_gradient is not None:
                    add(index + 3, derivative(by_output, *others, by_gradient)[0])
                if by_outputs is not None:
                    add(index + 3, derivative(by_outputs, *others)[0])
        return tuple(totals)
