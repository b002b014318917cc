"""Divides observables among jobs: one for all, or one for each small light cone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.simulator.circuit.gates import Lowered
from qmetric_lightning.simulator.circuit.job import Measurand, PauliTerm, SimulationJob
from qmetric_lightning.simulator.circuit.light_cone import light_cone

# A simulation's fixed cost is about that of this many amplitudes in each row.
_OVERHEAD_AMPLITUDES = 2**8


def expectation_jobs(
    gates: Sequence[Lowered],
    inputs: Sequence[Parameter],
    weights: Sequence[Parameter],
    observables: Sequence[SparsePauliOp],
) -> Iterator[SimulationJob]:
    """Jobs whose results add up to the observables' expectation values."""
    for terms in _divide(gates, pauli_terms(observables)):
        cone = _cone(gates, terms)
        measurand = Measurand("expectations", sorted(_qubits(cone, terms)), len(observables), terms)
        yield SimulationJob(cone, inputs, weights, measurand)


def pauli_terms(observables: Sequence[SparsePauliOp]) -> list[PauliTerm]:
    terms = []
    for number, observable in enumerate(observables):
        if observable.coeffs.dtype == object:
            raise UnsupportedCircuitError(
                f"Observable {number} has parameters in its coefficients. Bind them first."
            )
        for labels, qubits, coefficient in observable.simplify(atol=0, rtol=0).to_sparse_list():
            if abs(coefficient.imag) > 1e-8 * abs(observable.coeffs).max():
                raise UnsupportedCircuitError(
                    f"Observable {number} is not Hermitian: {labels} has coefficient {coefficient}."
                )
            terms.append(
                PauliTerm(number, dict(zip(qubits, labels, strict=True)), coefficient.real)
            )
    return terms


def _cone(gates: Sequence[Lowered], terms: Sequence[PauliTerm]) -> list[Lowered]:
    paulis = [item for term in terms for item in term.paulis.items()]
    return light_cone(
        gates,
        diagonal=(qubit for qubit, pauli in paulis if pauli == "Z"),
        off_diagonal=(qubit for qubit, pauli in paulis if pauli != "Z"),
    )


def _qubits(cone: Sequence[Lowered], terms: Sequence[PauliTerm]) -> frozenset[int]:
    return frozenset().union(*(gate.qubits for gate in cone), *(term.paulis for term in terms))


def _divide(gates: Sequence[Lowered], terms: list[PauliTerm]) -> list[list[PauliTerm]]:
    def cost(qubits: frozenset[int]) -> int:
        return 2 ** len(qubits) + _OVERHEAD_AMPLITUDES

    together = cost(_qubits(_cone(gates, terms), terms))
    by_cone: dict[frozenset[int], list[PauliTerm]] = defaultdict(list)
    for term in terms:
        by_cone[_qubits(_cone(gates, [term]), [term])].append(term)
        if sum(map(cost, by_cone)) >= together:
            return [terms]
    return list(by_cone.values())
