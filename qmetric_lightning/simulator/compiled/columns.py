"""What the machine code holds for each row: 1, its own values, the shared ones, and its outputs."""

from collections.abc import Sequence

import numpy as np

from qmetric_lightning.simulator.circuit.expressions import ONE, Form
from qmetric_lightning.simulator.circuit.job import SimulationJob

Summand = tuple[int, int, float]
"""Two columns, and the factor of their product."""


class Columns:
    """Writes a job's angles as sums of products of two columns.

    The values are the job's terms or, if `fused`, its inputs and weights. That is enough for the
    usual encodings, such as 2(π - x)(π - y) and x · w, and spares their torch operations.
    """

    def __init__(self, job: SimulationJob, fused: bool, outputs: int) -> None:
        self.is_fused = fused
        tables = job.shared, job.per_row
        self._products = [(fused and table.products()) or {} for table in tables]
        terms: list[Sequence[int]]
        if fused:
            counts = job.num_inputs, job.num_weights
            # A row's expressions number the weights after the inputs, as the columns do.
            terms = [range(job.num_weights), range(sum(counts))]
        else:
            terms = [table.columns() for table in tables]
            counts = len(terms[1]), len(terms[0])
        self.per_row = range(1, 1 + counts[0])
        self.shared = range(self.per_row.stop, self.per_row.stop + counts[1])
        self.outputs = range(self.shared.stop, self.shared.stop + outputs)
        self._columns = [
            {ONE: 0} | {term: at for at, term in enumerate(own, first)}
            for own, first in zip(terms, (self.shared.start, 1), strict=True)
        ]

    def summands(self, angle: Form, per_row: bool, times: float = 1) -> list[Summand]:
        """Of a multiple of the angle."""
        columns, products = self._columns[per_row], self._products[per_row]
        summands = []
        for term, factor in angle.items():
            left, right = products.get(term) or ({term: 1.0}, {ONE: 1.0})
            summands += [
                (columns[one], columns[other], times * factor * a * b)
                for one, a in left.items()
                for other, b in right.items()
            ]
        return summands


def summand_tables(axes: Sequence[Sequence[Summand]]) -> dict[str, np.ndarray]:
    """The arrays from which `column_steps` finds each axis's angle, by their argument's name."""
    summands = [summand for own in axes for summand in own]
    return {
        "first_summands": np.cumsum([0, *map(len, axes)], dtype=np.int64),
        "summands": np.array([summand[:2] for summand in summands], np.int64),
        "factors": np.array([summand[2] for summand in summands], np.float64),
    }
