"""Reading and writing `qmetric.json`."""

import json
import os
import platform
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from pydantic import ValidationError

from qmetric_lightning.report.migrations import upgrade
from qmetric_lightning.report.record import FORMAT_VERSION, Record

REPORT_NAME = "qmetric.json"

RecordT = TypeVar("RecordT", bound=Record)

_DISTRIBUTIONS = (
    "qmetric-lightning",
    "torch",
    "lightning",
    "torchmetrics",
    "qiskit",
    "qiskit-aer",
    "qiskit-machine-learning",
)


def library_versions() -> dict[str, str]:
    """The versions of Python and of the libraries that a measurement depends on."""
    versions = {"python": platform.python_version()}
    versions |= {name: version(name) for name in _DISTRIBUTIONS}
    if "pennylane" in sys.modules:
        versions["pennylane"] = version("pennylane")
    return versions


def write_atomically(path: str | os.PathLike[str], text: str) -> Path:
    """Write `text` so that a kill or a full disk leaves the old file or the new, never a part."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile: its files are private, and a log folder is often shared.
    partial = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def record_text(report: Record) -> str:
    """What `qmetric.json` holds."""
    return report.model_dump_json(indent=1) + "\n"


def save_report(report: Record, path: str | os.PathLike[str]) -> Path:
    """Write `report` to the file `path`, or into the existing folder `path`; return the file."""
    path = Path(path)
    file = path / REPORT_NAME if path.is_dir() else path
    return write_atomically(file, record_text(report))


def find_report(path: str | os.PathLike[str]) -> Path:
    """The report file that `path` stands for: itself, or the one in that run folder."""
    path = Path(path)
    file = path / REPORT_NAME if path.is_dir() else path
    if file.is_file():
        return file
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist. Give a {REPORT_NAME} or a run's folder.")
    below = [file for depth in (1, 2, 3) for file in path.glob("*/" * depth + REPORT_NAME)]
    if below:
        newest = max(below, key=lambda candidate: candidate.stat().st_mtime).parent
        raise FileNotFoundError(
            f"{path} has no {REPORT_NAME} of its own. Give one run's folder, such as {newest}."
        )
    raise FileNotFoundError(
        f"{path} has no {REPORT_NAME}. Give the log folder of a run trained with QMetric()."
    )


def parse_record(text: str | bytes, kind: type[RecordT], file: str) -> RecordT:
    """The record in `text`, of any release up to this one. `file` names it in an error."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file} is damaged or is not JSON ({error}). Give an intact {REPORT_NAME}."
        ) from error
    found = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(found, int) or found < 1:
        raise ValueError(
            f"{file} is not a QMetric report: it has no valid format_version. "
            f"Give the {REPORT_NAME} in a run's log folder."
        )
    if found > FORMAT_VERSION:
        raise ValueError(
            f"{file} has the newer format version {found}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade qmetric-lightning to open it."
        )
    # A damaged file defeats a migration, and the validation then says where.
    with suppress(AttributeError, KeyError, TypeError):
        content = upgrade(content)
    try:
        # Only as JSON does strict validation take an array for a pair.
        return kind.model_validate_json(json.dumps(content), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise ValueError(
            f"{file} is damaged at {place}: {first['msg']}. Give an intact {REPORT_NAME}."
        ) from error
