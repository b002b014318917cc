"""Shows a run's record as it grows: in the terminal, in TensorBoard and as files."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import get_console
from rich.text import Text

from qmetric_lightning.progress_bar import progress_bar
from qmetric_lightning.recording.ledger import log
from qmetric_lightning.recording.outputs.boards import Boards
from qmetric_lightning.recording.outputs.run_files import RunFiles
from qmetric_lightning.report.figures import draw_figures
from qmetric_lightning.report.html import write_html
from qmetric_lightning.report.record import Finding, Record
from qmetric_lightning.report.views.terminal import print_findings, print_report

# Diagnosing and saving read the whole history, which is too much for each of many short epochs.
_UPDATE_SECONDS = 30
# A layer's figures take half a second. Of a model with many layers, few are drawn unasked.
_MOST_DRAWN_LAYERS, _DRAWN_OF_MANY = 4, 2


class Presenter:
    """Used in the first process only. Nothing here can end the run.

    Args:
        files: Gives the run's files, or is None if none are to be written.
        verbose: Whether to print the findings and the summary.
        html: Whether to draw the figures, for the page and for TensorBoard.
    """

    def __init__(
        self, files: Callable[[], RunFiles] | None, boards: Boards, *, verbose: bool, html: bool
    ) -> None:
        self._files, self._boards, self._verbose, self._html = files, boards, verbose, html
        self._updated = -math.inf
        self._shown: set[tuple[str, str | None]] = set()
        self._printed: list[Finding] = []
        self._failed: set[str] = set()
        self._written: str | None = None
        self._final: Record | None = None

    def is_due(self) -> bool:
        """After the first epoch, and then now and again."""
        return time.monotonic() - self._updated >= _UPDATE_SECONDS

    def update(self, report: Record, step: int) -> None:
        """Show what is certain so far."""
        self._updated = time.monotonic()
        self.save(report)
        with self._trying("show the findings"):
            new = [each for each in report.findings if self._is_new(each.code, each.layer)]
            if self._verbose:
                # The console that Lightning's progress bar draws on, which so makes room.
                print_findings(new, get_console())
                self._printed += new
            self._update_boards(report, step, findings=bool(new))

    def save(self, report: Record) -> None:
        with self._trying("save the report, which stays available as .report"):
            if self._files:
                self._written = self._files().save(report)

    def close(self, report: Record, step: int) -> None:
        self._final = report
        self.save(report)
        self._update_boards(report, step, findings=True)
        with self._trying("write to TensorBoard"):
            self._boards.add_final_scores(report, step)
        if not (self._html and self._files):
            return
        figures, layers = {}, len(report.layers)
        with progress_bar("Drawing the figures", 2, layers > 1) as advance:
            with self._trying("draw the figures"):
                most = _DRAWN_OF_MANY if layers > _MOST_DRAWN_LAYERS else None
                figures = draw_figures(report, most)
            advance(1)
            with self._trying("write the page"):
                files = self._files()
                self._written = files.write(".html", lambda f: write_html(report, f, figures))
            with self._trying("write to TensorBoard"):
                self._boards.add_figures(figures, step)

    def print_summary(self, make_room: Callable[[], object] = lambda: None) -> None:
        """Call after the loop, whose own last words would otherwise follow the findings."""
        report, self._final = self._final, None
        if report and self._verbose:
            with self._trying("print the summary"):
                make_room()
                print_report(report, get_console(), self._printed)
                if self._written:
                    get_console().print(Text(f"Report: {self._written}"), soft_wrap=True)

    def _is_new(self, kind: str, layer: str | None) -> bool:
        is_new = (kind, layer) not in self._shown
        self._shown.add((kind, layer))
        return is_new

    def _update_boards(self, report: Record, step: int, *, findings: bool) -> None:
        with self._trying("write to TensorBoard"):
            if self._is_new("set-up", None):
                self._boards.set_up(report)
            for name, layer in report.layers.items():
                if layer.drawing and self._is_new("drawing", name):
                    self._boards.add_text(report.layer_key("circuit", name), layer.drawing, step)
            if findings:
                self._boards.add_findings(report, step)

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                log.warning("QMetric could not %s: %s", what, error)
