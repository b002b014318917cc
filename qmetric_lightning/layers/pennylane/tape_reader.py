"""Reads the circuit of a QNode's call. The quantum function runs; the device never does."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import NAMESPACE_OID, uuid5

import numpy as np
import pennylane as qml
import torch
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterExpression
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.layers.isolation import isolated_rng
from qmetric_lightning.layers.layer import component_names
from qmetric_lightning.layers.pennylane.channels import (
    NOISE_TRANSFORMS,
    TRANSFORMS_THAT_KEEP_OUTPUTS,
    transform_names,
)
from qmetric_lightning.layers.pennylane.operations import (
    PlacedOperation,
    append_step,
    decompose,
    readout,
)
from qmetric_lightning.layers.pennylane.quantum_call import QuantumCall, Roles
from qmetric_lightning.layers.pennylane.trace import Trace
from qmetric_lightning.layers.pennylane.traced_terms import Value

_CHECK_ROWS = 3
_CHECK_TOLERANCE = 1e-3  # the quantum function computes in the model's precision
_WHOLE_STATE = qml.measurements.StateMP, qml.measurements.SampleMP, qml.measurements.CountsMP
_WITHOUT_GRADIENTS = {"inference_mode", "no_grad", "set_grad_enabled"}


@dataclass(frozen=True)
class _Tape:
    steps: list[PlacedOperation]
    measurements: Sequence[qml.measurements.MeasurementProcess]
    wires: list[object]
    has_channels: bool
    returned: Any


@dataclass(frozen=True)
class Reading:
    """A call's ideal circuit."""

    circuit: LayerCircuit
    identity: object
    """Equal for two readings of one circuit. Qiskit cannot compare an amplitude encoding."""
    call: QuantumCall
    roles: Roles
    wires: Sequence[object]
    """The wire of each qubit."""
    has_channels: bool
    """Whether noise channels were left out."""
    returned: Any
    """The measurements, as the function returns them."""
    cuts_gradients: bool
    """Whether an angle comes from a detached value, which the circuit does not show."""
    has_effects: bool
    """Whether the function changes its own surroundings."""


def read_call(
    call: QuantumCall, roles: Roles, rows: int = _CHECK_ROWS, *, any_readout: bool = False
) -> Reading:
    """Read the circuit from the shapes, dtypes and devices of the call's inputs and weights.

    Args:
        call: The call.
        roles: Its inputs and weights, which become the circuit's parameters.
        rows: The size of batch for which the circuit is checked.
        any_readout: Take a state, samples or no measurement as all qubits' probabilities.

    Raises:
        NotMeasurableError: No one circuit with symbolic angles gives the call's results.
    """
    if unknown := transform_names(call.qnode) - NOISE_TRANSFORMS - TRANSFORMS_THAT_KEEP_OUTPUTS:
        raise NotMeasurableError(f"the transform {min(unknown)} may change it")
    try:
        with call.on_the_side():
            return _read(call, roles, rows, any_readout)
    except NotMeasurableError:
        raise
    except Exception as error:  # the user's function may raise anything
        reason = f"on trial inputs it raised {type(error).__name__}: {error}"
        raise NotMeasurableError(reason.rstrip(".")) from error


