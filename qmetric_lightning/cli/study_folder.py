"""A study's folder: its settings, and one subfolder for each finished run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from qmetric_lightning.report.privacy import shareable
from qmetric_lightning.report.storage import REPORT_NAME, write_atomically

SETTINGS_NAME = "study.json"
_FORMAT_VERSION = 2
# By format version: the defaults that have changed since.
_FORMER_DEFAULTS = {1: ["--qmetric.max_samples=128"]}


class StudySettings(NamedTuple):
    """The value and the default of every option, each under the name `model/option`."""

    values: dict[str, Any]
    defaults: dict[str, Any]


class _SettingsFile(BaseModel):
    format_version: int = _FORMAT_VERSION
    settings: dict[str, Any]


class StudyFolder:
    """Keeps runs made with one set of settings, and refuses any others."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / SETTINGS_NAME

    def former_defaults(self) -> list[str]:
        """The arguments that make new runs like the saved ones, although defaults have changed."""
        return _FORMER_DEFAULTS.get(self._read().format_version, []) if self._has_runs() else []

    @contextmanager
    def claimed(self, settings: StudySettings) -> Iterator[None]:
        """Hold the folder for `settings`. A study that ends with no run leaves it free."""
        if not self._file.exists() and self.path.exists() and any(self.path.iterdir()):
            raise ValueError(
                f"{self.path} holds files but no {SETTINGS_NAME}. Give a new or empty folder."
            )
        self._settings = StudySettings(*map(shareable, settings))
        self._claim()
        try:
            yield
        finally:
            if list(self.path.iterdir()) == [self._file]:
                self._file.unlink()

    def run_path(self, model: str, seed: int) -> Path:
        return self.path / model / f"seed_{seed}"

    def is_finished(self, model: str, seed: int) -> bool:
        return (self.run_path(model, seed) / REPORT_NAME).is_file()

    def store(self, model: str, seed: int, files: Mapping[str, bytes]) -> None:
        """Save a run's files. The report comes last and at once, for it marks the run finished."""
        self._claim()  # the folder may have changed hands while the run trained
        folder = self.run_path(model, seed)
        for name, content in files.items():
            if name != REPORT_NAME:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        write_atomically(folder / REPORT_NAME, files[REPORT_NAME].decode())

    def _has_runs(self) -> bool:
        return any(self.path.glob(f"*/seed_*/{REPORT_NAME}"))

    def _claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # Created exclusively and never rewritten: of two studies that start at once, one stops.
        with suppress(FileExistsError), self._file.open("x", encoding="utf-8") as file:
            file.write(_SettingsFile(settings=self._settings.values).model_dump_json(indent=1))
        if changes := _changes(shareable(self._read().settings), self._settings):
            remedy = "" if self._has_runs() else " If that study was killed, delete the folder."
            raise ValueError(
                f"{self.path} holds a study with other settings: {'; '.join(changes)}. Repeat its "
                f"settings to continue it, or give another --out.{remedy}"
            )

    def _read(self) -> _SettingsFile:
        try:
            content = _SettingsFile.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{self._file} is missing, damaged or no study's, so the folder's settings are "
                "unknown. Give another --out."
            ) from error
        if content.format_version > _FORMAT_VERSION:
            raise ValueError(f"A newer qmetric-lightning wrote {self._file}. Upgrade to continue.")
        return content


def _changes(saved: Mapping[str, Any], settings: StudySettings) -> list[str]:
    changes: dict[str, None] = {}
    for name, value in settings.values.items():
        # An option that the saved study lacks had its default, unless it had options of its own.
        own = {key: each for key, each in saved.items() if key.startswith(f"{name}.")}
        before = saved.get(name, own or settings.defaults.get(name))
        if before != value:
            option = name.partition("/")[2]
            changes[f"{option} was {json.dumps(before)} and is now {json.dumps(value)}"] = None
    return list(changes)
