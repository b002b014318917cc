"""A process that has simulated on several threads can fork, as ddp_notebook does."""

import os
import signal
import subprocess
import sys

import pytest

from qmetric_lightning.simulator import openmp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP")

SCRIPT = """
import multiprocessing

import lightning as L
import torch
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp

from qmetric_lightning.simulator import METHODS, compile_expectations

encoding, ansatz = zz_feature_map(8, reps=1), real_amplitudes(8, reps=2)
circuit = encoding.compose(ansatz), encoding.parameters, ansatz.parameters
programs = [
    compile_expectations(*circuit, observables=[SparsePauliOp("Z" * 8)], method=method)
    for method in METHODS
]
rows = torch.rand(256, 8)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(24))

    def training_step(self, batch):
        torch.set_num_threads(2)
        return sum(program(batch, self.weight).sum() for program in programs)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def step():
    return torch.autograd.grad(model.training_step(rows), model.weight)[0]


model = Model()
expected = step()
child = multiprocessing.get_context("fork").Process(
    target=lambda: torch.testing.assert_close(step(), expected)
)
child.start()
child.join()
assert child.exitcode == 0
torch.testing.assert_close(step(), expected)

before = model.weight.detach().clone()
L.Trainer(
    strategy="ddp_notebook", accelerator="cpu", devices=2, max_steps=1, barebones=True
).fit(model, torch.utils.data.DataLoader(rows, 128))
torch.testing.assert_close(model.weight, before - 0.01 * expected / 2, atol=1e-4, rtol=0)
"""


def test_torch_still_exposes_its_threads():
    assert openmp.run_in_parallel
    assert openmp.end_threads


@pytest.mark.slow
def test_a_fork_and_ddp_notebook_after_a_step(tmp_path):
    process = subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=tmp_path, start_new_session=True)
    try:
        assert process.wait(timeout=120) == 0
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
