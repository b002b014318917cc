"""Qiskit's own `VQC` on the irises: trained by SciPy on our simulator, and then examined."""

import numpy as np
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit_machine_learning.algorithms import VQC
from qiskit_machine_learning.optimizers import COBYLA
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

from qmetric_lightning import accelerate, examine

if __name__ == "__main__":
    irises = load_iris()
    names = irises.target_names[irises.target]
    train, test, train_names, test_names = train_test_split(irises.data, names, random_state=0)
    scaler = MinMaxScaler().fit(train)

    ansatz = real_amplitudes(4, reps=3)
    vqc = VQC(
        feature_map=z_feature_map(4, reps=1),
        ansatz=ansatz,
        output_shape=3,
        optimizer=COBYLA(maxiter=400),
        initial_point=np.random.default_rng(0).random(ansatz.num_parameters),
    )
    accelerate(vqc)
    vqc.fit(scaler.transform(train), train_names)

    accuracy = vqc.score(scaler.transform(test), test_names)
    report = examine(vqc, scaler.transform(test), test_names)
    print(f"Test accuracy {accuracy:.2f}\n{report}")
