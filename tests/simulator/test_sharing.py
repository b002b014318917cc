"""Circuits of the same content are compiled once, and no others are taken for each other."""

import gc

import numpy as np
import pytest
import torch
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning.simulator import compile_expectations, compile_states, simulation
from tests.simulator.circuits import qiskit_states, random_values


def build(names="xw", angle=lambda x, w: x[0] * x[1], turn=0.3, pair=(0, 1), order=1, split=0):
    x, w = (ParameterVector(name, 2) for name in names)
    circuit = QuantumCircuit(2)
    circuit.ry(angle(x, w), 0)
    circuit.rx(w[0] + w[1].sin(), 1)
    circuit.ry(turn, 1)
    circuit.cx(*pair)
    return circuit, [*x, *w[:split]], w[split:][::order]


def test_layers_whose_parameters_differ_only_in_name_share_one_simulation():
    programs = [compile_states(*build(names)) for names in ("xw", "xw", "ab")]
    assert len(simulation._IN_USE) == 1
    values = random_values(0, 2, *build()[1:])
    assert torch.equal(programs[0](*values), programs[2](*values))


@pytest.mark.slow
def test_any_other_difference_counts():
    changes = [
        {},
        {"angle": lambda x, w: x[0] * w[1]},
        {"angle": lambda x, w: x[0] * (x[1] + 1e-8)},
        {"angle": lambda x, w: x[0].sin()},
        {"angle": lambda x, w: x[0].cos()},
        {"angle": lambda x, w: x[0] ** 2},
        {"angle": lambda x, w: x[0] ** 3},
        {"turn": 0.3 + 1e-8},
        {"pair": (1, 0)},
        {"order": -1},
        {"split": 1},
    ]
    observables = [SparsePauliOp(*own) for own in (["ZZ"], ["ZZ", 2], ["ZX"], ["XZ"])]
    programs = []  # which keeps each in use
    for change in changes:
        circuit = build(**change)
        values = random_values(0, 1, *circuit[1:])
        (state,) = qiskit_states(*circuit, *values)
        for observable in observables:
            programs.append(compile_expectations(*circuit, observables=[observable]))
            expected = state.expectation_value(observable).real
            assert programs[-1](*values).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_only_a_few_are_kept_once_out_of_use():
    for turn in np.linspace(0.1, 1, 40):
        compile_states(*build(turn=turn))
    gc.collect()
    assert len(simulation._IN_USE) == simulation._RECENT.maxlen
