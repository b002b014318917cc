"""What TensorBoard gets besides the curves: a layout, hyperparameters, text and figures."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.recording.hyperparameters import plain_items
from qmetric_lightning.recording.outputs.run_files import is_trained
from qmetric_lightning.report.record import Record
from qmetric_lightning.report.views.formatting import (
    NO_CAUSE,
    finding_heading,
    folded_findings,
    verdict_line,
)
from qmetric_lightning.report.views.picture import Picture

_LINE_WIDTH = 100


class Boards:
    """All of a run's `SummaryWriter`s. Tags begin with `name`.

    Args:
        registered: Hyperparameters that the user's code has given to TensorBoard, or soon will.
    """

    def __init__(self, writers: Sequence[Any], name: str, registered: Mapping[str, Any]) -> None:
        self.writers, self._name, self._registered = writers, name, registered

    def set_up(self, report: Record) -> None:
        """Fill the Custom Scalars and HParams tabs. TensorBoard keeps the first of each."""
        if not self.writers or report.run is None or not is_trained(report):
            return
        from torch.utils.tensorboard.summary import hparams

        layout: dict[str, dict[str, Any]] = {}
        for info in (info for info in CATALOG.values() if info.group != "Comparison"):
            tags = [f"(.*-)?{re.escape(self._name)}/{info.key}(_at_least|_at_most)?(/.*)?$"]
            layout.setdefault(info.group, {})[f"{info.acronym}: {info.name}"] = ["Multiline", tags]
        run = report.run
        own = {"model": run.model} | run.data_hyperparameters | run.hyperparameters
        # The first summary lists columns, which would hide those of the folder's other runs.
        _, *summaries = hparams(_cells(own | plain_items(self._registered)), {})
        for writer in self.writers:
            writer.add_custom_scalars(layout)
            for summary in summaries:
                writer.file_writer.add_summary(summary)

    def add_findings(self, report: Record, step: int) -> None:
        paragraphs = [textwrap.fill(verdict_line(report), _LINE_WIDTH)] + [
            f"{finding_heading(finding)}\n{textwrap.fill(finding.message, _LINE_WIDTH)}"
            for finding in folded_findings(report)
        ]
        if not report.findings:
            paragraphs.append("No findings." if report.verdict.outcome == "learned" else NO_CAUSE)
        self.add_text("findings", "\n\n".join(paragraphs), step)

    def add_figures(self, figures: Mapping[str, Picture], step: int) -> None:
        for writer in self.writers:
            for key, figure in figures.items():
                writer.add_image(f"{self._name}/{key}", figure.pixels, step, dataformats="HWC")

    def add_text(self, key: str, text: str, step: int) -> None:
        # An indented block is shown as it is: the user's names never become Markdown.
        block = "\n".join(f"    {line}" for line in text.splitlines())
        for writer in self.writers:
            writer.add_text(f"{self._name}/{key}", block, step)


def _cells(values: Mapping[str, Any], prefix: str = "") -> dict[str, bool | int | float | str]:
    cells: dict[str, bool | int | float | str] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            cells |= _cells(value, f"{prefix}{name}/")
        else:
            cells[prefix + name] = value if isinstance(value, bool | int | float) else str(value)
    return cells
