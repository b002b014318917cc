"""Variants of a layer's circuit, for trials. The original is never changed.

A variant lists the original's weights first and its own after them, so `padded_weights` carries
trained or starting values over.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, pairwise, takewhile

import torch
from qiskit.circuit import CircuitInstruction, Parameter, ParameterExpression, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from torch import Tensor

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import LayerCircuit
from qmetric_lightning.simulator import flatten, is_gate, logical_qubits

# Added gates start near the identity, but not on it, where most of their gradients vanish.
_NEW_WEIGHT_SPREAD = 0.3
_Gates = list[CircuitInstruction]


def rescaling(inputs: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The `scale` and `shift` of each column that bring (rows, columns) to [low, high].

    Outliers beyond three times the central 90% do not count.

    >>> rescaling(torch.tensor([[10.0], [30.0]]), 0, 1)
    (tensor([0.0500]), tensor([-0.5000]))
    """
    first, last = inputs.quantile(inputs.new_tensor([0.05, 0.95]), dim=0)
    least, most = inputs.aminmax(dim=0)
    has_outliers = (most - least > 3 * (last - first)) & (last > first)
    least, most = least.where(~has_outliers, first), most.where(~has_outliers, last)
    scale = ((high - low) / (most - least)).nan_to_num(0, 0, 0)
    return scale, low - scale * least


def with_scaled_inputs(layer: LayerCircuit, scale: Tensor, shift: Tensor) -> LayerCircuit:
    """The circuit on `scale * inputs + shift`."""
    parts = zip(layer.input_params, scale.tolist(), shift.tolist(), strict=True)
    values = {x: a * x + b for x, a, b in parts}
    return replace(layer, circuit=flatten(layer.circuit).assign_parameters(values, strict=False))


def with_angle_encoding(layer: LayerCircuit) -> LayerCircuit:
    """An RY gate for each input in place of the encoding; RZ and RY in turn if qubits run out."""
    circuit, qubits = layer.circuit.copy_empty_like(), logical_qubits(layer.circuit)
    for index, parameter in enumerate(layer.input_params):
        turn, place = divmod(index, len(qubits))
        (circuit.rz if turn % 2 else circuit.ry)(parameter, qubits[place])
    for gate in _split_at_ansatz(layer)[1]:
        if not _uses(gate, layer.input_params):
            circuit.append(gate)
    return replace(layer, circuit=circuit)


def with_reuploading(layer: LayerCircuit, uploads: int = 3) -> LayerCircuit:
    """The whole circuit so many times in a row, each time with weights of its own."""
    once, weights = _circuit_of(layer, _gates(layer)), list(layer.weight_params)
    circuit = once.copy()
    for _ in range(uploads - 1):
        own = {old: _new_weight(weights) for old in layer.weight_params}
        circuit.compose(once.assign_parameters(own, strict=False), inplace=True)
    return replace(layer, circuit=circuit, weight_params=weights)


def with_more_depth(layer: LayerCircuit, blocks: int = 2) -> LayerCircuit:
    """Trainable rotations of each qubit and of neighbours at the end. At 0 they do nothing."""
    circuit, weights = _circuit_of(layer, _gates(layer)), list(layer.weight_params)
    qubits = logical_qubits(layer.circuit)
    for block in range(blocks + 1):
        for qubit in qubits:
            circuit.rz(_new_weight(weights), qubit)
            circuit.ry(_new_weight(weights), qubit)
        for pair in pairwise(qubits) if block < blocks else ():
            for gate in (circuit.rxx, circuit.ryy, circuit.rzz):
                gate(_new_weight(weights), *pair)
    return replace(layer, circuit=circuit, weight_params=weights)


def without_ansatz(layer: LayerCircuit) -> LayerCircuit:
    """From the first trainable gate on, only the gates that take inputs, and only their weights."""
    before, ansatz = _split_at_ansatz(layer)
    uploads = [gate for gate in ansatz if _uses(gate, layer.input_params)]
    circuit = _circuit_of(layer, [*before, *uploads])
    weights = [weight for weight in layer.weight_params if weight in circuit.parameters]
    return replace(layer, circuit=circuit, weight_params=weights)


def with_lean_ansatz(layer: LayerCircuit, pairs: Sequence[tuple[int, int]]) -> LayerCircuit:
    """In place of the ansatz, a CX on each pair of places, between rotations of each qubit."""
    bare, qubits = without_ansatz(layer), logical_qubits(layer.circuit)
    circuit, weights = bare.circuit, list(bare.weight_params)
    for links in (pairs, ()):
        for qubit in qubits:
            circuit.ry(_new_weight(weights), qubit)
            circuit.rz(_new_weight(weights), qubit)
        for control, target in links:
            circuit.cx(qubits[control], qubits[target])
    return replace(bare, weight_params=weights)


