"""Shows a run's report as it grows: in the terminal, in TensorBoard and as files."""

import math
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning.pytorch import Trainer
from rich import get_console
from rich.progress import Progress
from rich.text import Text

from qmetric_lightning.callbacks.files import holds_training, log_folder, write_to
from qmetric_lightning.callbacks.ledger import log
from qmetric_lightning.callbacks.run_record import hyperparameters
from qmetric_lightning.callbacks.settings import Settings
from qmetric_lightning.callbacks.tensorboard import Boards
from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.findings.diagnosis import diagnose
from qmetric_lightning.report.html import write_html
from qmetric_lightning.report.report import Report
from qmetric_lightning.report.storage import save_report
from qmetric_lightning.report.views.terminal import print_finding, print_report

# Diagnosing and saving read the whole history, which is too much for each of many short epochs.
_UPDATE_SECONDS = 30


class Views:
    """Used in the first process only. Nothing here can end the run."""

    def __init__(self, trainer: Trainer, name: str, *, verbose: bool, html: bool) -> None:
        self._trainer, self._name, self._verbose, self._html = trainer, name, verbose, html
        self._stem = name
        self._boards = Boards(trainer, name)
        self._updated = -math.inf
        self._shown: set[tuple[str, str | None]] = set()
        self._failed: set[str] = set()
        self._written: str | None = None
        self._final: Report | None = None

    def open(self, keys: Sequence[str], settings: Settings) -> None:
        """Call before Lightning logs the hyperparameters."""
        with self._trying("set up TensorBoard"):
            module, data = hyperparameters(self._trainer)
            model = {"model": type(self._trainer.lightning_module).__name__}
            others = [settings.monitor or "val_acc", settings.val_loss or "val_loss", "hp_metric"]
            self._boards.register(keys, others, model | data | module)

    def spare_training_report(self, stage: str) -> None:
        """An evaluation may share its folder with the fit, whose report is worth more."""
        with self._trying("look for an earlier report"):
            if holds_training(self._path(".json")):
                self._stem = f"{self._name}-{stage}"

    def update(self, report: Report, step: int) -> None:
        """Show what is certain so far: after the first epoch, and then now and again."""
        if time.monotonic() - self._updated < _UPDATE_SECONDS:
            return
        self._updated = time.monotonic()
        with self._trying("show the findings"):
            report.findings = diagnose(report)
            new = [each for each in report.findings if self._is_new(each.code, each.layer)]
            if new:
                self._boards.add_findings(report.findings, step)
            for finding in new if self._verbose else ():
                # The console that Lightning's progress bar draws on, which so makes room.
                print_finding(finding, get_console())
        self._add_drawings(report, step)
        self._save(report)

    def close(self, report: Report, step: int) -> None:
        self._final = report
        self._save(report)
        self._add_drawings(report, step)
        with self._trying("write to TensorBoard"):
            self._boards.add_findings(report.findings, step)
        if not self._html or self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        figures = {}
        with self._trying("draw the figures"):
            figures = draw_figures(report)
        with self._trying("write the page"):
            path = self._path(".html")
            write_to(path, lambda file: write_html(report, file, figures))
            self._written = path
        with self._trying("write to TensorBoard"):
            self._boards.add_figures(figures, step)

    def print_summary(self) -> None:
        """Call after the loop, whose own last words would otherwise follow the findings."""
        report, self._final = self._final, None
        if report and self._verbose:
            with self._trying("print the summary"):
                # While Lightning's bar is live, rich keeps it below whatever is printed.
                bar = getattr(self._trainer.progress_bar_callback, "progress", None)
                if isinstance(bar, Progress):
                    bar.stop()
                print_report(report, get_console())
                if self._written:
                    get_console().print(Text(f"Report: {self._written}"), soft_wrap=True)

    def _is_new(self, kind: str, layer: str | None) -> bool:
        is_new = (kind, layer) not in self._shown
        self._shown.add((kind, layer))
        return is_new

    def _add_drawings(self, report: Report, step: int) -> None:
        with self._trying("write to TensorBoard"):
            for name, layer in report.layers.items():
                if layer.drawing and self._is_new("drawing", name):
                    self._boards.add_drawing(report.layer_key("circuit", name), layer.drawing, step)

    def _save(self, report: Report) -> None:
        # Lightning writes neither logs nor checkpoints in a trial run.
        if self._trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        with self._trying("save the report, which stays available as the callback's .report"):
            path = self._path(".json")
            write_to(path, lambda file: save_report(report, file))
            self._written = path

    def _path(self, suffix: str) -> str:
        return posixpath.join(log_folder(self._trainer), self._stem + suffix)

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                log.warning("QMetric could not %s: %s", what, error)
