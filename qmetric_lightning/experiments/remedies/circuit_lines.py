"""The edits of `layers/edits.py` as lines of Qiskit or PennyLane, each with the place for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Text = tuple[str, str]

_ENCODING = "in place of the gates that take inputs, and of all before the first trainable one"
_ANSATZ = "from the first trainable gate on, delete those that take no input, and end with"


@dataclass
class Writer:
    """For the layer at `site`, with these qubits or wires and so many inputs.

    Qiskit's lines call the circuit `circuit`, and the lists of its parameters `inputs` and
    `weights`. PennyLane's go into the quantum function, which takes `inputs`.
    """

    site: str
    qubits: list[Any]
    inputs: int
    in_pennylane: bool

    def angle_encoding(self) -> Text:
        count = len(self.qubits)
        ry, rz = ("qml.RY", "qml.RZ") if self.in_pennylane else ("circuit.ry", "circuit.rz")
        gate = ry if self.inputs <= count else f"({ry}, {rz})[i // {count} % 2]"
        qubit = f"{self.qubits}[i % {count}]"
        if self.in_pennylane:
            lines = f"for i in range({self.inputs}):\n    {gate}(inputs[..., i], wires={qubit})"
        else:
            lines = f"for i, x in enumerate(inputs):\n    {gate}(x, {qubit})"
        return f"In the circuit of {self.site}, {_ENCODING}", lines

    def reuploading(self, uploads: int) -> Text:
        if self.in_pennylane:
            return (
                f"Round all gates of {self.site}; put {uploads} before each shape in weight_shapes",
                f"for upload in range({uploads}):  # start the later uploads at 0.3 * torch.randn\n"
                "    ...  # your gates, with weights[upload] in place of weights",
            )
        return (
            f"Once the circuit of {self.site} has all its gates",
            "once, own = circuit.copy(), list(weights)\n"
            f"for upload in range(1, {uploads}):\n"
            '    again = qiskit.circuit.ParameterVector(f"upload{upload}", len(own))\n'
            "    circuit.compose(once.assign_parameters(dict(zip(own, again))), inplace=True)\n"
            "    weights = [*weights, *again]  # start the new weights at 0.3 * torch.randn",
        )

    def readouts(self, bases: str) -> Text:
        if self.in_pennylane:
            names = ", ".join(f"qml.{basis}" for basis in bases)
            return (
                f"In the circuit of {self.site}, in place of its measurements",
                f"return [qml.expval(p(wire)) for p in [{names}] for wire in {self.qubits}]",
            )
        return (
            f"Make {self.site} of an EstimatorQNN with these observables",
            "from qiskit.quantum_info import SparsePauliOp\n"
            "observables = [\n"
            "    SparsePauliOp.from_sparse_list([(p, [q], 1)], circuit.num_qubits)\n"
            f"    for p in {bases!r} for q in {self.qubits}\n]",
        )

    def more_depth(self, blocks: int) -> Text:
        return f"In the circuit of {self.site}, after the last gate", self._depth(blocks)

    def new_ansatz(self, blocks: int) -> Text:
        return self._ansatz(self._depth(blocks))

    def lean_ansatz(self, pairs: Sequence[tuple[int, int]]) -> Text:
        ry, rz = ("qml.RY", "qml.RZ") if self.in_pennylane else ("circuit.ry", "circuit.rz")
        links = [(self.qubits[control], self.qubits[target]) for control, target in pairs]
        return self._ansatz(
            f"{self._new_weights(4 * len(self.qubits))}\n"
            f"angles = iter(added)\n"
            f"for pairs in ({links}, []):\n"
            f"    for q in {self.qubits}:\n"
            f"        {ry}(next(angles), q)\n"
            f"        {rz}(next(angles), q)\n"
            "    for pair in pairs:\n"
            f"        {'qml.CNOT(pair)' if self.in_pennylane else 'circuit.cx(*pair)'}"
        )

    def _ansatz(self, lines: str) -> Text:
        left = "weights = [weight for weight in weights if weight in circuit.parameters]\n"
        return f"In the circuit of {self.site}, {_ANSATZ}", left * (not self.in_pennylane) + lines

    def _new_weights(self, count: int) -> str:
        if self.in_pennylane:
            return (
                f'# A new argument, `added`: weight_shapes["added"] = {count}, '
                "starting at 0.3 * torch.randn"
            )
        return (
            f'added = qiskit.circuit.ParameterVector("added", {count})\n'
            "weights = [*weights, *added]  # start the new weights at 0.3 * torch.randn"
        )

    def _depth(self, blocks: int) -> str:
        added = 2 * len(self.qubits) * (blocks + 1) + 3 * (len(self.qubits) - 1) * blocks
        if self.in_pennylane:
            return (
                f"{self._new_weights(added)}\n"
                f"angles, wires = iter(added), {self.qubits}\n"
                f"for block in range({blocks + 1}):\n"
                "    for wire in wires:\n"
                "        qml.RZ(next(angles), wire)\n"
                "        qml.RY(next(angles), wire)\n"
                f"    for pair in zip(wires, wires[1:]) if block < {blocks} else ():\n"
                "        for gate in (qml.IsingXX, qml.IsingYY, qml.IsingZZ):\n"
                "            gate(next(angles), pair)"
            )
        return (
            f"{self._new_weights(added)}\n"
            f"angles, qubits = iter(added), {self.qubits}\n"
            f"for block in range({blocks + 1}):\n"
            "    for q in qubits:\n"
            "        circuit.rz(next(angles), q)\n"
            "        circuit.ry(next(angles), q)\n"
            f"    for pair in zip(qubits, qubits[1:]) if block < {blocks} else ():\n"
            "        for gate in (circuit.rxx, circuit.ryy, circuit.rzz):\n"
            "            gate(next(angles), *pair)"
        )
