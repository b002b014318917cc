"""A circuit's instructions with its nested gates opened, and the roles of its qubits."""

from collections.abc import Callable, Iterator, Sequence

from qiskit import transpile
from qiskit.circuit import (
    AnnotatedOperation,
    Barrier,
    BoxOp,
    BreakLoopOp,
    CircuitInstruction,
    ContinueLoopOp,
    ControlFlowOp,
    ControlModifier,
    Delay,
    Gate,
    Instruction,
    InverseModifier,
    Measure,
    Operation,
    QuantumCircuit,
    Reset,
)
from qiskit.circuit.library import GlobalPhaseGate, PauliEvolutionGate, UnitaryGate
from qiskit.exceptions import QiskitError

from qmetric_lightning.errors import UnsupportedCircuitError

# Beyond this width a circuit with idle qubits is taken for a device's that lost its layout.
_WIDEST_WITH_IDLE_QUBITS = 20
_WIDEST_MATRIX_POWER = 10

Placed = tuple[CircuitInstruction, tuple[int, ...]]
"""An instruction and the indices of its qubits in the outermost circuit."""


def _is_a(item: CircuitInstruction | Operation, *kinds: type) -> bool:
    """By class, since a user's block may bear any name."""
    if not isinstance(item, CircuitInstruction):
        return isinstance(item, kinds)
    # Asking for a standard gate's operation would build a Python object.
    return not item.is_standard_gate() and isinstance(item.operation, kinds)


def is_measurement(item: CircuitInstruction | Operation) -> bool:
    return _is_a(item, Measure)


def is_reset(item: CircuitInstruction | Operation) -> bool:
    return _is_a(item, Reset)


def is_delay(item: CircuitInstruction | Operation) -> bool:
    return _is_a(item, Delay)


def is_barrier(item: CircuitInstruction | Operation) -> bool:
    return _is_a(item, Barrier)


def is_gate(item: CircuitInstruction | Operation) -> bool:
    """Whether it is a gate or a block, and so no measurement, reset, delay or barrier."""
    return not _is_a(item, Measure, Reset, Delay, Barrier)


def _is_conditional(item: CircuitInstruction) -> bool:
    return _is_a(item, ControlFlowOp, BreakLoopOp, ContinueLoopOp) and not _is_a(item, BoxOp)


def walk(
    circuit: QuantumCircuit,
    keep: Callable[[Operation], bool] = lambda operation: False,
    qubits: Sequence[int] | None = None,
) -> Iterator[Placed]:
    """Yield standard gates, unitaries, measurements, resets and what `keep` accepts, in order."""
    index = dict(zip(circuit.qubits, qubits or range(circuit.num_qubits), strict=True))
    if circuit.global_phase != 0:
        yield CircuitInstruction(GlobalPhaseGate(circuit.global_phase)), ()
    for instruction in circuit.data:
        placed = tuple(index[qubit] for qubit in instruction.qubits)
        if instruction.is_standard_gate() or _is_a(instruction, Measure, Reset):
            yield instruction, placed
        elif _is_conditional(instruction):
            raise UnsupportedCircuitError(
                f"The circuit has classical control flow ({instruction.name}), so it has no "
                "single final state. Use controlled gates instead."
            )
        elif is_gate(instruction) or keep(instruction.operation):
            operation = instruction.operation
            if isinstance(operation, UnitaryGate) or keep(operation):
                yield instruction, placed
            else:
                yield from walk(_definition(operation), keep, placed)


