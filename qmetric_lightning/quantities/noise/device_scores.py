"""A trained model's score by shots and by noise, and what running it would cost."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import ceil
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qmetric_lightning.layers.description import Outputs
from qmetric_lightning.layers.output_noise import describe_noise
from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.quantities.noise.device_layer import DeviceLayer, SampledLayer
from qmetric_lightning.quantities.noise.run_intervals import gain_of_runs, score_of_runs
from qmetric_lightning.report.outlook import POINT, Bill, Outlook, ScoreLoss
from qmetric_lightning.task import Task

Predict = Callable[[Mapping[str, Outputs]], Tensor]
"""The model's outputs for all rows, when its quantum layers are these functions."""

USUAL_SHOTS = 1000
_LISTED_SHOTS = 10, 100, 1000, 10_000
_SHOT_LADDER = [*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6]
_NOISE_LEVELS = 0.25, 0.5, 1, 2, 4, 8, 16, 32
# Shots are drawn for so many rows in all, which leaves about a third of a point of error.
_DRAWN_ROWS, _FEWEST_RUNS, _MOST_RUNS = 6000, 3, 100
_JOB_SECONDS, _BATCH = 2.0, 32


class Conditions(NamedTuple):
    """How many times as strong the errors of gates and readout are, and whether it is routed."""

    gates: float
    readout: float
    routed: bool = True


IDEAL, NOISY = Conditions(0, 0), Conditions(1, 1)


def with_fixed_threshold(task: Task, outputs: Tensor, targets: Tensor) -> Task:
    """The threshold is chosen on the ideal outputs, so that noise cannot choose a better one."""
    task.read(outputs, targets)
    is_binary = task.kind == "classes" and (task.width, outputs[0].numel()) == (2, 1)
    if not (is_binary or task.kind == "labels"):
        return replace(task, threshold=None)
    if task.threshold is not None:
        return task
    zero, middle = (replace(task, threshold=t) for t in (0.0, sum(task.values or (0, 1)) / 2))
    gain = middle.score(outputs, targets) - zero.score(outputs, targets)
    return middle if outputs.min() >= 0 or gain > 5 * POINT else zero


