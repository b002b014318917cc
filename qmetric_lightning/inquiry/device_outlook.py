"""The report's forecast: the traced step, run again with its circuits under the user's noise."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from qmetric_lightning.errors import NotMeasurableError
from qmetric_lightning.inquiry.rerun import Rerun, Variant
from qmetric_lightning.inquiry.subject import Subject
from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.output_noise import OutputNoise
from qmetric_lightning.quantities.noise.device_layer import DeviceLayer
from qmetric_lightning.quantities.noise.device_scores import (
    USUAL_SHOTS,
    DeviceScores,
    with_fixed_threshold,
)
from qmetric_lightning.quantities.settings import Settings
from qmetric_lightning.report.outlook import Outlook

# Entries of a density matrix times gates, over all rows: a few seconds for the whole forecast.
_WORK, _FEWEST_ROWS, _MOST_ROWS = 2**31, 32, 512


def device_outlook(
    subject: Subject, own: Mapping[str, OutputNoise], settings: Settings, training_rows: int
) -> Outlook:
    """For the verdict's rows at the final weights. `own` is each layer's noise."""
    if not (subject.task and subject.step and subject.step.prediction and subject.circuits):
        raise NotMeasurableError("The step's predictions cannot be made again. Call forecast().")
    circuits = {name: replace(circuit) for name, circuit in subject.circuits.items()}
    layers = {
        name: DeviceLayer(circuit.described, own[name], settings.noise, settings.memory_budget)
        for name, circuit in circuits.items()
    }
    if (affordable := _WORK // sum(layer.row_work for layer in layers.values())) < _FEWEST_ROWS:
        raise NotMeasurableError("It would take long on a circuit this wide. Call forecast().")
    rows = subject.scored.at_most(min(affordable, _MOST_ROWS))
    # A batch's own statistics would undo the noise, and draws that stand for it would double it.
    rerun = Rerun(subject, Variant(circuits, weights="final", noise=False, batch_statistics=False))
    if len(rerun.layers) < len(subject.step.layers):
        raise NotMeasurableError("Not all of the step's circuits can run again. Call forecast().")

    def predict(outputs: Mapping[str, Outputs]) -> Tensor:
        for name, program in outputs.items():
            vars(circuits[name])["program"] = program
        return rerun.predict(rows)

    with torch.no_grad():
        task = with_fixed_threshold(subject.task, predict({}), rows.targets)
    scores = DeviceScores(layers, predict, task, rows.targets, settings.seed)
    outlook = scores.outlook(USUAL_SHOTS, training_rows, -len(rows) % rerun.rows)
    if subject.scored is subject.training:
        outlook.notes.append("These are training rows, so new ones may score lower.")
    return outlook