def _read(call: QuantumCall, roles: Roles, rows: int, any_readout: bool) -> Reading:
    generator, trace = torch.Generator().manual_seed(0), Trace()
    tensors = _random_tensors(call, roles, 1, generator)
    symbols: dict[int, list[Parameter]] = {}
    for index in (*roles.inputs, *roles.weights):
        shape = (tensors[index].numel(),) if index in roles.inputs else tensors[index].shape
        names = component_names(call.labels[index], shape)
        symbols[index] = [Parameter(name, uuid=uuid5(NAMESPACE_OID, name)) for name in names]
        trace.watch(tensors[index], symbols[index])
    with trace:
        tape = _record(call, tensors)
    has_effects = not call.surroundings.hold()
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

    # Rows of one length would hide a division by the batch's mean length.
    are_states = any(isinstance(step.operation, qml.StatePrep) for step in tape.steps)
    tensors = _random_tensors(call, roles, rows, generator, are_unit=are_states)
    inputs, weights = (
        [s for i in part for s in symbols[i]] for part in (roles.inputs, roles.weights)
    )
    real, shared = _record(call, tensors), roles.flat_weights(tensors).tolist()
    bindings = [
        dict(zip(inputs + weights, row + shared, strict=True))
        for row in roles.rows(tensors)[-_CHECK_ROWS:].tolist()
    ]
    _check(tape, values, real, bindings, rows if roles.axes else 1)
    if any_readout and all(isinstance(each, _WHOLE_STATE) for each in tape.measurements):
        measured: Any = Outcomes(list(qubits.values())[::-1])
    elif (measured := readout(tape.measurements, qubits)) != readout(real.measurements, qubits):
        raise NotMeasurableError("its measurements change from call to call")
    cuts = trace.terms.uses_detached or bool(_WITHOUT_GRADIENTS & call.surroundings.names)
    described = LayerCircuit(circuit, inputs, weights, measured)
    identity = (
        [step.signature for step in tape.steps],
        values,
        tape.wires,
        inputs,
        weights,
        measured,
    )
    return Reading(
        described,
        identity,
        call,
        roles,
        tape.wires,
        tape.has_channels,
        tape.returned,
        cuts,
        has_effects,
    )


def _random_tensors(
    call: QuantumCall, roles: Roles, rows: int, generator: torch.Generator, are_unit: bool = True
) -> list[Tensor]:
    """Values in (0, 1), which an arcsine accepts. An embedding needs rows that `are_unit`."""
    tensors = list(call.tensors)
    for index in filter(call.can_replace, (*roles.inputs, *roles.weights)):
        like, axis = tensors[index], roles.axes.get(index)
        shape = [size for at, size in enumerate(like.shape) if at != axis]
        count = 1 if axis is None else rows
        drawn = 0.1 + 0.8 * torch.rand(count, *shape, generator=generator, dtype=torch.float64)
        if are_unit and index in roles.inputs and drawn[0].numel() > 1:
            drawn /= drawn.flatten(1).norm(dim=1).reshape(-1, *[1] * len(shape))
        drawn = drawn[0] if axis is None else drawn.movedim(0, axis)
        dtype = torch.promote_types(like.dtype, torch.float32)
        tensors[index] = drawn.to(like.device, dtype).contiguous()
    return tensors


def _record(call: QuantumCall, tensors: Sequence[Tensor]) -> _Tape:
    with no_random_draws():
        tape, returned = call.record(tensors)
        steps = list(decompose(tape.operations))
    gates = [step for step in steps if not isinstance(step.operation, qml.operation.Channel)]
    wires = list(call.qnode.device.wires or ())
    others = [wire for wire in tape.wires if wire not in wires]
    # A device with no wires of its own sorts them if they are 0 to n - 1, the gates' ones first.
    acted_on = {wire for operation in tape.operations for wire in operation.wires}
    is_sorted = all(set(each) == set(range(len(each))) for each in (others, acted_on))
    wires += sorted(others) if is_sorted else others
    return _Tape(gates, tape.measurements, wires, len(gates) < len(steps), returned)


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


def _check(
    traced: _Tape,
    values: list[list[Value]],
    real: _Tape,
    rows: list[dict[Parameter, float]],
    batch: int,
) -> None:
    """Compare the symbolic angles with those of a call on other numbers, in a batch's last rows."""
    if [step.signature for step in traced.steps] != [step.signature for step in real.steps]:
        raise NotMeasurableError("its gates change from call to call")
    for step, step_values in zip(real.steps, values, strict=True):
        if not step_values:
            continue
        ours = np.array([[_bind(value, row) for value in step_values] for row in rows], complex)
        theirs = _real_values(step, batch)[-len(rows) :]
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
