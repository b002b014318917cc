"""A run's files in its log folder, which may be on a remote store such as ``s3://``."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import fsspec

from qmetric_lightning.report.record import Record
from qmetric_lightning.report.storage import parse_record, save_report


def is_trained(record: Record) -> bool:
    """Whether the record is that of a fit, and not of an evaluation."""
    return record.run is not None and bool(record.run.epochs or record.run.steps)


class RunFiles:
    """`<stem>.json` and `<stem>.html`. They are the latest run's, and no other run's are lost."""

    def __init__(self, folder: str, stem: str) -> None:
        self._store, self._place = fsspec.url_to_fs(posixpath.join(folder, stem))
        self._is_remote = "://" in folder
        self._shown = posixpath.join(folder, stem)

    def holds_training(self) -> bool:
        """Whether a fit's report is there, which is worth more than an evaluation's."""
        found = self._read()
        return found is not None and is_trained(found)

    def save(self, report: Record) -> str:
        """Write the record. Another run's files are first renamed after the time that it began."""
        if self._store.exists(f"{self._place}.json"):
            found = self._read()
            if found is None or found.started != report.started or _is_further(found, report):
                began = re.sub(r"\D", "", (found and found.started) or "")[:14]
                name = "-".join(filter(None, [self._place, began[:8], began[8:], uuid4().hex[:4]]))
                for suffix in (".json", ".html"):
                    with suppress(FileNotFoundError):
                        self._store.mv(self._place + suffix, name + suffix)
        return self.write(".json", lambda file: save_report(report, file))

    def write(self, suffix: str, write: Callable[[Path], object]) -> str:
        """Let `write` make one of the files, and return its name."""
        if not self._is_remote:
            write(Path(self._place + suffix))
        else:
            with TemporaryDirectory() as folder:
                write(local := Path(folder, "report"))
                self._store.makedirs(posixpath.dirname(self._place), exist_ok=True)
                self._store.put_file(str(local), self._place + suffix)
        return self._shown + suffix

    def _read(self) -> Record | None:
        with suppress(OSError, ValueError):
            return parse_record(self._store.cat_file(f"{self._place}.json"), Record, self._place)
        return None


def _is_further(found: Record, report: Record) -> bool:
    """Whether the run had finished at a later step than it has now been resumed to."""
    if found.run is None or report.run is None:
        return True
    return found.run.status == "finished" and found.run.steps > report.run.steps
