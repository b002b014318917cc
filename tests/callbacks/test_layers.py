"""Feature-space and circuit metrics on many kinds of model, against Qiskit and scikit-learn."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import Callback, WeightAveraging
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import real_amplitudes
from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_aer.noise import NoiseModel, depolarizing_error
from qiskit_aer.primitives import EstimatorV2
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import CircuitMonitor, FeatureSpaceMonitor, accelerate
from tests.callbacks import runs
from tests.callbacks.layer_checks import (
    VAL_INPUTS,
    VAL_TARGETS,
    assert_matches,
    codes,
    fit,
    jacobian_qos,
)


@pytest.mark.slow
def test_every_metric_of_a_plain_model(device):
    model = runs.Classifier()
    report = fit(model, accelerator=device, devices=1)
    assert report.skipped == {}
    assert set(runs.SINGLE_RUN_KEYS) < set(report.metrics)
    assert_matches(report, model.quantum, VAL_INPUTS)
    qos = jacobian_qos(model.quantum, VAL_INPUTS, SparsePauliOp("ZZ"))
    assert report.metrics["qos"] == pytest.approx(qos, rel=0.05)
    # Two H, three P and four RY gates, and three CX.
    assert report.metrics["qlr"] == 9 / 12
    assert report.metrics["qvc"] == 4 / (2 * model.quantum.neural_network.circuit.depth())
    assert report.references["qce"] == 1 - 2**-3
    low, high = report.intervals["entangling_capability"]
    assert low < report.metrics["entangling_capability"] < high
    assert report.epochs["edqfs"] == report.epochs["eee"] == report.epochs["qcf"] == [1, 2]
    layer = report.layers["quantum"]
    assert layer.pairwise_qmi[0][1] == pytest.approx(report.metrics["qmi"])
    assert (len(layer.projection), layer.projection_labels) == (12, VAL_TARGETS.tolist())
    assert sum(layer.spectrum) == pytest.approx(1)
    assert [evidence.epoch for evidence in layer.evidence] == [1, 2]
    assert (layer.qubits, "Ry(θ[3])" in layer.drawing) == (2, True)


def test_each_monitor_alone_and_side_by_side():
    model, features, circuit = runs.Classifier(), FeatureSpaceMonitor(), CircuitMonitor()
    runs.trainer(features, circuit).fit(model, *runs.loaders())
    assert set(features.report.metrics) == {"fmcr", "edqfs", "qlad", "qlad_across", "qos"}
    assert features.report.metrics.keys().isdisjoint(circuit.report.metrics)
    expected = runs.reference_metrics(model.quantum, VAL_INPUTS)
    found = runs.only(features.report.metrics | circuit.report.metrics, expected)
    assert found == pytest.approx(expected)
    assert "forward" not in vars(model.quantum)


def test_the_papers_reading_of_features():
    report = fit(runs.Classifier(), FeatureSpaceMonitor(features="outputs"))
    expected = {"fmcr": 2, "edqfs": 1, "qlad": 0}
    assert runs.only(report.metrics, expected) == expected


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_inputs_are_those_that_leave_the_classical_layers(precision):
    seen = []
    before = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5))
    model = runs.Classifier(runs.connector(input_gradients=True), before)
    before.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    report = fit(model, loaders=runs.loaders(3), precision=precision)
    assert_matches(report, model.quantum, torch.cat(seen[-3:]))
    assert "output_mismatch" not in codes(report)


@pytest.mark.slow
def test_direct_forward_calls_dict_batches_and_later_changes_in_place():
    class Unusual(runs.Classifier):
        def training_step(self, batch, batch_idx):
            return self.quantum.forward(batch["x"]).mean()

        def validation_step(self, batch, batch_idx):
            inputs = batch["x"].clone()
            self.quantum.forward(input_data=inputs).zero_()
            inputs.zero_()

    rows = [{"x": x, "label": y, "name": "a"} for x, y in zip(VAL_INPUTS, VAL_TARGETS, strict=True)]
    model = Unusual()
    report = fit(model, loaders=[DataLoader(rows, 5)] * 2)
    assert_matches(report, model.quantum, VAL_INPUTS)
    assert report.layers["quantum"].projection_labels == VAL_TARGETS.tolist()
    assert "output_mismatch" not in codes(report)


@pytest.mark.slow
@pytest.mark.parametrize("validates", [False, True])
def test_calls_between_batches_stay_out_of_the_sample(validates):
    class Plotting(Callback):
        def plot(self, trainer, model, *args):
            model(50 * runs.data(20, seed=2)[0])

        on_train_batch_start = on_train_epoch_end = plot
        on_validation_epoch_start = on_validation_epoch_end = plot

    model, monitor = runs.Classifier(), runs.quiet()
    runs.trainer(Plotting(), monitor, limit_val_batches=3 * validates).fit(model, *runs.loaders())
    assert_matches(monitor.report, model.quantum, VAL_INPUTS if validates else runs.data()[0])


@pytest.mark.slow
def test_one_layer_called_on_many_patches():
    class Convolution(runs.Classifier):
        def forward(self, inputs):
            return sum(self.quantum(patch) for patch in inputs.split(2, dim=1)).squeeze(-1)

    model = Convolution()
    report = fit(model, loaders=runs.loaders(6))
    assert_matches(report, model.quantum, runs.data(12, 6, seed=1)[0].reshape(-1, 2))
    assert report.layers["quantum"].projection_labels == []


@pytest.mark.slow
def test_several_layers_each_have_their_values_and_a_mean():
    first = runs.connector(observables=[SparsePauliOp(label) for label in ("ZI", "IZ", "XX")])
    model = runs.Classifier(runs.connector(3, input_gradients=True), before=first)
    report = fit(model)
    assert_matches(report, first, VAL_INPUTS, "/before")
    assert_matches(report, model.quantum, first(VAL_INPUTS), "/quantum", rel=1e-5)
    for key in ("edqfs", "qlr", "qcf"):
        both = report.metrics[f"{key}/before"] + report.metrics[f"{key}/quantum"]
        assert report.metrics[key] == pytest.approx(both / 2)
    assert report.skipped == {}


@pytest.mark.slow
@pytest.mark.parametrize("validates", [False, True])
def test_training_inputs_serve_when_validation_does_not_reach_the_layer(validates):
    class Blind(runs.Classifier):
        def validation_step(self, batch, batch_idx):
            pass

    model = Blind()
    report = fit(model, limit_val_batches=int(validates))
    assert_matches(report, model.quantum, runs.data(16)[0])
    assert report.epochs["edqfs"] == [1, 2]
    assert "output_mismatch" not in codes(report)


def test_metrics_wait_for_validation_and_early_evidence_does_not():
    monitor = FeatureSpaceMonitor()
    report = fit(runs.Classifier(), monitor, max_epochs=5, check_val_every_n_epoch=2)
    assert report.epochs["edqfs"] == [2, 4]
    assert [evidence.epoch for evidence in report.layers["quantum"].evidence] == [1, 4]


@pytest.mark.slow
def test_averaged_weights_are_measured_as_validation_used_them():
    model, monitor = runs.Classifier(), runs.quiet()
    # It swaps the averages in for validation, and leaves them in the model at the end.
    runs.trainer(WeightAveraging(), monitor).fit(model, *runs.loaders())
    assert_matches(monitor.report, model.quantum, VAL_INPUTS)
    assert "output_mismatch" not in codes(monitor.report)


def test_a_run_that_ends_before_its_first_validation():
    model = runs.Classifier()
    assert_matches(fit(model, max_steps=2), model.quantum, runs.data(16)[0][:8])


@pytest.mark.slow
def test_the_sample_is_capped_and_covers_sorted_data():
    positions = torch.arange(90000.0)
    inputs = torch.stack([positions / 90000, positions % 2], dim=1)
    model, monitor = runs.Classifier(), FeatureSpaceMonitor(max_samples=40)
    batches = DataLoader(list(zip(inputs.split(300), positions.split(300), strict=True)), None)
    runs.trainer(monitor).test(model, batches)
    chosen = torch.tensor(monitor.report.layers["quantum"].projection_labels).long()
    assert len(chosen) == 40
    assert chosen.diff().max() < 3 * 90000 / 40
    assert 15 <= (chosen % 2).sum() <= 25
    expected = runs.reference_metrics(model.quantum, inputs[chosen])
    assert monitor.report.metrics["edqfs"] == pytest.approx(expected["edqfs"])


@pytest.mark.slow
def test_a_wide_layers_final_values_use_the_whole_sample():
    model = runs.Classifier(runs.connector(8))
    report = fit(model, loaders=(runs.loader(4, 8), runs.loader(20, 8)), max_epochs=1)
    inputs = runs.data(20, 8)[0]
    assert_matches(report, model.quantum, inputs, rel=1e-4)
    qos = jacobian_qos(model.quantum, inputs, SparsePauliOp("Z" * 8))
    assert report.metrics["qos"] == pytest.approx(qos, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["estimator", "sampler"])
def test_a_sampling_primitives_noise_stays_out_of_the_metrics(kind):
    if kind == "estimator":
        qnn = runs.network(estimator=StatevectorEstimator(seed=0))
    else:
        qnn = runs.network(kind=SamplerQNN, sampler=StatevectorSampler(seed=0))
    model = runs.Classifier(TorchConnector(qnn), outputs=qnn.output_shape[0])
    report = fit(model, max_epochs=1, limit_train_batches=1)
    assert_matches(report, model.quantum, VAL_INPUTS)
    assert "output_mismatch" not in codes(report)
    if kind == "estimator":
        qos = jacobian_qos(model.quantum, VAL_INPUTS, SparsePauliOp("ZZ"))
        assert report.metrics["qos"] == pytest.approx(qos, rel=0.05)


@pytest.mark.slow
def test_a_noisy_primitives_model_is_the_noise_of_qcf():
    noise = NoiseModel()
    noise.add_all_qubit_quantum_error(depolarizing_error(0.3, 2), "cx")
    options = {"backend_options": {"noise_model": noise, "method": "density_matrix"}}
    qnn = runs.network(estimator=EstimatorV2(options=options), default_precision=0.0)
    model = runs.Classifier(TorchConnector(qnn))
    report = fit(model, runs.quiet(), max_epochs=1, limit_train_batches=1)
    assert_matches(report, model.quantum, VAL_INPUTS)
    # Three gates each mix the whole register.
    assert report.metrics["qcf"] == pytest.approx(0.7**3 + (1 - 0.7**3) / 4)
    layer = report.layers["quantum"]
    assert layer.qcf_noisy_gates == 3 < layer.qcf_gates
    assert {"output_mismatch", "noise_sensitive"} <= set(codes(report))


@pytest.mark.slow
@pytest.mark.parametrize("validates", [False, True])
def test_a_layer_that_does_not_compute_its_circuit_is_found_out(validates):
    # With a classical register of its own, a SamplerQNN gives the batch's average in every row.
    usual = runs.network()
    circuit = QuantumCircuit(2, 2).compose(usual.circuit)
    circuit.measure([0, 1], [0, 1])
    qnn = SamplerQNN(
        circuit=circuit, input_params=usual.input_params, weight_params=usual.weight_params
    )
    model = runs.Classifier(TorchConnector(qnn), outputs=4)
    options = {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": int(validates)}
    assert "output_mismatch" in codes(fit(model, FeatureSpaceMonitor(), **options))


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 3])
def test_a_subclass_is_not_measured_on_inputs_that_its_circuit_never_gets(factor):
    class Scaling(TorchConnector):
        def forward(self, inputs):
            return super().forward(factor * inputs)

    model = runs.Classifier(Scaling(runs.network()))
    report = fit(model, max_epochs=1, limit_train_batches=1)
    if factor == 1:
        assert_matches(report, model.quantum, VAL_INPUTS)
    else:
        assert set(report.metrics) == {"qgn", "bpi", "tei"}
        assert "Scaling.forward" in report.skipped["edqfs"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [EstimatorQNN, SamplerQNN])
def test_a_layer_with_no_inputs(kind):
    class Generative(runs.Classifier):
        def training_step(self, batch, batch_idx):
            return self.quantum().flatten()[0]

    ansatz = real_amplitudes(2, reps=1)
    layer = accelerate(TorchConnector(kind(circuit=ansatz, weight_params=ansatz.parameters)))
    report = fit(Generative(layer), limit_val_batches=0)
    state = Statevector(ansatz.assign_parameters(layer.weight.tolist()))
    assert report.metrics["qlad"] == pytest.approx(state.probabilities().var())
    assert {"qgn", "eee", "qcf", "qce"} < set(report.metrics)
    assert {report.skipped[key] for key in ("fmcr", "edqfs", "qos")} == {"The layer has no inputs."}


@pytest.mark.slow
def test_forty_qubits_train_and_get_one_message(caplog):
    circuit, inputs, weights = QuantumCircuit(40), ParameterVector("x", 2), ParameterVector("w", 1)
    for qubit in range(40):
        circuit.ry(inputs[qubit % 2], qubit)
    circuit.ry(weights[0], 0)
    for qubit in range(39):
        circuit.cx(qubit, qubit + 1)
    estimator = EstimatorV2(options={"backend_options": {"method": "matrix_product_state"}})
    qnn = EstimatorQNN(
        circuit=circuit, estimator=estimator, input_params=inputs, weight_params=weights
    )
    report = fit(runs.Classifier(TorchConnector(qnn)), loaders=(runs.loader(4), runs.loader(4)))
    assert set(report.metrics) == {"qgn", "bpi", "tsi", "tei", "qlr", "qvc"}
    assert report.metrics["qlr"] == 41 / 80
    (message,) = (record for record in caplog.records if record.name == "qmetric_lightning")
    assert "memory budget" in message.getMessage()


def test_the_memory_budget_can_be_set():
    report = fit(runs.Classifier(), FeatureSpaceMonitor(memory_budget=100))
    assert "memory_budget" in report.skipped["edqfs"]


@pytest.mark.slow
def test_a_small_circuit_on_a_127_qubit_device_is_measured_in_full():
    logical = runs.connector()
    qnn = logical.neural_network
    backend = GenericBackendV2(127, coupling_map=[[i, i + 1] for i in range(126)], seed=0)
    circuit = transpile(qnn.circuit, backend, initial_layout=[90, 89], seed_transpiler=0)
    wide = EstimatorQNN(
        circuit=circuit,
        observables=SparsePauliOp("ZZ").apply_layout(circuit.layout),
        input_params=qnn.input_params,
        weight_params=qnn.weight_params,
    )
    model = runs.Classifier(accelerate(TorchConnector(wide)))
    report = fit(model)
    logical.weight.data = model.quantum.weight.data
    assert_matches(report, logical, VAL_INPUTS)
    assert report.skipped == {}
    assert len(report.layers["quantum"].drawing.splitlines()) < 10


@pytest.mark.slow
def test_frozen_weights_still_have_their_circuit_measured():
    model = runs.Classifier(runs.connector().requires_grad_(False))
    report = fit(model)
    assert set(report.skipped) == {"qgn", "bpi"}
    assert report.metrics["qvc"] == 0
    assert "not_trained" not in codes(report)


def test_qvc_follows_weights_that_thaw():
    class Thawing(runs.Classifier):
        def on_train_epoch_start(self):
            self.quantum.requires_grad_(self.current_epoch > 0)

    depth = runs.network().circuit.depth()
    assert fit(Thawing(), CircuitMonitor()).history["qvc"] == [0, 4 / (2 * depth)]


@pytest.mark.slow
@pytest.mark.parametrize(("value", "reason"), [(0.5, "same for every input"), (math.nan, "finite")])
def test_undefined_values_are_skipped_and_never_zero(value, reason):
    validation = DataLoader(TensorDataset(torch.full((8, 2), value), torch.ones(8)), 4)
    report = fit(runs.Classifier(), loaders=(runs.loader(), validation))
    assert reason in report.skipped["edqfs"]
    assert "edqfs" not in report.metrics | report.history
    assert not any(math.isnan(number) for number in report.metrics.values())


def test_a_classical_model_gets_the_training_metrics():
    report = fit(runs.Classifier(nn.Linear(2, 1)))
    assert set(report.metrics) == {"tsi", "tei"}
    assert all("no quantum layer" in reason for reason in report.skipped.values())
    assert set(runs.SINGLE_RUN_KEYS) < report.metrics.keys() | report.skipped.keys()
