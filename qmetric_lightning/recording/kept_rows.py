"""From the rows that a run has kept to the sets that it is judged on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qmetric_lightning.inquiry.rows import Rows, field_key, read_rows
from qmetric_lightning.inquiry.scored_sets import (
    ScoredSets,
    as_validated,
    weakest_head,
    with_own_targets,
)
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.recording.row_store import RowStore, widest_shapes


@dataclass(frozen=True)
class KeptRows:
    training: RowStore
    validation: RowStore
    heads: Sequence[TracedStep]
    """The traced step, once for each head of the model."""
    target: str | None
    """The path of the targets' field: that of the first head, if there are several."""

    def judged_sets(
        self, logged: Mapping[str, Any], known: Collection[int]
    ) -> tuple[ScoredSets, dict[str, Any]]:
        """The sets, and clues for the record. `known` is as in `TracedStep.describe`."""
        several = [self._sets(step, step.target_field) for step in self.heads[1:]]
        first = self._sets(next(iter(self.heads), None), self.target)
        sets, targets = weakest_head([first, *several])
        clues: dict[str, Any] = {}
        if sets.step:
            clues["traced"] = sets.step.describe(known) | {"targets": targets}
        if checked := with_own_targets(sets, logged):
            sets, clues["input_shift"] = checked
            clues["goal"] = {"validation_only": True}
        elif len(self.heads) == 1:
            sets = as_validated(sets, self._rows(self.validation, None, self.target), logged)
        return sets, clues

    def _sets(self, step: TracedStep | None, target: str | None) -> ScoredSets:
        training = self._rows(self.training, step, target)
        if training and self.training.is_stale:
            training = replace(training, predictions=None)
        return ScoredSets(training, self._rows(self.validation, step, target), step)

    def _rows(self, store: RowStore, step: TracedStep | None, target: str | None) -> Rows | None:
        return read_rows(store.columns(self._padded), target, step) if store.rows else None

    @cached_property
    def _padded(self) -> dict[str, list[int]]:
        inputs = [field_key(path) for head in self.heads for path in head.input_fields]
        return widest_shapes((self.training, self.validation), inputs)