class DeviceScores:
    """Scores one model on one set of rows. `layers` are by name."""

    def __init__(
        self,
        layers: Mapping[str, DeviceLayer],
        predict: Predict,
        task: Task,
        targets: Tensor,
        seed: int,
    ) -> None:
        self._layers, self._predict, self._task, self._targets = layers, predict, task, targets
        self._rng = np.random.default_rng(seed)
        self.runs = min(max(ceil(_DRAWN_ROWS / len(targets)), _FEWEST_RUNS), _MOST_RUNS)
        self.layers_under, self._outputs = cache(self._layers_under), cache(self._outputs_under)
        self.score = cache(lambda *case: score_of_runs(task, self._outputs(*case), targets))

    def outlook(self, shots: int | Sequence[int], training_rows: int, padding: int = 0) -> Outlook:
        """At these numbers of shots, of which the largest leads; or at one, and the usual ones.

        `padding` counts the rows that `predict` runs only to fill its last batch.
        """
        listed = {*shots} if isinstance(shots, Sequence) else {shots, *_LISTED_SHOTS}
        shots = max(shots) if isinstance(shots, Sequence) else shots
        sources = [layer.noise.source for layer in self._layers.values() if layer.noise.source]
        words = ["layer's own channels" if callable(s) else describe_noise(s) for s in sources]
        real = NOISY if sources else IDEAL
        with torch.enable_grad():
            self._predict(first := self.layers_under(IDEAL))
        costs = {
            n: each.cost(first[n], len(self._targets) + padding) for n, each in self._layers.items()
        }

        def bill(rows: int, jobs: int, kind: str) -> Bill:
            counts = [(rows * getattr(cost, kind), cost.shot_seconds) for cost in costs.values()]
            circuits, seconds = round(sum(n for n, _ in counts)), sum(n * s for n, s in counts)
            return Bill(
                circuits, circuits * shots, _JOB_SECONDS * jobs * len(costs) + seconds * shots
            )

        with progress_bar("Forecasting", 4) as advance:
            outlook = Outlook(
                metric=self._task.metric,
                rows=len(self._targets),
                constant=self._task.constant_on(self._targets),
                noise=" and ".join(dict.fromkeys(words)) or None,
                shots=shots,
                ideal={count: self.score(IDEAL, count) for count in sorted({0, *listed})},
                layers=costs,
                prediction=bill(1, 1, "circuits"),
                epoch=bill(training_rows, 2 * ceil(training_rows / _BATCH), "training_circuits"),
                training_rows=training_rows,
            )
            advance(1)
            outlook.noisy = {count: self.score(real, count) for count in outlook.ideal if sources}
            outlook.fewest_shots = self._fewest_shots(real)
            advance(1)
            outlook.losses = self._noise_losses(shots) if sources else {}
            outlook.losses["shots"] = ScoreLoss(
                outlook.ideal[0].value - outlook.ideal[shots].value,
                _distance(self._outputs(IDEAL, 0), self._outputs(IDEAL, shots)),
            )
            advance(1)
            if max(outlook.ideal[0], self.score(real, 0)).low <= outlook.constant:
                outlook.notes.append("Even the ideal circuit is not surely better than a constant.")
            elif sources:
                self._find_failing_level(outlook)
        if (threshold := self._task.threshold) is not None:
            outlook.notes.append(f"An output above {threshold:g} is read as the higher label.")
        if sources and any(each.circuit.circuit.layout for each in self._layers.values()):
            outlook.notes.append("A circuit came transpiled, so its routing counts as gates.")
        if any(each.measurement.trajectories for each in self.layers_under(real).values()):
            outlook.notes.append(
                "The noise was sampled in trajectories, whose scatter lowers the noisy scores."
            )
        return outlook

    def add_fine_tuned(self, outlook: Outlook, runs: Tensor) -> None:
        """From the outputs `(runs, rows, ...)` of a tuned model, under the noise and the shots."""
        before = self._outputs(NOISY, outlook.shots)
        outlook.fine_tuned = score_of_runs(self._task, runs, self._targets)
        outlook.tuning_gain = gain_of_runs(self._task, runs, before, self._targets)

    def _layers_under(self, conditions: Conditions) -> dict[str, SampledLayer]:
        return {
            name: SampledLayer(layer.measurement(*conditions), self._rng)
            for name, layer in self._layers.items()
        }

    @torch.no_grad()
    def _outputs_under(self, conditions: Conditions, shots: int) -> Tensor:
        layers = self.layers_under(conditions)
        for layer in layers.values():
            layer.shots = shots
        return torch.stack([self._predict(layers) for _ in range(self.runs if shots else 1)])

    def _fewest_shots(self, conditions: Conditions) -> int | None:
        def is_enough(shots: int) -> bool:
            return self.score(conditions, shots).value >= self.score(conditions, 0).value - POINT

        return [*_SHOT_LADDER, None][bisect_left(_SHOT_LADDER, True, key=is_enough)]

    def _noise_losses(self, shots: int) -> dict[str, ScoreLoss]:
        """Each is the mean of two orders: with the readout's errors added first, and last.

        They are taken at `shots`, since outputs that the noise only shrinks keep their exact score.
        """
        causes = set().union(*(layer.causes for layer in self._layers.values()))

        def case(gates: int, readout: int, routed: bool = True) -> Conditions:
            # Cases that differ in name only share their draws, so an absent cause costs nothing.
            readout = readout if "readout" in causes else gates
            gates = gates if "gates" in causes else readout
            return Conditions(gates, readout, routed or not causes >= {"gates", "routing"})

        steps = {
            "gates": [(case(0, r), case(1, r, False)) for r in (0, 1)],
            "routing": [(case(1, r, False), case(1, r)) for r in (0, 1)],
            "readout": [(case(g, 0), case(g, 1)) for g in (0, 1)],
        }
        return {
            cause: ScoreLoss(
                fmean(self.score(a, shots).value - self.score(b, shots).value for a, b in pairs),
                fmean(_distance(self._outputs(a, 0), self._outputs(b, 0)) for a, b in pairs),
            )
            for cause, pairs in steps.items()
        }

    def _find_failing_level(self, outlook: Outlook) -> None:
        best, found = max(outlook.ideal[0], outlook.noisy[0]).value, outlook.by_noise_level
        line = (best + outlook.constant) / 2
        # A model that was trained under the noise may fail under less of it too.
        needs_noise = outlook.ideal[outlook.shots].value < line
        if needs_noise and outlook.score.value < line:
            outlook.notes.append("With these shots alone, half of the model's lead is lost.")
            return
        for level in _NOISE_LEVELS[_NOISE_LEVELS.index(1) * needs_noise :]:
            found.append((level, self.score(Conditions(level, level), outlook.shots)))
            if found[-1][1].value < line:
                levels, scores = zip(*((np.log(x), s.value) for x, s in found[:-3:-1]), strict=True)
                outlook.failing_level = float(np.exp(np.interp(line, scores, levels)))
                return


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).square().mean().sqrt())
