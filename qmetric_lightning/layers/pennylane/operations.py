"""PennyLane's operations and measurements in Qiskit's terms.

Wire i of the device becomes qubit i. PennyLane's matrices and outcomes have the first wire as the
highest bit and Qiskit's have the first qubit as the lowest, so those take their qubits reversed.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pennylane as qml
from qiskit import QuantumCircuit
from qiskit.circuit import Gate
from qiskit.circuit.library import PhaseGate, UnitaryGate, get_standard_gate_name_mapping
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.circuit.library import raw_feature_vector

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.description import Outcomes
from qmetric_lightning.layers.pennylane.traced_terms import Value

STANDARD_GATES = {
    **{name: name.lower() for name in ("S", "T", "SX", "RX", "RY", "RZ", "U2", "SWAP", "ISWAP")},
    **{name: name.lower() for name in ("CH", "CY", "CZ", "CCZ", "CRX", "CRY", "CRZ", "CSWAP")},
    **{f"Pauli{axis}": axis.lower() for axis in "XYZ"},
    **{f"Ising{axis}{axis}": f"r{axis}{axis}".lower() for axis in "XYZ"},
    "CNOT": "cx",
    "ControlledPhaseShift": "cp",
    "Hadamard": "h",
    "PhaseShift": "p",
    "Toffoli": "ccx",
    "U1": "p",
    "U3": "u",
}
"""Gates with the same matrix, arguments and order of wires in both frameworks."""

_QISKIT_GATES = get_standard_gate_name_mapping()
_NOT_GATES = (qml.Barrier, qml.Identity, qml.Snapshot, qml.WireCut)
_MAX_MATRIX_WIRES = 6  # an observable given as a matrix has up to 4**wires Pauli terms

Qubits = Mapping[Hashable, int]


@dataclass(frozen=True)
class PlacedOperation:
    """An operation that needs no further decomposition, and how it is applied."""

    operation: qml.operation.Operator
    controls: tuple[tuple[Hashable, bool], ...] = ()
    """Each control wire, with the value on which it acts."""
    inverse: bool = False

    @property
    def signature(self) -> Hashable:
        """All but the numbers."""
        return self.operation.name, tuple(self.operation.wires), self.controls, self.inverse


def decompose(operations: Iterable[qml.operation.Operator]) -> Iterator[PlacedOperation]:
    """Expand templates, and controlled and adjoint operations, into steps."""
    for operation in operations:
        if isinstance(operation, _NOT_GATES):
            continue
        if operation.name in STANDARD_GATES or isinstance(
            operation, qml.GlobalPhase | qml.StatePrep | qml.QubitUnitary
        ):
            yield PlacedOperation(operation)
        elif isinstance(operation, qml.ops.Controlled):
            values = map(bool, operation.control_values)
            controls = tuple(zip(operation.control_wires, values, strict=True))
            for step in decompose([operation.base]):
                yield replace(step, controls=controls + step.controls)
        elif isinstance(operation, qml.ops.Adjoint):
            for step in reversed(list(decompose([operation.base]))):
                yield replace(step, inverse=not step.inverse)
        elif operation.has_decomposition:
            yield from decompose(operation.decomposition())
        else:
            yield PlacedOperation(operation)


def append_step(
    circuit: QuantumCircuit, step: PlacedOperation, values: list[Value], qubits: Qubits
) -> None:
    """Add a step whose numbers, flattened, are `values`."""
    operation = step.operation
    targets = [qubits[wire] for wire in operation.wires]
    controls = [qubits[wire] for wire, _ in step.controls]
    open_controls = [qubits[wire] for wire, value in step.controls if not value]
    if isinstance(operation, qml.StatePrep):
        _prepare_state(circuit, step, values, targets[::-1])
        return
    if isinstance(operation, qml.GlobalPhase):
        if not controls:
            return
        gate, targets = PhaseGate(-values[0]), [controls.pop()]
    elif operation.name in STANDARD_GATES:
        gate = _QISKIT_GATES[STANDARD_GATES[operation.name]].base_class(*values)
    else:
        gate, targets = _fixed_unitary(operation, values), targets[::-1]
    if step.inverse:
        gate = gate.inverse()
    if controls:
        gate = gate.control(len(controls), annotated=False)
    for qubit in open_controls:
        circuit.x(qubit)
    circuit.append(gate, controls + targets)
    for qubit in open_controls:
        circuit.x(qubit)


def _prepare_state(
    circuit: QuantumCircuit, step: PlacedOperation, amplitudes: list[Value], targets: list[int]
) -> None:
    used = {circuit.find_bit(qubit).index for gate in circuit.data for qubit in gate.qubits}
    if step.controls or step.inverse or used.intersection(targets):
        raise NotMeasurableError(
            f"{step.operation.name} is controlled, inverted or not the first gate on its wires"
        )
    if all(map(np.isscalar, amplitudes)):
        circuit.prepare_state(amplitudes, targets, normalize=True)
    else:
        encoding = raw_feature_vector(len(amplitudes)).data[0].operation
        encoding.params = amplitudes
        circuit.append(encoding, targets)


def _fixed_unitary(operation: qml.operation.Operator, values: list[Value]) -> Gate:
    if not all(map(np.isscalar, values)):
        raise NotMeasurableError(
            f"the matrix of {operation.name} depends on the inputs or weights. Write it as "
            "rotation gates"
        )
    if operation.has_matrix:
        matrix = np.asarray(qml.math.unwrap([operation.matrix()])[0], dtype=complex)
        left, scales, right = np.linalg.svd(matrix)
        if np.allclose(scales, 1, atol=1e-4):
            return UnitaryGate(left @ right)  # Qiskit rejects single precision's rounding
    raise NotMeasurableError(f"{operation.name} is not a unitary gate")


def readout(
    measurements: Sequence[qml.measurements.MeasurementProcess], qubits: Qubits
) -> list[SparsePauliOp] | Outcomes:
    """What the layer's output columns are."""
    observables = []
    for measurement in measurements:
        measured = [qubits[wire] for wire in measurement.wires or qubits]
        is_probability = isinstance(measurement, qml.measurements.ProbabilityMP)
        if is_probability and measurement.obs is None and len(measurements) == 1:
            return Outcomes(measured[::-1])
        if is_probability and measurement.obs is None:
            observables += _projectors(measured, len(qubits))
        elif isinstance(measurement, qml.measurements.ExpectationMP) and measurement.mv is None:
            observables.append(_pauli_sum(measurement.obs, qubits))
        else:
            raise NotMeasurableError(
                f"it returns {measurement}. Only expval(observable) and probs(wires) can be read"
            )
    return observables


