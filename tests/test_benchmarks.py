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
def test_the_overhead_benchmark_watches_every_second_turn_of_epochs(monkeypatch):
    monitors = [overhead.QMetric(verbose=False, html=False, trials=False)]
    monkeypatch.setattr(overhead, "QMetric", lambda **_: monitors[0])
    monkeypatch.setattr(overhead, "TURN", 2)
    assert len(overhead.trainer_turns(32, seconds=0)) == 5
    assert monitors[0].report.epochs["qgn"] == [1, 2, 5, 6]
