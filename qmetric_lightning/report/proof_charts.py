"""The charts that prove a finding. They are drawn only for the findings that a report has."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from qmetric_lightning.report.findings.failure import Failure
from qmetric_lightning.report.findings.rule import latest_evidence
from qmetric_lightning.report.outlook import outlook_of
from qmetric_lightning.report.proof_shapes import (
    BLUE,
    GREY,
    MOST_TURNS,
    ORANGE,
    Bar,
    Chart,
    draw_angles,
    score_chart,
    value_chart,
)
from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.explanations import explain_findings
from qmetric_lightning.report.views.finding_guide import guide_to

_OF_THE_MODEL = ("loss", "gradient", "signal", "trials", "references", "movement")
# From here on the circuit is not flat, and only the gradient shows the plateau.
_USUAL_RESPONSE = 0.1
# Each place where the signal is read, and the stages that lie just before it.
_PLACES = {
    "inputs": ("model's inputs", ("data",)),
    "circuit_inputs": ("circuit's inputs", ("front",)),
    "states": ("encoded states", ("encoding",)),
    "outputs": ("circuit's outputs", ("circuit", "readout", "device")),
    "predictions": ("model's outputs", ("head",)),
}
_TRIAL_LABELS = {
    "usual_optimizer": "a usual optimizer",
    "usual_loss": "a usual loss",
    "no_penalty": "no penalty",
    "no_dropout": "no dropout",
    "thawed": "no frozen weights",
    "new_weights": "new starting weights",
    "more_readouts": "more readouts, new head",
    "more_depth": "a deeper circuit",
    "angle_encoding": "RY encoding",
    "reuploading": "circuit repeated",
    "input_range": "inputs in [{:g}, {:g}]",
    "own_head": "a new head and loss",
    "loss_alone": "your loss, all else ideal",
    "head_alone": "your head, ideal circuit",
    "front_alone": "your front, all else ideal",
}


def proof_name(report: Record, finding: Finding) -> str | None:
    """The name that the figure which proves a finding has, if it can be drawn."""
    kind = guide_to(finding.code).figure
    if finding.code == "barren_plateau" and finding.layer in report.layers:
        response = latest_evidence(report, finding.layer).typical_sensitivity
        kind = kind if response is not None and response < _USUAL_RESPONSE else "gradient"
    if kind and kind not in _OF_THE_MODEL:
        layer = finding.layer or next(iter(report.layers), "")
        return report.layer_key(kind, layer) if layer in report.layers else None
    return kind


def proofs_of(report: Record) -> Iterator[tuple[str, Chart]]:
    """By name: the signal and the trials of a failed run, and what each finding needs."""
    names = [proof_name(report, each.finding) for each in explain_findings(report)]
    for name in dict.fromkeys(["signal", "trials", *filter(None, names)]):
        kind, _, layer = name.partition("/")
        only = next(iter(report.layers), "")
        if kind in PROOFS and (chart := PROOFS[kind](report, layer or only)):
            yield name, chart._replace(title=chart.title + f": {layer}" * bool(layer))


def _signal(report: Record, _: str) -> Chart | None:
    if not (failure := Failure.of(report)) or len(signal := failure.run.signal) < 2:
        return None
    places = [place for place in _PLACES if place in signal]
    stage = report.findings[0].stage if report.findings else None
    # A drop stands out only where the likeliest cause lies.
    lost = [
        after
        for before, after in pairwise(places)
        if stage in _PLACES[after][1] and failure.loses(before, signal[after])
    ]
    bars: list[Bar] = [(_PLACES[p][0], signal[p], ORANGE if p in lost else BLUE) for p in places]
    bars.append(("your own score", failure.scores.model, GREY))
    caption = "The best that a classical model can predict from each stage. "
    if lost:
        caption += f"The signal is lost on the way to the {_PLACES[lost[0]][0]}."
    else:
        caption += "It also finds a signal that is too faint for your model to use."
    title = "Where the signal is lost" if lost else "The signal at each stage"
    # Below the constant's, a cross-validated score is noise: on equal rows it can be 0.
    return score_chart(title, caption, failure.scores, bars, floor=failure.scores.constant)


def _trials(report: Record, _: str) -> Chart | None:
    if not (failure := Failure.of(report)):
        return None
    bars: list[Bar] = [("your run", failure.scores.model, ORANGE)]
    for name, trial in failure.run.trials.items():
        # A part that works among ideal ones would look like a remedy.
        if not name.endswith("_alone") or failure.fails(name):
            label = _TRIAL_LABELS.get(name, name).format(*trial.input_range or (0, 0))
            if name == "usual_optimizer" and any(e.stage == "device" for e in report.findings):
                label = "exact, usual optimizer"
            bars.append((label, trial.score, BLUE if failure.mends(name) else GREY))
    caption = "Copies, simulated exactly and trained with one change. Only the blue ones learn."
    return score_chart("Trials", caption, failure.scores, bars) if len(bars) > 1 else None


def _references(report: Record, _: str) -> Chart | None:
    if not (report.run and (scores := report.run.scores)):
        return None
    bars: list[Bar] = [
        (f"yours, {scores.source} rows", scores.model, ORANGE),
        ("yours, training rows", scores.training, ORANGE),
        ("yours, as the loss reads it", scores.misread, ORANGE),
        ("yours, without the circuit", report.run.get("bypass", {}).get("without"), ORANGE),
        (f"classical, {scores.source} rows", scores.reference, BLUE),
        ("classical, within training", scores.within_training, BLUE),
        ("classical, within validation", scores.within_validation, BLUE),
    ]
    caption = "“Within” is trained and tested on parts of that one set of rows."
    return score_chart("Your model and a classical one", caption, scores, bars)


def _movement(report: Record, _: str) -> Chart | None:
    head = "after the circuit" if report.layers else "all weights"
    names = {"front": "before the circuit", "circuit": "in the circuit", "head": head}
    updates = report.run.updates if report.run else {}
    bars = [(label, updates[key].moved, BLUE) for key, label in names.items() if key in updates]
    caption = "The distance of the trainable weights from their start (root mean square)."
    return value_chart("How far the weights moved", caption, bars)


def _response(report: Record, layer: str) -> Chart | None:
    evidence = latest_evidence(report, layer)
    bars = [
        ("from input to input", evidence.output_spread, BLUE),
        ("per radian of a weight", evidence.sensitivity, BLUE),
        ("the same, random weights", evidence.typical_sensitivity, BLUE),
        ("the outputs' whole size", 1.0, GREY),
    ]
    caption = "As shares of the size that the circuit's outputs can have."
    return value_chart("How much the outputs change", caption, bars)


def _sampling(report: Record, layer: str) -> Chart | None:
    evidence = latest_evidence(report, layer)
    evidence = evidence.model_copy(update=evidence.get("shots_left_out"))
    bars = [
        ("derivative by a weight", evidence.derivative, BLUE),
        ("its sampling noise", evidence.derivative_noise, ORANGE),
        ("spread of the outputs", evidence.output_spread, BLUE),
        ("their sampling noise", evidence.output_noise, ORANGE),
    ]
    return value_chart("Signal and sampling noise", "Each should exceed its noise.", bars)


def _mismatch(report: Record, layer: str) -> Chart | None:
    if not (seen := [each for each in report.layers[layer].evidence if each.outputs_differ]):
        return None
    bars = [
        ("difference found", seen[-1].output_error, ORANGE),
        ("sampling and rounding", seen[-1].explained_error, BLUE),
    ]
    caption = "The layer's outputs against its circuit's exact ones (root mean square)."
    return value_chart("Real and exact outputs", caption, bars)


def _visible(report: Record, layer: str) -> Chart | None:
    eee, vee = (report.metrics.get(report.layer_key(key, layer)) for key in ("eee", "vee"))
    bars = [
        ("in the state (EEE)", eee and round(eee, 9), BLUE),
        ("seen by the readout (VEE)", vee and round(vee, 9), ORANGE),
        ("a Bell pair", 1.0, GREY),
    ]
    return value_chart("Entanglement in bits", "The mean over the sampled inputs.", bars)


def _noise(report: Record, layer: str) -> Chart | None:
    if (outlook := outlook_of(report)) and outlook.noisy:
        ideal, noisy = outlook.ideal[outlook.shots].value, outlook.score.value
        caption = f"The forecast score with {outlook.shots:,} shots. See “On a device”, below."
    else:
        ideal, noisy = 1.0, report.metrics.get(report.layer_key("qcf", layer), math.nan)
        caption = "The fidelity with the ideal state (QCF)."
    bars = [("ideal gates", ideal, GREY), ("under noise", noisy, ORANGE)]
    return value_chart("What the noise costs", caption, bars)


def _angles(report: Record, layer: str) -> Chart | None:
    turns = latest_evidence(report, layer).central_angle_span
    if turns is None or not math.isfinite(turns):
        return None
    caption = "The path of the widest encoding angle over the central 90% of the inputs."
    if turns > 1:
        caption += " To the gate, all the dots are the same angle."
    if turns > MOST_TURNS:
        caption += f" Only {MOST_TURNS} turns are drawn."
    return Chart("The encoding angle", caption, partial(draw_angles, turns))


PROOFS: dict[str, Callable[[Record, str], Chart | None]] = {
    "signal": _signal,
    "trials": _trials,
    "references": _references,
    "movement": _movement,
    "response": _response,
    "sampling": _sampling,
    "mismatch": _mismatch,
    "visible": _visible,
    "noise": _noise,
    "angles": _angles,
}
"""By the figure's name. Each takes the finding's layer, and gives None if the record lacks data."""
