"""What a device would do to a trained model: the numbers, and how they are shown."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from qmetric_lightning.report.record import Record
from qmetric_lightning.report.tables import IntervalCell, Table
from qmetric_lightning.report.views.formatting import count_of
from qmetric_lightning.report.views.picture import Picture, draw_legend, draw_picture

POINT = 0.01
"""A loss of score below this does not count."""


class Score(NamedTuple):
    """The mean over runs, and the 95% interval of one run on as many rows."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return str(IntervalCell(*self))


class ScoreLoss(NamedTuple):
    """What one source of error does."""

    score: float
    outputs: float
    """The root mean square of its change of the model's outputs; for the noise, the exact ones."""


class LayerCost(BaseModel):
    """What one quantum layer asks of the device."""

    qubits: int
    depth: int
    two_qubit_gates: int
    routing_gates: int
    """The two-qubit gates that routing adds."""
    circuits: float
    """For one prediction."""
    training_circuits: float
    """For one row of training, by parameter shift."""
    shot_seconds: float
    """A circuit's duration, and the delay before the next shot."""


class Bill(NamedTuple):
    circuits: int
    shots: int
    seconds: float


class Outlook(BaseModel):
    """Scores are by the number of shots, in which 0 stands for infinitely many."""

    metric: str
    rows: int
    constant: float
    """The score of the best constant prediction."""
    noise: str | None
    shots: int
    ideal: dict[int, Score]
    noisy: dict[int, Score] = {}
    """Empty if there is no noise."""
    fewest_shots: int | None = None
    """That keep the score within a point of its limit, under the noise if there is any."""
    by_noise_level: list[tuple[float, Score]] = []
    """At `shots`, with all errors so many times as strong."""
    failing_level: float | None = None
    """Where half of the score above `constant` is lost."""
    losses: dict[str, ScoreLoss] = {}
    """To "gates", "routing", "readout" at `shots`, and to "shots" on the ideal circuit. Their
    scores add up to the whole loss."""
    layers: dict[str, LayerCost] = {}
    prediction: Bill
    epoch: Bill
    training_rows: int
    fine_tuned: Score | None = None
    tuning_gain: Score | None = None
    """Of `fine_tuned` over `score`, with the interval of that difference."""
    notes: list[str] = []

    @property
    def score(self) -> Score:
        """Under the noise, with `shots`."""
        return (self.noisy or self.ideal)[self.shots]

    @property
    def loss(self) -> float:
        return self.ideal[0].value - self.score.value

    def lead(self) -> Sequence[str]:
        under = f" under the {self.noise}" if self.noise else ""
        lines = [
            f"With {count_of(self.shots, 'shot')}{under}, the {self.metric} is {self.score}; "
            f"the ideal circuit gives {self.ideal[0]}."
        ]
        limit = f"the score within a point of its limit, {(self.noisy or self.ideal)[0].value:.3f}"
        if self.fewest_shots:
            lines.append(f"About {count_of(self.fewest_shots, 'shot')} will keep {limit}.")
        else:
            lines.append(f"A million shots do not keep {limit}.")
        if self.failing_level:
            bound = "or less " * (self.failing_level <= self.by_noise_level[0][0])
            lines.append(
                f"The model fails at {self.failing_level:.2g} {bound}times this noise: it has then "
                "lost half of its lead over a constant prediction."
            )
        elif self.by_noise_level:
            lines.append(f"It still works at {self.by_noise_level[-1][0]:g} times this noise.")
        if gain := self.tuning_gain:
            won, lost = 100 * min(gain.value, self.loss), 100 * self.loss
            outcome = f": it recovers {won:.1f} of the {lost:.1f} points lost"
            if gain.low <= 0 or gain.value < POINT / 2:
                outcome = ", which is not surely better"
            lines.append(f"A short fine-tuning under the noise gives {self.fine_tuned}{outcome}.")
        return lines

    def tables(self, view: Any = None) -> Sequence[Table]:
        curves = self._curves()
        scores: list[Any] = [
            [
                f"{shots:,}" if shots else "exact",
                *(IntervalCell(*c[shots]) for c in curves.values()),
            ]
            for shots in sorted(self.ideal, key=lambda shots: shots or float("inf"))
        ]
        interval = f"In brackets, the 95% interval of one run on {self.rows:,} rows."
        losses: list[Any] = [
            [name, round(100 * s, 1) + 0.0, o] for name, (s, o) in self.losses.items()
        ]
        circuits: list[Any] = [
            [name, each.qubits, each.depth, each.two_qubit_gates, each.routing_gates]
            for name, each in self.layers.items()
        ]
        jobs = {
            "one prediction": self.prediction,
            f"an epoch of {self.training_rows:,} rows": self.epoch,
        }
        bills: list[Any] = [
            [name, c, s, _duration(seconds)] for name, (c, s, seconds) in jobs.items()
        ]
        title = self.metric[0].upper() + self.metric[1:]
        return [
            Table(title, ["Shots", *curves], scores, [interval, *self.notes]),
            Table(
                "Where the loss comes from",
                ["Source", "Points lost", "Change of outputs"],
                losses,
                [
                    "A point is 0.01 of the score, and half a point may be chance. The change is a "
                    "root mean square over the rows."
                ],
            ),
            Table(
                "As it runs",
                ["Layer", "Qubits", "Depth", "Two-qubit gates", "From routing"],
                circuits,
            ),
            Table(
                f"Cost at {self.shots:,} shots", ["Job", "Circuits", "Shots", "Device time"], bills
            ),
        ]

    def pictures(self) -> dict[str, list[Picture]]:
        by_shots = {
            name: sorted(item for item in curve.items() if item[0])
            for name, curve in self._curves().items()
        }
        charts = [("Score by shots", "shots", by_shots)]
        if self.by_noise_level:
            curve = {f"{self.shots:,} shots": self.by_noise_level}
            charts.append(("Score by noise level", "times the noise", curve))  # type: ignore[arg-type]
        return {"Scores": [self._picture(*chart) for chart in charts]}

    def _curves(self) -> dict[str, dict[int, Score]]:
        return {"Ideal": self.ideal} | ({"Noisy": self.noisy} if self.noisy else {})

    def _picture(self, title: str, across: str, curves: dict[str, Any]) -> Picture:
        def draw(axes: Any) -> None:
            for name, points in curves.items():
                places, values, lows, highs = zip(*((x, *s) for x, s in points), strict=True)
                axes.plot(places, values, marker="o", markersize=3, label=name)
                axes.fill_between(places, lows, highs, alpha=0.15)
            axes.axhline(self.ideal[0].value, color="#888888", linestyle="--", label="exact, ideal")
            axes.axhline(self.constant, color="#888888", linestyle=":", label="a constant")
            axes.set(xscale="log", xlabel=across, ylabel=self.metric)
            draw_legend(axes)

        return draw_picture(title, "Bands are 95% intervals.", draw)


def outlook_of(report: Record) -> Outlook | None:
    """That of a run which was given a backend or a noise model."""
    stored = report.run and report.run.get("forecast")
    return Outlook.model_validate(stored) if stored else None


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)
    name, size = next(unit for unit in units if seconds >= 2 * unit[1] or unit[1] == 1)
    return f"{seconds / size:,.1f} {name}"
