import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from qiskit.circuit import library
from qiskit.quantum_info import Pauli, Statevector
from qmetric_lightning.datamodules import MNISTDataModule
from qmetric_lightning.models import ClassicalClassifier, HybridClassifier
from sklearn.metrics import accuracy_score, log_loss

both_models = pytest.mark.parametrize("model_class", [HybridClassifier, ClassicalClassifier])


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    # Set first, so that they are removed again after seed_everything has written them.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    seed_everything(0)


class Curve(Callback):
    def __init__(self):
        self.rows = []

    def on_train_epoch_end(self, trainer, module):
        logged = trainer.callback_metrics
        self.rows.append([logged[key].item() for key in ("train_loss", "val_loss", "val_acc")])


def fit(model, data, epochs, accelerator="cpu", ckpt_path=None):
    curve = Curve()
    trainer = Trainer(
        max_epochs=epochs,
        accelerator=accelerator,
        devices=1,
        callbacks=[curve],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer, np.array(curve.rows)


@pytest.mark.parametrize(
    ("model_class", "options", "count"),
    [
        (HybridClassifier, {}, 14),
        (HybridClassifier, {"n_features": 1, "ansatz_reps": 1}, 2 + 2),
        (HybridClassifier, {"n_features": 4, "n_classes": 3}, 16 + 10 * 3 + 3),
        (ClassicalClassifier, {}, 51),
        (ClassicalClassifier, {"hidden_layers": 0}, 4),
        (ClassicalClassifier, {"hidden_width": 4, "hidden_layers": 2}, 16 + 20 + 5),
    ],
)
def test_parameter_counts(model_class, options, count):
    assert sum(parameter.numel() for parameter in model_class(**options).parameters()) == count


def test_hybrid_is_the_papers_formula(case_study):
    circuit, input_params, weight_params = case_study
    model, row = HybridClassifier(), [0.1, 0.2, 0.3]
    values = dict(
        zip(input_params + weight_params, row + model.quantum.weight.tolist(), strict=True)
    )
    parity = Statevector(circuit.assign_parameters(values)).expectation_value(Pauli("ZZZ"))
    expected = 1 / (1 + np.exp(-(model.head.weight.item() * parity + model.head.bias.item())))
    assert model(torch.tensor([row])).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@both_models
@pytest.mark.parametrize("digits", [[0, 1], [0, 1, 4]])
def test_learns_and_logs_what_scikit_learn_computes(model_class, digits, device):
    model = model_class(n_classes=len(digits), learning_rate=0.05)
    data = MNISTDataModule(digits, counts=100, batch_size=16)
    _, curve = fit(model, data, 8, device)
    ((inputs, classes),) = data.val_dataloader()
    probabilities = model(inputs).detach().numpy()
    if len(digits) == 2:
        probabilities = np.hstack([1 - probabilities, probabilities])
    assert curve[-1, 1] == pytest.approx(log_loss(classes, probabilities), abs=1e-5)
    assert curve[-1, 2] == pytest.approx(accuracy_score(classes, probabilities.argmax(1)))
    assert curve[-1, 2] >= 0.85


@pytest.mark.slow
def test_the_two_engines_give_the_same_curve():
    curves = []
    for engine in ("accelerated", "qiskit"):
        seed_everything(0)
        data = MNISTDataModule(counts=5, batch_size=4)
        curves.append(fit(HybridClassifier(engine=engine, learning_rate=0.1), data, 3)[1])
    assert np.ptp(curves[0][:, 0]) > 0.01
    np.testing.assert_allclose(*curves, atol=1e-5)


@both_models
@pytest.mark.slow
def test_a_checkpoint_classifies_new_images(model_class, tmp_path):
    model, data = model_class(4, 3), MNISTDataModule([3, 5, 8], counts=20, n_components=4, seed=7)
    fit(model, data, 1)[0].save_checkpoint(path := tmp_path / "model.ckpt")
    loaded = model_class.load_from_checkpoint(path, weights_only=True)
    projection = MNISTDataModule.load_from_checkpoint(path, weights_only=True).projection
    images = data.val_images.images
    assert torch.equal(loaded(projection(images)), model(data.projection(images)))


@pytest.mark.slow
@both_models
def test_a_resumed_run_continues_the_unbroken_ones_curve(model_class, tmp_path):
    def train(epochs, ckpt_path=None):
        seed_everything(0)
        return fit(
            model_class(), MNISTDataModule(counts=20, batch_size=8), epochs, "cpu", ckpt_path
        )

    train(2)[0].save_checkpoint(path := tmp_path / "model.ckpt")
    assert np.array_equal(train(4, path)[1], train(4)[1][2:])


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (HybridClassifier, {"engine": "aer"}),
        (HybridClassifier, {"n_features": 0}),
        (HybridClassifier, {"ansatz_reps": -1}),
        (HybridClassifier, {"feature_map_reps": 0}),
        (ClassicalClassifier, {"n_classes": 1}),
        (ClassicalClassifier, {"hidden_width": 0}),
        (ClassicalClassifier, {"hidden_width": 2.5}),
        (ClassicalClassifier, {"learning_rate": float("nan")}),
    ],
)
def test_a_wrong_option_is_named(model_class, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        model_class(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "ansatz", "readout"),
    [
        ("angle", "efficient_su2", "z"),
        ("z", "real_amplitudes", "probabilities"),
        ("amplitude", "real_amplitudes", "pairs"),
        ("reuploading", "real_amplitudes", "parity"),
    ],
)
def test_the_circuits_options_give_what_qiskit_computes(encoding, ansatz, readout):
    options = {"encoding": encoding, "ansatz": ansatz, "readout": readout, "ansatz_reps": 2}
    model, row = HybridClassifier(3, None, **options), [0.3, -0.7, 0.5]
    weights, build = model.quantum.weight.tolist(), getattr(library, ansatz)
    if encoding == "amplitude":
        state = Statevector(np.array([*row, 1]) / np.linalg.norm([*row, 1]))
    elif encoding == "z":
        state = Statevector(library.z_feature_map(3, reps=1).assign_parameters(row))
    else:
        turns = library.real_amplitudes(3, reps=0).assign_parameters(row)
        state = Statevector(turns)
    if encoding == "reuploading":
        first, second = (build(3, reps=1).assign_parameters(w) for w in (weights[:6], weights[6:]))
        state = state.evolve(first).evolve(turns).evolve(second)
    else:
        state = state.evolve(build(state.num_qubits, reps=2).assign_parameters(weights))
    paulis = {"z": ["IIZ", "IZI", "ZII"], "pairs": ["IZ", "ZI", "ZZ"], "parity": ["ZZZ"]}
    values = [state.expectation_value(Pauli(each)).real for each in paulis.get(readout, ())]
    expected = model.head(torch.tensor(values or state.probabilities()).float()).item()
    stock = HybridClassifier(3, None, engine="qiskit", **options)
    stock.load_state_dict(model.state_dict())
    for each in (model, stock):
        assert each(torch.tensor([row])).item() == pytest.approx(expected, abs=1e-5)
