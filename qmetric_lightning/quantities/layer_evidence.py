"""When, and on which rows, the findings' evidence about a layer is collected."""

from contextlib import suppress
from dataclasses import replace

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.quantities.evidence import collect_evidence
from qmetric_lightning.quantities.quantity import EVIDENCE, Measurement, Schedule, quantity
from qmetric_lightning.quantities.sample import LayerCall
from qmetric_lightning.quantities.snapshot import Snapshot
from qmetric_lightning.report.record import Evidence

_WORK, _MOST_ROWS = 2**31, 128
# The backward passes take as long as so many rows, and double precision doubles all.
_PROBING_ROWS = 128


def _rows(snapshot: Snapshot) -> int:
    return min(snapshot.affordable_rows(_WORK // snapshot.output_work), _MOST_ROWS)


@quantity(
    EVIDENCE, Schedule.FIRST_AND_LAST, cost=lambda s: 2 * (_rows(s) + _PROBING_ROWS) * s.output_cost
)
def layer_evidence(snapshot: Snapshot) -> Measurement:
    order = snapshot.in_order(rows := _rows(snapshot))
    call = LayerCall(snapshot.inputs[order], snapshot.sample.outputs[order], snapshot.weights)
    evidence = _collect(snapshot, call)
    if not snapshot.current:
        # Only the epoch's first call's outputs go with weights that we still have.
        checked = Evidence(epoch=snapshot.epoch)
        if (first := snapshot.first_call) is not None:
            inputs = first.inputs[:rows, : snapshot.inputs.shape[1]]
            checked = _collect(snapshot, LayerCall(inputs, first.outputs[:rows], first.weights))
        evidence.output_error = checked.output_error
        evidence.explained_error = checked.explained_error
    layer = snapshot.layer
    if layer.configured_noise().is_sampled and not layer.noise().is_sampled:
        # They did not touch this run, so no rule may take them for the cause of its failure.
        exact = {"derivative_noise": 0.0, "output_noise": 0.0, "shots": None}
        evidence.update({"shots_left_out": {name: evidence.get(name) for name in exact}, **exact})
    return Measurement(evidence=dict(evidence))


def _collect(snapshot: Snapshot, call: LayerCall) -> Evidence:
    circuit = noise = program = angles = None
    with suppress(NotMeasurableError):
        circuit, noise = snapshot.circuit, snapshot.layer.noise()
        if not noise.is_sampled:  # the shots that accelerating took away are still judged
            own = snapshot.layer.configured_noise()
            noise = replace(own, device=noise.device)
        program = snapshot.program
        angles = snapshot.angles
    seed, budget = snapshot.settings.seed, snapshot.settings.memory_budget
    return collect_evidence(
        snapshot.epoch,
        *call,
        circuit,
        noise,
        program=program,
        angles=angles,
        seed=seed,
        memory_budget=budget,
        shared=snapshot.shared,
    )
