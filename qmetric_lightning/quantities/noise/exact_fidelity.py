"""Each row's fidelity under noise, from its density matrices with and without it."""

from collections.abc import Iterable, Sequence

from qiskit.circuit import Parameter
from qiskit_aer.noise import NoiseModel
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.layers.noise.model_channels import ModelChannels
from qmetric_lightning.layers.noise.noisy_circuit import NoisyCircuit
from qmetric_lightning.layers.noise.on_device import with_errors
from qmetric_lightning.layers.noise.own_channels import as_channel
from qmetric_lightning.layers.noise.placed_gates import PlacedGate, assemble, moved
from qmetric_lightning.quantities.shared_work import SharedWork
from qmetric_lightning.simulator import Program, compile_paulis

DIRTY_ANCILLAS = "The circuit does not return its ancilla qubits to |0⟩."


def exact_fidelities(
    circuit: NoisyCircuit,
    parameters: Sequence[Parameter],
    rows: Tensor,
    model: NoiseModel,
    memory_budget: int,
    shared: SharedWork,
) -> Tensor:
    """`(rows, 1)`, for `rows` of values of the `parameters`."""
    index = {qubit: at for at, qubit in enumerate(circuit.active)}
    qubits, is_shared = [index[qubit] for qubit in circuit.logical], (rows == rows[0]).all(0)
    roles = [[p for p, s in zip(parameters, is_shared, strict=True) if s == w] for w in (0, 1)]

    def compiled(gates: Iterable[PlacedGate]) -> Program:
        compact = assemble(moved(gates, index), len(index))
        return compile_paulis(compact, *roles, qubits=qubits, memory_budget=memory_budget)

    def paulis(name: str, gates: Iterable[PlacedGate]) -> Tensor:
        program = shared.once((name, *is_shared.tolist()), lambda: compiled(gates))
        return program(rows[:, ~is_shared], rows[0, is_shared])

    # From the very gates that get the noise, so that a product formula's error is not counted.
    ideal = paulis("ideal", circuit.gates if circuit.ideal_gates is None else circuit.ideal_gates)
    if not (ideal.square().sum(1) / 2 ** len(qubits) > 1 - 1e-6).all():
        raise NotMeasurableError(DIRTY_ANCILLAS)
    noisy = paulis("noisy", with_errors(map(as_channel, circuit.gates), ModelChannels(model)))
    return (ideal * noisy).sum(1, keepdim=True) / 2 ** len(qubits)
