import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp, entropy, partial_trace
from torch.utils.data import DataLoader

from qmetric_lightning import LayerCircuit, Outcomes, QMetric
from qmetric_lightning.layers.circuit_module import CircuitModule
from qmetric_lightning.quantities.visible_entanglement import _compile_visible_states
from tests.simulator.circuits import qiskit_states, random_circuit, random_values

pytestmark = pytest.mark.slow
X, W = ParameterVector("x", 3), ParameterVector("w", 3)
ROWS, WEIGHTS = random_values(0, 8, X, W)
ALL_Z = [SparsePauliOp("ZZZ")]


class Model(LightningModule):
    def __init__(self, layer):
        super().__init__()
        self.quantum = CircuitModule(layer, WEIGHTS)

    def training_step(self, batch):
        return self.quantum(batch).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@pytest.mark.parametrize(
    ("ending", "readout", "is_seen"),
    [
        ([("cz", 0, 1)], ALL_Z, False),
        ([("cz", 0, 1), ("rz", W[0], 0), ("x", 1)], Outcomes([0, 1]), False),
        ([("h", 1), ("cx", 0, 1), ("h", 1)], ALL_Z, False),
        ([("rxx", W[0], 0, 1)], [SparsePauliOp("IXX")], False),
        ([("cx", 0, 1), ("ry", W[0], 1)], [SparsePauliOp("ZII")], False),
        ([("cz", 0, 1)], [SparsePauliOp("ZZX")], True),
        ([("cz", 0, 1), ("ry", W[0], 1)], ALL_Z, True),
    ],
)
def test_only_gates_that_change_the_outputs_count(ending, readout, is_seen, tmp_path):
    circuit = QuantumCircuit(3)
    for qubit in range(3):
        circuit.ry(X[qubit] + W[qubit], qubit)
    for name, *arguments in ending:
        getattr(circuit, name)(*arguments)
    monitor, loader = QMetric(verbose=False, html=False), DataLoader(ROWS, 8)
    options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=[monitor], **options)
    trainer.fit(Model(LayerCircuit(circuit, X, W, readout)), loader, loader)
    report, states = monitor.report, qiskit_states(circuit, X, W, ROWS, WEIGHTS)
    whole = np.mean([entropy(partial_trace(state, [1, 2])) for state in states])
    assert report.metrics["eee"] == pytest.approx(whole) != 0
    assert report.metrics["vee"] == pytest.approx(whole * is_seen)
    assert ("no_entanglement" in {finding.code for finding in report.findings}) != is_seen


@pytest.mark.parametrize("seed", range(24))
def test_the_gates_that_are_left_out_change_no_output(seed):
    circuit, inputs, weights = random_circuit(seed, 3, 14)
    start = QuantumCircuit(3)
    start.u(1, 2, 3, range(3))
    observable = SparsePauliOp("".join(np.random.default_rng(seed).choice(list("XYZZ"), 3)))
    layer = LayerCircuit(start.compose(circuit), inputs, weights, [observable])
    values = random_values(seed, 2, inputs, weights)
    visible = _compile_visible_states(layer, 2**30)(*values).numpy()
    found = [np.vdot(state, observable.to_matrix() @ state) for state in visible]
    states = qiskit_states(layer.circuit, inputs, weights, *values)
    assert found == pytest.approx([state.expectation_value(observable) for state in states])
