"""The LaTeX of every kind of result compiles, and nothing runs off a page."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN
from qmetric_lightning.datamodules import MNISTDataModule
from qmetric_lightning.models import HybridClassifier

import qmetric_lightning as qm
from qmetric_lightning.analysis.rank_circuits import rank_circuits
from qmetric_lightning.report.report_files import ReportFiles
from qmetric_lightning.report.result import Result
from qmetric_lightning.report.tables import Table, write_latex
from tests.report.comparison_runs import seeds_of
from tests.report.test_run_page import WRAPPED, scored

AWKWARD = r'[θ] "50%" & $x_1^2$ #{\~} <é>'
PREAMBLE = r"\documentclass{article}\usepackage{booktabs,graphicx}\usepackage[T1]{fontenc}"


def results():
    circuit, x, weight = QuantumCircuit(1), Parameter("x_0"), Parameter("θ")
    circuit.rx(x, 0)
    circuit.ry(weight, 0)
    network = EstimatorQNN(circuit=circuit, input_params=[x], weight_params=[weight])
    layer, inputs = TorchConnector(network, [0.7]), torch.linspace(-3, 3, 16)[:, None]
    data = MNISTDataModule(counts=40)
    circuits = {AWKWARD: real_amplitudes(2), "bound": QuantumCircuit(1)}
    yield qm.compare(
        seeds_of("Hybrid", tei=[1, 2, 3, 4, np.inf]),
        seeds_of("Classical", tei=[1, 2, 3]),
        labels=(AWKWARD, "MLP"),
    )
    yield ReportFiles(scored(0.48, 2, **WRAPPED))
    yield rank_circuits(circuits, pairs=100, bins=10, seed=0, memory_budget=2**28)
    yield qm.fourier_spectrum(layer)
    yield qm.lie_dimension(real_amplitudes(2))
    yield qm.quantum_kernel(z_feature_map(1), inputs)
    yield qm.loss_landscape(layer, (inputs, inputs.sin()), loss=torch.nn.functional.mse_loss)
    yield qm.forecast(layer, inputs, inputs.cos(), shots=100)
    yield qm.ablate(HybridClassifier(), data, max_epochs=1, seeds=2, rate_factors=(1,))
    yield qm.troubleshoot(HybridClassifier(learning_rate=1e-6), data, max_epochs=1)


def kinds_of(base):
    """The classes that give a title, which are the kinds of result."""
    own = [kind for kind in base.__subclasses__() if kind.__module__.startswith("qmetric_")]
    return {kind.title for kind in own}.union(*map(kinds_of, own))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_result_compiles(tmp_path):
    titles = set()
    for number, result in enumerate(results()):
        result.save(tmp_path / f"{number}.tex")
        titles.add(result.title)
    assert titles == kinds_of(Result)
    long = Table("Long", ["Row", AWKWARD], [[n, n] for n in range(115)], ["word " * 90] * 12)
    write_latex(long, tmp_path / "long.tex")
    inputs = "".join(rf"\input{{{file.name}}}\clearpage" for file in sorted(tmp_path.glob("*.tex")))
    (tmp_path / "paper.tex").write_text(rf"{PREAMBLE}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120, check=False)
    log = (tmp_path / "paper.log").read_text("latin-1")
    assert done.returncode == 0, log[-3000:]
    assert [
        fault for fault in ("Float too large", "Overfull", "Missing char") if fault in log
    ] == []