def with_local_readouts(layer: LayerCircuit, bases: str = "XYZ") -> LayerCircuit:
    """Each of `bases` measured on each qubit, in place of the readout."""
    readout = [
        SparsePauliOp.from_sparse_list([(basis, [qubit], 1)], layer.circuit.num_qubits)
        for basis in bases
        for qubit in logical_qubits(layer.circuit)
    ]
    return replace(layer, circuit=_circuit_of(layer, _gates(layer)), readout=readout)


def encoding_only(layer: LayerCircuit) -> LayerCircuit:
    """The circuit up to the last gate that takes an input."""
    gates = _gates(layer)
    encoding = [index for index, gate in enumerate(gates) if _uses(gate, layer.input_params)]
    return replace(layer, circuit=_circuit_of(layer, gates[: max(encoding, default=-1) + 1]))


def entangling_gates(layer: LayerCircuit) -> int:
    """How many gates act on several qubits, SWAP aside."""
    return sum(map(_entangles, _gates(layer)))


def without_entanglement(layer: LayerCircuit) -> LayerCircuit:
    """The circuit without its gates on several qubits, but for SWAP and amplitude encoding.

    Phases between a CX and its repeat go too. The three are one ZZ rotation, as in the ZZ feature
    map, and the phase alone would hand a product of inputs to one qubit.
    """
    gates, dropped = _gates(layer), set[int]()
    wires: dict[object, list[int]] = {qubit: [] for qubit in layer.circuit.qubits}
    for index, gate in enumerate(gates):
        if gate.name == "cx":
            control, target = (wires[qubit] for qubit in gate.qubits)
            if control and gates[opening := control[-1]] == gate:
                between = target[target.index(opening) + 1 :]
                if all(gates[at].name in ("p", "rz", "u1") for at in between):
                    dropped.update(between)
                    del control[-1], target[-len(between) - 1 :]  # an outer pair may now meet
                    continue
        for qubit in gate.qubits:
            wires[qubit].append(index)
    kept = [
        gate
        for index, gate in enumerate(gates)
        if index not in dropped
        if not (_entangles(gate) and (gate.is_standard_gate() or not gate.is_parameterized()))
    ]
    return replace(layer, circuit=_circuit_of(layer, kept))


def _entangles(gate: CircuitInstruction) -> bool:
    return len(gate.qubits) > 1 and gate.name != "swap"


def padded_weights(variant: LayerCircuit, weights: Tensor, generator: torch.Generator) -> Tensor:
    """The original's `weights`, and small random ones for the gates that `variant` adds."""
    added = torch.randn(len(variant.weight_params) - len(weights), generator=generator)
    return torch.cat([weights, _NEW_WEIGHT_SPREAD * added.to(weights)])


def _gates(layer: LayerCircuit) -> _Gates:
    """Opened down to standard gates, but for amplitude encoding, which has none until bound."""
    gates = []
    for item in filter(is_gate, layer.circuit.data):
        if item.is_standard_gate() and item.qubits:
            gates.append(item)
            continue
        alone = _circuit_of(layer, [item])
        try:
            opened = flatten(alone)
        except UnsupportedCircuitError:
            gates.append(item)
            continue
        for gate in opened.data:
            qubits = [alone.qubits[opened.find_bit(qubit).index] for qubit in gate.qubits]
            gates.append(gate.replace(qubits=qubits))
    return gates


def _split_at_ansatz(layer: LayerCircuit) -> tuple[_Gates, _Gates]:
    """The gates before the first trainable one, and the rest."""
    gates = _gates(layer)
    before = list(takewhile(lambda gate: not _uses(gate, layer.weight_params), gates))
    return before, gates[len(before) :]


def _circuit_of(layer: LayerCircuit, gates: _Gates) -> QuantumCircuit:
    circuit = layer.circuit.copy_empty_like()
    for gate in gates:
        circuit.append(gate)
    return circuit


def _uses(gate: CircuitInstruction, parameters: Sequence[Parameter]) -> bool:
    expressions = (value for value in gate.params if isinstance(value, ParameterExpression))
    return any(not value.parameters.isdisjoint(parameters) for value in expressions)


def _new_weight(weights: list[Parameter]) -> Parameter:
    """Add a weight with a name of its own to `weights`."""
    taken = {weight.name for weight in weights}
    names = (f"added_{index}" for index in count(len(weights)))
    weights.append(Parameter(next(name for name in names if name not in taken)))
    return weights[-1]
