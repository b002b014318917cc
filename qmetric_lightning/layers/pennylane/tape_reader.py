"""Reads a PennyLane `TorchLayer`'s circuit. The quantum function runs; the device never does."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pennylane as qml
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.layer import component_names
from qmetric_lightning.layers.pennylane.operations import (
    PlacedOperation,
    append_step,
    decompose,
    readout,
)
from qmetric_lightning.layers.pennylane.trace import Trace
from qmetric_lightning.layers.pennylane.traced_terms import Value

_CHECK_ROWS = 3
_CHECK_TOLERANCE = 1e-3  # the quantum function computes in the model's precision


@dataclass(frozen=True)
class _Tape:
    steps: list[PlacedOperation]
    measurements: Sequence[qml.measurements.MeasurementProcess]
    wires: list[object]
    has_channels: bool


def read_torch_layer(layer: qml.qnn.TorchLayer, example: Tensor) -> tuple[LayerCircuit, bool]:
    """The layer's ideal circuit, and whether noise channels were left out of it.

    Args:
        layer: The layer.
        example: Shaped as the quantum function gets its input, with at most one row: (), (n_in,)
            or (1, n_in). Its dtype and device are used, and its values are not.

    Raises:
        NotMeasurableError: No one circuit with symbolic angles gives the layer's outputs.
    """
    generator = torch.Generator().manual_seed(0)
    arguments = _random_arguments(layer, example, 1, generator)
    symbols = {
        name: [Parameter(part) for part in component_names(name, value.shape)]
        for name, value in {**arguments, layer.input_arg: example.flatten()}.items()
    }
    trace = Trace()
    for name, value in arguments.items():
        trace.watch(value, symbols[name])
    with trace:
        tape = _record(layer, arguments)
    if trace.reads_values:
        raise NotMeasurableError(
            "it takes inputs or weights out of torch (an `if`, item(), NumPy, or a template that "
            "chooses its gates by value). Compute each angle with torch functions"
        )
    for measurement in tape.measurements:
        if measurement.obs is not None and any(map(trace.follows, measurement.obs.data)):
            raise NotMeasurableError("an observable depends on the inputs or on trainable values")

    values = [_symbolic_values(step, trace) for step in tape.steps]
    qubits = {wire: index for index, wire in enumerate(tape.wires)}
    circuit = QuantumCircuit(len(qubits))
    for step, step_values in zip(tape.steps, values, strict=True):
        append_step(circuit, step, step_values, qubits)

    arguments = _random_arguments(layer, example, _CHECK_ROWS, generator)
    _check(tape, values, _record(layer, arguments), _bindings(symbols, arguments))
    inputs = symbols.pop(layer.input_arg)
    weights = [symbol for group in symbols.values() for symbol in group]
    description = LayerCircuit(circuit, inputs, weights, readout(tape.measurements, qubits))
    return description, tape.has_channels


def _random_arguments(
    layer: qml.qnn.TorchLayer, example: Tensor, rows: int, generator: torch.Generator
) -> dict[str, Tensor]:
    """Values in (0, 1), and input rows of length 1: an arcsine or an embedding accepts those."""

    def draw(shape: Sequence[int]) -> Tensor:
        return 0.1 + 0.8 * torch.rand(tuple(shape), generator=generator, dtype=torch.float64)

    inputs = draw((rows, example.shape[1]) if example.ndim == 2 else example.shape)
    if example.numel() > 1:
        inputs /= inputs.norm(dim=-1, keepdim=True)
    weights = {name: draw(weight.shape) for name, weight in layer.qnode_weights.items()}
    return {name: value.to(example) for name, value in {layer.input_arg: inputs, **weights}.items()}


def record_tape(layer: qml.qnn.TorchLayer, arguments: dict[str, Tensor]) -> qml.tape.QuantumScript:
    """What the layer's quantum function applies, with its mid-circuit measurements deferred."""
    # The function gets copies, because it may change its arguments in place.
    copies = {name: value.clone() for name, value in arguments.items()}
    tape = qml.tape.make_qscript(layer.qnode.func)(**copies)
    if any(isinstance(operation, qml.ops.MidMeasure) for operation in tape.operations):
        (tape,), _ = qml.defer_measurements(tape)
    return tape


