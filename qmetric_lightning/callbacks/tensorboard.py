"""What TensorBoard gets besides the curves: a layout, hyperparameters, text and figures."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer

from qmetric_lightning.catalog import CATALOG
from qmetric_lightning.report.record import Finding
from qmetric_lightning.report.views.picture import Picture

_LINE_WIDTH = 100


class Boards:
    """All of a trainer's TensorBoard loggers, of either Lightning namespace."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        self._name = name
        self.writers = [
            logger.experiment  # type: ignore[attr-defined]
            for logger in trainer.loggers
            if any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
        ]

    def register(
        self, keys: Sequence[str], others: Sequence[str], hyperparameters: Mapping[str, Any]
    ) -> None:
        """Set up the Custom Scalars and HParams tabs. TensorBoard keeps the first of each.

        `keys` are our metrics, and `others` the module's own tags to compare runs by.
        """
        if not self.writers:
            return
        from torch.utils.tensorboard.summary import hparams

        infos = [CATALOG[key] for key in CATALOG if key in keys]
        layout: dict[str, dict[str, Any]] = {}
        for info in infos:
            tags = [f"(.*-)?{re.escape(self._name)}/{info.key}(/.*)?$"]
            layout.setdefault(info.group, {})[f"{info.acronym}: {info.name}"] = ["Multiline", tags]
        columns = [*others, *(f"{self._name}/{info.key}" for info in infos)]
        values = {key: _cell(value) for key, value in hyperparameters.items()}
        # Not `logger.log_hyperparams`, which would start each curve with a made-up value.
        summaries = hparams(values, dict.fromkeys(columns))
        for writer in self.writers:
            writer.add_custom_scalars(layout)
            for summary in summaries:
                writer.file_writer.add_summary(summary)

    def add_drawing(self, key: str, drawing: str, step: int) -> None:
        self._add_text(key, drawing, step)

    def add_findings(self, findings: Sequence[Finding], step: int) -> None:
        paragraphs = [
            f"{finding.severity}: {finding.code}{f' in {finding.layer}' if finding.layer else ''}\n"
            + textwrap.fill(finding.message, _LINE_WIDTH)
            for finding in findings
        ]
        self._add_text("findings", "\n\n".join(paragraphs) or "No findings.", step)

    def add_figures(self, figures: Mapping[str, Picture], step: int) -> None:
        for writer in self.writers:
            for key, figure in figures.items():
                writer.add_image(f"{self._name}/{key}", figure.pixels, step, dataformats="HWC")

    def _add_text(self, key: str, text: str, step: int) -> None:
        # An indented block is shown as it is: the user's names never become Markdown.
        block = "\n".join(f"    {line}" for line in text.splitlines())
        for writer in self.writers:
            writer.add_text(f"{self._name}/{key}", block, step)


def _cell(value: Any) -> bool | int | float | str:
    return value if isinstance(value, bool | int | float | str) else str(value)
