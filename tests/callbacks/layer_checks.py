"""Fits a monitored model, and checks its layer metrics against Qiskit."""

import numpy as np
import pytest
import torch

from tests.callbacks import runs

VAL_INPUTS, VAL_TARGETS = runs.data(12, seed=1)


def fit(model, monitor=None, loaders=None, **options):
    monitor = monitor or runs.quiet()
    runs.trainer(monitor, **options).fit(model, *(loaders or runs.loaders()))
    return monitor.report


def assert_matches(report, layer, inputs, suffix="", rel=1e-6):
    expected = runs.reference_metrics(layer.cpu(), inputs)
    found = {key: report.metrics[key + suffix] for key in expected}
    assert found == pytest.approx(expected, rel=rel)


def jacobian_qos(layer, inputs, observable):
    def outputs(rows):
        states = runs.states_of(layer, rows)
        return np.array([state.expectation_value(observable).real for state in states])

    steps = 1e-6 * torch.eye(inputs.shape[1], dtype=torch.float64)
    slopes = [(outputs(inputs + step) - outputs(inputs - step)) / 2e-6 for step in steps]
    return np.mean(np.square(slopes))


def codes(report):
    return [finding.code for finding in report.findings]