def _record(layer: qml.qnn.TorchLayer, arguments: dict[str, Tensor]) -> _Tape:
    with no_random_draws():
        tape = record_tape(layer, arguments)
        steps = list(decompose(tape.operations))
    gates = [step for step in steps if not isinstance(step.operation, qml.operation.Channel)]
    wires = list(layer.qnode.device.wires or ())
    others = [wire for wire in tape.wires if wire not in wires]
    # A device with no wires of its own sorts them if they are 0 to n - 1.
    wires += sorted(others) if set(others) == set(range(len(others))) else others
    return _Tape(gates, tape.measurements, wires, len(gates) < len(steps))


@contextmanager
def no_random_draws() -> Iterator[None]:
    """Refuse a function that draws from a global generator, and undo its draws."""

    def states() -> tuple:
        return torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()

    with isolated_rng():
        yield
        after = states()
    if pickle.dumps(after) != pickle.dumps(states()):
        raise NotMeasurableError("it draws random numbers, so each call has another circuit")


def _symbolic_values(step: PlacedOperation, trace: Trace) -> list[Value]:
    numbers = [n for part in step.operation.data for n in trace.shadow(part).flatten().tolist()]
    if isinstance(step.operation, qml.StatePrep):
        numbers = trace.terms.without_common_divisor(numbers)  # Qiskit's encoding normalises
    return [trace.terms.value(number) for number in numbers]


def _bindings(
    symbols: dict[str, list[Parameter]], arguments: dict[str, Tensor]
) -> list[dict[Parameter, float]]:
    """Each symbol's value, for each row of input."""
    order = [symbol for name in arguments for symbol in symbols[name]]
    inputs, *weights = arguments.values()
    shared = [value for weight in weights for value in weight.flatten().tolist()]
    return [
        dict(zip(order, row + shared, strict=True)) for row in torch.atleast_2d(inputs).tolist()
    ]


def _check(
    traced: _Tape, values: list[list[Value]], real: _Tape, rows: list[dict[Parameter, float]]
) -> None:
    """Compare the symbolic angles with those of a call on other numbers and on a whole batch."""
    if [step.signature for step in traced.steps] != [step.signature for step in real.steps]:
        raise NotMeasurableError("its gates change from call to call")
    for step, step_values in zip(real.steps, values, strict=True):
        if not step_values:
            continue
        ours = np.array([[_bind(value, row) for value in step_values] for row in rows], complex)
        theirs = _real_values(step, len(rows))
        if isinstance(step.operation, qml.StatePrep):
            ours /= np.linalg.norm(ours, axis=-1, keepdims=True)
        if ours.shape != theirs.shape or not np.allclose(
            ours, theirs, rtol=_CHECK_TOLERANCE, atol=_CHECK_TOLERANCE / 100, equal_nan=True
        ):
            raise NotMeasurableError(
                f"{step.operation.name} on wires {list(step.operation.wires)} gets values that do "
                "not follow from one row of input and the weights alone. In a batch, feature i is "
                "inputs[..., i]"
            )


def _bind(value: Value, binding: dict[Parameter, float]) -> complex:
    return value.bind_all(binding) if isinstance(value, ParameterExpression) else value


def _real_values(step: PlacedOperation, rows: int) -> np.ndarray:
    """(rows, values): a step's numbers, of which each may or may not have a batch axis."""
    columns = []
    for part, ndim in zip(step.operation.data, step.operation.ndim_params, strict=True):
        array = np.asarray(qml.math.unwrap([part])[0])
        array = array.reshape(len(array) if array.ndim > ndim else 1, -1)
        columns.append(np.broadcast_to(array, (rows, array.shape[1])))
    return np.hstack(columns)
