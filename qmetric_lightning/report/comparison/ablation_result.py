"""An ablation's result: a sentence for each question, a table and a figure."""

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from statistics import median_low
from typing import TYPE_CHECKING

import numpy as np

from qmetric_lightning.report.comparison.ablation_record import ORIGINAL, SeedScores
from qmetric_lightning.report.comparison.score_interval import Standing, mean_interval, standing
from qmetric_lightning.report.result import Result, View
from qmetric_lightning.report.tables import Cell, IntervalCell, Table
from qmetric_lightning.report.views.picture import COLORS, Picture, draw_legend, draw_picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_MARGIN = 0.02

# Each model's row in the table, and for a variant the subject of its sentence.
_VARIANTS = {
    "no_entanglement": ("No entanglement", "Removing entanglement"),
    "frozen_circuit": ("Frozen circuit", "Freezing the circuit at random weights"),
    "classical": ("Classical layer", "A classical layer in the circuit's place"),
    "surrogate": ("Fourier surrogate", "A classical surrogate on the circuit's frequencies"),
}
_BASELINES = {"linear": "Linear model", "svm": "RBF SVM", "forest": "Random forest"}
_LABELS = {ORIGINAL: "Original"} | {name: row for name, (row, _) in _VARIANTS.items()} | _BASELINES
_RIVALS = ("classical", "surrogate", *_BASELINES)
_COLORS = {"worse": COLORS[1], "same": COLORS[0], "better": COLORS[2], "unclear": COLORS[7]}


def checked_margin(margin: float) -> float:
    """`margin`, if it can be one."""
    if not (isinstance(margin, Real) and 0 < margin < 1):
        raise ValueError(f"margin must lie between 0 and 1 (0.02 is 2 points), not {margin!r}.")
    return margin


