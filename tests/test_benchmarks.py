from functools import partial

import pytest
from qiskit.circuit.library import efficient_su2, real_amplitudes, zz_feature_map
from qiskit.quantum_info import Statevector

from benchmarks import overhead
from benchmarks.families import su2_circular, zz_real_amplitudes


@pytest.mark.parametrize(
    ("family", "encoding", "ansatz"),
    [
        (zz_real_amplitudes, zz_feature_map(4, reps=1), real_amplitudes(4, reps=3)),
        (su2_circular, efficient_su2(4, ["ry"], reps=0), efficient_su2(4, entanglement="circular")),
    ],
)
def test_a_family_is_the_library_circuit_that_it_names(family, encoding, ansatz):
    work = family(4, 1)
    network, (inputs,) = work.network(), work.inputs.tolist()
    values = zip(
        network.input_params + network.weight_params, inputs + work.weights.tolist(), strict=True
    )
    library = encoding.assign_parameters(inputs).compose(
        ansatz.assign_parameters(work.weights.tolist())
    )
    assert Statevector(network.circuit.assign_parameters(dict(values))).equiv(Statevector(library))


@pytest.mark.slow
def test_the_overhead_benchmark_times_whole_epochs_of_a_watched_run(monkeypatch):
    monitor = overhead.QMetric(**overhead.QUIET)
    monkeypatch.setattr(overhead, "QMetric", lambda **_: monitor)
    seconds = overhead.epoch_seconds(partial(overhead.trainer_marks, 32, 3), repeats=1)
    assert seconds.shape == (2, 2)
    assert monitor.report.epochs["qgn"] == [1, 2, 3, 4]
