"""What TensorBoard gets besides the curves: a layout, hyperparameters, text and figures."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from qmetric_lightning.recording.hyperparameters import plain_items
from qmetric_lightning.recording.outputs.board_layout import layout_summary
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
        if not self.writers or report.run is None or not (is_trained(report) or self._registered):
            return
        from torch.utils.tensorboard.summary import hparams

        run, qubits = report.run, [layer.qubits or 0 for layer in report.layers.values()]
        # The tab opens on five columns: those that differ, in the order of their names. The capital
        # puts the model first. The other facts tell apart runs that save no hyperparameters.
        own = {"Model": run.model, "qubits": max(qubits, default=0)}
        own |= {} if run.seed is None else {"seed": run.seed}
        given = run.data_hyperparameters | run.hyperparameters | plain_items(self._registered)
        # The first summary lists columns, which would hide those of the folder's other runs.
        _, *summaries = hparams(_cells(own | given), {})
        if is_trained(report):
            summaries.append(layout_summary(report, self._name))
        for writer in self.writers:
            for summary in summaries:
                writer.file_writer.add_summary(summary)

    def add_final_scores(self, report: Record, step: int) -> None:
        """HParams opens on the first five tags by name, so these sort before our metrics."""
        loss = "val_loss" if "val_loss" in report.history else "train_loss"
        keys = dict.fromkeys((report.run.score_key if report.run else None, loss))
        for writer in self.writers if is_trained(report) else ():
            for key in keys:
                if key and report.history.get(key):
                    writer.add_scalar(f"{self._name}-final/{key}", report.history[key][-1], step)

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