def _pauli_sum(observable: qml.operation.Operator, qubits: Qubits) -> SparsePauliOp:
    if observable.pauli_rep is not None:
        terms = [
            ("".join(word.values()), [qubits[wire] for wire in word], complex(coefficient))
            for word, coefficient in observable.pauli_rep.items()
        ]
        return SparsePauliOp.from_sparse_list(terms, len(qubits))
    _require_few_wires(len(observable.wires), f"the observable {observable.name}")
    matrix = qml.math.unwrap([qml.matrix(observable, wire_order=observable.wires)])[0]
    local = SparsePauliOp.from_operator(np.asarray(matrix, dtype=complex), atol=0, rtol=0)
    return local.apply_layout([qubits[wire] for wire in observable.wires][::-1], len(qubits))


def _projectors(measured: list[int], width: int) -> list[SparsePauliOp]:
    """Outcome probabilities as expectation values, so that they can stand beside others."""
    _require_few_wires(len(measured), "probs() beside other measurements")
    return [
        SparsePauliOp.from_operator(np.diag(outcome)).apply_layout(measured[::-1], width)
        for outcome in np.eye(2 ** len(measured))
    ]


def _require_few_wires(wires: int, what: str) -> None:
    if wires > _MAX_MATRIX_WIRES:
        raise NotMeasurableError(f"{what} spans {wires} wires; the limit is {_MAX_MATRIX_WIRES}")
