"""Scores a run that has no targets, such as one that minimises an energy."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry import ideal_parts
from qmetric_lightning.inquiry.operation_trace import Node, ancestry
from qmetric_lightning.inquiry.rebuilding import rebuilding_clue
from qmetric_lightning.inquiry.rerun import Rerun, StandIn, Variant
from qmetric_lightning.inquiry.rows import Rows, input_key, output_key
from qmetric_lightning.inquiry.scores import recent_rows
from qmetric_lightning.inquiry.subject import Subject
from qmetric_lightning.inquiry.traced_step import TracedStep
from qmetric_lightning.inquiry.trials import own_generator, score_variant
from qmetric_lightning.layers.description import Outcomes
from qmetric_lightning.report.outcome import LEARNED_SHARE, Scores

_FLOOR_STEPS = 100
# A fidelity above this is no failure, even if the uniform distribution comes near it.
_CLOSE = 0.9
_FIDELITY, _LOW_FIDELITY = re.compile(r"((val|train)[a-z]*[_/])?fid(elity)?"), 0.5


def score_loss(subject: Subject, seed: int) -> Scores:
    """Without targets: the loss between that of untrained weights and that of ideal outputs."""
    if not (subject.step and subject.step.layers and subject.circuits):
        raise NotMeasurableError("No targets were found; point to them with targets=...")
    with own_generator(seed):
        last = subject
        stand_ins: dict[Node, StandIn] = {}
        if subject.is_noisy:  # The exact circuit would flatter the run.
            last, step = replace(subject, scored=recent_rows(subject.scored)), subject.step
            stand_ins = {node: partial(_real_outputs, step, node) for node in step.layers}
        final = score_variant(last, Rerun(subject, Variant(stand_ins=stand_ins, weights="final")))
        start = score_variant(subject, Rerun(subject, Variant()))
        drawn = {n: replace(c, start=c.random_weights(seed)) for n, c in subject.circuits.items()}
        untrained = min(start, score_variant(subject, Rerun(subject, Variant(drawn))))
        hinted = ideal_parts.with_hints(subject)
        ideal = Rerun(hinted, ideal_parts.ideal_outputs(hinted))
        ideal.train(hinted.training, _FLOOR_STEPS)
        floor = score_variant(hinted, ideal)
    error = 0.02 * (max(floor, final) - untrained)
    return Scores(
        metric="loss",
        source="training",
        rows=len(subject.scored),
        model=final,
        constant=untrained,
        error=error,
        chance_error=error,
        reference=floor,
        reference_model="ideal outputs",
    )


def _real_outputs(step: TracedStep, layer: Node, rows: Rows) -> Tensor:
    """As the layer gave them. For one that reads nothing of the batch, their mean."""
    outputs = rows.columns[output_key(str(layer.layer))]
    return outputs.mean(0) if set(step.fields).isdisjoint(ancestry([layer])) else outputs


def goal_clues(subject: Subject, logged: Mapping[str, Any]) -> dict[str, Any]:
    """What shows the run's goal apart from its loss, which may be miswritten."""
    clues = {
        "energy": _energy(subject),
        "distribution": _distribution(subject),
        "rebuilding": rebuilding_clue(subject),
        "low_fidelity": _low_fidelity(logged),
    }
    return {kind: seen for kind, seen in clues.items() if seen is not None}


def _low_fidelity(logged: Mapping[str, Any]) -> tuple[str, float] | None:
    named = ((key, float(value)) for key, value in logged.items() if _FIDELITY.fullmatch(key))
    return next((pair for pair in named if pair[1] < _LOW_FIDELITY), None)


def _energy(subject: Subject) -> dict[str, float] | None:
    """The final energy and the ends of its spectrum, if one Hamiltonian is all that is measured.

    A sum of Z terms does not count: cost functions such as a cut's size are often maximised.
    """
    readout = next(iter(subject.circuits.values())).described.readout
    if not subject.is_eigenproblem or isinstance(readout, Outcomes) or len(readout) > 1:
        return None
    if len(readout[0]) < 2 or not readout[0].paulis.x.any():
        return None
    lowest, highest = torch.linalg.eigvalsh(torch.tensor(readout[0].to_matrix()))[[0, -1]].tolist()
    return {"final": float(_final_outputs(subject)), "lowest": lowest, "highest": highest}


def _distribution(subject: Subject) -> dict[str, float] | None:
    """The classical fidelity of the final distribution with the one that the loss wants."""
    if (wanted := subject.wanted_distribution) is None:
        return None
    fidelity = float((_final_outputs(subject).clamp(min=0) * wanted).sqrt().sum().square())
    uniform = float(wanted.sqrt().sum().square() / len(wanted))
    mark = min(uniform + LEARNED_SHARE * (1 - uniform), _CLOSE)
    return {"fidelity": fidelity, "is_missed": fidelity < mark}


def _final_outputs(subject: Subject) -> Tensor:
    """(outputs,) of the only circuit, whose inputs never change."""
    ((name, circuit),) = subject.circuits.items()
    columns = recent_rows(subject.scored).columns
    if subject.is_noisy:
        return columns[output_key(name)].double().flatten(0, -2).mean(0)
    inputs = columns.get(input_key(name))
    first = None if inputs is None else inputs.flatten(0, -2)[:1].double()
    return circuit.outputs(first, circuit.final).flatten()
