import copy
import math
import pickle
import re

import lightning as L
import numpy as np
import pennylane as qml
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import SparsePauliOp
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import ablate, accelerate
from qmetric_lightning.experiments.ablation import seed_trials
from qmetric_lightning.experiments.workbench import Predictions, Workbench
from qmetric_lightning.task import Task

pytestmark = pytest.mark.slow
QUICK = {"max_epochs": 6, "seeds": 3, "rate_factors": (1,)}
SEEN = []  # a global, which copies of a module share


class Unreachable(StatevectorEstimator):
    def run(self, *args, **kwargs):
        raise SystemExit("A job went to the device.")


def one_qubit_readout(entangles=True, **options):
    """Qubit 0 alone is read, and hears of qubit 1 through a CX."""
    x, w, circuit = ParameterVector("x", 2), ParameterVector("w", 5), QuantumCircuit(2)
    for qubit in (0, 1):
        circuit.ry(x[qubit], qubit)
        circuit.ry(w[qubit], qubit)
        circuit.rz(w[2 + qubit], qubit)
    if entangles:
        circuit.cx(1, 0)
    circuit.ry(w[4], 0)
    roles = {"input_params": x, "weight_params": w, "observables": SparsePauliOp("IZ")}
    return TorchConnector(EstimatorQNN(circuit=circuit, **roles, **options), 0.3 * torch.randn(5))


def torch_layer(
    embedding=qml.AngleEmbedding, measure=lambda: [qml.expval(qml.Z(q)) for q in (0, 1)]
):
    @qml.qnode(qml.device("default.qubit", wires=2))
    def circuit(inputs, first, second):
        embedding(inputs, wires=(0, 1))
        qml.StronglyEntanglingLayers(first, wires=(0, 1))
        qml.IsingZZ(second, wires=(0, 1))
        return measure()

    return qml.qnn.TorchLayer(circuit, {"first": (1, 2, 3), "second": ()})


class Net(L.LightningModule):
    def __init__(self, *layers, loss=F.binary_cross_entropy_with_logits):
        super().__init__()
        self.layers, self.loss = nn.Sequential(*layers), loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.layers(batch[0]).squeeze(1), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def corners(label, rows=(128, 200), columns=2):
    """Inputs near 0 and π, with targets that `label` makes of those bits."""
    torch.manual_seed(0)
    bits = torch.randint(2, (sum(rows), columns)).float()
    x, y = math.pi * bits + 0.15 * torch.randn(bits.shape), label(bits)
    train, val = (TensorDataset(*part) for part in zip(x.split(rows), y.split(rows), strict=True))
    return DataLoader(train, 32, shuffle=True), DataLoader(val, 100, shuffle=True)


def parity(bits):
    return bits.sum(1) % 2


def first(bits):
    return bits[:, 0]


@pytest.fixture(scope="module")
def on_parity():
    data = corners(parity)
    module = Net(one_qubit_readout(estimator=Unreachable()), nn.Linear(1, 1))
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    result = ablate(module, *data, max_epochs=10, seeds=3, rate_factors=(1, 3))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in module.parameters())
    return result


def test_entanglement_matters_on_a_parity_read_from_one_qubit(on_parity):
    assert on_parity.verdicts["no_entanglement"] == "worse"
    assert on_parity.verdicts["surrogate"] == "same"
    assert (
        min(on_parity.scores["original"]) > 0.98 > 0.65 > max(on_parity.scores["no_entanglement"])
    )
    assert on_parity.baselines["svm"] > 0.98 > 0.8 > on_parity.baselines["linear"]
    assert re.match("The circuit is not needed.*RBF SVM", on_parity.lead()[0])
    assert on_parity.lead()[1].startswith("Removing entanglement changes balanced accuracy by −")


@pytest.mark.parametrize("suffix", ["csv", "tex", "html"])
def test_the_result_prints_and_saves(on_parity, suffix, tmp_path):
    text = on_parity.save(tmp_path / f"ablation.{suffix}").read_text("utf-8")
    for shown in (text, str(on_parity)):
        assert all(word in shown for word in ("surrogate", "SVM", "worse"))
    assert ("data:image/png" in text) == (suffix == "html")


def test_entanglement_does_not_matter_on_a_task_of_one_feature():
    data = corners(first)
    result = ablate(Net(one_qubit_readout(), nn.Linear(1, 1)), *data, **QUICK | {"max_epochs": 12})
    assert result.verdicts["no_entanglement"] == result.verdicts["classical"] == "same"


