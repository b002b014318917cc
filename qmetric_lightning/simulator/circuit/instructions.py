"""A circuit's instructions with its nested gates opened, and the roles of its qubits."""

from collections.abc import Callable, Iterator, Sequence

from qiskit import transpile
from qiskit.circuit import CircuitInstruction, Operation, QuantumCircuit
from qiskit.circuit.library import GlobalPhaseGate, UnitaryGate
from qiskit.exceptions import QiskitError

from qmetric_lightning.errors import UnsupportedCircuitError

# Beyond this width a circuit with idle qubits is taken for a device's that lost its layout.
_WIDEST_WITH_IDLE_QUBITS = 20

_WITHOUT_EFFECT = ("barrier", "delay")
_NOT_GATES = ("measure", "reset")

Placed = tuple[CircuitInstruction, tuple[int, ...]]
"""An instruction and the indices of its qubits in the outermost circuit."""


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
        if instruction.is_standard_gate() or instruction.name in _NOT_GATES:
            yield instruction, placed
        elif instruction.name == "box":
            yield from walk(instruction.operation.body, keep, placed)
        elif instruction.is_control_flow():
            raise UnsupportedCircuitError(
                f"The circuit has classical control flow ({instruction.name}), so it has no "
                "single final state. Use controlled gates instead."
            )
        elif instruction.name not in _WITHOUT_EFFECT:
            operation = instruction.operation
            if isinstance(operation, UnitaryGate) or keep(operation):
                yield instruction, placed
            else:
                yield from walk(_definition(operation), keep, placed)


def _definition(operation: Operation) -> QuantumCircuit:
    try:
        if (definition := getattr(operation, "definition", None)) is not None:
            return definition
        holder = QuantumCircuit(operation.num_qubits, operation.num_clbits)
        if hasattr(operation, "__array__") and hasattr(operation, "params"):
            holder.unitary(operation.to_matrix(), holder.qubits)
            return holder
        # Annotated operations and Cliffords are defined by synthesis alone.
        holder.append(operation, holder.qubits, holder.clbits)
        return transpile(
            holder, basis_gates=["u", "cx"], optimization_level=0, qubits_initially_zero=False
        )
    except (QiskitError, TypeError) as error:
        raise UnsupportedCircuitError(
            f"The instruction {operation.name!r} cannot be written as standard gates: {error}"
        ) from error


def flatten(circuit: QuantumCircuit) -> QuantumCircuit:
    """The circuit's gates alone, on the same qubits, opened down to standard gates and unitaries.

    Barriers, delays, measurements and resets are left out.
    """
    flat = QuantumCircuit(circuit.num_qubits)
    for instruction, qubits in walk(circuit):
        if not qubits:
            flat.global_phase += instruction.params[0]
        elif instruction.name not in _NOT_GATES:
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
    return sorted(
        {
            circuit.find_bit(qubit).index
            for instruction in circuit.data
            if instruction.name not in _WITHOUT_EFFECT + _NOT_GATES
            for qubit in instruction.qubits
        }
    )


def measured_qubits(circuit: QuantumCircuit) -> dict[int, int]:
    """For each classical bit that a measurement writes, the qubit that it ends up holding."""
    measured = {}
    for instruction in circuit.data:
        if not instruction.clbits or instruction.is_control_flow():
            continue
        is_measurement = instruction.name == "measure"
        inner = {0: 0} if is_measurement else measured_qubits(_definition(instruction.operation))
        for clbit, qubit in inner.items():
            written = circuit.find_bit(instruction.clbits[clbit]).index
            measured[written] = circuit.find_bit(instruction.qubits[qubit]).index
    return measured
