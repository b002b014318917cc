"""The sample of a layer's inputs does not depend on how the rows were batched or dealt out."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qmetric_lightning.layers.layer import QuantumLayer
from qmetric_lightning.quantities.sample import merge
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.recording.capture import Capture


def sample(rows, batch_size, count, seed, processes):
    parts = []
    for rank in range(processes):
        layer = QuantumLayer("layer", nn.ReLU())
        capture = Capture(layer, Settings(max_samples=count, seed=seed), rank, processes)
        capture.start()
        for batch in rows[rank::processes].split(batch_size):
            capture.start_batch()
            layer.module(batch)
            capture.end_batch((batch, 2 * batch))
        parts.append(capture.take())
    return merge([part for part in parts if part is not None], count, seed)


@pytest.mark.slow
@given(
    length=st.integers(1, 700),
    batch_size=st.integers(1, 9),
    count=st.integers(2, 40),
    seed=st.integers(0, 2**32),
    processes=st.integers(1, 3),
)
def test_any_batching_and_any_number_of_processes(length, batch_size, count, seed, processes):
    rows = torch.arange(float(length))[:, None]
    whole = sample(rows, length, count, seed, 1)
    torch.testing.assert_close(sample(rows, batch_size, count, seed, processes), whole)
    assert len(whole.inputs.unique()) == min(length, count)
    assert whole.targets.tolist() == (2 * whole.outputs).flatten().tolist()
