"""One circuit's entry in a ranking."""

import math
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from qmetric_lightning.report.privacy import shareable_text
from qmetric_lightning.report.record import Number
from qmetric_lightning.report.tables import Cell, IntervalCell, with_error
from qmetric_lightning.report.views.formatting import (
    bins_are_blind,
)


class RankedCircuit(BaseModel):
    """One circuit's measurements. The dictionaries are as in a `Report`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: Annotated[str, AfterValidator(shareable_text)]
    rank: int | None = None
    """From 1, the most expressive. None if its expressibility could not be measured."""
    qubits: int
    parameters: int
    depth: int | None = None
    """In standard gates."""
    drawing: str | None = None
    """As text, with no line folded. None if it has too many gates."""
    metrics: dict[str, Number] = {}
    intervals: dict[str, tuple[Number, Number]] = {}
    standard_errors: dict[str, Number] = {}
    references: dict[str, Number] = {}
    skipped: dict[str, str] = {}
    fisher_eigenvalues: list[Number] = []
    """At a random point, largest first."""
    redundant_parameters: int | None = None
    lie_dimension: int | None = None
    """Of the generators of all gates with a parameter."""
    lie_dimension_is_exact: bool = True
    lie_dimension_is_upper_bound: bool = False
    """If it is neither, it is a lower bound."""
    fidelity_counts: list[int] = []
    """The pairs in each bin of equal width."""
    haar_bin_counts: list[int] = []
    """The pairs in each bin of equal Haar probability."""

    @property
    def is_too_wide_for_kl(self) -> bool:
        """Whether its equal-width divergence was measured on blind bins."""
        return bool(self.fidelity_counts) and bins_are_blind(self.qubits, len(self.fidelity_counts))

    def cell(self, key: str, with_interval: bool) -> Cell:
        """A metric for a table."""
        if key not in self.metrics or (key == "expressibility_kl" and self.is_too_wide_for_kl):
            return self.metrics.get(key)
        cell = with_error(self.metrics[key], self.intervals.get(key), self.standard_errors.get(key))
        if isinstance(cell, IntervalCell) and not with_interval:
            return float(cell.round(cell.value))
        return cell

    def lie_cell(self) -> Cell:
        """The Lie dimension for a table."""
        if self.lie_dimension is None or self.lie_dimension_is_exact:
            return self.lie_dimension
        if self.lie_dimension_is_upper_bound:
            return IntervalCell(math.nan, 0, self.lie_dimension, "bound")
        return IntervalCell(math.nan, self.lie_dimension, math.inf, "bound")

    def sizes(self) -> list[Cell]:
        """Its qubits, parameters, redundant parameters and depth."""
        return [self.qubits, self.parameters, self.redundant_parameters, self.depth]
