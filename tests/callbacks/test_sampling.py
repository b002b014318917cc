"""A final value is that of the whole validation set, or else it is shown as a bound."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, TensorDataset

from qmetric_lightning import CircuitMonitor, FeatureSpaceMonitor, inspect_circuit
from qmetric_lightning.quantities.estimate import means_over_rows
from qmetric_lightning.simulator import compile_states
from tests.callbacks import runs
from tests.callbacks.layer_checks import fit

pytestmark = pytest.mark.slow


class Frozen(runs.Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def loaders(qubits, rows):
    inputs, targets = runs.data(rows, qubits, seed=1)
    return runs.loader(4, qubits), DataLoader(TensorDataset(0.5 * inputs, targets), 256)


def on_all_rows(model, validation):
    qnn, (inputs, _) = model.quantum.neural_network, validation.dataset.tensors
    program = compile_states(qnn.circuit, qnn.input_params, qnn.weight_params)
    states = program(inputs.double(), model.quantum.weight.detach().double())
    return runs.reference_features(states.abs().square().numpy(), inputs.shape[1])


def test_a_wide_layers_default_values_are_those_of_all_rows():
    model, data = Frozen(runs.connector(9)), loaders(9, 900)
    report = fit(model, FeatureSpaceMonitor(), data, max_epochs=1)
    expected = on_all_rows(model, data[1])
    assert expected["edqfs"] > 128
    assert runs.only(report.metrics, expected) == pytest.approx(expected, rel=0.01)
    assert (report.rows["edqfs"], report.bounds) == (900, {})


@pytest.mark.parametrize("limit", [{"max_samples": 42}, {"memory_budget": 42 * 48 * 2**9}], ids=str)
def test_too_few_rows_give_a_bound_that_holds_and_is_shown_as_one(limit):
    model, data = Frozen(runs.connector(9)), loaders(9, 400)
    report = fit(model, FeatureSpaceMonitor(**limit), data, max_epochs=1, logger=True)
    expected = on_all_rows(model, data[1])
    for key in ("edqfs", "fmcr"):
        low, high = report.bounds[key]
        assert low < expected[key] < high
        assert report.rows[key] == 42
    assert f"≥ {report.metrics['edqfs']:.3g}" in str(report)
    tags = set(runs.events().Tags()["scalars"])
    assert {"qmetric/edqfs_at_least", "qmetric/fmcr_at_most"} < tags
    assert "qmetric/edqfs" not in tags


def test_a_sample_that_has_settled_gives_a_plain_value():
    model, data = Frozen(runs.connector(3)), loaders(3, 20_000)
    report = fit(model, runs.quiet(), data, max_epochs=1)
    expected = on_all_rows(model, data[1])
    assert runs.only(report.metrics, expected) == pytest.approx(expected, rel=0.03)
    assert report.rows["eee"] < report.rows["edqfs"] < 20_000
    assert report.bounds == {}
    low, high = report.intervals["qlad"]
    assert low < expected["qlad"] < high


def test_a_frozen_models_curves_are_level_and_a_costly_one_has_fewer_points():
    report = fit(Frozen(runs.connector(9)), FeatureSpaceMonitor(), loaders(9, 300), max_epochs=8)
    for key, values in report.history.items():
        assert values == [report.metrics[key]] * len(values), key
    first, *others, last = report.epochs["qos"]
    assert (first, len(others) < 4, last) == (1, True, 8)


def test_every_epoch_gives_a_costly_curve_all_its_points():
    monitor = FeatureSpaceMonitor(every_epoch=True)
    report = fit(Frozen(runs.connector(9)), monitor, loaders(9, 300), max_epochs=4)
    assert report.epochs["qos"] == report.epochs["edqfs"] == [1, 2, 3, 4]


def test_a_value_that_decides_an_early_stop_is_measured_in_every_epoch():
    monitor, stopping = FeatureSpaceMonitor(), EarlyStopping("qmetric/qos", patience=9)
    runs.trainer(monitor, stopping, max_epochs=3).fit(Frozen(runs.connector(9)), *loaders(9, 300))
    assert monitor.report.epochs["qos"] == [1, 2, 3]


def test_the_monitor_and_the_inspection_agree_on_the_circuits_constants():
    model = runs.Classifier()
    watched, inspected = fit(model, CircuitMonitor()), inspect_circuit(runs.network().circuit)
    assert watched.intervals.keys() - {"vee"} == inspected.intervals.keys()
    for key in ("qce", "expressibility_kl", "entangling_capability"):
        assert watched.intervals[key] == inspected.intervals[key]


@given(seed=st.integers(0, 2**32), rows=st.integers(16, 300))
def test_the_interval_of_a_mean_holds_the_populations(seed, rows):
    generator, hits = np.random.default_rng(seed), 0
    for _ in range(100):
        values = generator.gamma(4, size=400)
        (mean,) = means_over_rows(lambda part, values=values: [values[part].mean()], rows, 400)
        hits += mean.interval[0] <= values.mean() <= mean.interval[1]
        margin = mean.interval[1] - mean.value
        assert (mean.bound is None) == (margin <= 0.1 * mean.value)
    assert hits >= 85