def test_variants_share_batches_and_classical_weights_and_get_every_rate():
    class Spy(Net):
        def configure_optimizers(self):
            circuit = self.layers[0].weight  # by name, as users do
            head = list(self.layers[1].parameters())
            self.optimizer = torch.optim.SGD([{"params": [circuit]}, {"params": head}], lr=0.5)
            self.run = [head[0].item(), circuit.requires_grad]
            return self.optimizer

        def training_step(self, batch, batch_idx):
            if self.training:
                self.run.append(batch[0].sum().item())
                if len(self.run) == 10:
                    SEEN.append((self.optimizer.param_groups[0]["lr"], *self.run))
            return super().training_step(batch, batch_idx)

    SEEN.clear()
    data = corners(first)
    module = Spy(one_qubit_readout(), nn.Linear(1, 1))
    ablate(module, *data, max_epochs=2, seeds=2, rate_factors=(1, 4))
    assert [run[0] for run in SEEN] == [0.5, 2.0] * 10
    assert [run[2] for run in SEEN[:10:2]] == [True, True, False, True, True]
    starts = [(run[1], *run[3:]) for run in SEEN]
    assert len(set(starts[:10])) == len(set(starts[10:])) == 1
    assert starts[0][0] == module.layers[1].weight.item() != starts[10][0]
    assert starts[0][1:] != starts[10][1:]


def test_choosing_among_many_rates_gains_nothing_on_noise(monkeypatch):
    data = corners(first, rows=(32, 40))
    bench = Workbench(Net(one_qubit_readout()), *data, max_epochs=1)
    targets = bench.predict(bench.model).targets
    guess = lambda *args: Predictions(torch.randn(40, 1), targets, 0.0, "")  # noqa: E731
    monkeypatch.setattr(seed_trials, "_trial", guess)
    assert bench.task == Task.of(targets)
    runs = [seed_trials._tuned(bench, bench.model, 0, range(1, 21)).rows for _ in range(30)]
    assert np.mean(runs) == pytest.approx(0.5, abs=0.04)  # the best of 20 would have 0.65


def test_a_logit_changes_class_at_zero_although_another_cut_would_score_better():
    def shifted(outputs, targets):
        return F.binary_cross_entropy_with_logits(0.5 - 0.25 * outputs, targets)

    data, quantum = corners(first), one_qubit_readout(entangles=False)
    nn.init.zeros_(quantum.weight)
    bench = Workbench(Net(quantum.requires_grad_(False), loss=shifted), *data, max_epochs=1)
    # The logits are about 0.25 for one class and 0.75 for the other, so all predict class 1.
    assert np.mean(seed_trials._tuned(bench, bench.model, 0, [1]).rows) == pytest.approx(0.5)


def test_a_layers_shots_do_not_count_against_it():
    data, scores = (
        corners(lambda bits: 0.9 - 1.7 * bits[:, 0] + 0.1 * bits[:, 1], rows=(32, 20)),
        [],
    )
    for shots in (None, 2):
        torch.manual_seed(0)
        module = accelerate(Net(one_qubit_readout(), loss=F.mse_loss), shots=shots)
        scores.append(ablate(module, *data, **QUICK | {"seeds": 2, "max_epochs": 1}).scores)
    assert scores[0] == scores[1]


def test_pennylane_with_two_layers_and_a_regression():
    data = corners(lambda bits: 3 * bits[:, 0] - bits[:, 1])
    module = Net(torch_layer(), nn.Linear(2, 2), torch_layer(), nn.Linear(2, 1), loss=F.mse_loss)
    result = ablate(module, *data, **QUICK | {"max_epochs": 15, "seeds": 2})
    assert (result.metric, result.skipped) == ("R²", {})
    assert min(result.scores["classical"] + result.scores["original"]) > 0.85
    assert result.baselines["linear"] > 0.98
    assert (
        "Layer 'layers.2': With the entangling gates go 1 of the circuit's 7 weights."
        in result.notes
    )
    sizes = {row[0]: row[1] for row in result.tables("csv")[0].rows}
    assert (sizes["Original"], sizes["Frozen circuit"], sizes["Classical layer"]) == (23, 9, 21)


