"""Carries the report from a spawned worker back to the process that called `fit`.

Under `ddp_spawn` the parent's callbacks get no hook at all, and do not know the log folder. So
the place is agreed on beforehand.
"""

import os
import tempfile
import weakref
from pathlib import Path
from uuid import uuid4

from qmetric_lightning.report.report import Report, load_report
from qmetric_lightning.report.storage import save_report


class SpawnedReport:
    """A temporary file that exists only between a worker's end and the parent's first look."""

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._name = f"qmetric-{uuid4().hex}.json"
        weakref.finalize(self, _discard, self._parent, self._name)

    def send(self, report: Report) -> None:
        if os.getpid() != self._parent:
            save_report(report, _path(self._name))

    def receive(self) -> Report | None:
        if os.getpid() != self._parent or not _path(self._name).exists():
            return None
        report = load_report(_path(self._name))
        _discard(self._parent, self._name)
        return report


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _discard(parent: int, name: str) -> None:
    if os.getpid() == parent:
        _path(name).unlink(missing_ok=True)