def _definition(operation: Operation) -> QuantumCircuit:
    try:
        if (definition := getattr(operation, "definition", None)) is not None:
            return definition
        if isinstance(operation, BoxOp):
            return operation.body
        if isinstance(operation, AnnotatedOperation):
            return _modified(operation)
        holder = QuantumCircuit(operation.num_qubits, operation.num_clbits)
        if hasattr(operation, "__array__") and hasattr(operation, "params"):
            holder.unitary(operation.to_matrix(), holder.qubits)
            return holder
        if type(operation) in (Gate, Instruction):  # the transpiler would go by its name
            raise QiskitError("it has no definition")
        # Cliffords, for one, are defined by synthesis alone.
        holder.append(operation, holder.qubits, holder.clbits)
        return transpile(
            holder, basis_gates=["u", "cx"], optimization_level=0, qubits_initially_zero=False
        )
    except (QiskitError, TypeError) as error:
        raise UnsupportedCircuitError(
            f"The instruction {operation.name!r} cannot be written as standard gates: {error}"
        ) from error


def _modified(operation: AnnotatedOperation) -> QuantumCircuit:
    """Apply the modifiers gate by gate. Qiskit's synthesis would approximate an evolution."""
    *earlier, last = operation.modifiers or [None]
    base = AnnotatedOperation(operation.base_op, earlier) if earlier else operation.base_op
    inner, outer = QuantumCircuit(base.num_qubits), QuantumCircuit(operation.num_qubits)
    inner.append(base, inner.qubits)
    if last is None:
        return inner
    opened = walk(inner, keep=lambda part: isinstance(part, PauliEvolutionGate))
    gates = [(item.operation, on) for item, on in opened]
    if not all(isinstance(gate, Gate) for gate, _ in gates):
        raise QiskitError("it modifies a block that measures or resets")
    if isinstance(last, ControlModifier):
        count = last.num_ctrl_qubits
        for gate, on in gates:
            controlled = gate.control(count, ctrl_state=last.ctrl_state, annotated=False)
            outer.append(controlled, [*range(count), *(count + qubit for qubit in on)])
        return outer
    power = -1 if isinstance(last, InverseModifier) else last.power
    if power == int(power):
        gates = [(gate.inverse(), on) for gate, on in gates[::-1]] if power < 0 else gates
        for gate, on in gates * abs(int(power)):
            outer.append(gate, on)
    elif inner.parameters or inner.num_qubits > _WIDEST_MATRIX_POWER:
        raise QiskitError(
            f"a fractional power takes a gate without parameters on up to {_WIDEST_MATRIX_POWER} "
            "qubits. Scale the gate's angle instead"
        )
    else:
        outer.unitary(operation.to_matrix(), outer.qubits)
    return outer


def flatten(circuit: QuantumCircuit) -> QuantumCircuit:
    """The circuit's gates alone, on the same qubits, opened down to standard gates and unitaries.

    Barriers, delays, measurements and resets are left out.
    """
    flat = QuantumCircuit(circuit.num_qubits)
    for instruction, qubits in walk(circuit):
        if not qubits:
            flat.global_phase += instruction.params[0]
        elif is_gate(instruction):
            flat.append(instruction.operation, qubits, copy=False)
    return flat


def logical_qubits(circuit: QuantumCircuit) -> list[int]:
    """Where the user's qubits are at the end of the circuit, in the user's order.

    A transpiled circuit's layout says so. Without one they are all the qubits or, in a circuit of
    more than 20, those that a gate acts on.
    """
    if circuit.layout is not None:
        return list(circuit.layout.final_index_layout(filter_ancillas=True))
    if circuit.num_qubits <= _WIDEST_WITH_IDLE_QUBITS:
        return list(range(circuit.num_qubits))
    used = {qubit for item in circuit.data if is_gate(item) for qubit in item.qubits}
    return [index for index, qubit in enumerate(circuit.qubits) if qubit in used]


def measured_qubits(circuit: QuantumCircuit) -> dict[int, int]:
    """For each classical bit that a measurement writes, the qubit that it ends up holding."""
    measured = {}
    for instruction in circuit.data:
        if not instruction.clbits or _is_conditional(instruction):
            continue
        operation = instruction.operation
        inner = {0: 0} if is_measurement(operation) else measured_qubits(_definition(operation))
        for clbit, qubit in inner.items():
            written = circuit.find_bit(instruction.clbits[clbit]).index
            measured[written] = circuit.find_bit(instruction.qubits[qubit]).index
    return measured