class BareQNode(Net):
    def __init__(self):
        super().__init__(nn.Linear(2, 1))
        self.angles = nn.Parameter(torch.randn(3, 2))
        self.circuit = qml.QNode(iqp_circuit, qml.device("default.qubit", wires=2))

    def training_step(self, batch, batch_idx):
        features = torch.stack(self.circuit(batch[0], self.angles), dim=1).float()
        return super().training_step((features, batch[1]), batch_idx)


def iqp_circuit(inputs, angles):
    qml.IQPEmbedding(inputs, wires=(0, 1))
    qml.BasicEntanglerLayers(angles, wires=(0, 1))
    return [qml.expval(qml.Z(q)) for q in (0, 1)]


def test_a_bare_qnode_is_ablated_unless_the_optimizer_would_miss_the_new_weights():
    class Choosy(BareQNode):
        def configure_optimizers(self):
            return torch.optim.Adam([self.angles, *self.layers.parameters()])

    data = corners(first)
    result = ablate(BareQNode(), *data, **QUICK | {"seeds": 2})
    assert [row[1] for row in result.tables("csv")[0].rows[:4]] == [9, 9, 3, 9]
    assert min(result.scores["classical"]) > 0.95
    assert result.scores["no_entanglement"] != result.scores["original"]
    result = ablate(Choosy(), *data, **QUICK | {"seeds": 2, "max_epochs": 1})
    assert list(result.skipped) == ["classical", "surrogate"]
    assert "Give the optimizer self.parameters()" in result.skipped["classical"]


def test_says_what_it_cannot_do_with_amplitudes_and_keeps_probabilities():
    def embedding(inputs, wires):
        qml.AmplitudeEmbedding(inputs, wires, normalize=True)

    def loss(probabilities, classes):
        torch.testing.assert_close(probabilities.sum(1), torch.ones(len(classes)))
        return F.nll_loss(probabilities.log(), classes)

    data = corners(lambda bits: bits[:, 0].long(), columns=4)
    result = ablate(Net(torch_layer(embedding, lambda: qml.probs(0)), loss=loss), *data, **QUICK)
    assert list(result.skipped) == ["surrogate"]
    assert result.verdicts["surrogate"] == "unclear"
    assert "could not be tried. The inputs are encoded as amplitudes" in result.lead()[-1]
    assert "The amplitude encoding stays, and its states can be entangled." in result.notes
    assert min(result.scores["classical"]) > 0.9


def test_a_model_that_fails_gets_no_all_clear():
    data = corners(parity)
    result = ablate(Net(one_qubit_readout(entangles=False)), *data, **QUICK)
    warning, entanglement, *_ = result.lead()
    assert warning.startswith("The original has not been shown to learn")
    assert entanglement.endswith("changes nothing. The circuit has no entangling gates.")


def test_a_fixed_circuit_is_set_against_fixed_classical_features():
    data = corners(first)
    module = Net(one_qubit_readout().requires_grad_(False), nn.Linear(1, 1))
    result = ablate(module, *data, **QUICK | {"seeds": 2})
    assert result.lead()[-3].endswith("changes nothing. The circuit has no trainable weights.")
    assert [row[1] for row in result.tables("csv")[0].rows[:5]] == [2, 2, 2, 2, 11]


def test_a_seed_is_the_same_in_another_process():
    data = corners(parity)
    bench = Workbench(Net(one_qubit_readout(), nn.Linear(1, 1)), *data, max_epochs=1)
    sent = pickle.loads(pickle.dumps(bench))
    there, here = (seed_trials.score_seed(each, 1, [3], False) for each in (sent, bench))
    assert there == here


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": 1}, "seeds must be"),
        ({"margin": 2}, "0.02 is 2 points"),
        ({"rate_factors": 3}, "rate_factors must be"),
        ({"rate_factors": (0, 1)}, "rate_factors must be"),
        ({"val": None}, "Pass a val loader"),
        ({"val": [(torch.zeros(20, 2), torch.zeros(20))]}, "with targets that differ"),
        ({"module": Net(nn.Linear(2, 1))}, "no quantum layer"),
        ({"module": Net(one_qubit_readout(), loss=lambda x, _: x.mean())}, "say where with"),
    ],
)
def test_wrong_arguments_are_refused(change, message):
    train, val = corners(first)
    arguments = {"module": Net(one_qubit_readout()), "train": train, "val": val} | QUICK
    with pytest.raises(ValueError, match=message):
        ablate(**arguments | change)
