"""Every circuit metric of a circuit, with no Trainer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from torch import Tensor, nn

from qmetric_lightning.functional.arguments import require_count
from qmetric_lightning.functional.entanglement import split_qubits
from qmetric_lightning.layers.any_circuit import example_arguments, layer_circuit
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.layers.output_noise import Noise
from qmetric_lightning.layers.parameter_roles import (
    ParameterRoles,
    ParameterValues,
    assign_roles,
    read_values,
)
from qmetric_lightning.memory import DEFAULT_MEMORY_BUDGET
from qmetric_lightning.quantities.expressibility import expressibility
from qmetric_lightning.quantities.quantity import quantities_of
from qmetric_lightning.quantities.random_states import random_parameters, usual_draws
from qmetric_lightning.quantities.sample import Sample
from qmetric_lightning.quantities.settings import Sampling, Settings
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.recording.layer_watcher import on_the_side
from qmetric_lightning.recording.ledger import Ledger
from qmetric_lightning.report.report import Report
from qmetric_lightning.simulator import logical_qubits

LAYER_NAME = "circuit"
"""The name of an inspected circuit in `Report.layers`."""

# Some seconds of simulation.
_PAIR_WORK = 2**32


def inspect_circuit(
    circuit: Any,
    *,
    example: Any = (),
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
        circuit: A Qiskit circuit or network, or a PennyLane QNode, quantum function or
            `TorchLayer`. Final measurements are ignored.
        example: For PennyLane, the arguments of a call, whose shapes it needs.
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
        layer = layer_circuit(circuit, *example_arguments(example))
        circuit = layer.circuit
        if input_params is None and weight_params is None:
            weight_params = [each for each in layer.weight_params if each in circuit.parameters]
    if not logical_qubits(circuit):
        raise ValueError("circuit must have at least one qubit in use; it has none.")
    for name, count in {"draws": draws, "pairs": pairs, "trajectories": trajectories}.items():
        if count is not None and (name, count) != ("pairs", 0):
            require_count(count, name, 3)
    split_qubits(len(logical_qubits(circuit)), subsystem, other)
    return measure_circuit(
        circuit,
        Settings(subsystem=subsystem, noise=noise, seed=seed, memory_budget=memory_budget),
        Sampling(draws, pairs, trajectories, pair_work=_PAIR_WORK),
        assign_roles(circuit, input_params, weight_params),
        {} if values is None else read_values(circuit, values),
        other,
    )


def measure_circuit(
    circuit: QuantumCircuit,
    settings: Settings,
    sampling: Sampling,
    roles: ParameterRoles,
    values: dict[Parameter, float],
    other: Sequence[int] | None = None,
) -> Report:
    """The circuit quantities of a layer whose every parameter is an input, drawn at random."""
    draws = sampling.draws or usual_draws(circuit, settings.memory_budget)
    inputs, seen = _draw_inputs(circuit, values, max(draws, sampling.noisy_rows), settings.seed)
    snapshot = Snapshot(
        _BareCircuit(circuit),
        Sample(torch.arange(len(inputs)), inputs, inputs[:, :0], inputs[:, :0], seen),
        inputs.new_zeros(0),
        # Binding erased which numbers were trainable, so 0 would be a guess.
        len(roles.weights) if circuit.num_parameters else None,
        settings.model_copy(update={"max_samples": draws}),
        sampling,
        other,
    )
    sides = split_qubits(snapshot.qubits, settings.subsystem, other)
    given = {name: settings.plain()[name] for name in ("noise", "seed", "memory_budget")}
    ledger = Ledger([LAYER_NAME], given)
    with on_the_side():
        for quantity in quantities_of(["Circuit"]):
            if quantity is not expressibility or sampling.pairs != 0:
                ledger.measure(quantity, snapshot)
    report = ledger.report
    used = {"draws": "qce", "pairs": "expressibility_kl", "qcf_draws": "qcf"}
    ledger.note_settings(
        input_params=[parameter.name for parameter in roles.inputs],
        weight_params=[parameter.name for parameter in roles.weights],
        roles_guessed_from_names=roles.guessed,
        parameters_with_values=len(values),
        subsystem=sides[0],
        other=sides[1],
        trajectories=report.layers[LAYER_NAME].get("qcf_trajectories"),
        **{name: report.rows[key] for name, key in used.items() if key in report.rows},
    )
    ledger.diagnose()
    return report


class _BareCircuit(QuantumLayer):
    def __init__(self, circuit: QuantumCircuit) -> None:
        super().__init__(LAYER_NAME, nn.Identity())
        self._circuit = LayerCircuit(circuit, list(circuit.parameters), [], [])

    def describe(self, inputs: Tensor | None = None) -> LayerCircuit:
        return self._circuit


def _draw_inputs(
    circuit: QuantumCircuit, values: dict[Parameter, float], rows: int, seed: int
) -> tuple[Tensor, float]:
    """A row of all parameters for each draw, and how many different rows there can be."""
    free = [parameter not in values for parameter in circuit.parameters]
    inputs = torch.tensor([values.get(p, 0) for p in circuit.parameters], dtype=torch.float64)
    if not any(free):
        return inputs[None], 1
    inputs = inputs.repeat(rows, 1)
    inputs[:, free] = random_parameters(circuit.assign_parameters(values), rows, seed)
    return inputs, math.inf
