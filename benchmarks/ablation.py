"""The time of the case study's ablation, or the ablation of three published data sets.

python benchmarks/ablation.py
python benchmarks/ablation.py --published DIR

DIR holds linear_train.csv, linear_test.csv, and the same for manifold and curves: the data of
Bowles, Ahmed and Schuld (arXiv:2403.07059), from XanaduAI/qml-benchmarks.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_SECONDS = 60
DATA_SETS = ("linear", "manifold", "curves")


def time_the_case_study(seeds):
    with tempfile.TemporaryDirectory() as folder:
        code = "from qmetric_lightning.cli.main import main; main()"
        command = [sys.executable, "-c", code, "study", "--ablate", "--seeds", str(seeds)]
        start = time.perf_counter()
        subprocess.run([*command, "--out", folder], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
    cpu = os.times().children_user + os.times().children_system
    is_met = "yes" if seconds < TARGET_SECONDS * seeds / 10 else "no"
    print("| Command | Seconds | CPU seconds | Under 60 s for ten seeds |")
    print("| --- | --- | --- | --- |")
    print(f"| `qmetric study --ablate --seeds {seeds}` | {seconds:.0f} | {cpu:.0f} | {is_met} |")


def ablate_published(folder, names, seeds, n_jobs):
    """RY encoding on [0, π], one repetition of real amplitudes, each Z, and a linear head."""
    import numpy as np
    import torch
    from qiskit.circuit import ParameterVector, QuantumCircuit
    from qiskit.circuit.library import real_amplitudes
    from qiskit.quantum_info import SparsePauliOp
    from qiskit_machine_learning.connectors import TorchConnector
    from qiskit_machine_learning.neural_networks import EstimatorQNN
    from qmetric_lightning.models import Classifier
    from torch.utils.data import DataLoader, TensorDataset

    from qmetric_lightning import ablate

    class Model(Classifier):
        def __init__(self, qubits):
            super().__init__(qubits, 2, learning_rate=0.01)
            x, ansatz = ParameterVector("x", qubits), real_amplitudes(qubits, reps=1)
            circuit = QuantumCircuit(qubits)
            for qubit in range(qubits):
                circuit.ry(x[qubit], qubit)
            each_z = [
                SparsePauliOp.from_sparse_list([("Z", [q], 1)], qubits) for q in range(qubits)
            ]
            network = EstimatorQNN(
                circuit=circuit.compose(ansatz),
                input_params=x,
                weight_params=ansatz.parameters,
                observables=each_z,
            )
            self.quantum, self.head = TorchConnector(network), torch.nn.Linear(qubits, 1)

        def logits(self, inputs):
            return self.head(self.quantum(inputs))

    for name in names:
        files = (folder / f"{name}_{part}.csv" for part in ("train", "test"))
        train, test = (torch.tensor(np.loadtxt(file, delimiter=",")).float() for file in files)
        low, high = train[:, :-1].aminmax(dim=0)
        rows = [
            TensorDataset(math.pi * (part[:, :-1] - low) / (high - low), (part[:, -1] > 0).long())
            for part in (train, test)
        ]
        torch.manual_seed(0)
        loaders = DataLoader(rows[0], 32, shuffle=True), DataLoader(rows[1], 512)
        result = ablate(Model(len(low)), *loaders, max_epochs=30, seeds=seeds, n_jobs=n_jobs)
        print(f"\n{name}\n\n{result}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, metavar="DIR")
    parser.add_argument("--data-sets", nargs="+", choices=DATA_SETS, default=DATA_SETS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=-1, help="for --published")
    options = parser.parse_args()
    if options.published:
        ablate_published(options.published, options.data_sets, options.seeds, options.jobs)
    else:
        time_the_case_study(options.seeds)
