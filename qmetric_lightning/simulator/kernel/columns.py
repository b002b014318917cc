"""What the kernel holds for each row: 1, its own values, the shared ones, and its outputs."""

from collections.abc import Sequence

from qmetric_lightning.simulator.circuit.expressions import ONE
from qmetric_lightning.simulator.circuit.job import PauliTerm, SimulationJob
from qmetric_lightning.simulator.kernel.real_circuit import RealAxis

Summand = tuple[int, int, float]
"""Two columns, and the factor of their product."""


class Columns:
    """Writes a job's angles as sums of products of two columns.

    The values are the job's terms or, if `fused`, its inputs and weights. That is enough for the
    usual encodings, such as 2(π - x)(π - y) and x · w, and spares their torch operations.
    """

    def __init__(self, job: SimulationJob, fused: bool) -> None:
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
        outputs = job.measurand.width if job.measurand.kind == "expectations" else 0
        self.outputs = range(self.shared.stop, self.shared.stop + outputs)
        self._columns = [
            {ONE: 0} | {term: at for at, term in enumerate(own, first)}
            for own, first in zip(terms, (self.shared.start, 1), strict=True)
        ]

    def summands(self, axis: RealAxis) -> list[Summand]:
        """Of a rotation's angle. A term has one: the output that it adds to."""
        if isinstance(axis.source, PauliTerm):
            output, _, coefficient = axis.source
            return [(self.outputs[output], 0, axis.factor * coefficient)]
        _, angle, per_row = axis.source
        columns, products = self._columns[per_row], self._products[per_row]
        summands = []
        for term, factor in angle.items():
            left, right = products.get(term) or ({term: 1.0}, {ONE: 1.0})
            summands += [
                (columns[one], columns[other], axis.factor * factor * a * b)
                for one, a in left.items()
                for other, b in right.items()
            ]
        return summands
