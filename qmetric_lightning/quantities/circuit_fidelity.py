"""QCF: how much of a layer's states survives noise."""

from qmetric_lightning.quantities.estimate import Estimate
from qmetric_lightning.quantities.noise.noisy_fidelity import measure_qcf
from qmetric_lightning.quantities.quantity import Measurement, Schedule, quantity
from qmetric_lightning.quantities.snapshot import Snapshot


def _cost(snapshot: Snapshot) -> float:
    # `measure_qcf` chooses its rows and trajectories by their work, down to 64 trajectories.
    return 2**28 + 100 * snapshot.state_cost


# Noise is too slow for every epoch, and what it costs hardly depends on the weights.
@quantity("Circuit", Schedule.FIRST_AND_LAST, "qcf", cost=_cost)
def circuit_fidelity(snapshot: Snapshot) -> Measurement:
    layer, settings, sampling = snapshot.circuit, snapshot.settings, snapshot.sampling
    if sampling.trajectories is None:
        snapshot.affordable_states(0)  # refuses a wide circuit in the other metrics' words
    qcf = measure_qcf(
        layer.circuit,
        layer.input_params,
        layer.weight_params,
        snapshot.inputs[snapshot.in_order(sampling.noisy_rows)],
        snapshot.weights,
        noise=settings.noise,
        own_noise=snapshot.layer.noise(),
        trajectories=sampling.trajectories,
        seed=settings.seed,
        memory_budget=settings.memory_budget,
        shared=snapshot.shared,
    )
    samples = qcf.trajectories or qcf.rows
    return Measurement(
        {"qcf": Estimate.with_error(qcf.value, qcf.standard_error, samples, qcf.rows, most=1)},
        {
            "qcf_gates": qcf.gates,
            "qcf_noisy_gates": qcf.noisy_gates,
            "qcf_noise": qcf.noise,
            "qcf_trajectories": qcf.trajectories,
        },
    )
