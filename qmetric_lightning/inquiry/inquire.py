"""An inquiry from start to end. A model that has learned pays only for its score."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from qmetric_lightning.inquiry.data_clues import data_clues
from qmetric_lightning.inquiry.operation_trace import Node, ancestry
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.row_probes import ignores_pairing, stage_that_mixes_rows
from qmetric_lightning.inquiry.rows import field_key, input_key, output_key
from qmetric_lightning.inquiry.scores import FEWEST_TO_CROSS_VALIDATE
from qmetric_lightning.inquiry.signal import circuit_clues, follow_signal, signal_rows
from qmetric_lightning.inquiry.subject import Subject
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.inquiry.trials import (
    Trials,
    allowed_work,
    first_layers,
    last_layers,
    own_generator,
    score_final_weights,
    score_variant,
)
from qmetric_lightning.progress_bar import LONG_COST, progress_bar
from qmetric_lightning.report.outcome import NEAR_PERFECT_SHARE, Scores

Results = Iterator[tuple[str | None, dict[str, Any]]]
"""Named results as they come: for a layer's record, or with None for the run's."""

_CLUES_COST = 2**24  # the nanoseconds of compiling a circuit's variants
_DIAGNOSTIC_TRIALS = ("loss_alone", "head_alone", "front_alone")


def bypass_score(subject: Subject, seed: int) -> dict[str, float] | None:
    """The score with the circuits' outputs, and with their means, if the inputs go round them."""
    step = subject.step
    if not (step and step.prediction and step.layers) or any(map(step.runs_again, step.layers)):
        return None
    if set(step.fields).isdisjoint(ancestry([step.prediction], step.layers)):
        return None

    def score(change: Callable[[Any], Any]) -> float:
        real = {node: output_key(str(node.layer)) for node in step.layers}
        given = {n: lambda rows, key=key: change(rows.columns[key]) for n, key in real.items()}
        return score_variant(subject, Rerun(subject, Variant(stand_ins=given, weights="final")))

    with own_generator(seed):
        return {"with": score(lambda v: v), "without": score(lambda v: v.mean(0).expand_as(v))}


def inquire(
    subject: Subject, scores: Scores, seed: int, trials: bool, failed: Callable[[Exception], object]
) -> Results:
    """Gather the evidence on a model that has not learned. `failed` hears of a part that fails."""
    task, circuits = subject.task, subject.circuits
    step = subject.step
    if step is None or (circuits and not step.layers):
        step = _circuits_alone(subject)
    if task:
        yield None, data_clues(task, subject.training, subject.scored)
    enough = len(subject.scored) >= 2 * FEWEST_TO_CROSS_VALIDATE
    rows = subject.scored if enough else max(subject.scored, subject.training, key=len)
    rows = signal_rows(rows, circuits)
    spans = []
    costs = {name: len(rows) * c.row_work / 12 + _CLUES_COST for name, c in circuits.items()}
    total = 2 * sum(costs.values())
    with progress_bar("Following the signal", total, total > LONG_COST) as advance:
        for name, circuit in circuits.items():
            try:
                clues = circuit_clues(task, rows, name, circuit)
            except Exception as error:
                failed(error)
                continue
            spans += clues.get("angle_spans", [])[-1:]
            advance(costs[name])
            yield name, clues
        if task:
            first, last = (
                list(dict.fromkeys(str(node.layer) for node in ends(step.layers)))
                for ends in (first_layers, last_layers)
            )
            if (inputs := rows.joined([input_key(name) for name in first])) is not None:
                at_ends = (inputs.abs() > 0.99 * inputs.abs().max()) | (inputs.abs() < 1e-3)
                yield None, {"saturated": bool(at_ends.double().mean() > 0.9)}
            yield None, {"signal": follow_signal(task, rows, circuits, first, last)}
    probes: dict[str, Callable[[Subject], object]] = {
        "ignores_pairing": ignores_pairing,
        "mixes_rows": stage_that_mixes_rows,
    }
    if subject.is_validated or (scores.source == "training" and step.first("dropout")):
        probes["replayed"] = score_final_weights
    for key, probe in probes.items() if task and step.prediction else ():
        try:
            with own_generator(seed):
                result = probe(subject)
        except Exception as error:
            failed(error)
        else:
            yield None, {key: result}
    # No variant can mend data on which a classical model fails from one set to the other.
    if not trials or not scores.transfers or not subject.training.inputs.isfinite().all():
        return
    with progress_bar("Trying variants of the model", allowed_work(subject)) as advance:
        tried = Trials(replace(subject, step=step), scores, seed, advance, failed)
        tried.run(spans)
    real = [t.score for name, t in tried.results.items() if name not in _DIAGNOSTIC_TRIALS]
    if real and (task is None or not scores.is_signal(scores.ceiling)):
        scores = scores.model_copy(update={"best_trial": max(real)})
        best = max(*real, scores.model)
        is_near = scores.is_signal(best) and scores.share(best) >= NEAR_PERFECT_SHARE
        if not (task or subject.can_be_ideal or scores.reaches(scores.model)) and is_near:
            scores.reference = scores.objection = None  # No circuit may give the ideal outputs.
        if scores.outcome == "learned" and not scores.is_clear(scores.model):
            scores.objection = "That is no clear success."
    yield None, {"trials": tried.results, "scores": scores}


def _circuits_alone(subject: Subject) -> TracedStep:
    """A step in which each circuit gets the inputs that it had, for want of a traced one."""
    layers, fields, count = [], {}, min(len(subject.training), 32)
    for name, circuit in subject.circuits.items():
        if (inputs := subject.training.columns.get(input_key(name))) is not None:
            source = Node((count, *inputs.shape[1:]))
            fields[source] = path = input_key(name)
            for rows in (subject.training, subject.scored):
                width = len(circuit.described.input_params) or 1
                rows.columns[field_key(path)] = rows.columns[path].reshape(len(rows), -1, width)
            layers.append(Node((count,), parents=[source], layer=name))
    return TracedStep(Node((), parents=layers), fields, count)
