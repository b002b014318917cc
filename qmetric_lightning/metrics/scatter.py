"""The state of the metrics that depend on how all samples scatter about their common mean."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from qmetric_lightning.metrics.base import PreciseMetric


class Moments(NamedTuple):
    """A summary of some rows, whose size does not depend on their number."""

    samples: Tensor
    mean: Tensor
    scatter: Tensor

    def pack(self) -> Tensor:
        """One matrix, since TorchMetrics states hold only tensors."""
        return torch.vstack([self.samples.expand_as(self.mean), self.mean, self.scatter])

    @classmethod
    def unpack(cls, packed: Tensor) -> "Moments":
        return cls(packed[0, 0].real, packed[1], packed[2:])


class ScatterMetric(PreciseMetric):
    """Keeps the rows while they take less room than their scatter matrix, then only the moments.

    For N rows of d columns the state is O(min(N, d) · d). Moments are about their own mean, so
    that a small spread survives beside a large mean.

    Args:
        name: Of the state. MetricCollection updates metrics of one name together.
    """

    state_dtype: ClassVar[torch.dtype] = torch.float64

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._state_names = (f"{name}_rows", f"{name}_moments")
        for state_name in self._state_names:
            self.add_state(state_name, [], dist_reduce_fx=None)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Gather every rank's state."""
        # Lists are gathered entry by entry, so each rank must bring exactly one, data or not.
        self._condense()
        nothing = torch.empty(0, 0, dtype=self.state_dtype, device=self.device)
        for parts in self._lists():
            if len(parts) != 1:
                parts[:] = [torch.cat(parts) if parts else nothing]
        super().sync(*args, **kwargs)

    def _scatter(self, centred: Tensor) -> Tensor:
        return centred.mH @ centred

    def _most_rows(self, columns: int) -> int:
        """The number of rows that take as much room as their `_scatter`."""
        return columns

    def _add_rows(self, rows: Tensor) -> None:
        if rows.numel():
            self._require_width(rows.shape[1])
            # A copy, because callers reuse their buffers.
            self._lists()[0].append(rows.to(self.device, self.state_dtype, copy=True))
            self._condense()

    def _summary(self) -> Tensor | Moments:
        """All that was added: the rows themselves if they are few, or else their moments."""
        self._condense()
        rows, moments = self._lists()
        if rows and not moments:
            return rows[0] if len(rows) == 1 else torch.cat(rows)
        if moments:
            return self._merge(rows, moments)
        return torch.empty(0, 0, dtype=self.state_dtype, device=self.device)

    def _lists(self) -> list[list[Tensor]]:
        # Change these in place only: the metrics of a collection's group share them.
        return [getattr(self, name) for name in self._state_names]

    def _require_width(self, columns: int) -> None:
        for part in (part for parts in self._lists() for part in parts if part.numel()):
            if part.shape[1] != columns:
                raise ValueError(
                    f"Every batch must have the same number of columns; got {part.shape[1]} and "
                    f"{columns}. Call reset() before measuring something else."
                )

    def _condense(self) -> None:
        rows, moments = self._lists()
        for parts in (rows, moments):
            parts[:] = [part for part in parts if part.numel()]
        if not rows and not moments:
            return
        columns = (rows or moments)[-1].shape[1]
        self._require_width(columns)
        if len(moments) > 1 or sum(map(len, rows)) > self._most_rows(columns):
            moments[:] = [self._merge(rows, moments).pack()]
            rows.clear()

    def _merge(self, rows: list[Tensor], packed: list[Tensor]) -> Moments:
        groups = [Moments.unpack(part) for part in packed]
        if rows:
            matrix = torch.cat(rows)
            mean = matrix.mean(0)
            samples = matrix.new_full((), len(matrix), dtype=torch.float64)
            groups.append(Moments(samples, mean, self._scatter(matrix.sub_(mean))))
        merged = groups[0]
        for group in groups[1:]:
            # Chan, Golub and LeVeque's pairwise update.
            samples, gap = merged.samples + group.samples, group.mean - merged.mean
            share = group.samples / samples
            between = self._scatter(gap[None]) * (merged.samples * share)
            merged = Moments(
                samples, merged.mean + share * gap, between.add_(merged.scatter).add_(group.scatter)
            )
        return merged
