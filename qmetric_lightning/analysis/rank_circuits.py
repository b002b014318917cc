"""Measures several circuits alike, and ranks them by expressibility."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from qmetric_lightning.analysis.fisher_spectrum import fisher_spectrum
from qmetric_lightning.analysis.inspection import LAYER_NAME, measure_circuit
from qmetric_lightning.analysis.lie_dimension import lie_dimension
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.parameter_roles import assign_roles
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.quantities.expressibility import EXPRESSIBILITY_KEYS
from qmetric_lightning.quantities.settings import Sampling, Settings
from qmetric_lightning.report.ranked_circuit import RankedCircuit
from qmetric_lightning.report.ranking import RANK_KEY, Ranking
from qmetric_lightning.report.storage import library_versions
from qmetric_lightning.simulator import flatten, is_measurement, logical_qubits
from qmetric_lightning.simulator.circuit.instructions import walk

_LIE_LIMIT = 20_000  # every algebra of up to 7 qubits, in about a second at worst
_BOUND = "Its angles are all numbers. With --free-angles, each counts as a parameter."


def rank_circuits(
    circuits: Mapping[str, QuantumCircuit], *, pairs: int, bins: int, seed: int, memory_budget: int
) -> Ranking:
    """Measure the circuits. One that cannot be simulated comes last, with the reason."""
    settings: dict[str, Any] = {"pairs": pairs, "bins": bins, "seed": seed}
    settings["memory_budget"] = memory_budget
    with progress_bar("Measuring circuits", len(circuits) * pairs) as advance:
        rows = [_measure(name, circuit, settings, advance) for name, circuit in circuits.items()]
    ranked = sorted((r for r in rows if RANK_KEY in r.metrics), key=lambda r: r.metrics[RANK_KEY])
    for rank, row in enumerate(ranked, 1):
        row.rank = rank
    unranked = [row for row in rows if row.rank is None]
    return Ranking(circuits=ranked + unranked, settings=settings, versions=library_versions())


def free_angles(circuit: QuantumCircuit) -> QuantumCircuit:
    """The circuit in standard gates, with a parameter of its own in place of each angle."""
    freed, count = circuit.copy_empty_like(), 0
    for instruction, qubits in walk(circuit):
        gate = instruction.operation
        if instruction.is_standard_gate() and gate.params and qubits:
            gate = gate.base_class(*(Parameter(f"θ{count}_{at}") for at in range(len(gate.params))))
            count += 1
        if is_measurement(instruction):
            freed.measure(qubits[0], 0)  # only its place matters: a later gate makes it mid-circuit
        elif qubits:
            freed.append(gate, qubits)
    return freed


def _measure(
    name: str, circuit: QuantumCircuit, settings: dict[str, Any], advance: Callable[[float], None]
) -> RankedCircuit:
    shared = {key: settings[key] for key in ("seed", "memory_budget")}
    sampling = Sampling(pairs=settings["pairs"], bins=settings["bins"], on_pairs=advance)
    report = measure_circuit(circuit, Settings(**shared), sampling, assign_roles(circuit), {})
    layer = report.layers[LAYER_NAME]
    row = RankedCircuit(
        name=name,
        qubits=len(logical_qubits(circuit)),
        parameters=circuit.num_parameters,
        drawing=layer.drawing,
        metrics=report.metrics,
        intervals=report.intervals,
        standard_errors=report.standard_errors,
        references=report.references,
        skipped=report.skipped,
        fidelity_counts=layer.get("fidelity_counts", []),
        haar_bin_counts=layer.get("haar_bin_counts", []),
    )
    with suppress(NotMeasurableError):  # the reason is that of QLR
        row.depth = flatten(circuit).depth()
    if not circuit.num_parameters:
        row.skipped |= dict.fromkeys(("qce", "qvc", *EXPRESSIBILITY_KEYS), _BOUND)
        return row
    try:
        dimension = lie_dimension(
            LayerCircuit(circuit, [], circuit.parameters, []), limit=_LIE_LIMIT
        )
    except NotMeasurableError as error:
        row.skipped["lie_dimension"] = str(error)
    else:
        row.lie_dimension_is_exact = dimension.is_exact
        row.lie_dimension_is_upper_bound = dimension.is_upper_bound
        has_ended = dimension.is_exact or dimension.is_upper_bound
        row.lie_dimension = int(dimension) if has_ended else min(int(dimension), _LIE_LIMIT)
    try:
        spectrum = fisher_spectrum(circuit, **shared)
    except NotMeasurableError as error:
        row.skipped["redundant_parameters"] = str(error)
    else:
        row.fisher_eigenvalues = spectrum.eigenvalues.tolist()
        row.redundant_parameters = spectrum.redundant
    return row
