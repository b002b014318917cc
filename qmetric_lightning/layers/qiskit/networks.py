"""Reads the circuit of a Qiskit Machine Learning network, without running it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import Pauli, SparsePauliOp
from qiskit_machine_learning.neural_networks import EstimatorQNN, NeuralNetwork, SamplerQNN

from qmetric_lightning.errors import UnsupportedCircuitError
from qmetric_lightning.layers.description import LayerCircuit, Outcomes
from qmetric_lightning.simulator import logical_qubits, measured_qubits


def describe_network(network: NeuralNetwork) -> LayerCircuit:
    """The circuit and readout of an `EstimatorQNN` or a `SamplerQNN`."""
    kind, stock = type(network), EstimatorQNN if isinstance(network, EstimatorQNN) else SamplerQNN
    if not isinstance(network, EstimatorQNN | SamplerQNN) or any(
        getattr(kind, name) is not getattr(stock, name) and not is_accelerated(network)
        for name in dir(stock)
        if "forward" in name or name == "_postprocess"
    ):
        raise UnsupportedCircuitError(
            f"{kind.__name__} has a forward pass of its own, so its circuit does not tell its "
            "outputs. Only those of EstimatorQNN and SamplerQNN can be simulated."
        )
    circuit = _built_circuit(network)
    readout: Sequence[SparsePauliOp] | Outcomes
    if isinstance(network, EstimatorQNN):
        readout = [_as_pauli_sum(observable) for observable in network.observables]
    else:
        readout = _outcomes(network, circuit)
    inputs, weights = list(network.input_params or ()), list(network.weight_params or ())
    return LayerCircuit(circuit, inputs, weights, readout)


def is_accelerated(network: NeuralNetwork) -> bool:
    """Whether the network runs on the torch simulator."""
    return getattr(network, "is_accelerated", False)


def readout_state(network: Any) -> list[Any]:
    """Changes with the readout: a network follows edits of its observables, and `set_interpret`."""
    if not isinstance(network, EstimatorQNN):
        return [network.interpret, network.output_shape]
    return [
        (each.coeffs.tobytes(), (paulis := each.paulis).x.tobytes(), paulis.z.tobytes())
        if isinstance(each, SparsePauliOp)
        else id(each)
        for each in network.observables
    ]


def _built_circuit(network: EstimatorQNN | SamplerQNN) -> QuantumCircuit:
    """The circuit that the network runs. `network.circuit` shows later edits, which it ignores."""
    parameters = [*(network.input_params or ()), *(network.weight_params or ())]
    circuit = network._circuit.assign_parameters(parameters)
    if circuit.clbits and not network.circuit.clbits:  # those that SamplerQNN added
        circuit.remove_final_measurements()
    return circuit


def misreading(network: NeuralNetwork) -> str | None:
    """What Qiskit Machine Learning returns in place of the circuit's outputs, if it does."""
    if is_accelerated(network) or not isinstance(network, SamplerQNN):
        return None
    if not (circuit := _built_circuit(network)).clbits:
        return None
    if not any(register.name == "meas" for register in circuit.cregs):
        return "the batch's average in every row, because no classical register is named meas"
    if circuit.layout is None:
        return None
    measured, places = measured_qubits(circuit), logical_qubits(circuit)
    if any(measured.get(place) != place for place in places):
        return "outcomes with the layout applied twice, because it was measured before transpiling"
    return None


def _as_pauli_sum(observable: Any) -> SparsePauliOp:
    if isinstance(observable, SparsePauliOp | Pauli | str):
        return SparsePauliOp(observable)
    if isinstance(observable, dict):
        return SparsePauliOp.from_list(observable.items())
    if hasattr(observable, "as_paulis"):
        return SparsePauliOp.from_sparse_observable(observable)
    return SparsePauliOp.from_operator(observable, atol=1e-14, rtol=0)


def _outcomes(network: SamplerQNN, circuit: QuantumCircuit) -> Outcomes:
    measured = measured_qubits(circuit)
    register = next((bits for bits in circuit.cregs if bits.name == "meas"), circuit.clbits)
    # The qubit behind each bit of the integer that `interpret` receives.
    bits = [measured.get(circuit.find_bit(bit).index) for bit in register]
    every_qubit = list(range(circuit.num_qubits))
    if not bits or bits == every_qubit:
        bits = [*(every_qubit if circuit.layout is None else logical_qubits(circuit))]
    qubits = [qubit for qubit in dict.fromkeys(bits) if qubit is not None]
    values = [sum(1 << at for at, bit in enumerate(bits) if bit == qubit) for qubit in qubits]
    return Outcomes(qubits, _Columns(network, values), tuple(network.output_shape))


class _Columns(Sequence[int]):
    """Each outcome's output column, worked out on first use: a wide layer has too many to list."""

    def __init__(self, network: SamplerQNN, qubit_values: list[int]) -> None:
        self._interpret: Any = network.interpret
        self._shape = tuple(network.output_shape)
        self._qubit_values = qubit_values

    @cached_property
    def _table(self) -> list[int]:
        keys = [0]
        for value in self._qubit_values:
            keys += [key + value for key in keys]
        indices = np.array([self._interpret(key) for key in keys], dtype=int).reshape(len(keys), -1)
        shape = np.array(self._shape)
        if indices.shape[1] != len(shape) or ((indices >= shape) | (indices < -shape)).any():
            raise UnsupportedCircuitError(
                f"The network maps an outcome to an index outside its output_shape {self._shape}. "
                "Give SamplerQNN an interpret function and an output_shape that fit each other."
            )
        return np.ravel(np.ravel_multi_index(tuple(indices.T), self._shape, mode="wrap")).tolist()

    def __len__(self) -> int:
        return 2 ** len(self._qubit_values)

    def __getitem__(self, outcome: Any) -> Any:
        return self._table[outcome]

    def __iter__(self) -> Iterator[int]:
        return iter(self._table)
