from types import SimpleNamespace

import pytest
import torch

from qmetric_lightning.inquiry.signal import Outcomes, _structure


@pytest.mark.parametrize("mask", [0b00001, 0b00110, 0b11111])
def test_a_parity_of_outcomes_acts_on_the_qubits_that_it_counts(mask):
    readout = Outcomes(range(5), [(k & mask).bit_count() % 2 for k in range(32)])
    described = SimpleNamespace(readout=readout, weight_params=[])
    gates = SimpleNamespace(circuit=SimpleNamespace(parameters=[]))
    circuit = SimpleNamespace(described=described, start=torch.zeros(1), once=lambda _: gates)
    assert _structure(circuit)["readout_qubits"] == mask.bit_count()