class Ablation(Result):
    """Variants of a model against the original, on the same seeds and rows.

    Args:
        seeds: What each seed found.
        margin: The largest change of the score that still counts as "same".
        drawn_from: The size of the data set, which counts if the seeds have different splits.

    Attributes:
        metric: "balanced accuracy" or "R²".
        scores: For "original" and each variant that could be trained, the score of each seed.
        baselines: The mean score of the scikit-learn models "linear", "svm" and "forest".
        changes: For variants and baselines, the mean change from the original's score, as
            `.value`, with its 95% interval `.low` and `.high`.
        verdicts: Each variant against the original: "worse", "same", "better" or "unclear".
        skipped: Why a variant could not be trained. Its verdict is "unclear".
        notes: What to know before trusting the numbers.
    """

    title = "Ablation"

    def __init__(
        self,
        seeds: Sequence[SeedScores],
        margin: float = DEFAULT_MARGIN,
        drawn_from: int | None = None,
    ) -> None:
        self._seeds = seeds = sorted(seeds, key=lambda each: each.seed)
        drawn_from = drawn_from if len({each.split for each in seeds}) > 1 else None
        self.metric, self.margin, self._drawn_from = seeds[0].metric, margin, drawn_from
        self._is_accuracy = self.metric != "R²"
        self.skipped = {name: why for each in seeds for name, why in each.skipped.items()}
        rows = {
            name: np.array([each.models[name].rows for each in seeds if name in each.models])
            for name in _LABELS
            if all(name in each.models for each in (seeds if drawn_from else seeds[:1]))
            if name not in self.skipped
        }
        self.scores = {n: rows[n].mean(1).tolist() for n in rows if n not in _BASELINES}
        self.baselines = {name: float(rows[name].mean()) for name in rows if name in _BASELINES}
        self._means = {n: self._interval(rows[n], 0 if self._is_accuracy else -1, 1) for n in rows}
        original, widest = rows.pop(ORIGINAL), 1 if self._is_accuracy else 2
        self.changes = {n: self._interval(rows[n] - original, -widest, widest) for n in rows}
        self.changes |= dict.fromkeys(seeds[0].unchanged, IntervalCell(0.0, 0.0, 0.0))
        self.verdicts: dict[str, Standing] = {
            name: standing(self.changes[name], margin) if name in rows else "unclear"
            for name in _VARIANTS
        }
        self.notes = list(dict.fromkeys(self._notes()))

    def lead(self) -> list[str]:
        sentences = [self._sentence(name) for name in _VARIANTS]
        original, constant = self._means[ORIGINAL], self._seeds[0].constant
        if original.low <= constant:
            warning = (
                f"The original has not been shown to learn: its {self.metric} is "
                f"{original.value:.2f}, and a constant gets {constant:.2f}. So a variant that "
                "matches it shows nothing. Try troubleshoot() first."
            )
            return [warning, *sentences]
        return [self._answer(), *sentences]

    def tables(self, view: View) -> list[Table]:
        rows: list[list[Cell]] = []
        for name, mean in self._means.items():
            change, factors = self.changes.get(name), self._chosen_factors(name)
            verdict = None if change is None else standing(change, self.margin)
            rate = f"×{median_low(factors):g}" if factors else None
            size = self._seeds[0].models[name].parameters
            rows.append([_LABELS[name], size, rate, mean, change, verdict])
        columns = ["Model", "Weights", "Rate", self.metric.capitalize(), "Change", "Verdict"]
        return [Table(self.title, columns, rows, self.notes)]

    def pictures(self) -> dict[str, list[Picture]]:
        caption = (
            "Bars are 95% intervals, and small dots the seeds. A bar within the grey band is the "
            "same as the original."
        )
        return {"Figure": [draw_picture("Change from the original", caption, self._draw)]}

    def __repr__(self) -> str:
        return f"Ablation(verdicts={self.verdicts})"

    def _interval(self, rows: np.ndarray, least: float, most: float) -> IntervalCell:
        cell = mean_interval(rows, are_counts=self._is_accuracy, drawn_from=self._drawn_from)
        return IntervalCell(cell.value, max(cell.low, float(least)), min(cell.high, float(most)))

    def _chosen_factors(self, name: str) -> list[float]:
        models = (each.models[name] for each in self._seeds if name in each.models)
        return [factor for model in models for factor in model.rate_factors]

    def _answer(self) -> str:
        """Whether the circuit is ahead of its classical rivals."""
        tried = [name for name in _RIVALS if name in self._means]
        standings = {_LABELS[name]: standing(self.changes[name], self.margin) for name in tried}

        def those(*kinds: Standing) -> str:
            return ", ".join(label for label, own in standings.items() if own in kinds)

        if matching := those("same", "better"):
            return f"The circuit is not needed for this score. As good or better: {matching}."
        if unclear := those("unclear"):
            return f"The circuit is not shown to help. These rivals may be as good: {unclear}."
        if not standings:
            return "No classical rival could be tried, so it is unknown whether the circuit helps."
        return f"The circuit is ahead of every classical rival tried: {those('worse')}."

    def _sentence(self, name: str) -> str:
        subject = _VARIANTS[name][1]
        if name in self.skipped:
            return f"{subject} could not be tried. {self.skipped[name]}"
        if reason := self._seeds[0].unchanged.get(name):
            return f"{subject} changes nothing. {reason}"
        change, unit = self.changes[name], " points" if self._is_accuracy else ""
        form = "{:.1f}" if self._is_accuracy else "{:.3f}"
        scale = 100 if self._is_accuracy else 1
        value, low, high = (
            form.format(scale * number).replace("-", "−")
            for number in (round(change.value, 3) + 0.0, change.low, change.high)
        )
        margin = f"±{scale * self.margin:g}{unit}"
        ending = {
            "same": f"the same, within {margin}",
            "unclear": f"unclear, with no effect shown and none beyond {margin} ruled out",
        }.get(self.verdicts[name], self.verdicts[name])
        return (
            f"{subject} changes {self.metric} by {value}{unit}, 95% interval {low} to {high}: "
            f"{ending}."
        )

    def _notes(self) -> Iterator[str]:
        first = self._seeds[0]
        rows, factors = len(first.models[ORIGINAL].rows), sorted(first.rate_factors)
        split = "each with its own split and" if self._drawn_from else "on the same"
        yield (
            f"Means over {len(self._seeds)} seeds of {first.epochs} epochs, {split} {rows} "
            "validation rows. The 95% intervals allow for both the seeds and the rows, and are "
            f'not corrected for their number. "Same" is an interval within ±{self.margin:g}.'
        )
        if len(factors) > 1:
            yield (
                f"Each network was trained at {', '.join(f'×{f:g}' for f in factors)} the module's "
                "learning rate. Each half of the rows is scored at the rate that was best on the "
                "other half; the table has the median choice."
            )
        if self.baselines:
            yield (
                "The last three are scikit-learn's, tuned by cross-validation on "
                f"{first.training_rows} training rows."
            )
        for name in self.scores:
            chosen = self._chosen_factors(name)
            may_gain = self._means[name].value < 1 - self.margin and name not in first.unchanged
            for end in {factors[0], factors[-1]} if len(factors) > 2 and may_gain else ():
                if chosen.count(end) > len(chosen) / 2:
                    yield f"{_LABELS[name]}: the best rate, ×{end:g}, is at the search's end."
        # At best the rows leave 2.8 / rows of doubt, since a row could go either way.
        needed = math.ceil(2.85 / self.margin)
        if self._is_accuracy and (self._drawn_from or rows) < needed:
            yield f'"Same" takes about {needed} validation rows or more, or a wider margin.'
        yield from (note for each in self._seeds for note in each.notes)

    def _draw(self, axes: "Axes") -> None:
        axes.set_position((0.31, 0.165, 0.66, 0.73))
        axes.axvspan(-self.margin, self.margin, color="#e6e9ee", label="margin")
        axes.axvline(0, color="#aab2bd", linewidth=0.8)
        for place, (name, change) in enumerate(self.changes.items()):
            color = _COLORS[standing(change, self.margin)]
            axes.plot([change.low, change.high], [place] * 2, color=color)
            axes.plot(change.value, place, "o", color=color, markersize=5)
            if name in self.scores:
                each = np.subtract(self.scores[name], self.scores[ORIGINAL])
                axes.scatter(each, [place + 0.25] * len(each), s=6, color=color, alpha=0.5, lw=0)
        shown = {standing(change, self.margin) for change in self.changes.values()}
        for verdict in (each for each in _COLORS if each in shown):
            axes.plot([], [], "o-", color=_COLORS[verdict], markersize=5, label=verdict)
        draw_legend(axes)
        axes.set_yticks(range(len(self.changes)), [_LABELS[name] for name in self.changes])
        axes.locator_params("x", nbins=5)
        axes.set(xlabel=f"change in {self.metric}", ylim=(len(self.changes) - 0.4, -0.6))
