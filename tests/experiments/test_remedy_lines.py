"""The lines that a user is shown, pasted where they say, make the model that the trial trained."""

from textwrap import indent

import lightning as L
import pennylane as qml
import pytest
import qiskit
import torch
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn

from qmetric_lightning import accelerate
from qmetric_lightning.experiments.remedies import Anatomy, propose
from qmetric_lightning.experiments.remedies.change import (
    IN_INIT,
    Change,
    method,
    on_optimizer,
    source_of,
)
from qmetric_lightning.experiments.search import Search
from qmetric_lightning.experiments.trial_log import SEEDS
from qmetric_lightning.experiments.workbench import Workbench
from qmetric_lightning.layers.isolation import isolated_rng
from tests.experiments.user_modules import Plain, loaders

pytestmark = pytest.mark.slow

USER_MODULE = """
class Module(Plain):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Linear(2, 1), nn.ReLU(), nn.Linear(1, 2))
        self.head.bias.requires_grad_(False)
        accelerate(self)
        with isolated_rng(len(SEEDS)):
            pass
{init}

    def forward(self, x):
        return self.head(self.quantum(self.front(x)).detach())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.head.parameters(), lr=0.01, weight_decay=0.1)
{optimizer}
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

{methods}
"""


def pasted(edits):
    def at(place, depth):
        return indent("\n".join(e.lines for e in edits if e.place.startswith(place)), " " * depth)

    names = {"torch": torch, "nn": nn, "Plain": Plain, "accelerate": accelerate}
    names |= {"isolated_rng": isolated_rng, "SEEDS": SEEDS}
    parts = at(IN_INIT, 12), at("In configure_optimizers", 8), at("In place of your", 4)
    exec(USER_MODULE.format(init=parts[0], optimizer=parts[1], methods=parts[2]), names)
    return names["Module"]()


def test_lines_outside_the_circuit_train_to_the_trials_outputs():
    bench = Workbench(pasted([]), *loaders(scale=3, rows=64), max_epochs=2)
    search = Search(bench, lambda: None, 100)
    search.changes = propose(Anatomy(bench, search.run().model))
    places, checked = (IN_INIT, "In configure_optimizers", "In place of your"), set()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    x = bench.batches["val"][0][0]
    for change in search.changes:
        if all(edit.place.startswith(places) for edit in change.edits):
            own = pasted(change.edits)
            L.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(own, bench.feed(0))
            expected = search.run([change]).model.eval()(x)
            torch.testing.assert_close(own.eval()(x), expected, msg=change.action)
            checked.add(change.code)
    assert len(checked) >= 14


def in_qiskit(encoding=None, ansatz=None, after="", readout=""):
    circuit = qiskit.QuantumCircuit(2)
    inputs, weights = (list(qiskit.circuit.ParameterVector(n, k)) for n, k in (("x", 3), ("w", 2)))
    names = {"qiskit": qiskit, "circuit": circuit, "inputs": inputs, "weights": weights}
    names["observables"] = [SparsePauliOp("ZZ"), SparsePauliOp("IX")]
    own = "circuit.h([0, 1]); circuit.rz(inputs[0], 0); circuit.rzz(inputs[1] * inputs[2], 0, 1)"
    exec(encoding or own, names)
    own = "circuit.ry(weights[0], 0); circuit.cx(0, 1); circuit.rx(weights[1], 1)"
    exec(ansatz or own, names)
    exec(f"{after}\n{readout}", names)
    given = {"weight_params": names["weights"], "observables": names["observables"]}
    return TorchConnector(EstimatorQNN(circuit=circuit, input_params=inputs, **given))


