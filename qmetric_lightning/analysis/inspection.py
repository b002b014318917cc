"""Every circuit metric of a Qiskit circuit, with no Trainer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import stdev

from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from scipy.special import stdtrit
from torch import Tensor

from qmetric_lightning.analysis.entanglement import measure_entanglement
from qmetric_lightning.analysis.expressibility import (
    DEFAULT_PAIRS,
    EXPRESSIBILITY_KEYS,
    measure_expressibility,
)
from qmetric_lightning.analysis.parameters import ParameterValues, assign_roles, bind
from qmetric_lightning.analysis.random_states import (
    estimate_qce,
    random_parameters,
    random_states,
    simulation_work,
)
from qmetric_lightning.analysis.structure import measure_structure
from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.functional import pairwise_qmi
from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.functional.entanglement import split_qubits
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.quantities.noise.fidelity import (
    Noise,
    describe_noise,
    measure_qcf,
    require_noise,
)
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.record import LayerRecord
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import library_versions
from qmetric_lightning.simulator import logical_qubits

LAYER_NAME = "circuit"
"""The name of an inspected circuit in `Report.layers`."""

_QCF_DRAWS = 32
_ENTROPY_GROUPS = 40
_PAIRWISE_AMPLITUDES = 2**18
# Some seconds of simulation, in the unit of `simulation_work`.
_EXPRESSIBILITY_WORK = 2**33
_FEWEST_PAIRS = 500
_MOST_GATES_DRAWN = 500
_BOUND = "The circuit has no free parameters. Pass it unbound, with the numbers as `values`."


def inspect_circuit(
    circuit: QuantumCircuit,
    *,
    values: ParameterValues | None = None,
    input_params: Iterable[Parameter | str] | None = None,
    weight_params: Iterable[Parameter | str] | None = None,
    subsystem: Sequence[int] | None = None,
    other: Sequence[int] | None = None,
    noise: Noise = None,
    draws: int | None = None,
    pairs: int | None = None,
    trajectories: int | None = None,
    seed: int = 0,
    memory_budget: int = DEFAULT_MEMORY_BUDGET,
) -> Report:
    """Measure a circuit, bound or not. What cannot be measured is in `skipped`, with the reason.

    Args:
        circuit: Any Qiskit circuit. Final measurements are ignored.
        values: Where to take EEE, QMI and QCF, as for `assign_parameters`. Parameters without a
            value are drawn uniformly from [0, 2π), and the metric is the mean over the draws.
        input_params: The parameters that carry data, or their names. QVC counts the others. By
            default those named like x, input, feature or data; `settings` records the choice.
        weight_params: The trainable parameters, as the other way to say it.
        subsystem: The qubits for EEE and QMI. By default the first half.
        other: The second set of qubits for QMI. By default the rest.
        noise: For QCF: an Aer `NoiseModel` or a backend. By default, depolarizing noise.
        draws: Random states for QCE, EEE and QMI. By default 2,000, fewer for large circuits.
        pairs: Pairs of states for expressibility. By default 5,000, fewer for large circuits.
            0 leaves expressibility and the entangling capability out.
        trajectories: Take QCF from this many trajectories. By default, only large circuits do.
        seed: Of all draws. No global generator is used.
        memory_budget: In bytes, for each measurement.

    >>> from qiskit.circuit.library import real_amplitudes, zz_feature_map
    >>> report = inspect_circuit(zz_feature_map(3, reps=1).compose(real_amplitudes(3, reps=3)))
    >>> [round(report.metrics[key], 2) for key in ("qlr", "qvc", "qce")]
    [0.64, 0.19, 0.94]
    """
    if not isinstance(circuit, QuantumCircuit):
        raise TypeError(
            f"circuit must be a QuantumCircuit; got {type(circuit).__name__}. For a QNN, pass "
            "qnn.circuit with weight_params=qnn.weight_params."
        )
    n_qubits = len(logical_qubits(circuit))
    if not n_qubits:
        raise ValueError("circuit must have at least one qubit in use; it has none.")
    roles = assign_roles(circuit, input_params, weight_params)
    sides = split_qubits(n_qubits, subsystem, other)
    require_noise(noise)
    require_count(seed, "seed")
    require_count(memory_budget, "memory_budget", 1)
    for name, count in {"draws": draws, "pairs": pairs, "trajectories": trajectories}.items():
        if count is not None and (name, count) != ("pairs", 0):
            require_count(count, name, 3)
    evaluated = circuit if values is None else bind(circuit, values)

    report = Report(
        layers={LAYER_NAME: LayerRecord(qubits=n_qubits, drawing=_draw(circuit))},
        versions=library_versions(),
        settings={
            "input_params": [parameter.name for parameter in roles.inputs],
            "weight_params": [parameter.name for parameter in roles.weights],
            "roles_guessed_from_names": roles.guessed,
            "parameters_with_values": circuit.num_parameters - evaluated.num_parameters,
            "subsystem": list(sides[0]),
            "other": list(sides[1]),
            "noise": describe_noise(noise),
            "seed": int(seed),
            "memory_budget": int(memory_budget),
        },
    )
    with _skipping(report, "qlr", "qvc"):
        report.metrics |= measure_structure(circuit, len(roles.weights))
        if not circuit.num_parameters:
            # Binding erased which numbers were trainable, so 0 would be a guess.
            del report.metrics["qvc"]
            report.skipped["qvc"] = _BOUND
    states = None
    with _skipping(report, "qce"):
        _require_unbound(circuit)
        states = random_states(circuit, draws=draws, seed=seed, memory_budget=memory_budget)
        _add_qce(report, states)
    with _skipping(report, "eee", "qmi"):
        if states is None or values is not None:
            states = random_states(evaluated, draws=draws, seed=seed, memory_budget=memory_budget)
        _add_entanglement(report, states, subsystem, other)
    del states
    with _skipping(report, "qcf"):
        _add_qcf(report, evaluated, noise, trajectories, seed, memory_budget)
    if pairs != 0:
        with _skipping(report, *EXPRESSIBILITY_KEYS):
            _require_unbound(circuit)
            _add_expressibility(report, circuit, pairs, seed, memory_budget)
    report.findings = diagnose(report)
    return report


@contextmanager
def _skipping(report: Report, *keys: str) -> Iterator[None]:
    try:
        yield
    except NotMeasurableError as error:
        report.skipped |= dict.fromkeys(keys, str(error))


def _require_unbound(circuit: QuantumCircuit) -> None:
    if not circuit.num_parameters:
        raise NotMeasurableError(_BOUND)


def _draw(circuit: QuantumCircuit) -> str | None:
    if len(circuit.data) > _MOST_GATES_DRAWN:
        return None
    return str(circuit.draw("text", fold=-1, idle_wires=circuit.layout is None))


def _add_estimate(
    report: Report, key: str, value: float, error: float | None, samples: int, most: float = 1
) -> None:
    report.metrics[key] = value
    if error is not None:
        # Student's t, since a large circuit's error may rest on a few samples.
        margin = error * float(stdtrit(samples - 1, 0.975))
        report.standard_errors[key] = error
        report.intervals[key] = (max(value - margin, 0), min(value + margin, most))


def _add_qce(report: Report, states: Tensor) -> None:
    estimate = estimate_qce(states)
    _add_estimate(report, "qce", estimate.value, estimate.standard_error, estimate.draws)
    report.references["qce"] = estimate.haar
    report.settings["draws"] = estimate.draws


def _add_entanglement(
    report: Report, states: Tensor, subsystem: Sequence[int] | None, other: Sequence[int] | None
) -> None:
    # The spread between groups of draws gives the standard error.
    groups = states.tensor_split(min(len(states), _ENTROPY_GROUPS))
    results = [measure_entanglement(group, subsystem, other) for group in groups]
    for key in ("eee", "qmi"):
        means = [result[key] for result in results]
        total = sum(mean * len(group) for mean, group in zip(means, groups, strict=True))
        error = stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
        _add_estimate(report, key, total / len(states), error, len(means), most=math.inf)
    few = states[: max(_PAIRWISE_AMPLITUDES // states.shape[1], 1)]
    report.layers[LAYER_NAME].pairwise_qmi = pairwise_qmi(few).tolist()


def _add_qcf(
    report: Report,
    circuit: QuantumCircuit,
    noise: Noise,
    trajectories: int | None,
    seed: int,
    memory_budget: int,
) -> None:
    estimate = measure_qcf(
        circuit,
        list(circuit.parameters),
        inputs=random_parameters(circuit, _QCF_DRAWS, seed),
        noise=noise,
        trajectories=trajectories,
        seed=seed,
        memory_budget=memory_budget,
    )
    samples = estimate.trajectories or estimate.rows
    _add_estimate(report, "qcf", estimate.value, estimate.standard_error, samples)
    report.settings |= {"qcf_draws": estimate.rows, "trajectories": estimate.trajectories}
    record = report.layers[LAYER_NAME]
    record.qcf_gates, record.qcf_noisy_gates = estimate.gates, estimate.noisy_gates


def _add_expressibility(
    report: Report, circuit: QuantumCircuit, pairs: int | None, seed: int, memory_budget: int
) -> None:
    if pairs is None:
        pairs = min(DEFAULT_PAIRS, _EXPRESSIBILITY_WORK // (2 * simulation_work(circuit)))
        if pairs < _FEWEST_PAIRS:
            raise NotMeasurableError(
                "Simulating thousands of states of this circuit would take too long. "
                f"Pass pairs={DEFAULT_PAIRS} to do it anyway."
            )
    result = measure_expressibility(circuit, pairs=pairs, seed=seed, memory_budget=memory_budget)
    for key, estimate in result.estimates.items():
        report.metrics[key] = estimate.value
        report.intervals[key] = estimate.interval
        report.standard_errors[key] = estimate.standard_error
        report.references[key] = estimate.reference
    report.settings["pairs"] = int(pairs)