def in_pennylane(encoding=None, ansatz=None, after="", readout=""):
    own = "qml.IsingXX(inputs[..., 0] * inputs[..., 1], 'ab'); qml.RX(inputs[..., 2], 'b')"
    gates = "qml.RY(weights[0], 'a'); qml.CNOT('ab'); qml.RX(weights[1], 'b')"
    body = f"{encoding or own}\n{ansatz or gates}".replace("'ab'", "['a', 'b']")
    shapes = {} if ansatz else {"weights": 2}
    if "upload" in after:
        loop = after.splitlines()[0]
        body = f"{loop}\n{indent(body.replace('weights[', 'weights[upload]['), '    ')}"
        shapes["weights"], after = (int(loop.split("(")[1].split(")")[0]), 2), ""
    if "added" in (added := ansatz or after):
        shapes["added"] = int(added.split("] = ")[1].split(",")[0])
    readout = readout or "return [qml.expval(qml.Z('a') @ qml.Z('b')), qml.expval(qml.X('a'))]"
    names, body = {"qml": qml}, indent(f"{body}\n{after}\n{readout}", "    ")
    exec(f"def circuit(inputs, {', '.join(shapes)}):\n{body}", names)
    device = qml.device("default.qubit", wires=["b", "a"])
    return qml.qnn.TorchLayer(qml.QNode(names["circuit"], device), shapes)


@pytest.mark.parametrize("build", [in_qiskit, in_pennylane])
def test_lines_in_the_circuit_give_the_trials_function(build):
    module, row = Plain(), lambda x, y: (torch.cat([x, x[:1] - x[1:]]), y)
    module.quantum = build()
    bench = Workbench(module, *loaders(row=row, rows=32), max_epochs=1)
    slots = {"weak_encoding": "encoding", "unfit_ansatz": "ansatz", "narrow_readout": "readout"}
    slots |= {"too_shallow": "after", "few_frequencies": "after"}
    x, checked = bench.batches["val"][0][0][:3], set()
    for change in propose(Anatomy(bench, bench.fit(bench.model))):
        if change.code in slots:
            edit, model = change.edits[0], bench.start().model
            edit.apply(model)
            own = build(**{slots[change.code]: edit.lines})
            values = nn.utils.parameters_to_vector(model.quantum.parameters())
            assert sum(p.numel() for p in own.parameters()) == len(values)
            nn.utils.vector_to_parameters(values, own.parameters())
            torch.testing.assert_close(own(x), model.quantum(x), atol=1e-5, rtol=0)
            checked.add(change.code)
    assert checked == set(slots)


@pytest.mark.parametrize("build", [in_qiskit, in_pennylane])
def test_lines_for_fewer_gates_give_the_trials_noisy_function(build):
    module, row = Plain(), lambda x, y: (torch.cat([x, x[:1] - x[1:]]), y)
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.2, 2), ["cx"])
    extra = "circuit.cx(1, 0)" if build is in_qiskit else "qml.CNOT(['b', 'a'])"
    module.quantum = accelerate(build(after=extra), noise=noise)
    bench = Workbench(module, *loaders(row=row, rows=32), max_epochs=1, noisy=True)
    changes = propose(Anatomy(bench, bench.fit(bench.model)))
    x, fewer = bench.batches["val"][0][0][:3], [c for c in changes if c.code == "too_many_gates"]
    assert len(fewer) == 2
    for change in fewer:
        edit, model = change.edits[0], bench.start().model
        edit.apply(model)
        own = accelerate(build(ansatz=edit.lines), noise=noise)
        values = nn.utils.parameters_to_vector(model.quantum.parameters())
        nn.utils.vector_to_parameters(values, own.parameters())
        torch.testing.assert_close(own(x), model.quantum(x), atol=1e-5, rtol=0)


def test_lines_of_several_changes_can_be_pasted_together():
    def change(*edits):
        return Change("code", "optimizer", "act", edits, 1)

    more, early = on_optimizer("optimizer.more()"), on_optimizer("return optimizer")
    assert source_of([change(early), change(more)]).endswith("more()\nreturn optimizer")
    # The new optimizer holds all weights. Added again, they would take two steps for one.
    new = method("configure_optimizers", "", "return None")
    assert "more" not in source_of([change(more), change(new)])
